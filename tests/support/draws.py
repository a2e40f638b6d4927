"""Logits and draws on which a target's sampling kernel is held to the runtime's numpy."""

import numpy as np

from aotpack.runtime.engine.topk_topp_sampler import sample_tokens
from aotpack.runtime.targets import NOT_FINITE, Draw

WIDTHS = [1, 255, 256, 700, 49153]
RULES = [  # top_k, temperature, top_p, min_p
    (0, 0, 1, 0),
    (0, 0.7, 1, 0),
    (0, 1.3, 0.6, 0),
    (0, 1e6, 0.01, 0),
    (0, 1e-5, 1, 0),
    (0, 5, 0, 0),
    (0, 1, 1, 0.1),
    (0, 1, 1, 1),
    (1, 2, 1, 0),
    (12, 1.5, 0.8, 0.05),
    (600, 9, 1, 0),
]


def check_draws(sample, width):
    """`sample` is as `sample_tokens`."""
    logits = np.random.default_rng(width).normal(0, 3, (4, width)).astype(np.float32)
    logits[1] = logits[1].round()  # ties
    logits[2] -= 50
    logits[3, :-1][np.arange(width - 1) % 300 > 1] = -np.inf  # as a grammar leaves them
    rules = [rule for rule in RULES if width < 1000 or rule[1] < 9]  # flat rows show any rounding
    draws = [Draw(2**64 - 1 - i, i, i % 4, *rule) for rule in rules for i in range(40)]
    tokens, expected = sample(logits, draws), np.array(sample_tokens(logits, draws))
    assert (tokens != expected).sum() <= 2  # a draw on a boundary may differ
    assert np.isfinite(logits[[draw.row for draw in draws], tokens]).all()
    assert [sample(logits, [draw])[0] for draw in draws[::7]] == tokens[::7]


def check_rows_that_are_not_finite(sample):
    logits = np.zeros((5, 700), np.float32)
    logits[0, 3], logits[1, 699], logits[2, 300], logits[3] = np.nan, np.nan, np.inf, -np.inf
    draws = [Draw(0, 0, row, 0, 0, 1, 0) for row in range(5)]
    assert sample(logits, draws) == [NOT_FINITE] * 4 + [0]
