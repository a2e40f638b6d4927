"""Masks one completion's logits by a compiled grammar, on the engine's thread."""

import copy
import time
from collections import deque
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import TYPE_CHECKING, NoReturn

import numpy as np

from aotpack.runtime.errors import RequestError
from aotpack.runtime.targets import Array

if TYPE_CHECKING:
    from llguidance import LLMatcher

# The whole batch waits for a mask. A usual one takes well under a millisecond.
MAX_SECONDS_PER_TOKEN = 0.5


@dataclass(frozen=True)
class Thinking:
    """The tokens around a model's reasoning, to which a grammar does not apply."""

    opener: int
    closer: int
    gap: int | None  # the blank line that the model expects before its answer
    is_open: bool  # the prompt has opened it
    call_opener: int | None = None  # a tool call that begins in the reasoning ends it
    blank: int | None = None  # a space, which comes before a mere mention of that tag


@dataclass(frozen=True)
class Grammar:
    start: "LLMatcher"  # shared, so each request uses a copy
    field: str  # of the request, for errors
    end_ids: tuple[int, ...]
    thinking: Thinking | None = None


class _Stage(Enum):
    UNDECIDED = auto()
    THINKING = auto()
    THOUGHT = auto()
    ANSWERING = auto()


class Constraint:
    def __init__(self, grammar: Grammar) -> None:
        self._grammar = grammar
        self._stage = _Stage.ANSWERING
        if grammar.thinking:
            self._stage = _Stage.THINKING if grammar.thinking.is_open else _Stage.UNDECIDED
        self._last_thoughts = deque[int](maxlen=3)
        self.is_complete = False  # nothing more may follow

    def mask(self, logits: Array) -> None:
        """Puts every token that may not come next at minus infinity."""
        if self._stage is _Stage.THINKING:
            allowed = np.ones(len(logits), np.bool_)
            allowed[list(self._grammar.end_ids)] = False
        else:
            started = time.thread_time()
            bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
            self._check(started)
            allowed = np.unpackbits(bits, count=len(logits), bitorder="little").view(np.bool_)
            if (bypass := self._bypass()) is not None:
                allowed[bypass] = True
            if not allowed.any():
                self._fail("no token of the model's can come next")
        logits[:] = np.where(allowed, logits, np.float32(-np.inf))

    def advance(self, token: int) -> None:
        if self._stage is _Stage.THINKING:
            self._think(token)
        elif token == self._bypass():
            self._stage = _Stage.THINKING if self._stage is _Stage.UNDECIDED else _Stage.ANSWERING
        else:
            self._answer([token])

    def fork(self) -> "Constraint":
        fork = copy.copy(self)
        fork._matcher, fork._last_thoughts = self._matcher.deep_copy(), self._last_thoughts.copy()
        return fork

    def _think(self, token: int) -> None:
        thinking = self._grammar.thinking
        assert thinking
        self._last_thoughts.append(token)
        if token == thinking.closer:
            self._stage = _Stage.THOUGHT
        elif thinking.call_opener in (last := list(self._last_thoughts)):
            # One token that fits the grammar shows a call. After a space, it takes two.
            call = last[last.index(thinking.call_opener) :]
            needed = 3 if last[0] == thinking.blank else 2
            if len(call) >= needed and self._matcher.validate_tokens(call) == len(call):
                self._answer(call)

    def _answer(self, tokens: list[int]) -> None:
        self._stage = _Stage.ANSWERING
        started = time.thread_time()
        self._matcher.consume_tokens(tokens)
        self._check(started)
        self.is_complete = self._matcher.is_stopped()

    @cached_property
    def _matcher(self) -> "LLMatcher":
        """Copied lazily, so that a request in the queue costs no memory."""
        return self._grammar.start.deep_copy()

    def _bypass(self) -> int | None:
        """The one token outside the grammar that may come next."""
        thinking = self._grammar.thinking
        if not thinking or self._stage is _Stage.ANSWERING:
            return None
        return thinking.opener if self._stage is _Stage.UNDECIDED else thinking.gap

    def _check(self, started: float) -> None:
        if self._matcher.is_error():
            self._fail(self._matcher.get_error().partition("\n")[0][:200])
        if time.thread_time() - started > MAX_SECONDS_PER_TOKEN:
            self._fail(f"one token took it over {MAX_SECONDS_PER_TOKEN} seconds")

    def _fail(self, reason: str) -> NoReturn:
        field = self._grammar.field
        raise RequestError(f"{field} cannot be followed any further: {reason}", field)
