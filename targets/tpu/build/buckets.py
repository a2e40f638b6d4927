"""The static shapes that a program is compiled for."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from aotpack.builder.graph import Graph, value_of
from aotpack.runtime.errors import OptionError
from aotpack.runtime.package.manifest import ProgramSpec
from aotpack.runtime.params.engine import EngineOptions
from aotpack.targets.program_inputs import given_inputs, rows_of
from aotpack.targets.tpu.run.padding import CHOSEN_ROWS, TEXT_PROGRAMS

_SUBLANES = 8
_DEFAULT_CONTEXT = 4096  # for a graph whose positions have no limit
_TABLE_WIDTH, _WIDEST_TABLE = 256, 2048  # the kernel keeps the block table in 1 MiB of SMEM
_SMALLEST_BLOCK, _LARGE_BLOCK = 32, 256


class Buckets:
    def __init__(self, options: Mapping[str, Any]) -> None:
        """A package always takes the engine's default limits."""
        self.tokens = _parse_sizes(options["token_buckets"], "--token-buckets")
        if self.tokens[-1] < EngineOptions.max_num_batched_tokens:
            self.tokens.append(EngineOptions.max_num_batched_tokens)
        self.encoder = _parse_sizes(options["encoder_buckets"], "--encoder-buckets")
        self.requests = options["max_num_seqs"]
        if not isinstance(self.requests, int) or self.requests < EngineOptions.max_num_seqs:
            raise OptionError(
                f"--max-num-seqs must be at least {EngineOptions.max_num_seqs} in a build, "
                f"not {self.requests!r}"
            )

    def sizes(self, name: str, signature: ProgramSpec, longest_text: int) -> list[dict[str, int]]:
        """For each bucket, what each of the signature's named sizes is padded to."""
        inputs = given_inputs(signature)
        paged = len(inputs) < len(signature["inputs"])
        leading = inputs[0]["rows"]
        rows_each = signature["outputs"][0]["multiple"]
        counts = self.tokens if paged else sorted({-(-n // rows_each) for n in self.encoder})
        if name in TEXT_PROGRAMS:  # a text is never cut, so the longest must fit
            longest = longest_text + -longest_text % _SUBLANES
            counts = [*self.tokens, longest] if longest > self.tokens[-1] else self.tokens
        buckets = []
        for count in counts:
            requests = min(count, self.requests)
            known = {leading: count, CHOSEN_ROWS: requests if paged else count}
            if paged:
                known |= {"requests": requests, "bounds": requests + 1}
            # Any other size counts bounds between the rows, or some of the rows and a row of zeros.
            buckets.append({s["rows"]: known.get(s["rows"], count + 1) for s in inputs})
        return buckets


def output_pieces(signature: ProgramSpec, sizes: Mapping[str, int]) -> list[list[int]]:
    """Chosen rows come in arrays of 1, 1, 2, 4... so that the host copies only those it needs."""

    def pieces(rows: int) -> list[int]:
        ends = [0, *(1 << n for n in range((rows - 1).bit_length())), rows]
        return [end - start for start, end in pairwise(ends)]

    return [
        pieces(rows) if spec["rows"] == CHOSEN_ROWS else [rows]
        for spec in signature["outputs"]
        for rows in [rows_of(spec, sizes)]
    ]


def context_length(graphs: Mapping[str, Graph]) -> int:
    limits = (
        value_of(node).limit
        for graph in graphs.values()
        if any(node.name == "block_table" for node in graph.inputs)
        for node in graph.inputs
        if node.name == "positions"
    )
    return max(filter(None, limits), default=_DEFAULT_CONTEXT)


def longest_text(graphs: Mapping[str, Graph]) -> int:
    """Of an encoder, if there is one."""
    inputs = graphs["encoder"].inputs if "encoder" in graphs else []
    return max(
        (value_of(node).limit or 0 for node in inputs if node.name == "positions"), default=0
    )


def block_size_for(context: int) -> int:
    """Small blocks waste less and are shared more, but make the block table wide."""
    size = _SMALLEST_BLOCK
    while context > size * (_TABLE_WIDTH if size < _LARGE_BLOCK else _WIDEST_TABLE):
        size *= 2
    return size


def _parse_sizes(text: object, flag: str) -> list[int]:
    words = [word.strip() for word in str(text).split(",")]
    if not all(word.isdecimal() and int(word) and int(word) % _SUBLANES == 0 for word in words):
        raise OptionError(f"{flag} must be multiples of {_SUBLANES} such as 16,128, not {text!r}")
    return sorted(set(map(int, words)))
