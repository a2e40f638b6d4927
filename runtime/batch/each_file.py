"""One question, asked of every picture, document or clip in a folder."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from aotpack.runtime.batch.client import Client
from aotpack.runtime.batch.folder import files_in
from aotpack.runtime.batch.job import Input, Job, Result
from aotpack.runtime.errors import OptionError, RequestError
from aotpack.runtime.inputs.images.formats import is_video
from aotpack.runtime.params.sampling import SamplingParams
from aotpack.runtime.server.errors import HttpError
from aotpack.runtime.server.handler import Json
from aotpack.runtime.server.openai.structured_outputs import answer_grammar

_CHAT = "/v1/chat/completions"
_FIRST_BYTES = 4096


def chat_request(messages: list[Json], params: SamplingParams, media: Json | None) -> Json:
    """The body that asks the server for what these ask of `LLM`."""
    usual = asdict(SamplingParams())
    chosen = {name: value for name, value in asdict(params).items() if value != usual[name]}
    return chosen | {"messages": messages, "mm_processor_kwargs": media}


class File(NamedTuple):
    path: Path
    kind: str  # of its content part


class EachFile(Job[File]):
    def __init__(self, place: str, request: Json, own_files: Sequence[Path | int]) -> None:
        """Each file goes before the text of the chat `request`'s last message.

        `own_files`, such as the output, are paths or descriptors. They are no inputs even if they
        lie among them.
        """
        self.settings = self._request = request
        self._place, self._own_files = place, own_files
        if not next(self.inputs(), None):
            raise OptionError(f"there is no file in {place}, and none that matches it")

    def inputs(self) -> Iterator[Input[File]]:
        own = {_inode(path) for path in self._own_files} - {None}
        for path in files_in(self._place):
            if _inode(path) not in own:
                size, start = _glance(path)
                # Copying a folder changes its times, and to hash all of it would take too long.
                identity = b"%b\0%d %b" % (os.fsencode(path), size, start)
                yield Input(identity, File(path, "video" if is_video(start) else "image"))

    async def check(self, client: Client) -> None:
        if "vision" not in client.service.frontend.model:
            raise RequestError("this model takes only text, and no images")
        try:
            request = client.validated(_CHAT, self._request)
        except HttpError as error:
            raise RequestError(error.detail) from None
        await client.service.grammar(answer_grammar(request))

    async def result(self, client: Client, value: File, result_id: str) -> Result:
        fields: Json = {"file": str(value.path), "answer": None, "finish_reason": None}
        try:
            (choice,) = (await client.post(_CHAT, self._asking_about(value)))["choices"]
            fields["finish_reason"] = choice["finish_reason"]
            fields["answer"] = self._answer(choice)
        except HttpError as error:
            name = "" if str(value.path) in error.detail else f"{value.path}: "
            return Result(fields | {"error": error.detail}, name + error.detail)
        return Result(fields | {"error": None})

    def _asking_about(self, file: File) -> Json:
        *earlier, question = self._request["messages"]
        text = {"type": "text", "text": question["content"]}
        content = [{"type": file.kind, file.kind: file.path}, text]
        return self._request | {"messages": [*earlier, question | {"content": content}]}

    def _answer(self, choice: Json) -> Any:
        text = choice["message"]["content"]
        if not self._request.get("structured_outputs"):
            return text
        if choice["finish_reason"] != "stop" or isinstance(choice["stop_reason"], str):
            raise HttpError(400, f"the answer was cut short, so it may not fit the schema: {text}")
        try:
            json.dumps(answer := json.loads(text), allow_nan=False)
        except ValueError:
            raise HttpError(400, f"the answer has a number that is too large: {text}") from None
        return answer


def _inode(file: Path | int) -> tuple[int, int] | None:
    with suppress(OSError):
        status = os.fstat(file) if isinstance(file, int) else file.stat()
        return status.st_dev, status.st_ino
    return None


def _glance(path: Path) -> tuple[int, bytes]:
    """Its size and its first bytes. If it has none, its request will say why."""
    with suppress(OSError):
        if path.is_file():  # opening a pipe would wait
            with path.open("rb") as file:
                return path.stat().st_size, file.read(_FIRST_BYTES)
    return 0, b""
