"""Caches the vision encoder's outputs, within a budget for each step. Sizes are in tokens."""

from collections import OrderedDict
from dataclasses import dataclass, field

from aotpack.runtime.engine.request import PlacedImage, Request
from aotpack.runtime.targets import Array


@dataclass
class Entry:
    size: int
    holders: set[tuple[Request, int]] = field(default_factory=set)  # with the image's start
    features: Array | None = None  # until the runner has run the tower


class EncoderCache:
    """An image is encoded whole, so one alone may exceed both the capacity and the budget."""

    def __init__(self, capacity: int, step_budget: int) -> None:
        self.capacity = capacity
        self.step_budget = step_budget
        self.entries: OrderedDict[tuple[str, bytes], Entry] = OrderedDict()  # in LRU order
        self._spent = 0
        self._blocked = False

    def begin_step(self) -> None:
        self._spent, self._blocked = 0, False

    def entry(self, request: Request, image: PlacedImage) -> Entry:
        return self.entries[_key(request, image)]

    def reserve(self, request: Request, start: int, end: int) -> int:
        """Holds the images that these positions reach. Returns how far the chunk may go."""
        for image in request.prompt.images_within(start, end):
            key = _key(request, image)
            if key not in self.entries:
                # Once an image must wait, later ones must not take the room that it waits for.
                self._blocked = self._blocked or not self._make_room(image.end - image.start)
                if self._blocked:
                    return max(start, image.start)
                self.entries[key] = Entry(image.end - image.start)
                self._spent += image.end - image.start
            self.entries[key].holders.add((request, image.start))
        return end

    def release(self, request: Request, computed: int) -> None:
        """Releases the request's images that end by that position."""
        for image in request.prompt.images:
            key = _key(request, image)
            entry = self.entries.get(key)
            if entry and image.end <= computed and (request, image.start) in entry.holders:
                entry.holders.remove((request, image.start))
                self.entries.move_to_end(key)
                if not entry.holders and entry.features is None:
                    del self.entries[key]

    def _make_room(self, size: int) -> bool:
        held = sum(entry.size for entry in self.entries.values() if entry.holders)
        over_budget = self._spent and self._spent + size > self.step_budget
        if over_budget or (held and held + size > self.capacity):
            return False
        excess = sum(entry.size for entry in self.entries.values()) + size - self.capacity
        for key, entry in list(self.entries.items()):
            if excess > 0 and not entry.holders:
                excess -= self.entries.pop(key).size
        return True


def _key(request: Request, image: PlacedImage) -> tuple[str, bytes]:
    # With the salt, so that the time of an answer tells nobody what others have sent.
    return request.prompt.cache_salt, image.digest
