"""A file of requests in OpenAI's batch format."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from aotpack.runtime.batch.client import Client
from aotpack.runtime.batch.job import Input, Job, Result
from aotpack.runtime.errors import OptionError
from aotpack.runtime.server.errors import HttpError
from aotpack.runtime.server.handler import Json
from aotpack.runtime.server.json_limits import parse_json

_BLANK = " \t\r\n\ufeff"  # files that were joined have a byte-order mark at each seam
_SKIPPED_AT_ONCE = 1 << 20


class Line(NamedTuple):
    number: int
    text: bytes  # only the start of one that is too long
    is_too_long: bool


class RequestFile(Job[Line]):
    def __init__(self, path: Path, max_line_bytes: int) -> None:
        self._path, self._limit = path, max_line_bytes
        if not path.is_file():
            raise OptionError(f"{path} must be a regular file, since it is read twice")
        if not any(_looks_like_a_request(line) for line in self._lines()):
            raise OptionError(
                f"{path} holds no request. It must be UTF-8, and each line one JSON object with "
                "custom_id, method, url and body."
            )

    def inputs(self) -> Iterator[Input[Line]]:
        # Its place tells two equal lines apart. Blank lines do not move it.
        for place, line in enumerate(self._lines()):
            yield Input(b"%d %b" % (place, line.text), line, len(line.text))

    async def result(self, client: Client, value: Line, result_id: str) -> Result:
        custom_id = fault = failure = None
        try:
            request = await client.service.run_in_thread(self._parsed, value)
            custom_id = _custom_id(request)
            status, body = 200, await client.post(_url(request), request.get("body"))
        except HttpError as error:
            status, body = error.status_code, error.body()
            failure = f"line {value.number}: {error.detail}"
            fault = body["error"] | {"line": value.number}
        response = {"status_code": status, "request_id": result_id, "body": body}
        return Result({"custom_id": custom_id, "response": response, "error": fault}, failure)

    def _lines(self) -> Iterator[Line]:
        with self._path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            for number, text in enumerate(iter(lambda: file.readline(self._limit + 1), ""), 1):
                data = text.strip(_BLANK).encode(errors="surrogateescape")
                if is_cut := len(text) > self._limit and not text.endswith("\n"):
                    _skip_line(file)
                if data or is_cut:
                    yield Line(number, data, is_cut or len(data) > self._limit)

    def _parsed(self, line: Line) -> Json:
        if line.is_too_long:
            raise HttpError(413, f"the line is over {self._limit} bytes (--max-body-size)")
        if not isinstance(request := parse_json(line.text), dict):
            raise HttpError(400, "the line must be a JSON object")
        return request


def _skip_line(file: TextIO) -> None:
    while (text := file.readline(_SKIPPED_AT_ONCE)) and not text.endswith("\n"):
        pass


def _looks_like_a_request(line: Line) -> bool:
    """A file of another kind should get one message, and not an error for each of its lines."""
    is_whole = line.is_too_long or line.text.endswith(b"}")
    return line.text.startswith(b"{") and is_whole and b'"url"' in line.text


def _custom_id(request: dict[str, Any]) -> Any:
    if type(custom_id := request.get("custom_id")) not in (str, int):
        raise HttpError(400, "custom_id must be a string or an integer", "custom_id")
    return custom_id


def _url(request: dict[str, Any]) -> str:
    if str(request.get("method", "POST")).upper() != "POST":
        raise HttpError(400, "method must be POST", "method")
    return str(request.get("url"))
