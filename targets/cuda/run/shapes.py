"""The few shapes that a decoder's steps are padded to, since a CUDA graph replays only one."""

from collections.abc import Mapping
from typing import NamedTuple

MAX_FLASH_HEAD_DIM = 256  # wider heads get a slower kernel, which has no sinks
MOST_PROMPT_TOKENS = 512  # a longer step keeps the GPU busy while its kernels are launched
PROMPT_CONTEXT = 4096  # and so does a longer context
_TEXT_SIZES = ("tokens", "requests", "outputs", "bounds")
_BATCH_MULTIPLE = 8
_FEWEST_TOKENS, _TOKEN_MULTIPLE = 8, 64


class Pages(NamedTuple):
    block_size: int
    spare_block: int  # what padding writes to
    # The most requests, or outputs, of a step with prompts that is padded. With 0, none is.
    most_prompt_rows: int = 0


class Shape(NamedTuple):
    tokens: int
    requests: int
    outputs: int
    blocks: int  # in a row of a block table
    # A graph keeps attention's bounds as it was captured with them, so they hold for any step of
    # this shape: no request brings more than `most_new`, and the longest is at least `at_least`.
    most_new: int
    at_least: int

    @property
    def sizes(self) -> dict[str, int]:
        return {"tokens": self.tokens, "requests": self.requests, "outputs": self.outputs}


def padded_shape(sizes: Mapping[str, int], longest: int, pages: Pages) -> Shape | None:
    """None for a step that runs as it is, such as one with an image."""
    tokens, requests = sizes["tokens"], sizes["requests"]
    outputs = sizes.get("outputs", requests)
    if any(count > 1 for size, count in sizes.items() if size not in _TEXT_SIZES):
        return None
    if tokens == requests == outputs:
        batch, blocks = padded_batch(requests), _power_of_two(-(-longest // pages.block_size))
        return Shape(batch, batch, batch, blocks, 1, blocks // 2 * pages.block_size + 1)
    rows = max(requests, outputs)
    if rows > pages.most_prompt_rows or tokens > MOST_PROMPT_TOKENS or longest > PROMPT_CONTEXT:
        return None
    batch, tokens = padded_prompt_rows(rows, pages), padded_tokens(tokens)
    # One more request takes the tokens of padding.
    return Shape(tokens, batch + 1, batch, PROMPT_CONTEXT // pages.block_size, tokens, 1)


def padded_batch(requests: int) -> int:
    return _padded(requests, _BATCH_MULTIPLE)


def padded_prompt_rows(rows: int, pages: Pages) -> int:
    """A power of four: these cost little, and each size takes a graph for each count of tokens."""
    bits = (rows - 1).bit_length()
    return min(1 << (bits + bits % 2), pages.most_prompt_rows)


def padded_tokens(tokens: int) -> int:
    return _padded(max(tokens, _FEWEST_TOKENS), _TOKEN_MULTIPLE)


def _padded(count: int, multiple: int) -> int:
    return _power_of_two(count) if count < multiple else count + -count % multiple


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
