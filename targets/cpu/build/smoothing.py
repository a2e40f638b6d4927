"""Smooths outlier columns of queries and keys, before attention quantizes them.

A head has one scale, so one outlier column, as a bias or a norm's weight can make, would leave the
others few levels. A factor on a key's column, with its inverse on the query's, changes no score.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.fx import Node

from aotpack.builder.graph import arguments_of, op_name, weight_of, width_of
from aotpack.builder.weights import Weight

_LARGEST_EXPONENT = 6

Magnitudes = Callable[[], Tensor]  # a guess for each column, made once the weights can be read


def smoothing_factors(q: Node, k: Node, head_dim: int, rotary_table: Node | None) -> Weight | None:
    """[2, KV heads * head_dim]: the queries' factors, then the keys'. They are powers of two."""
    of_q, of_k = (_rotated(_magnitudes(x), head_dim, rotary_table) for x in (q, k))
    if not of_q and not of_k:
        return None
    kv_heads = width_of(k) // head_dim

    def by_kv_head(magnitudes: Magnitudes | None) -> Tensor:
        if not magnitudes:
            return torch.ones(kv_heads * head_dim)
        return magnitudes().view(kv_heads, -1, head_dim).amax(dim=1).flatten().clamp_min(1e-9)

    def read() -> Tensor:
        ratios = by_kv_head(of_k) / by_kv_head(of_q)
        exponents = (ratios.log2() / 2).round().clamp(-_LARGEST_EXPONENT, _LARGEST_EXPONENT)
        return torch.stack([2**exponents, 2**-exponents])

    return Weight(f"smoothing({q.name}, {k.name})", (2, kv_heads * head_dim), read)


def _magnitudes(node: Node) -> Magnitudes | None:
    """None where nothing tells the columns apart."""
    arguments = arguments_of(node)
    match op_name(node):
        case "result" if arguments["index"] == 0:
            return _magnitudes(arguments["x"])
        case "linear" | "linear_with_epilogue" | "linear_with_norm" if bias := arguments["bias"]:
            return lambda: weight_of(bias).values().abs().clamp_min(1)
        case "rms_norm" | "layer_norm":
            weight: Weight = weight_of(arguments["weight"])
            return lambda: weight.values().abs().repeat(width_of(node) // weight.shape[0])
        case "columns" if whole := _magnitudes(arguments["x"]):
            return lambda: whole()[arguments["start"] : arguments["end"]]
        case "take_columns" if source := _magnitudes(arguments["x"]):
            return lambda: source()[list(arguments["sources"])]
        case "apply_rotary_emb":
            return _rotated(_magnitudes(arguments["x"]), arguments["head_dim"], arguments["table"])
    return None


def _rotated(magnitudes: Magnitudes | None, head_dim: int, table: Node | None) -> Magnitudes | None:
    """Rotation moves a value between the two columns of its pair."""
    if not magnitudes or not table:
        return magnitudes
    pairs = width_of(table) // 2

    def read() -> Tensor:
        heads = magnitudes().view(-1, head_dim)
        larger = heads[:, :pairs].maximum(heads[:, pairs : 2 * pairs])
        return torch.cat([larger, larger, heads[:, 2 * pairs :]], dim=1).flatten()

    return read
