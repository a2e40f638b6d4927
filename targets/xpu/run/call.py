"""A run of a program that goes on while Python does other work."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Self

from aotpack.runtime.engine.topk_topp_sampler import sample_tokens
from aotpack.runtime.errors import EngineError
from aotpack.runtime.targets import Array, Draw
from aotpack.targets.xpu.run.program import Program


class Call:
    """Both a `LaunchedStep` and a `PausedRun`. `failure` opens the message of its errors."""

    def __init__(
        self,
        failure: str,
        program: Program,
        inputs: Mapping[str, Array],
        block_size: int,
        draws: Sequence[Draw],
    ) -> None:
        self._failure, self._program, self._draws = failure, program, draws
        self._unstarted: Mapping[str, Array] | None = inputs
        self._block_size = block_size

    def start(self) -> Self:
        if self._unstarted is not None:
            inputs, self._unstarted = self._unstarted, None
            with self._reporting():
                self._program.start(inputs, self._block_size)
        return self

    def outputs(self) -> list[Array]:
        with self._reporting():
            return [output.copy() for output in self._program.finish()]

    def wait(self, rows: int) -> tuple[Array, list[int]]:
        """The IR has no sampling, so tokens are drawn here, from the logits where they lie."""
        with self._reporting():
            output = self._program.finish()[0]
        return output[:rows].copy(), sample_tokens(output, self._draws)

    def resume(self, seconds: float) -> list[Array] | None:
        if self._unstarted is not None and not self._program.drains_within(seconds):
            return None
        self.start()
        with self._reporting():
            has_ended = self._program.ends_within(seconds)
        return self.outputs() if has_ended else None

    def cancel(self) -> None:
        """Leaves it to end unread. OpenVINO's own `cancel` can leave some nodes with this run's
        shapes, and the next run then fails."""

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise EngineError(f"{self._failure}: {error}") from None
