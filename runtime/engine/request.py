"""A prompt, and the state of one sequence in the engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from aotpack.runtime.errors import AotpackError
from aotpack.runtime.targets import Array

# Called on the engine's thread with each result, or with the error that ended the request.
Listener = Callable[[Any], None]


@dataclass(frozen=True, eq=False)
class PlacedImage:
    """An image, or one tile of it: what the tower encodes at once, and the positions it fills."""

    start: int
    end: int
    digest: bytes  # of its pixels and their shape
    tower_inputs: Callable[[], dict[str, Array]]  # lazy, since floats take far more room


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]
    priority: int = 0  # lower goes first
    cache_salt: str = ""
    images: tuple[PlacedImage, ...] = ()
    positions: Array | None = None  # [tokens, axes], where images do not count as text does
    token_types: list[int] | None = None  # which text of a pair each token is in
    pooled_from: int = 0  # the tokens before it are read, and left out of the pooling

    def images_within(self, start: int, end: int) -> list[PlacedImage]:
        return [image for image in self.images if image.start < end and start < image.end]

    def filled_by(self, image: PlacedImage) -> Array:
        """The positions that take its rows. Other tokens in its span, such as the marks between
        Pixtral's rows, are text."""
        ids = np.array(self.token_ids[image.start : image.end])
        return image.start + np.flatnonzero(ids == ids[0])


class Request(ABC):
    """The scheduler advances `computed` to `len(token_ids)`, and a subclass uses the output.

    Between steps, computed <= first_wanted < len(token_ids).
    """

    def __init__(self, prompt: Prompt, listener: Listener) -> None:
        self.prompt = prompt
        self.listener = listener
        self.token_ids = list(prompt.token_ids)
        # The first position whose output is still needed. A cache hit stops short of it.
        self.first_wanted = len(self.token_ids) - 1
        self.drafts: list[int] = []  # speculative tokens, for the next step to verify
        self.extra_hash_key = ""  # whatever else its cached keys and values depend on
        self.finished = False

        # Set by the scheduler.
        self.arrival = 0
        self.admitted_at = 0.0  # the first time, on the monotonic clock
        self.computed = 0
        self.cached_tokens: int | None = None  # found in the prefix cache when first admitted
        self.block_hashes: list[bytes] = []

    @property
    def sort_key(self) -> tuple[int, int]:
        return self.prompt.priority, self.arrival

    def wanted(self, end: int) -> range:
        """The positions whose output it needs from a chunk that ends here."""
        return range(self.first_wanted, end)

    @abstractmethod
    def consume(self, rows: Array) -> None:
        """Takes the output from `first_wanted` on. The last row must finish the request.

        The rows that a `Generation` samples tokens from do not come here.
        """

    @abstractmethod
    def report(self) -> None:
        """Tells the listener what is new, after the scheduler has been updated."""

    def fail(self, error: AotpackError) -> None:
        self.finished = True
        self.listener(error)
