"""A layer of the paged cache: its shape, and the write to it.

It is [blocks, block size, slots, width], where a head's key and value are neighbouring slots. One
that is stored by head is [blocks, KV heads, block size, 2, width].
"""

import jax.numpy as jnp
from jax import Array, lax

from aotpack.builder.lowering.weight_file import round_up
from aotpack.targets.tpu.build.matrices import LANES

NOWHERE = 2**31 - 1  # a write there is dropped, whereas -1 would be the last block


def padded_heads(kv_heads: int, head_dim: int, by_head: bool = False) -> tuple[int, int]:
    """The nearest that the kernel takes: 1, 2, 4 or a multiple of 8 in a page, of whole lanes."""
    heads = next((count for count in (1, 2, 4) if count >= kv_heads), round_up(kv_heads, 8))
    return kv_heads if by_head else heads, round_up(head_dim, LANES)


def is_by_head(pages: Array) -> bool:
    return pages.ndim == 5


def block_shape(pages: Array) -> tuple[int, int]:
    """A block's tokens and KV heads."""
    _, first, second, *_ = pages.shape
    return (second, first) if is_by_head(pages) else (first, second // 2)


def write(pages: Array, k: Array, v: Array, starts: Array, lengths: Array, table: Array) -> Array:
    """`k` and `v` are [rows, KV heads, width]. `pages` may hold the bits of their type."""
    rows, (block_size, kv_heads) = jnp.arange(len(k)), block_shape(pages)
    pairs = lax.bitcast_convert_type(jnp.stack([k, v], axis=2), pages.dtype)
    request = (rows[:, None] >= starts[1:-1]).sum(axis=1)
    at = lengths[request] - starts[request + 1] + rows
    block = jnp.where(rows < starts[-1], table[request, at // block_size], NOWHERE)
    if is_by_head(pages):
        places = block[:, None], jnp.arange(kv_heads), at[:, None] % block_size
        return pages.at[places].set(pairs, mode="drop")
    return pages.at[block, at % block_size].set(pairs.reshape(-1, *pages.shape[2:]), mode="drop")
