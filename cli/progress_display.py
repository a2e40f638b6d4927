"""Shows a build's stages on standard error: live on a terminal, and a line each in a log."""

from collections.abc import Iterator
from contextlib import contextmanager

import rich.progress
import transformers
from rich.console import Console

from aotpack.builder import Progress


class _Display(Progress):
    def __init__(self, bars: rich.progress.Progress) -> None:
        self._bars = bars

    def stage(self, title: str, total: int | None = None) -> None:
        self.finish()
        self._bars.add_task(title, total=total)
        if self._bars.disable:
            self._bars.console.print(title)

    def advance(self, amount: int = 1) -> None:
        self._bars.advance(self._bars.task_ids[-1], amount)

    def warn(self, message: str) -> None:
        self._bars.console.print(f"Warning: {message}", style="yellow", markup=False)

    def finish(self) -> None:
        for task in self._bars.task_ids[-1:]:
            self._bars.update(task, total=1, completed=1)


@contextmanager
def displaying_progress() -> Iterator[Progress]:
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    console = Console(stderr=True)
    columns = (
        rich.progress.SpinnerColumn(finished_text="✓"),
        rich.progress.TextColumn("{task.description}"),
        rich.progress.BarColumn(),
        rich.progress.TimeElapsedColumn(),
    )
    with rich.progress.Progress(*columns, console=console, disable=not console.is_terminal) as bars:
        display = _Display(bars)
        yield display
        display.finish()
