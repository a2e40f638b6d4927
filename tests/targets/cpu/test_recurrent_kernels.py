"""The recurrent kernels of every variant that this machine can run."""

from contextlib import closing

import numpy as np
import pytest

from aotpack.builder.conformance.op_cases import make_case
from aotpack.builder.conformance.op_checks import CompiledCases
from aotpack.builder.conformance.recurrent_cases import RECURRENT_CASES, STATE_SLOTS
from aotpack.runtime import EngineError
from aotpack.runtime.params.engine import EngineOptions
from aotpack.runtime.targets import open_executor
from support.instruction_sets import with_emulated_avx512


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    path = tmp_path_factory.mktemp("recurrent") / "cases.pkg"
    with with_emulated_avx512():
        return CompiledCases(list(RECURRENT_CASES), path, target="cpu", weights="f32")


def executor_of(compiled, device=None, threads=1):
    options = EngineOptions(device=device, threads=threads).for_executor()
    executor = open_executor(compiled.package, options)
    executor.allocate_state(STATE_SLOTS)
    executor._state[:] = 0xFF  # NaNs, which a new request must never see
    return closing(executor)


def step(rows, starts, lengths, slots):
    whose = {"query_starts": starts, "context_lengths": lengths, "state_slots": slots}
    return {name: x.numpy() for name, x in rows.items()} | {
        name: np.array(values, np.int32)[:, None] for name, values in whose.items()
    }


@pytest.mark.parametrize("case", RECURRENT_CASES)
def test_each_variant_equals_the_reference(compiled, case):
    for variant in compiled.variants:
        compiled.check(case, variant)


@pytest.mark.parametrize("case", RECURRENT_CASES)
def test_a_row_depends_on_neither_its_batch_its_chunks_nor_the_threads(compiled, case):
    rows = make_case(case, "f32").draw(90)
    for variant in compiled.variants:
        with executor_of(compiled, variant.device, threads=5) as executor:
            together = executor.run(case, step(rows, [0, 10, 90], [10, 80], [3, 1]))
        with executor_of(compiled, variant.device) as executor:
            for start, end in ((10, 11), (11, 13), (13, 50), (50, 51), (51, 90)):
                chunk = {name: x[start:end] for name, x in rows.items()}
                apart = executor.run(case, step(chunk, [0, end - start], [end - 10], [0]))
                for whole, part in zip(together, apart, strict=True):
                    assert np.array_equal(whole[start:end], part)


@pytest.mark.parametrize(
    ("starts", "lengths", "slots", "message"),
    [
        ([0, 2, 5], [2, 3], [0, STATE_SLOTS], "slot is out of range"),
        ([0, 2, 5], [2, 3], [-1, 0], "slot is out of range"),
        ([0, 2, 5], [2, 3], [1, 1], "share a state slot"),
        ([0, 2, 5], [2, 2], [0, 1], "shorter than its query"),
        ([0, 2, 6], [2, 4], [0, 1], "do not cover"),
        ([0, 5], [2, 3], [0, 1], "disagree"),
        ([0, 2, 5], [2, 3], [0], "state_slots has the wrong shape"),
    ],
)
@pytest.mark.parametrize("case", RECURRENT_CASES)
def test_bad_inputs_are_refused_before_any_state_changes(
    compiled, case, starts, lengths, slots, message
):
    with executor_of(compiled) as executor:
        with pytest.raises(EngineError, match=message):
            executor.run(case, step(make_case(case, "f32").draw(5), starts, lengths, slots))
        assert (executor._state == 0xFF).all()
