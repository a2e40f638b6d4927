"""Errors as HTTP replies, in OpenAI's shape unless the path's dialect has its own."""

import json
import logging
import traceback
from collections.abc import Mapping, Sequence
from typing import Any

from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Scope

from aotpack.runtime.errors import EngineError, RequestError

_LONGEST_MESSAGE = 1000  # some quote the request
_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
}

logger = logging.getLogger("aotpack")


class HttpError(HTTPException):
    def __init__(
        self, status: int, message: str, field: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(status, message[:_LONGEST_MESSAGE], _HEADERS.get(status))
        self.field = field and field[:_LONGEST_MESSAGE]
        self.code = code

    def body(self) -> dict[str, Any]:
        usual = "server_error" if self.status_code >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status_code, usual)
        return {
            "error": {"message": self.detail, "type": kind, "param": self.field, "code": self.code}
        }

    def response(self, scope: Scope) -> Response:
        body = scope["app"].state.error_body(self, scope["path"])
        return Response(json.dumps(body), self.status_code, self.headers, "application/json")


def as_http_error(error: Exception, prompt_field: str = "prompt") -> HttpError:
    if isinstance(error, HttpError):
        return error
    if isinstance(error, HTTPException):
        converted = HttpError(error.status_code, error.detail)
        converted.headers = error.headers
        return converted
    if isinstance(error, RequestValidationError):
        return _from_validation(error.errors(), error.body)
    if isinstance(error, RequestError):
        field = prompt_field if error.field == "prompt" else error.field
        return HttpError(400, str(error), field, error.code)
    if isinstance(error, EngineError):
        return HttpError(500, str(error))
    # The error's message may quote a prompt, so the log gets only its type and place.
    frames = "".join(traceback.format_tb(error.__traceback__))
    logger.error("A request failed with %s at\n%s", type(error).__name__, frames)
    return HttpError(500, f"the server failed with {type(error).__name__}; its log says where")


def from_invalid_body(error: ValidationError, body: Any) -> HttpError:
    """For a body that FastAPI did not validate."""
    problems = [{**each, "loc": ("body", *each["loc"])} for each in error.errors()]
    return _from_validation(problems, body)


def _from_validation(problems: Sequence[Mapping[str, Any]], body: Any) -> HttpError:
    # Each member of a union reports an error. The client meant the one that got deepest, or
    # else one that accepted the value's type.
    problem = max(problems, key=lambda p: (len(_path(p, body)), not p["type"].endswith("_type")))
    field = _path(problem, body)
    if not field:
        return HttpError(400, "the request body must be a JSON object")
    if problem["type"] == "union_tag_not_found":
        return HttpError(
            400, f"{field} must be an object with a {problem['ctx']['discriminator']}", field
        )
    if problem["type"] == "union_tag_invalid":
        given, known = problem["ctx"]["tag"][:100], problem["ctx"]["expected_tags"]
        return HttpError(400, f"{field}: {given!r} is not supported; use one of {known}", field)
    return HttpError(400, f"{field}: {problem['msg']}", field)


def _path(problem: Mapping[str, Any], value: Any) -> str:
    """Where in the body a problem is, without the names that pydantic gives a union's members."""
    path, steps = "", problem["loc"][1:]
    for place, step in enumerate(steps, 1):
        if isinstance(value, list) and isinstance(step, int):
            path, value = f"{path}[{step}]", value[step]
        elif isinstance(value, dict) and step in value:
            path, value = f"{path}.{step}", value[step]
        elif problem["type"] == "missing" and place == len(steps):
            path = f"{path}.{step}"
    return path.lstrip(".")
