"""Times the workloads, and compares each with the machine's bandwidth and peak arithmetic."""

import re
import resource
import sys
import time
from collections import Counter
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from aotpack.runtime.api.llm import LLM
from aotpack.runtime.bench.cost import cost_of
from aotpack.runtime.bench.workloads import Workload, workloads
from aotpack.runtime.package import Package
from aotpack.runtime.params.sampling import SamplingParams


@runtime_checkable
class MeasuredExecutor(Protocol):
    """What an executor may add, for `aotpack bench`."""

    def ceilings(self) -> tuple[float, float]:
        """The most bytes read, and int8 operations done, in a second."""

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
    bytes_per_second: float | None
    int8_operations_per_second: float | None
    workloads: dict[str, Result]
    time_to_first_token: float  # of the prefill workload
    peak_memory: int


class _Run(NamedTuple):
    seconds: float
    steps: int
    op_nanoseconds: Counter[str] | None


def measure(package: Package, options: dict[str, Any], rounds: int, profile: bool) -> Report:
    with _Bench(package, **options) as bench:
        chosen = workloads("generate" in bench.tasks, bench.max_model_len)
        bench.run(chosen[0], profile=False)  # brings the weights into memory
        runs = [[bench.run(workload, profile) for workload in chosen] for _ in range(rounds)]
        peak_memory = _peak_memory()  # before the ceilings, which take memory of their own
        bandwidth, peak = bench.ceilings()
        device = bench.device

    cost, results = cost_of(package), {}
    for workload, own in zip(chosen, zip(*runs, strict=True), strict=True):
        seconds, steps, ops = sorted(own, key=lambda run: run.seconds)[rounds // 2]
        outputs = sum(workload.answers) or len(workload.prompts)
        tokens = sum(workload.prompts) + outputs - len(workload.prompts)
        operations = tokens * cost.token_operations + outputs * cost.output_operations
        results[workload.name] = Result(
            requests=workload.describe(),
            seconds=seconds,
            tokens_per_second=workload.tokens / seconds,
            bandwidth_share=bandwidth and steps * cost.step_bytes / seconds / bandwidth,
            int8_peak_share=peak and operations / seconds / peak,
            op_seconds=None if ops is None else {op: t / 1e9 for op, t in ops.most_common() if t},
        )
    return Report(
        device=device,
        bytes_per_second=bandwidth,
        int8_operations_per_second=peak,
        workloads=results,
        time_to_first_token=results["prefill"].seconds,
        peak_memory=peak_memory,
    )


class _Bench(LLM):
    @property
    def measured(self) -> MeasuredExecutor | None:
        executor = self._frontend.engine.executor
        return executor if isinstance(executor, MeasuredExecutor) else None

    def ceilings(self) -> tuple[float | None, float | None]:
        if self.measured:
            return self.measured.ceilings()
        executor = self._frontend.engine.executor
        return executor.bandwidth() if isinstance(executor, BandwidthExecutor) else None, None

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


def _peak_memory() -> int:
    # On Linux, ru_maxrss starts from that of the parent process.
    with suppress(OSError):
        if found := re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text()):
            return int(found[1]) * 1024
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
