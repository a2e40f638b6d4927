"""Each variant's sampling kernel against the runtime's numpy, given the same random numbers."""

from contextlib import ExitStack, closing

import numpy as np
import pytest

from aotpack.runtime import EngineError
from aotpack.runtime.engine.topk_topp_sampler import sample_tokens
from aotpack.runtime.package import Package
from aotpack.runtime.params.engine import EngineOptions
from aotpack.runtime.targets import NOT_FINITE, Draw, open_executor
from aotpack.targets.cpu.run.libraries import missing_features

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


@pytest.fixture
def executors(tiny_package):
    package = Package.open(tiny_package)
    names = [name for name, lacking in missing_features(package).items() if not lacking]
    options = [EngineOptions(device=name, threads=3).for_executor() for name in names]
    with ExitStack() as stack:
        yield [stack.enter_context(closing(open_executor(package, each))) for each in options]


@pytest.mark.parametrize("width", [1, 255, 256, 700, 49153])
def test_the_kernel_draws_what_numpy_does(width, executors):
    logits = np.random.default_rng(width).normal(0, 3, (4, width)).astype(np.float32)
    logits[1] = logits[1].round()  # ties
    logits[2] -= 50
    logits[3, :-1][np.arange(width - 1) % 300 > 1] = -np.inf  # as a grammar leaves them
    rules = [rule for rule in RULES if width < 1000 or rule[1] < 9]  # flat rows show any rounding
    draws = [Draw(2**64 - 1 - i, i, i % 4, *rule) for rule in rules for i in range(40)]
    expected = np.array(sample_tokens(logits, draws))
    for executor in executors:
        tokens = executor.sample(logits, draws)
        assert (tokens != expected).sum() <= 2, executor.device  # a draw on a boundary may differ
        assert np.isfinite(logits[[draw.row for draw in draws], tokens]).all()
        assert [executor.sample(logits, [draw])[0] for draw in draws[::7]] == tokens[::7]


def test_a_row_that_is_not_finite_gets_no_token_and_a_bad_draw_is_refused(executors):
    logits = np.zeros((5, 700), np.float32)
    logits[0, 3], logits[1, 699], logits[2, 300], logits[3] = np.nan, np.nan, np.inf, -np.inf
    draws = [Draw(0, 0, row, 0, 0, 1, 0) for row in range(5)]
    for executor in executors:
        assert executor.sample(logits, draws) == [NOT_FINITE] * 4 + [0]
        for wrong in ({"row": 5}, {"temperature": -1}, {"top_p": np.nan}, {"min_p": 2}):
            with pytest.raises(EngineError, match="out of range"):
                executor.sample(logits, [draws[4]._replace(**wrong)])
