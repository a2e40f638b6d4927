"""From a chat's answer to Anthropic's message, and its events."""

import secrets
from contextlib import suppress

from aotpack.runtime.server.anthropic.errors import anthropic_error
from aotpack.runtime.server.errors import HttpError
from aotpack.runtime.server.handler import Json
from aotpack.runtime.server.json_limits import parse_json
from aotpack.runtime.server.translation.chat_draft import ChatDraft
from aotpack.runtime.server.translation.parts import Part, PartWriter

_SIGNATURE = "unsigned"  # clients send a thinking block back only if it has one
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageWriter(PartWriter):
    def __init__(self, draft: ChatDraft, model: str, max_tokens: int) -> None:
        super().__init__(draft)
        message_id = f"msg_{secrets.token_hex(12)}"
        self._head = {"id": message_id, "type": "message", "role": "assistant", "model": model}
        self._max_tokens = max_tokens

    def reply(self) -> Json:
        content = [_block(part) for part in self.parts]
        return {**self._head, "content": content, **self._stop(), "usage": self._usage()}

    def part_began(self, part: Part) -> list[Json]:
        block = _block(part) | ({"signature": ""} if part.kind == "reasoning" else {})
        start = {"type": "content_block_start", "index": part.index, "content_block": block}
        if part.index:
            return [start]
        # Not sooner, since only the first step tells how much of the prompt was cached.
        return [{"type": "message_start", "message": self.reply() | {"content": []}}, start]

    def part_grew(self, part: Part, text: str) -> list[Json]:
        kind, key = _DELTAS[part.kind]
        return [_delta(part, {"type": kind, key: text})]

    def part_ended(self, part: Part) -> list[Json]:
        stop = {"type": "content_block_stop", "index": part.index}
        if part.kind != "reasoning":
            return [stop]
        return [_delta(part, {"type": "signature_delta", "signature": _SIGNATURE}), stop]

    async def ending(self) -> str:
        delta = {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        return self.encode([delta, {"type": "message_stop"}])

    def failed(self, error: HttpError) -> list[Json]:
        return [anthropic_error(error)]

    def _stop(self) -> Json:
        reason = sequence = None
        if self.finish_reason == "tool_calls":
            reason = "tool_use"
        elif self.finish_reason == "length":
            used_all = self.usage["completion_tokens"] >= self._max_tokens
            reason = "max_tokens" if used_all else "model_context_window_exceeded"
        elif isinstance(self.stop_reason, str):
            reason, sequence = "stop_sequence", self.stop_reason
        elif self.finish_reason:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self) -> Json:
        """Anthropic's three counts of input add up to the prompt."""
        cached = self.usage["prompt_tokens_details"]["cached_tokens"]
        return {
            "input_tokens": self.usage["prompt_tokens"] - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.usage["completion_tokens"],
        }


def _block(part: Part) -> Json:
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": part.text, "signature": _SIGNATURE}
    if part.kind == "text":
        return {"type": "text", "text": part.text}
    return {"type": "tool_use", "id": part.call_id, "name": part.name, "input": _input(part.text)}


def _input(arguments: str) -> Json:
    """It must be an object, even for a call that was cut short."""
    with suppress(HttpError):
        if isinstance(value := parse_json(arguments.encode()), dict):
            return value
    return {}


def _delta(part: Part, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": part.index, "delta": delta}
