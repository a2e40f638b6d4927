"""Lays out the weights, as the arrays that the programs take."""

import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from aotpack.builder.progress import Progress
from aotpack.builder.quantization.formats import GROUP
from aotpack.builder.weights import Matrix, Weight
from aotpack.targets.tpu.build.sharding import PADDING, Share, deal
from aotpack.targets.tpu.run.index import StoredArray

ALIGNMENT = 128  # enough for PJRT's CPU client to use the mapped file in place
DTYPES = {"f32": "float32", "bf16": "bfloat16", "int8": "int8"}
ITEM_BYTES = {"float32": 4, "bfloat16": 2, "int8": 1}


class Packed(NamedTuple):
    """A matrix: floats of [outputs, inputs], or levels of [groups, group, outputs] with scales of
    [groups, outputs]. Only in that order does libtpu fuse the scaling into the product, and not
    write the scaled matrix to memory. Stacked experts have one more axis in front."""

    values: Any
    scales: Any | None


class WeightFile:
    """Numbers each array as it is asked for, and reads none until it is written."""

    def __init__(self) -> None:
        self.size = 0
        self.arrays: list[StoredArray] = []
        self._numbers: dict[Hashable, Any] = {}
        self._contents: list[Callable[[], Iterator[Tensor]]] = []

    def floats(self, weight: Weight, share: Share | None = None) -> int:
        key = (weight, _key(share))
        if key not in self._numbers:
            shape = weight.shape if share is None else (share.size,)
            self._numbers[key] = self._add(weight.name, "float32", shape, split=share is not None)
            order = None if share is None else share.ravel()
            self._contents.append(lambda: iter([_take(weight.values(), 0, order)]))
        return int(self._numbers[key])

    def matrix(
        self,
        matrix: Matrix,
        outputs: Share | None = None,
        inputs: Share | None = None,
        experts: int | None = None,
    ) -> Packed:
        """The numbers of its arrays. A shard keeps its `outputs`, or its `inputs`."""
        key = (matrix, _key(outputs), _key(inputs), experts)
        if key not in self._numbers:
            self._numbers[key] = self._add_matrix(matrix, outputs, inputs, experts)
        packed: Packed = self._numbers[key]
        return packed

    def bytes_per_shard(self, shards: int) -> int:
        return sum(_bytes(array) // (shards if array["split"] else 1) for array in self.arrays)

    def chunks(self, progress: Progress) -> Iterator[bytes | memoryview]:
        tensors = (tensor for content in self._contents for tensor in content())
        for array in self.arrays:
            remaining = size = _bytes(array)
            while remaining > 0:
                chunk = next(tensors).contiguous().view(-1).view(torch.uint8).numpy()
                remaining -= len(chunk)
                yield chunk.data
            assert remaining == 0, array["name"]
            yield bytes(-size % ALIGNMENT)
            progress.advance(size + -size % ALIGNMENT)

    def _add_matrix(
        self, matrix: Matrix, outputs: Share | None, inputs: Share | None, experts: int | None
    ) -> Packed:
        shards = max((len(share) for share in (outputs, inputs) if share is not None), default=1)
        height = matrix.shape[0] // (experts or 1) if outputs is None else outputs.shape[1]
        width = matrix.shape[1] if inputs is None else inputs.shape[1]
        quantized = matrix.format == "int8"

        def add(name: str, dtype: str, *shape: int) -> int:
            first, *rest = (experts, *shape) if experts else shape
            return self._add(name, dtype, (shards * first, *rest), split=shards > 1)

        if quantized:
            runs = _scale_runs(deal(width, 1) if inputs is None else inputs)
            groups, group = runs.shape[1:]
            inputs = runs.reshape(len(runs), -1)
            numbers = Packed(
                add(matrix.name, "int8", groups, group, height),
                add(f"scales of {matrix.name}", "bfloat16", groups, height),
            )
        else:
            numbers = Packed(add(matrix.name, DTYPES[matrix.format], height, width), None)

        def in_order(whole: Tensor, columns: Share | None) -> Iterator[Tensor]:
            for shard in range(shards):
                for part in whole.chunk(experts or 1):
                    part = _take(_take(part, 0, _of(outputs, shard)), 1, _of(columns, shard))
                    yield part.T if quantized else part

        def content() -> Iterator[Tensor]:
            values, scales, _ = matrix.encoded()
            yield from in_order(values, inputs)
            if scales is not None:
                yield from in_order(scales, runs.max(axis=2) // GROUP)

        self._contents.append(content)
        return numbers

    def _add(self, name: str, dtype: str, shape: tuple[int, ...], split: bool) -> int:
        array = StoredArray(name=name, dtype=dtype, shape=[*shape], offset=self.size, split=split)
        self.arrays.append(array)
        self.size += _bytes(array) + -_bytes(array) % ALIGNMENT
        return len(self.arrays) - 1


def _scale_runs(inputs: Share) -> Share:
    """[shards, groups, group]: the longest runs of a shard's inputs that share a scale. They are
    shorter than the quantizer's groups where a shard's heads begin inside one."""
    group = GROUP
    while True:
        padded = np.pad(inputs, ((0, 0), (0, -inputs.shape[1] % group)), constant_values=PADDING)
        runs = padded.reshape(len(inputs), -1, group)
        if ((runs == PADDING) | (runs // GROUP == runs.max(axis=2, keepdims=True) // GROUP)).all():
            return runs
        group //= 2


def _of(share: Share | None, shard: int) -> Share | None:
    """A share of one row is every shard's."""
    return None if share is None else share[shard % len(share)]


def _take(tensor: Tensor, axis: int, order: Share | None) -> Tensor:
    if order is None or np.array_equal(order, np.arange(tensor.shape[axis])):
        return tensor
    indices = torch.from_numpy(order)
    taken = tensor.index_select(axis, indices.clamp_min(0))
    return taken.index_fill_(axis, (indices == PADDING).nonzero()[:, 0], 0)


def _key(share: Share | None) -> bytes | None:
    return None if share is None else share.tobytes()


def _bytes(array: StoredArray) -> int:
    return math.prod(array["shape"]) * ITEM_BYTES[array["dtype"]]
