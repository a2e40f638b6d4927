"""Draws tokens on the GPU, so that logits stay there."""

from collections.abc import Sequence
from ctypes import c_int, c_void_p
from pathlib import Path

import numpy as np

from aotpack.runtime.targets import Array, Draw
from aotpack.targets.cuda.run.driver import Call, Driver

_THREADS = 1024
_DRAW = np.dtype(  # as in sampler.cu
    [
        ("seed", np.uint64),
        ("top_p", np.float64),
        ("position", np.int32),
        ("row", np.int32),
        ("top_k", np.int32),
        ("inverse_temperature", np.float32),
        ("min_p", np.float32),
        ("token", np.int32),
    ]
)


class Sampler:
    """The kernel reads its draws from pinned memory and writes its tokens there, with no copy."""

    def __init__(self, driver: Driver, most_draws: int) -> None:
        self._driver = driver
        self._kernel = driver.load_kernel(Path(__file__).with_suffix(".cu"), "sample_tokens", {})
        self._draws = np.frombuffer(driver.allocate_pinned(most_draws * _DRAW.itemsize), _DRAW)

    def start(self, logits: int, vocab_size: int, draws: Sequence[Draw]) -> Array:
        """`logits` is the address of rows of float32. The result has the tokens once the stream
        has been waited for, and until the next call."""
        used = self._draws[: len(draws)]
        if draws:
            used[:] = [_fields(draw, vocab_size) for draw in draws]
            arguments = c_void_p(logits), c_int(vocab_size), c_void_p(used.ctypes.data)
            self._driver.launch(Call(self._kernel, (len(draws), 1, 1), _THREADS, arguments))
        return used["token"]


def _fields(draw: Draw, vocab_size: int) -> tuple[float, ...]:
    top_k = draw.top_k if draw.top_k < vocab_size else 0
    inverse_temperature = 1 / draw.temperature if draw.temperature else 0
    return draw.seed, draw.top_p, draw.position, draw.row, top_k, inverse_temperature, draw.min_p, 0
