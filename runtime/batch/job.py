"""What a kind of batch tells the runner: its inputs, and how one becomes a line of results."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, Generic, NamedTuple, TypeVar

from aotpack.runtime.batch.client import Client
from aotpack.runtime.server.handler import Json

Value = TypeVar("Value")


class Input(NamedTuple, Generic[Value]):
    identity: bytes  # the same in every run, unless the input has changed
    value: Value
    size: int = 0  # of what it holds in memory


class Result(NamedTuple):
    fields: Json  # of its line. `error` must be among them, and null unless it failed.
    failure: str | None = None  # for a person, with the input's name


class Job(ABC, Generic[Value]):
    settings: Any = None  # whatever else decides the results, as JSON

    @abstractmethod
    def inputs(self) -> Iterator[Input[Value]]:
        """It is called twice: to find what is left, and to do that."""

    async def check(self, client: Client) -> None:
        """Raises what would fail every input, before any is recorded."""

    @abstractmethod
    async def result(self, client: Client, value: Value, result_id: str) -> Result:
        """A fault of the input is a result too."""
