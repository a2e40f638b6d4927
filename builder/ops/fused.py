"""The ops that targets' own rules make. No plugin lowers one, but one may be an operand."""

from typing import Any

from torch import Tensor
from torch.nn import functional

from aotpack.builder.ops import activations, attention, norms
from aotpack.builder.ops.declaration import internal_op


@internal_op()
def result(x: list[Tensor], index: int) -> Tensor:
    """One result of an op that has several."""
    return x[index]


@internal_op()
def linear_with_epilogue(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    gated: bool,
    residual: Tensor | None,
) -> Tensor:
    y = functional.linear(x, weight, bias)
    if activation:
        y = (activations.gated_activation if gated else activations.activation)(y, activation)
    return y if residual is None else y + residual


@internal_op()
def linear_with_norm(x: Tensor, norm: dict[str, Any], **linear: Any) -> list[Tensor]:
    """The layer's result, and its normalized input. `norm` has that op's arguments but for x."""
    normed = _normalize(x, norm)
    return [linear_with_epilogue(normed, **linear), normed]


@internal_op()
def add_with_norm(x: Tensor, other: Tensor, norm: dict[str, Any]) -> list[Tensor]:
    return [x + other, _normalize(x + other, norm)]


@internal_op()
def rms_norm_with_rotary(x: Tensor, weight: Tensor, epsilon: float, table: Tensor) -> Any:
    return attention.apply_rotary_emb(norms.rms_norm(x, weight, epsilon), table, len(weight))


def _declare_with_rotary(name: str) -> None:
    """`{name}_with_rotary` is that attention, which rotates its queries and keys itself."""

    def attend(q: Tensor, k: Tensor, rotary_table: Tensor, **rest: Any) -> Any:
        q, k = (attention.apply_rotary_emb(x, rotary_table, rest["head_dim"]) for x in (q, k))
        return getattr(attention, name)(q, k, **rest)

    attend.__name__ = f"{name}_with_rotary"
    internal_op(rows_from="q")(attend)


for _name in attention.ATTENTIONS:
    _declare_with_rotary(_name)


@internal_op()
def resize_heads(x: Tensor, head_dim: int, wanted: int, zeros: bool) -> Tensor:
    """Pads each head, or cuts it short. Without `zeros`, any finite values may pad it."""
    return functional.pad(x.reshape(len(x), -1, head_dim), (0, wanted - head_dim)).flatten(1)


def _normalize(x: Tensor, norm: dict[str, Any]) -> Any:
    """Of the two, only a layer norm has the argument `bias`."""
    return (norms.layer_norm if "bias" in norm else norms.rms_norm)(x, **norm)
