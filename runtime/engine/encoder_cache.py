"""Caches the vision tower's outputs, and knows which are awaited. Sizes are in tokens."""

from collections import OrderedDict
from dataclasses import dataclass, field

from aotpack.runtime.engine.request import PlacedImage, Request
from aotpack.runtime.targets import Array

_Key = tuple[str, bytes]


@dataclass(eq=False)
class Entry:
    key: _Key
    size: int
    holders: set[tuple[Request, PlacedImage]] = field(default_factory=set)
    features: Array | None = None  # until the tower has run

    def first_holder(self) -> tuple[Request, PlacedImage]:
        return min(self.holders, key=_urgency)


class EncoderCache:
    """An image is kept whole, so one alone may exceed the capacity."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.entries: OrderedDict[_Key, Entry] = OrderedDict()  # in LRU order
        self.awaited: set[Entry] = set()
        self._blocked = False

    def begin_step(self) -> None:
        self._blocked = False

    def entry(self, request: Request, image: PlacedImage) -> Entry:
        return self.entries[_key(request, image)]

    def reserve(self, request: Request, start: int, end: int) -> int:
        """Holds the images that these positions reach. Returns how far the chunk may go.

        A chunk waits for all of them, since many small steps would be slower than one.
        """
        is_ready = True
        for image in request.prompt.images_within(start, end):
            key, size = _key(request, image), image.end - image.start
            if key not in self.entries:
                # Once an image must wait, later ones must not take the room that it waits for.
                self._blocked = self._blocked or not self._make_room(size)
                if self._blocked:
                    end = max(start, image.start)
                    break
                self.entries[key] = Entry(key, size)
                self.awaited.add(self.entries[key])
            self.entries[key].holders.add((request, image))
            is_ready &= self.entries[key] not in self.awaited
        return end if is_ready else start

    def is_encoding_for(self, request: Request) -> bool:
        """Whether one of its images is awaited already."""
        images = request.prompt.images if self.awaited else ()
        return any(self.entries.get(_key(request, image)) in self.awaited for image in images)

    def most_urgent(self) -> Entry:
        return min(self.awaited, key=lambda entry: _urgency(entry.first_holder()))

    def fill(self, entry: Entry, features: Array) -> None:
        entry.features = features
        self.awaited.remove(entry)

    def release(self, request: Request, computed: int) -> None:
        """Releases the request's images that end by that position."""
        for image in request.prompt.images:
            entry = self.entries.get(_key(request, image))
            if entry and image.end <= computed and (request, image) in entry.holders:
                entry.holders.remove((request, image))
                self.entries.move_to_end(entry.key)
                if not entry.holders and entry in self.awaited:
                    self.awaited.remove(self.entries.pop(entry.key))

    def _make_room(self, size: int) -> bool:
        held = sum(entry.size for entry in self.entries.values() if entry.holders)
        if held and held + size > self.capacity:
            return False
        excess = sum(entry.size for entry in self.entries.values()) + size - self.capacity
        for key, entry in list(self.entries.items()):
            if excess > 0 and not entry.holders:
                excess -= self.entries.pop(key).size
        return True


def _key(request: Request, image: PlacedImage) -> _Key:
    # With the salt, so that the time of an answer tells nobody what others have sent.
    return request.prompt.cache_salt, image.digest


def _urgency(holder: tuple[Request, PlacedImage]) -> tuple[int, ...]:
    request, image = holder
    return *request.sort_key, image.start
