"""The sampling kernel against the runtime's numpy: on a GPU, and emulated on the host."""

import pytest

from aotpack.targets.cuda.run.sampler import Sampler
from support.draws import WIDTHS, check_draws, check_rows_that_are_not_finite

from .emulator.host import EMULATED_AND_REAL

MOST_DRAWS = 512


@pytest.fixture(scope="module", params=EMULATED_AND_REAL)
def sample(request):
    gpu = request.param()
    sampler = Sampler(gpu.driver, MOST_DRAWS)

    def sample(logits, draws):
        buffer = gpu.allocate(logits.shape, "float32")
        gpu.driver.write(buffer.data_ptr(), logits)
        tokens = sampler.start(buffer.data_ptr(), logits.shape[1], draws)
        gpu.driver.wait()
        return tokens.tolist()

    return sample


@pytest.mark.parametrize("width", [*WIDTHS, 151_936])
def test_the_kernel_draws_what_numpy_does(width, sample):
    check_draws(sample, width)


def test_a_row_that_is_not_finite_gets_no_token(sample):
    check_rows_that_are_not_finite(sample)
