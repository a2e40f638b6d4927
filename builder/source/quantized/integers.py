"""AWQ and GPTQ, whose own libraries want a GPU or a compiler."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from aotpack.builder.errors import UnsupportedModelError
from aotpack.builder.source.quantized.method import Layer, Levels, Method, Parts

_WORD_BITS = 32
# AWQ interleaves the eight outputs in a word. These are their places.
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]


def unpack(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` numbers of each row, from 0. A word's lowest bits come first."""
    from compressed_tensors.compressors import unpack_from_int32

    signed: Tensor = unpack_from_int32(words, bits, torch.Size((len(words), count)))
    return signed.short().add_(1 << (bits - 1))


def in_order(inputs: int, group_size: int | None) -> Tensor:
    """Each input's group. Without a size, a row is one group."""
    return torch.arange(inputs) // (group_size if group_size and group_size > 0 else inputs)


class _Packed(Method):
    def layer_of(self, key: str) -> Layer | None:
        stem = key.removesuffix("qweight")
        return Layer(f"{stem}weight", stem) if key.endswith(".qweight") else None


class Awq(_Packed):
    name = "awq"

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        layouts = dict.fromkeys(("version", "format", "checkpoint_format"), "gemm")
        for setting, usual in (layouts | {"bits": "4", "zero_point": "true"}).items():
            if settings.get(setting) is not None and str(settings[setting]).lower() != usual:
                raise self.refuse(setting, settings[setting])

    def layer_of(self, key: str) -> Layer | None:
        if key.endswith((".act.scales", ".gelu_impl.scales")):
            raise UnsupportedModelError(
                f"this awq checkpoint scales its activations ({key}), which is not supported. "
                "Build from the original model."
            )
        return super().layer_of(key)

    def levels(self, layer: Layer, parts: Parts) -> Levels:
        (groups, outputs), inputs = parts["scales"].shape, len(parts["qweight"])
        levels, zero_points = (
            unpack(parts[name], 4, outputs).unflatten(1, (-1, 8))[..., _AWQ_PLACES].flatten(1).T
            for name in ("qweight", "qzeros")
        )
        order = in_order(inputs, inputs // groups)
        return Levels(levels.contiguous(), zero_points, parts["scales"].T, order, 4)


class Gptq(_Packed):
    name = "gptq"

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        self._form = str(settings.get("checkpoint_format") or settings.get("format") or "gptq")
        if self._form.lower() not in ("gptq", "gptq_v2"):
            raise self.refuse("checkpoint_format", self._form)
        if settings.get("bits") not in (2, 4, 8):
            raise self.refuse("bits", settings.get("bits"))
        for setting in ("is_marlin_format", "adapter", "rotation"):
            if settings.get(setting):
                raise self.refuse(setting, settings[setting])

    def levels(self, layer: Layer, parts: Parts) -> Levels:
        words, zeros, outputs = parts["qweight"], parts["qzeros"], parts["scales"].shape[1]
        # By the shapes, since `dynamic` gives some layers other bits than the config's.
        bits = zeros.shape[1] * _WORD_BITS // outputs
        if bits not in (2, 4, 8):
            raise self.refuse("bits", bits)
        if self._form.lower() == "gptq":
            # The first form stores each zero point less one. GPTQModel subtracts from the whole
            # word, so that a zero point of 0 borrows from the next.
            zeros = zeros + sum(1 << shift for shift in range(0, _WORD_BITS, bits))
        inputs = len(words) * _WORD_BITS // bits
        order = parts.get("g_idx", in_order(inputs, self.settings.get("group_size")))
        levels, zero_points = unpack(words.T, bits, inputs), unpack(zeros, bits, outputs).T
        # A symmetric layer has every zero point in the middle, unless its form is misnamed.
        if any((zero_points == 2 ** (bits - 1) + off).all() for off in (-1, 1)) and bits > 2:
            raise ValueError(
                f"its zero points are one off for checkpoint_format {self._form!r}. The forms are "
                "gptq and gptq_v2."
            )
        return Levels(levels, zero_points, parts["scales"].T, order.long(), bits)
