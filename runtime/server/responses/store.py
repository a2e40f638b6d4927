"""The responses that a server remembers. They are only bytes, so they outlive any package."""

import threading
from collections import Counter, OrderedDict
from dataclasses import dataclass

MAX_RESPONSES = 10_000
STORED_BODIES = 4  # the store holds this many times --max-body-size
_ITEM_OVERHEAD = 160  # about what Python takes to hold an item and to count its uses
_POINTER = 8


@dataclass(frozen=True)
class StoredResponse:
    """All in JSON. The turns of one conversation share the items that they have in common."""

    body: bytes
    conversation: tuple[bytes, ...]  # every item so far, with this response's output
    output: dict[str, bytes]  # by the item's id

    @property
    def own_bytes(self) -> int:
        return len(self.body) + _POINTER * len(self.conversation)


class ResponseStore:
    """Forgets those that were used longest ago. Any thread may call it."""

    def __init__(self, max_bytes: int, max_responses: int = MAX_RESPONSES) -> None:
        self.used_bytes = 0
        self._max_bytes, self._max_responses = max_bytes, max_responses
        self._responses: OrderedDict[str, StoredResponse] = OrderedDict()
        self._output: dict[str, bytes] = {}
        self._uses = Counter[int]()  # of each item, by its identity
        self._lock = threading.RLock()

    def add(self, response_id: str, response: StoredResponse) -> bool:
        """Returns whether it fits. One that cannot pushes no other out."""
        if response.own_bytes + sum(map(_size, response.conversation)) > self._max_bytes:
            return False
        with self._lock:
            self._responses[response_id] = response
            self._output |= response.output
            self.used_bytes += response.own_bytes
            for item in response.conversation:
                self.used_bytes += 0 if self._uses[id(item)] else _size(item)
                self._uses[id(item)] += 1
            while self.used_bytes > self._max_bytes or len(self._responses) > self._max_responses:
                self.remove(next(iter(self._responses)))
        return True

    def get(self, response_id: str) -> StoredResponse | None:
        with self._lock:
            if response_id in self._responses:
                self._responses.move_to_end(response_id)
            return self._responses.get(response_id)

    def output_item(self, item_id: str) -> bytes | None:
        return self._output.get(item_id)

    def remove(self, response_id: str) -> bool:
        """Returns whether it was there."""
        with self._lock:
            if not (response := self._responses.pop(response_id, None)):
                return False
            for item_id in response.output:
                del self._output[item_id]
            self.used_bytes -= response.own_bytes
            for item in response.conversation:
                self._uses[id(item)] -= 1
                if not self._uses[id(item)]:
                    del self._uses[id(item)]
                    self.used_bytes -= _size(item)
            return True


def _size(item: bytes) -> int:
    return len(item) + _ITEM_OVERHEAD
