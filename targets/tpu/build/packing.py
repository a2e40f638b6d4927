"""Lays out the weights, as the arrays that the programs take."""

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from aotpack.builder.lowering.weight_file import Read, Slot, WeightFile, nibbles
from aotpack.builder.quantization.formats import FLOAT_FORMATS, GROUP, per_input
from aotpack.builder.weights import Matrix, Weight
from aotpack.targets.tpu.build.sharding import PADDING, Share, split_evenly
from aotpack.targets.tpu.run.arrays import weight_spec
from aotpack.targets.tpu.run.index import UINT4, StoredArray

ALIGNMENT = 128  # enough for PJRT's CPU client to use the mapped file in place


class Packed(NamedTuple):
    """A matrix: floats of [outputs, inputs], or levels of [groups, group, outputs] with scales of
    [groups, outputs]. Only in that order does libtpu fuse the scaling into the product, and not
    write the scaled matrix to memory. Stacked experts have one more axis in front."""

    values: Any
    scales: Any | None


class PackedInt4(NamedTuple):
    """As `Packed`, with uint4 levels, and a zero point for each scale."""

    values: Any
    scales: Any
    zero_points: Any


PackedMatrix = Packed | PackedInt4


class ShardedWeights(WeightFile):
    """Numbers each array as it is asked for."""

    def __init__(self) -> None:
        super().__init__(alignment=ALIGNMENT)
        self.arrays: list[StoredArray] = []
        self._numbers: dict[Slot, int] = {}

    def floats(self, weight: Weight, share: Share | None = None) -> int:
        order = None if share is None else share.ravel()
        shape = weight.shape if order is None else (len(order), *weight.shape[1:])
        slot = Slot(weight.name, torch.float32, shape)
        key, split = (weight, _key(share)), share is not None
        return self._add(key, [slot], lambda: [_take(weight.values(), 0, order)], split)[0]

    def matrix(
        self,
        matrix: Matrix,
        outputs: Share | None = None,
        inputs: Share | None = None,
        experts: int | None = None,
    ) -> PackedMatrix:
        """The numbers of its arrays. A shard keeps its `outputs`, or its `inputs`."""
        key = (matrix, _key(outputs), _key(inputs), experts)
        shards = max((len(share) for share in (outputs, inputs) if share is not None), default=1)
        height = matrix.shape[0] // (experts or 1) if outputs is None else outputs.shape[1]
        width = matrix.shape[1] if inputs is None else inputs.shape[1]
        quantized, is_int4 = matrix.format not in FLOAT_FORMATS, matrix.format == "int4"

        def slot(name: str, dtype: torch.dtype, *shape: int) -> Slot:
            first, *rest = (experts, *shape) if experts else shape
            return Slot(name, dtype, (shards * first, *rest))

        if quantized:
            runs = _scale_runs(split_evenly(width, 1) if inputs is None else inputs)
            groups, group = runs.shape[1:]
            inputs, group_of_run = runs.reshape(len(runs), -1), runs.max(axis=2) // GROUP
            bytes_across = -(-height // 2) if is_int4 else height
            slots = [
                slot(matrix.name, torch.int8, groups, group, bytes_across),
                slot(f"scales of {matrix.name}", torch.bfloat16, groups, height),
            ]
            if is_int4:
                slots.append(slot(f"zero points of {matrix.name}", torch.int8, groups, height))
        else:
            slots = [slot(matrix.name, FLOAT_FORMATS[matrix.format], height, width)]

        def in_order(whole: Tensor, columns: Share | None) -> Iterator[Tensor]:
            for shard in range(shards):
                for part in whole.chunk(experts or 1):
                    part = _take(_take(part, 0, _of(outputs, shard)), 1, _of(columns, shard))
                    yield part.T if quantized else part

        def read() -> Iterator[Tensor]:
            values, scales, zero_points = matrix.encoded()
            if zero_points is None:
                yield from in_order(values, inputs)
            else:
                # Padding is zeros, so the zero points are taken off before it, and put back after.
                zero_points = zero_points.to(torch.int8)
                signed = in_order(values - per_input(zero_points, values.shape[1], GROUP), inputs)
                for levels, zeros in zip(signed, in_order(zero_points, group_of_run), strict=True):
                    yield nibbles(levels + zeros.repeat_interleave(group, dim=0))
            for per_group in (scales, zero_points):
                if per_group is not None:
                    yield from in_order(per_group, group_of_run)

        values, *rest = self._add(key, slots, read, split=shards > 1)
        if is_int4:
            self.arrays[values] |= {"dtype": UINT4, "shape": [*slots[0].shape[:-1], height]}
            return PackedInt4(values, *rest)
        return Packed(values, rest[0] if rest else None)

    def bytes_per_shard(self, shards: int) -> int:
        return sum(weight_spec(array).bytes_per_shard(shards) for array in self.arrays)

    def _add(self, key: Hashable, slots: list[Slot], read: Read, split: bool) -> list[int]:
        placed = self.add(key, slots, read)
        for slot in placed:
            if slot not in self._numbers:
                self._numbers[slot] = len(self.arrays)
                array: Any = {"name": slot.name, **slot.to_json(), "split": split}
                self.arrays.append(array)
        return [self._numbers[slot] for slot in placed]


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
