"""Calls a package's programs in the same ways, whichever optional parts its executor has."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TypeVar, cast

from aotpack.runtime.engine.topk_topp_sampler import sample_tokens
from aotpack.runtime.package import Package
from aotpack.runtime.targets import (
    Array,
    Draw,
    Executor,
    LaunchingExecutor,
    PausedRun,
    PausingExecutor,
    SamplingExecutor,
)

Result = TypeVar("Result")


class Programs:
    def __init__(self, executor: Executor, package: Package) -> None:
        self._executor, self._package = executor, package
        self.can_launch: bool = getattr(executor, "can_launch", False)
        can_sample = getattr(executor, "can_sample", False)
        self.sample = cast(SamplingExecutor, executor).sample if can_sample else sample_tokens

    def run(self, program: str, inputs: Mapping[str, Array]) -> list[Array]:
        return self._guarded(lambda: self._executor.run(program, inputs))

    def step(
        self,
        program: str,
        inputs: Mapping[str, Array],
        draws: Sequence[Draw],
        rows: int,
        meanwhile: Callable[[], None],
    ) -> tuple[Array, list[int]]:
        """As `LaunchedStep.wait`. Only an executor that `can_launch` takes the last three."""
        if not self.can_launch:
            return self.run(program, inputs)[0], []

        def launch_and_wait() -> tuple[Array, list[int]]:
            launched = cast(LaunchingExecutor, self._executor).launch(program, inputs, draws)
            meanwhile()
            return launched.wait(rows)

        return self._guarded(launch_and_wait)

    def begin(self, program: str, inputs: Mapping[str, Array]) -> PausedRun:
        """If the executor cannot pause, the first `resume` runs it all."""
        if not getattr(self._executor, "can_pause", False):
            return _Run(lambda _: self.run(program, inputs))
        run = self._guarded(partial(cast(PausingExecutor, self._executor).begin, program, inputs))
        return _Run(lambda seconds: self._guarded(partial(run.resume, seconds)), run.cancel)

    def _guarded(self, call: Callable[[], Result]) -> Result:
        """The executor may read weights from the package's file, which others can write to."""
        self._package.check_unchanged()
        result = call()
        self._package.check_unchanged()
        return result


class _Run:
    def __init__(
        self,
        resume: Callable[[float], list[Array] | None],
        cancel: Callable[[], None] = lambda: None,
    ) -> None:
        self._resume, self._cancel = resume, cancel

    def resume(self, seconds: float) -> list[Array] | None:
        return self._resume(seconds)

    def cancel(self) -> None:
        self._cancel()
