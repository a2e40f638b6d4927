"""Lets a substitute reach the graph's inputs, which the model's `forward` would not pass down."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from torch import Tensor, nn


@dataclass(frozen=True)
class Routing:
    """What a router that takes the top of a softmax gave."""

    logits: Tensor
    shares: Tensor
    ids: Tensor
    normalize: bool

    def is_unchanged(self, ids: Tensor, shares: Tensor) -> bool:
        return ids is self.ids and shares is self.shares and not (ids._version or shares._version)


@dataclass
class StepInputs:
    tensors: Mapping[str, Tensor]
    recurrent_layers: int = 0  # so far
    plain_routing: Routing | None = None  # the latest
    rotary_tables: dict[nn.Module, dict[str | None, Tensor]] = field(default_factory=dict)


_current: ContextVar[StepInputs] = ContextVar("step_inputs")


def current() -> StepInputs:
    return _current.get()


@contextmanager
def tracing(tensors: Mapping[str, Tensor]) -> Iterator[None]:
    token = _current.set(StepInputs(tensors))
    try:
        yield
    finally:
        _current.reset(token)
