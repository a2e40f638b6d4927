"""Steps that change nothing, run at the start so that no request waits for what a first run does:
choosing kernels, taking working memory and capturing CUDA graphs."""

from collections.abc import Callable, Collection, Iterator
from functools import partial

import numpy as np

from aotpack.runtime.package.manifest import ProgramSpec
from aotpack.runtime.targets import ExecutorOptions
from aotpack.targets.cuda.run.shapes import (
    MOST_PROMPT_TOKENS,
    Pages,
    padded_batch,
    padded_prompt_rows,
    padded_tokens,
)
from aotpack.targets.cuda.run.steps import Step, leaving_states, make_step
from aotpack.targets.program_inputs import block_tables

USUAL_CONTEXT = 2048  # tokens. A longer one's graph is captured when it is first met.
_MOST_OUTPUTS = 512  # for scoring a prompt. Rows of logits are too wide to set more aside.


def usual_steps(
    spec: ProgramSpec, names: Collection[str], pages: Pages, options: ExecutorOptions
) -> Iterator[Step]:
    """The largest come first, so that the others fit in their memory."""

    def step(tokens: int, count: int, outputs: int, context: int = 0) -> Step:
        """All but the first request bring one token. Each has at least that context."""
        new = [tokens - count + 1] + [1] * (count - 1)
        lengths = np.maximum(new, context)
        sizes = {"tokens": tokens, "outputs": outputs, "requests": count}
        inputs = {
            s["name"]: np.zeros((sizes.get(s["rows"], 1) * s["multiple"], s["width"] or 1))
            for s in spec["inputs"]
        }
        table = np.full((count, -(-lengths.max() // pages.block_size)), spare)
        inputs |= {
            "query_starts": np.cumsum([0, *new])[:, None],
            "context_lengths": lengths[:, None],
            **dict.fromkeys(block_tables(spec), table),
        }
        idle = make_step(spec, inputs, names, pages)
        return Step(leaving_states(idle.arrays), [0] * len(idle.output_rows), idle.batch)

    spare = pages.spare_block  # which is also the number of the others
    tokens = min(options.max_num_batched_tokens, spare * pages.block_size)
    requests = min(options.max_num_seqs, tokens)
    yield step(tokens, requests, max(requests, min(tokens, _MOST_OUTPUTS)))
    most_blocks = min(USUAL_CONTEXT // pages.block_size, spare)
    for batch in _each_size(padded_batch, requests):
        for power in reversed(range((most_blocks - 1).bit_length() + 1)):
            yield step(batch, batch, batch, pages.block_size << power)
    padded_rows = partial(padded_prompt_rows, pages=pages)
    for size in _each_size(padded_tokens, min(tokens, MOST_PROMPT_TOKENS)):
        for batch in _each_size(padded_rows, min(size, pages.most_prompt_rows)):
            yield step(size, 1, batch)


def _each_size(padded: Callable[[int], int], most: int) -> list[int]:
    return sorted({padded(count) for count in range(1, most + 1)}, reverse=True)
