"""A request's whole conversation: the stored items that it names, and its own."""

from collections.abc import Iterator

from pydantic import TypeAdapter

from aotpack.runtime.server.errors import HttpError
from aotpack.runtime.server.json_limits import parse_json
from aotpack.runtime.server.openai.protocol import MAX_MESSAGES
from aotpack.runtime.server.responses.protocol import (
    Item,
    ItemReference,
    MessageItem,
    ResponsesRequest,
)
from aotpack.runtime.server.responses.store import ResponseStore

_ITEM = TypeAdapter[Item](Item)
_PREVIOUS = "previous_response_id"


class Conversation:
    def __init__(self, request: ResponsesRequest, store: ResponseStore) -> None:
        """Only looks up what is stored, so that its size is known before it is parsed."""
        self._entries: list[tuple[Item | bytes, str]] = []  # each with its origin
        if (previous_id := request.previous_response_id) is not None:
            if not (previous := store.get(previous_id)):
                raise not_stored("response", previous_id, _PREVIOUS, "previous_response_not_found")
            for index, stored in enumerate(previous.conversation):
                self._entries.append((stored, f"{_PREVIOUS}[{index}]"))
        if isinstance(request.input, str):
            self._entries.append((MessageItem(role="user", content=request.input), "input"))
        else:
            for index, item in enumerate(request.input):
                origin = f"input[{index}]"
                self._entries.append((_resolved(item, store, origin), origin))
        if len(self._entries) > MAX_MESSAGES:
            message = f"with {_PREVIOUS}, the conversation has over {MAX_MESSAGES} items"
            raise HttpError(400, message, _PREVIOUS)
        self._recalled = [entry for entry, _ in self._entries if isinstance(entry, bytes)]
        self.recalled_bytes = sum(map(len, self._recalled))

    def items(self) -> Iterator[tuple[Item, str]]:
        # Parsed as one, so that the limit on a body's values holds for them together.
        recalled = iter(parse_json(b"[%b]" % b",".join(self._recalled), _PREVIOUS))
        for entry, origin in self._entries:
            is_recalled = isinstance(entry, bytes)
            yield _ITEM.validate_python(next(recalled) if is_recalled else entry), origin

    def encoded(self) -> list[bytes]:
        return [
            entry if isinstance(entry, bytes) else entry.model_dump_json().encode()
            for entry, _ in self._entries
        ]


def not_stored(
    kind: str, given_id: str, field: str | None = None, code: str | None = None
) -> HttpError:
    reasons = "was made with store false, was deleted, or has been forgotten"
    return HttpError(404, f"the {kind} {given_id[:100]!r} is not stored: it {reasons}", field, code)


def _resolved(item: Item, store: ResponseStore, origin: str) -> Item | bytes:
    if not isinstance(item, ItemReference):
        return item
    if (stored := store.output_item(item.id)) is None:
        raise not_stored("item", item.id, f"{origin}.id")
    return stored
