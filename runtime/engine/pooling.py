"""A request for one vector that sums up a prompt: an embedding, or a classifier's scores."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from aotpack.runtime.engine.request import Listener, Prompt, Request
from aotpack.runtime.errors import EngineError
from aotpack.runtime.package.manifest import PoolingSpec
from aotpack.runtime.targets import Array

Program = Callable[[dict[str, Array]], list[Array]]


class Pooling(Request):
    """Its listener gets (this, vector), once `finish_poolings` has seen it."""

    def __init__(
        self,
        prompt: Prompt,
        listener: Listener,
        method: str,
        use_activation: bool = True,
        dimensions: int | None = None,
    ) -> None:
        super().__init__(prompt, listener)
        self.use_activation = use_activation
        self.dimensions = dimensions
        self.vector: Array | None = None
        self._method = method
        if method != "last":
            self.first_wanted = prompt.pooled_from

    def wanted(self, end: int) -> range:
        rows = super().wanted(end)
        return rows[:1] if self._method == "cls" else rows

    def consume(self, rows: Array) -> None:
        first, length = self.first_wanted, len(self.token_ids)
        self.first_wanted += len(rows)
        if self._method == "weighted_mean":
            rows *= np.arange(first + 1, self.first_wanted + 1, dtype=np.float32)[:, None]
        combine = np.maximum if self._method == "max" else np.add
        if self.vector is not None:  # one chain in token order, wherever the chunks end
            rows[0] = combine(self.vector, rows[0])
        self.vector = combine.reduce(rows)
        self.finished = self._method == "cls" or self.first_wanted == length
        if self.finished and self._method in _DIVISORS:
            self.vector /= _DIVISORS[self._method](self.prompt.pooled_from, length)

    def report(self) -> None:
        if self.finished:
            self.listener((self, self.vector))


def finish_poolings(
    ended: Sequence[Request], spec: PoolingSpec, head: Program | None
) -> dict[Request, Exception]:
    """Takes pooled vectors through the head and the activation. Returns the failures."""
    if not (requests := [request for request in ended if isinstance(request, Pooling)]):
        return {}
    raw = np.array([request.vector for request in requests])
    finite = np.isfinite(raw).all(axis=1)
    if head:
        (raw,) = head({"pooled": raw})
        finite &= np.isfinite(raw).all(axis=1)
    activate = _ACTIVATIONS[spec["activation"]]
    activated = activate(raw)
    for row, request in enumerate(requests):
        if request.dimensions:  # OpenAI and vLLM cut and then normalize
            cut = raw[row : row + 1, : request.dimensions]
            request.vector = (activate(cut) if request.use_activation else cut)[0]
        else:  # sentence-transformers normalizes and then cuts
            whole = activated[row] if request.use_activation else raw[row]
            request.vector = whole[: spec.get("truncate_dim")]
    message = "the model's output for this input is not finite (NaN or infinity)"
    return {requests[row]: EngineError(message) for row in np.flatnonzero(~finite)}


def normalized(vectors: Array) -> Array:
    unit: Array = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    return unit


def _softmax(logits: Array) -> Array:
    weights: Array = np.exp(logits - logits.max(axis=1, keepdims=True))
    weights /= weights.sum(axis=1, keepdims=True)
    return weights


# From where the pooled positions start and end. A position's weight counts the prompt before it.
_DIVISORS: dict[str, Callable[[int, int], float]] = {
    "mean": lambda start, end: end - start,
    "mean_sqrt_length": lambda start, end: math.sqrt(end - start),
    "weighted_mean": lambda start, end: (end - start) * (start + end + 1) / 2,
}
_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "none": lambda raw: raw,
    "normalize": normalized,
    "sigmoid": lambda logits: 1 / (1 + np.exp(-logits)),
    "softmax": _softmax,
}
