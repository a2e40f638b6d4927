"""Each takes the target's emitter, the node, and the op's own arguments."""

from importlib.resources import files
from typing import Any

from torch.fx import Node

from aotpack.builder.graph import weight_of, width_of
from aotpack.builder.weights import Weight
from aotpack.targets.cpu.build.emitter import Emitter

KERNELS = (files(__package__) / "kernels.c").read_text()


def _call(c: Emitter, node: Node, kernel: str, **fields: Any) -> None:
    c.definitions.append(KERNELS)
    size = {"rows": c.rows(node), "width": width_of(node)}
    c.call("for_each_row", "VendorOp", kernel=kernel, **size, out=c.result(node), **fields)


def mm_encoder_attention(
    c: Emitter, node: Node, q: Node, k: Node, v: Node, cu_seqlens: Node, head_dim: int, scale: float
) -> None:
    bounds = c.tensor(cu_seqlens)
    c.require_no_fault(f"check_bounds({bounds}, {c.rows(node)})")
    views = {"x": c.view(q), "k": c.view(k), "v": c.view(v)}
    sizes = {"head_dim": head_dim, "group": width_of(q) // width_of(k)}
    _call(c, node, "vendor_attention", **views, **sizes, bounds=f"{bounds}.data", scale=scale)


def apply_rotary_emb(c: Emitter, node: Node, x: Node, table: Node, head_dim: int) -> None:
    sizes = {"head_dim": head_dim, "pairs": width_of(table) // 2}
    _call(c, node, "vendor_rotary", x=c.view(x), table=c.view(table), **sizes)


def patch_conv(c: Emitter, node: Node, x: Node, weight: Node, bias: Node | None) -> None:
    matrix = weight_of(weight)
    # The same rounded numbers that verification gives transformers, in a layout of our own.
    plain = c.constant(c.weights.floats(Weight(matrix.name, matrix.shape, matrix.values)))
    _call(
        c, node, "vendor_conv", x=c.view(x), inputs=width_of(x), weight=plain, bias=c.floats(bias)
    )


LOWERINGS = {op.__name__: op for op in (mm_encoder_attention, apply_rotary_emb, patch_conv)}
