"""Hands a step's output to its requests, all of whose tokens are drawn together."""

from collections.abc import Callable, Sequence

from aotpack.runtime.engine.generation import Generation
from aotpack.runtime.engine.request import Request
from aotpack.runtime.engine.scheduler import Chunk
from aotpack.runtime.targets import Array, Draw

DrawTokens = Callable[[Array, Sequence[Draw]], list[int]]
Failures = dict[Request, Exception]

# A completion, the row to draw its next token from, and the drafts in the rows after that.
_Turn = tuple[Generation, int, list[int]]


def deliver(chunks: Sequence[Chunk], output: Array, sample_tokens: DrawTokens) -> Failures:
    """Whatever goes wrong in one request's own work is kept for that request alone."""
    failures: Failures = {}
    turns: list[_Turn] = []
    row = 0
    for request, _, end, wanted in chunks:
        first, row = row, row + len(wanted)
        draw_from = row
        if isinstance(request, Generation) and end >= len(request.token_ids) and request.has_room:
            drafts = request.drafts[: end - len(request.token_ids)]
            draw_from -= 1 + len(drafts)
            turns.append((request, draw_from, drafts))
        if first < draw_from:
            try:
                request.consume(output[first:draw_from])
            except Exception as error:
                failures[request] = error
    while turns:
        turns = _draw(turns, output, sample_tokens, failures)
    return failures


def _draw(
    turns: list[_Turn], output: Array, sample_tokens: DrawTokens, failures: Failures
) -> list[_Turn]:
    """Gives each completion one token. Where that was its draft, the next row is right too.

    A draft thus never decides a token, and speculation changes no answer, greedy or sampled.
    """
    ready, draws, next_turns = [], [], []
    for turn in turns:
        if (request := turn[0]) not in failures:
            try:
                draws.append(request.prepare_draw(output, turn[1]))
                ready.append(turn)
            except Exception as error:
                failures[request] = error
    for (request, row, drafts), token in zip(ready, sample_tokens(output, draws), strict=True):
        try:
            request.append(token)
        except Exception as error:
            failures[request] = error
            continue
        if drafts and token == drafts[0] and not request.finished:
            next_turns.append((request, row + 1, drafts[1:]))
    return next_turns
