"""Times the workloads, and compares each with the machine's bandwidth and peak arithmetic."""

import time
from collections import Counter
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from statistics import median
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from aotpack.runtime.api.llm import LLM
from aotpack.runtime.bench.cost import Cost, cost_of
from aotpack.runtime.bench.workloads import Workload, workloads
from aotpack.runtime.host import peak_memory
from aotpack.runtime.package import Package
from aotpack.runtime.params.sampling import SamplingParams


@runtime_checkable
class MeasuredExecutor(Protocol):
    """What an executor may add, for `aotpack bench`."""

    def ceilings(self) -> tuple[float, float]:
        """The most bytes read, and int8 operations done, in a second now. Asked after each run."""

    def profiling(self) -> AbstractContextManager[Counter[str]]:
        """What it yields gets the nanoseconds spent in each kind of op, when the block ends."""


@runtime_checkable
class BandwidthExecutor(Protocol):
    """The same, for an executor that can measure only its bandwidth."""

    def bandwidth(self) -> float | None:
        """The most bytes that its device's memory moves in a second."""


@dataclass(frozen=True, kw_only=True)
class Result:
    requests: str
    seconds: float
    tokens_per_second: float
    bandwidth_share: float | None  # None where the target cannot measure its ceilings
    int8_peak_share: float | None
    op_seconds: dict[str, float] | None


@dataclass(frozen=True, kw_only=True)
class Report:
    device: str
    bytes_per_second: float | None  # the median of all readings
    int8_operations_per_second: float | None
    workloads: dict[str, Result]
    time_to_first_token: float  # of the prefill workload
    peak_memory: int


class _Ceilings(NamedTuple):
    bandwidth: float | None
    int8_peak: float | None


class _Run(NamedTuple):
    seconds: float
    steps: int
    op_nanoseconds: Counter[str] | None


def measure(package: Package, options: dict[str, Any], rounds: int, profile: bool) -> Report:
    with _Bench(package, **options) as bench:
        chosen = workloads("generate" in bench.tasks, bench.max_model_len)
        for workload in chosen:  # brings the weights and the cache into memory
            bench.run(workload, profile=False)
        peak_bytes = peak_memory()  # before the ceilings, which take memory of their own
        # A shared machine's speed drifts, so each run is held to the readings on either side of it.
        readings = [bench.ceilings()]
        runs: dict[str, list[tuple[_Run, _Ceilings]]] = {workload.name: [] for workload in chosen}
        for workload in chosen * rounds:
            run = bench.run(workload, profile)
            readings.append(bench.ceilings())
            runs[workload.name].append((run, _middle(readings[-2:])))
        device = bench.device

    cost, typical = cost_of(package), _middle(readings)
    results = {workload.name: _result(workload, runs[workload.name], cost) for workload in chosen}
    return Report(
        device=device,
        bytes_per_second=typical.bandwidth,
        int8_operations_per_second=typical.int8_peak,
        workloads=results,
        time_to_first_token=results["prefill"].seconds,
        peak_memory=peak_bytes,
    )


def _result(workload: Workload, runs: list[tuple[_Run, _Ceilings]], cost: Cost) -> Result:
    seconds, _, ops = sorted((run for run, _ in runs), key=lambda run: run.seconds)[len(runs) // 2]
    outputs = sum(workload.answers) or len(workload.prompts)
    tokens = sum(workload.prompts) + outputs - len(workload.prompts)
    operations = tokens * cost.token_operations + outputs * cost.output_operations
    return Result(
        requests=workload.describe(),
        seconds=seconds,
        tokens_per_second=workload.tokens / seconds,
        bandwidth_share=_median(
            bandwidth and run.steps * cost.step_bytes / run.seconds / bandwidth
            for run, (bandwidth, _) in runs
        ),
        int8_peak_share=_median(
            peak and operations / run.seconds / peak for run, (_, peak) in runs
        ),
        op_seconds=None if ops is None else {op: t / 1e9 for op, t in ops.most_common() if t},
    )


def _middle(readings: list[_Ceilings]) -> _Ceilings:
    return _Ceilings(*map(_median, zip(*readings, strict=True)))


def _median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return median(known) if known else None


class _Bench(LLM):
    @property
    def measured(self) -> MeasuredExecutor | None:
        executor = self._frontend.engine.executor
        return executor if isinstance(executor, MeasuredExecutor) else None

    def ceilings(self) -> _Ceilings:
        if self.measured:
            return _Ceilings(*self.measured.ceilings())
        executor = self._frontend.engine.executor
        bandwidth = executor.bandwidth() if isinstance(executor, BandwidthExecutor) else None
        return _Ceilings(bandwidth, None)

    def run(self, workload: Workload, profile: bool) -> _Run:
        """The prompts are random and salted, so that the prefix cache finds nothing."""
        steps, model = self.stats().steps, self._frontend.model
        random = np.random.default_rng(steps)
        vocabulary = min(model["vocab_size"], self._frontend.prompts.tokenizer.get_vocab_size())
        image_token = model["vision"]["token_id"] if "vision" in model else -1
        usable = np.setdiff1d(np.arange(vocabulary), image_token)
        prompts = [random.choice(usable, length).tolist() for length in workload.prompts]
        params = [
            SamplingParams(temperature=0, ignore_eos=True, max_tokens=n) for n in workload.answers
        ]
        with self.measured.profiling() if profile and self.measured else nullcontext() as ops:
            start = time.perf_counter()
            if params:
                self.generate(prompts, params, cache_salt=str(steps))
            else:
                pool = self.embed if "embed" in self.tasks else self.classify
                pool(prompts, cache_salt=str(steps))
            seconds = time.perf_counter() - start
        return _Run(seconds, self.stats().steps - steps, ops)
