"""Errors in Anthropic's shape."""

from aotpack.runtime.server.errors import HttpError
from aotpack.runtime.server.handler import Json

_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    408: "timeout_error",
    429: "rate_limit_error",
}


def is_anthropic_path(path: str) -> bool:
    return f"{path}/".startswith("/v1/messages/")


def anthropic_error(error: HttpError) -> Json:
    usual = "api_error" if error.status_code >= 500 else "invalid_request_error"
    message = error.detail
    if error.field and error.field not in message:  # the shape has no other place for it
        message = f"{error.field}: {message}"
    cause: Json = {"type": _TYPES.get(error.status_code, usual), "message": message}
    if error.field == "thread":  # told this, the SDK's tool runner sends whole histories instead
        cause["details"] = {"error_code": "thread_unsupported_request", "unsupported": ["thread"]}
    return {"type": "error", "error": cause}
