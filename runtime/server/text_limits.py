"""Refuses a text that is far too long before it is tokenized, which is slow and takes gigabytes."""

from collections.abc import Callable
from functools import partial

from aotpack.runtime.inputs.context_length import too_long
from aotpack.runtime.inputs.prompts import InputProcessor

MAX_CHARACTERS_PER_TOKEN = 32  # text averages about four
CHARACTERS_ALWAYS_READ = 1 << 16
_SLACK_PER_SLICE = 64  # more than cutting a text in two can add


class TextLimits:
    def __init__(self, prompts: InputProcessor, max_model_len: int) -> None:
        self.max_characters = max(CHARACTERS_ALWAYS_READ, MAX_CHARACTERS_PER_TOKEN * max_model_len)
        self._prompts = prompts
        self._max_tokens = max_model_len

    def check_characters(self, count: int, field: str, name: str = "the prompt") -> None:
        if count > self.max_characters:
            raise too_long(f"it has {count} characters", self._max_tokens, field, name=name)

    def check_plain(self, text: str, name: str = "the prompt", field: str = "prompt") -> None:
        self.check_characters(len(text), field, name)
        encode = partial(self._prompts.encode, add_special_tokens=False)
        self._count_by_slices(text, encode, field, name)

    def check_rendered(self, text: str) -> None:
        self._count_by_slices(text, self._prompts.encode_rendered, "messages", "the prompt")

    def _count_by_slices(
        self, text: str, encode: Callable[[str], list[int]], field: str, name: str
    ) -> None:
        if len(text) <= 4 * CHARACTERS_ALWAYS_READ:
            return
        tokens = 0
        for start in range(0, len(text), CHARACTERS_ALWAYS_READ):
            tokens += len(encode(text[start : start + CHARACTERS_ALWAYS_READ])) - _SLACK_PER_SLICE
            if tokens > self._max_tokens:
                raise too_long(f"it has over {tokens} tokens", self._max_tokens, field, name=name)
