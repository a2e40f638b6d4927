"""Each variant's sampling kernel against the runtime's numpy, given the same random numbers."""

from contextlib import ExitStack, closing

import numpy as np
import pytest

from aotpack.runtime import EngineError
from aotpack.runtime.package import Package
from aotpack.runtime.params.engine import EngineOptions
from aotpack.runtime.targets import Draw, open_executor
from aotpack.targets.cpu.run.libraries import missing_features
from support.draws import WIDTHS, check_draws, check_rows_that_are_not_finite


@pytest.fixture
def executors(tiny_package):
    package = Package.open(tiny_package)
    names = [name for name, lacking in missing_features(package).items() if not lacking]
    options = [EngineOptions(device=name, threads=3).for_executor() for name in names]
    with ExitStack() as stack:
        yield [stack.enter_context(closing(open_executor(package, each))) for each in options]


@pytest.mark.parametrize("width", WIDTHS)
def test_the_kernel_draws_what_numpy_does(width, executors):
    for executor in executors:
        check_draws(executor.sample, width)


def test_a_row_that_is_not_finite_gets_no_token_and_a_bad_draw_is_refused(executors):
    logits, draw = np.zeros((5, 700), np.float32), Draw(0, 0, 4, 0, 0, 1, 0)
    for executor in executors:
        check_rows_that_are_not_finite(executor.sample)
        for wrong in ({"row": 5}, {"temperature": -1}, {"top_p": np.nan}, {"min_p": 2}):
            with pytest.raises(EngineError, match="out of range"):
                executor.sample(logits, [draw._replace(**wrong)])
