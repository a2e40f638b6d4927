"""What generation returns."""

from dataclasses import dataclass, field
from typing import Any, Literal

FinishReason = Literal["stop", "length"]


@dataclass(kw_only=True)
class CompletionOutput:
    """One of a request's `n` completions or, in a stream, what is new in it."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    # One for each token when `logprobs` is asked for, from the raw logits.
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[dict[int, float]] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None  # the stop string or stop token id that ended it
    # Only `chat` gives these, which are the parts of `text`.
    content: str = ""
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)


@dataclass(kw_only=True)
class RequestOutput:
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    # One for each prompt token but the first, when `prompt_logprobs` is asked for.
    prompt_logprobs: list[float]
    prompt_top_logprobs: list[dict[int, float]]

    @property
    def text(self) -> str:
        return self.outputs[0].text

    @property
    def content(self) -> str:
        return self.outputs[0].content

    @property
    def reasoning(self) -> str:
        return self.outputs[0].reasoning

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        return self.outputs[0].tool_calls

    @property
    def token_ids(self) -> list[int]:
        return self.outputs[0].token_ids

    @property
    def logprobs(self) -> list[float]:
        return self.outputs[0].logprobs

    @property
    def finish_reason(self) -> FinishReason | None:
        return self.outputs[0].finish_reason


@dataclass(frozen=True, kw_only=True)
class Stats:
    """The engine's gauges, and its counters since it started."""

    running: int
    waiting: int
    total_blocks: int
    free_blocks: int
    steps: int
    preemptions: int
    prompt_tokens: int
    generation_tokens: int
    prefix_cache_queries: int  # tokens
    prefix_cache_hits: int
    encoded_images: int = 0
    drafts: int = 0
    draft_tokens: int = 0
    accepted_tokens_per_pos: tuple[int, ...] = ()  # empty unless speculation is on

    @property
    def accepted_tokens(self) -> int:
        return sum(self.accepted_tokens_per_pos)
