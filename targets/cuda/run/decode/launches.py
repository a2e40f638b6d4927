"""How each kernel's work is divided among blocks and threads."""

from collections.abc import Mapping
from typing import NamedTuple

from aotpack.targets.cuda.run.decode.plan import Kernel

_LANES = 32
# As in linear.cu.
_TILE_TOKENS, _BLOCK_ROWS, _CHUNK = 8, 16, 64
_USUAL_CHUNKS, _MOST_CHUNKS, _MOST_WARPS = 4, 6, 16  # a warp's chunks must fit its registers
# As in attention.cu.
_SLICE, _ATTENTION_THREADS, _KEYS_IN_FLIGHT = 8, 256, 8
_MOST_GROUP, _MOST_GROUP_COLUMNS = 8, 1024  # for registers, and for shared memory
_MOST_SPLITS = 32
ATTENTION_BLOCKS = 256  # contexts are split until there are up to this many, to fill a large GPU


class Launch(NamedTuple):
    grid: tuple[int, int, int]
    constants: dict[str, float]  # beside the kernel's own

    @property
    def threads(self) -> int:
        return int(self.constants["THREADS"])


def launch_of(kernel: Kernel, requests: int, context: int) -> Launch:
    """No request's context is longer than `context`, which changes only the grid."""
    sizes = {name: int(value) for name, value in kernel["constants"].items()}
    match kernel["name"]:
        case "embedding":
            return Launch((requests, 1, 1), {"THREADS": 128})
        case "linear":
            return _linear(sizes, requests)
        case _:
            return _attention(sizes, requests, context)


def partials_bytes(attention: Kernel) -> int:
    """The most that the blocks of split contexts leave for each other."""
    head_dim = int(attention["constants"]["HEAD_DIM"])
    return ATTENTION_BLOCKS * _MOST_GROUP * (head_dim + 2) * 4


def _linear(sizes: Mapping[str, int], requests: int) -> Launch:
    chunks, rows = sizes["COLUMNS"] // _CHUNK, sizes["OUTPUTS"] * (1 + sizes["IS_GATED"])
    warps = min(_divide_up(chunks, _USUAL_CHUNKS), _MOST_WARPS)
    rounds = _divide_up(chunks, warps * _MOST_CHUNKS)
    constants: dict[str, float] = {
        "THREADS": warps * _LANES,
        "TILES": _divide_up(requests, _TILE_TOKENS),
        "DEPTH": _divide_up(chunks, warps * rounds),
    }
    return Launch((_divide_up(rows, _BLOCK_ROWS), 1, 1), constants)


def _attention(sizes: Mapping[str, int], requests: int, context: int) -> Launch:
    heads, head_dim = sizes["HEADS"], sizes["HEAD_DIM"]
    most = min(_MOST_GROUP, _MOST_GROUP_COLUMNS // head_dim)
    group = max(size for size in range(1, most + 1) if heads // sizes["KV_HEADS"] % size == 0)
    team = 1 << (head_dim // _SLICE - 1).bit_length()
    depth = _KEYS_IN_FLIGHT if group <= _MOST_GROUP // 2 else _KEYS_IN_FLIGHT // 2
    seen = min(context, sizes["WINDOW"] or context)
    rounds = _divide_up(seen, _ATTENTION_THREADS // team * depth)
    splits = max(1, min(rounds, _MOST_SPLITS, ATTENTION_BLOCKS // (heads // group * requests)))
    constants: dict[str, float] = {
        "THREADS": _ATTENTION_THREADS,
        "GROUP": group,
        "TEAM": team,
        "DEPTH": depth,
    }
    return Launch((heads // group, splits, requests), constants)


def _divide_up(count: int, size: int) -> int:
    return -(-count // size)
