"""From a chat's answer to a response, and its events."""

import itertools
import secrets
import time
from collections.abc import Callable
from typing import Any

from aotpack.runtime.server.errors import HttpError
from aotpack.runtime.server.handler import Json
from aotpack.runtime.server.responses.protocol import ResponsesRequest
from aotpack.runtime.server.service import Service
from aotpack.runtime.server.translation.chat_draft import ChatDraft
from aotpack.runtime.server.translation.parts import Part, PartWriter

_ECHOED = {
    *("instructions", "previous_response_id", "store", "metadata", "text", "reasoning"),
    *("tools", "tool_choice", "parallel_tool_calls", "max_output_tokens", "temperature", "top_p"),
}
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_STREAMS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class ResponseWriter(PartWriter):
    def __init__(
        self,
        draft: ChatDraft,
        service: Service,
        request: ResponsesRequest,
        model: str,
        keep: Callable[[Json], bool],
    ) -> None:
        """`keep` gets the finished response before the client does, and says if it is stored."""
        super().__init__(draft)
        self._service, self._keep = service, keep
        self._key = secrets.token_hex(16)
        self._numbers = itertools.count()
        self._unfinished: Json = {
            "id": f"resp_{self._key}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            **request.model_dump(include=_ECHOED, by_alias=True),
        }

    def reply(self) -> Json:
        response = self._unfinished | {"output": self._output(), "usage": self._usage()}
        if self.finish_reason == "length":
            details = {"reason": "max_output_tokens"}
            response |= {"status": "incomplete", "incomplete_details": details}
        else:
            response |= {"status": "completed", "completed_at": int(time.time())}
        return response | {"store": self._keep(response)}

    async def opening(self) -> str:
        events = [_event(kind, response=self._unfinished) for kind in ("created", "in_progress")]
        return await self._service.run_in_thread(self.encode, events)

    def part_began(self, part: Part) -> list[Json]:
        item = self._item(part, "in_progress")
        if part.kind == "call":
            return [_event("output_item.added", output_index=part.index, item=item)]
        return [
            _event("output_item.added", output_index=part.index, item=item | {"content": []}),
            _event("content_part.added", **self._place(part), part=_content(part)),
        ]

    def part_grew(self, part: Part, text: str) -> list[Json]:
        return [self._stream_event(part, "delta", delta=text)]

    def part_ended(self, part: Part) -> list[Json]:
        item = self._item(part, self._status(part))
        done = _event("output_item.done", output_index=part.index, item=item)
        if part.kind == "call":
            return [self._stream_event(part, "done", name=part.name, arguments=part.text), done]
        return [
            self._stream_event(part, "done", text=part.text),
            _event("content_part.done", **self._place(part), part=_content(part)),
            done,
        ]

    async def ending(self) -> str:
        def last_event() -> str:
            response = self.reply()
            return self.encode([_event(response["status"], response=response)])

        return await self._service.run_in_thread(last_event)

    def failed(self, error: HttpError) -> list[Json]:
        self.finish_reason = "error"
        code = "server_error" if error.status_code >= 500 else "invalid_prompt"
        cause = {"code": code, "message": error.detail}
        outcome = {"status": "failed", "error": cause, "output": self._output(), "store": False}
        # The SDK's type has the error's fields at the top, and its stream raises only for `error`.
        notice = {"type": "error", **cause, "param": error.field, **error.body()}
        return [notice, _event("failed", response=self._unfinished | outcome)]

    def encode(self, events: list[Json]) -> str:
        return super().encode([each | {"sequence_number": next(self._numbers)} for each in events])

    def _output(self) -> list[Json]:
        return [self._item(part, self._status(part)) for part in self.parts]

    def _status(self, part: Part) -> str:
        """Only the last part can have been cut short."""
        is_cut = part is self.parts[-1] and self.finish_reason in ("length", "error")
        return "incomplete" if is_cut else "completed"

    def _item(self, part: Part, status: str) -> Json:
        head = {"id": self._item_id(part), "status": status}
        if part.kind == "call":
            call = {"call_id": part.call_id, "name": part.name, "arguments": part.text}
            return {"type": "function_call", **head, **call}
        if part.kind == "reasoning":
            return {"type": "reasoning", **head, "summary": [], "content": [_content(part)]}
        return {"type": "message", **head, "role": "assistant", "content": [_content(part)]}

    def _item_id(self, part: Part) -> str:
        return f"{_ID_PREFIXES[part.kind]}_{self._key}{part.index}"

    def _place(self, part: Part) -> Json:
        place = {"item_id": self._item_id(part), "output_index": part.index}
        return place if part.kind == "call" else place | {"content_index": 0}

    def _stream_event(self, part: Part, stage: str, **fields: Any) -> Json:
        event = _event(f"{_STREAMS[part.kind]}.{stage}", **self._place(part), **fields)
        return event | {"logprobs": []} if part.kind == "text" else event

    def _usage(self) -> Json:
        reasoning = "".join(part.text for part in self.parts if part.kind == "reasoning")
        ids = self._service.frontend.prompts.encode(reasoning, add_special_tokens=False)
        output_tokens = self.usage["completion_tokens"]
        return {
            "input_tokens": self.usage["prompt_tokens"],
            "input_tokens_details": self.usage["prompt_tokens_details"] | {"cache_write_tokens": 0},
            "output_tokens": output_tokens,
            "output_tokens_details": {"reasoning_tokens": min(len(ids), output_tokens)},
            "total_tokens": self.usage["total_tokens"],
        }


def _event(kind: str, **fields: Any) -> Json:
    return {"type": f"response.{kind}", **fields}


def _content(part: Part) -> Json:
    if part.kind == "reasoning":
        return {"type": "reasoning_text", "text": part.text}
    return {"type": "output_text", "text": part.text, "annotations": [], "logprobs": []}
