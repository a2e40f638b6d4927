"""A chat request in the making, which remembers what the client called each of its parts."""

import re
from typing import Any

from pydantic import ValidationError

from aotpack.runtime.errors import RequestError
from aotpack.runtime.server.errors import HttpError, as_http_error, from_invalid_body
from aotpack.runtime.server.handler import Json
from aotpack.runtime.server.openai.protocol import ChatRequest
from aotpack.runtime.server.translation.protocol import CARRIED, TranslatedRequest

_LAST_STEP = re.compile(r"(^|[.\[])[^.\[]*$")


class ChatDraft:
    """Each `origin` is the path of a field in the client's request."""

    def __init__(self, request: TranslatedRequest, messages_origin: str) -> None:
        self.messages: list[Json] = []
        self.fields: Json = request.model_dump(
            include=set(CARRIED), exclude_unset=True, by_alias=True
        )
        self._origins = {"messages": messages_origin}

    def set(self, name: str, value: Any, origin: str) -> None:
        self.fields[name], self._origins[name] = value, origin

    def add_tool(self, function: Json) -> None:
        tools = self.fields.setdefault("tools", [])
        where = f"tools[{len(tools)}]"
        self._origins[f"{where}.function.name"] = f"{where}.name"
        tools.append({"type": "function", "function": function})

    def begin_message(self, role: str, origin: str, **fields: Any) -> None:
        self._origins[self._last_path(ahead=1)] = origin
        self.messages.append({"role": role, "content": [], **fields})

    def continue_message(self, role: str, origin: str) -> None:
        """Begins one only if the last has another role."""
        if not self.messages or self.messages[-1]["role"] != role:
            self.begin_message(role, origin)

    def add_text(self, text: str, origin: str) -> None:
        self._add_part({"type": "text", "text": text}, origin)

    def add_image(self, url: str, origin: str) -> None:
        """A PDF is one too."""
        self._add_part({"type": "image_url", "image_url": {"url": url}}, origin)

    def add_reasoning(self, text: str) -> None:
        if text:
            self.messages[-1].setdefault("reasoning", []).append(text)

    def add_call(self, call_id: str, name: str, arguments: str | Json, origin: str) -> None:
        """The origin is that of the arguments."""
        calls = self.messages[-1].setdefault("tool_calls", [])
        self._origins[f"{self._last_path()}.tool_calls[{len(calls)}]"] = origin
        calls.append({"id": call_id, "function": {"name": name, "arguments": arguments}})

    def request(self) -> ChatRequest:
        body = self.fields | {"messages": [_finished(message) for message in self.messages]}
        body["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
        try:
            return ChatRequest.model_validate(body)
        except ValidationError as error:
            raise from_invalid_body(error, body) from None

    def reworded(self, error: HttpError | RequestError) -> HttpError:
        """An error of the chat path's, naming the field that the client sent."""
        failure = as_http_error(error, "messages")
        known = field = failure.field or ""
        while known and known not in self._origins:
            known = _LAST_STEP.sub("", known)
        if not known:
            return failure
        origin = self._origins[known]
        message = re.sub(rf"\b{re.escape(field)}(?!\w)", origin, failure.detail, count=1)
        return HttpError(failure.status_code, message, origin, failure.code)

    def _add_part(self, part: Json, origin: str) -> None:
        parts = self.messages[-1]["content"]
        self._origins[f"{self._last_path()}.content[{len(parts)}]"] = origin
        parts.append(part)

    def _last_path(self, ahead: int = 0) -> str:
        return f"messages[{len(self.messages) - 1 + ahead}]"


def _finished(message: Json) -> Json:
    """One text becomes a string, which every template reads in every role."""
    result = dict(message)
    match message["content"]:
        case []:
            result["content"] = ""
        case [{"text": text}]:
            result["content"] = text
    if "reasoning" in message:
        result["reasoning"] = "\n".join(message["reasoning"])
    return result
