"""Steps that change nothing, run at the start so that no request waits for what a first run does:
choosing kernels, taking working memory and capturing CUDA graphs."""

from collections.abc import Collection, Iterator

import numpy as np

from aotpack.runtime.package.manifest import ProgramSpec
from aotpack.runtime.targets import ExecutorOptions
from aotpack.targets.cuda.run.steps import Pages, Step, leaving_states, make_step, padded_batch
from aotpack.targets.program_inputs import block_tables

USUAL_CONTEXT = 2048  # tokens. A longer one's graph is captured when it is first met.
_MOST_OUTPUTS = 512  # for scoring a prompt. Rows of logits are too wide to set more aside.


def usual_steps(
    spec: ProgramSpec, names: Collection[str], pages: Pages, options: ExecutorOptions
) -> Iterator[Step]:
    """The largest come first, so that the others fit in their memory."""

    def step(new: list[int], context: int, outputs: int) -> Step:
        """Each request brings its `new` tokens, which end a context of at least that length."""
        count, lengths = len(new), np.maximum(new, context)
        sizes = {"tokens": sum(new), "outputs": outputs, "requests": count}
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
    yield step(
        [tokens - requests + 1] + [1] * (requests - 1), 0, max(requests, min(tokens, _MOST_OUTPUTS))
    )
    most_blocks = min(USUAL_CONTEXT // pages.block_size, spare)
    batches = {padded_batch(count) for count in range(1, requests + 1)}
    for batch in sorted(batches, reverse=True):
        for power in reversed(range((most_blocks - 1).bit_length() + 1)):
            yield step([1] * batch, pages.block_size << power, batch)
