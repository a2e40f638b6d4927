"""One budget for the images of all open requests (--image-memory). It lives on the event loop."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from aotpack.runtime.server.errors import HttpError
from aotpack.runtime.sizes import format_size


@dataclass(eq=False)
class Claim:
    """One request's bytes."""

    held: int = 0
    awaited: int = 0  # beyond those
    granted: asyncio.Event = field(default_factory=asyncio.Event)


class ImageMemory:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.used = 0
        self._claims: list[Claim] = []  # oldest first

    @contextmanager
    def claim(self) -> Iterator[Claim]:
        self._claims.append(claim := Claim())
        try:
            yield claim
        finally:
            self._claims.remove(claim)
            self.shrink(claim, 0)

    def take(self, claim: Claim, size: int) -> None:
        """For what is in memory already, and so cannot wait."""
        self._check_alone(claim.held + size)
        if self.used + size > self.capacity:
            raise self._full()
        self._add(claim, size)

    async def wait_for(self, claim: Claim, size: int) -> None:
        self._check_alone(claim.held + size)
        claim.awaited = size
        claim.granted.clear()
        try:
            self._grant()
            if claim.awaited and self._waiters_may_block_each_other():
                raise self._full()
            if claim.awaited:
                await claim.granted.wait()
        finally:
            claim.awaited = 0

    def shrink(self, claim: Claim, size: int) -> None:
        self._add(claim, size - claim.held)
        self._grant()

    def _grant(self) -> None:
        """A claim may overtake the oldest waiter, but only with memory that it will not need."""
        spare = None
        for index, claim in enumerate(self._claims):
            if not claim.awaited:
                continue
            free = self.capacity - self.used
            if claim.awaited <= (free if spare is None else min(free, spare)):
                spare = None if spare is None else spare - claim.awaited
                self._add(claim, claim.awaited)
                claim.awaited = 0
                claim.granted.set()
            elif spare is None:
                from_here_on = sum(each.held for each in self._claims[index:])
                spare = self.capacity - claim.awaited - from_here_on

    def _waiters_may_block_each_other(self) -> bool:
        waiters = [claim for claim in self._claims if claim.awaited]
        return sum(w.held for w in waiters) + max(w.awaited for w in waiters) > self.capacity

    def _add(self, claim: Claim, size: int) -> None:
        claim.held += size
        self.used += size

    def _check_alone(self, size: int) -> None:
        if size > self.capacity:
            message = (
                f"these images need {format_size(size)} to decode and keep, and the server has "
                f"{format_size(self.capacity)} (--image-memory). Send smaller ones, or fewer."
            )
            raise HttpError(400, message, "messages")

    def _full(self) -> HttpError:
        message = "other requests' images fill the server's --image-memory; try again"
        return HttpError(429, message, code="image_memory_full")
