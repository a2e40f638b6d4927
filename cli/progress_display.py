"""Shows a build's stages on standard error: live on a terminal, and as lines in a log."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import rich.progress
import transformers
from rich.console import Console
from rich.text import Text

from aotpack.builder import Progress
from aotpack.cli.download_display import download_status

_SECONDS_BETWEEN_LINES = 10
_SMALLEST_SHOWN = 1 << 20  # bytes of a download


class _Status(rich.progress.ProgressColumn):
    def render(self, task: rich.progress.Task) -> Text:
        if task.fields["in_bytes"]:
            seconds = task.finished_time or task.elapsed or 0
            return Text(download_status(int(task.completed), int(task.total or 0), seconds))
        parts = [f"{task.percentage:.0f}%"] if task.total and not task.finished else []
        if task.time_remaining:
            parts.append(f"{timedelta(seconds=int(task.time_remaining))} left")
        return Text(", ".join(parts))


class _Display(Progress):
    def __init__(self, bars: rich.progress.Progress) -> None:
        self._bars = bars
        self._stage: rich.progress.TaskID | None = None
        self._downloads: dict[str, rich.progress.TaskID] = {}
        self._last_line = bars.get_time()

    def stage(self, title: str, total: int | None = None) -> None:
        self.finish()
        self._stage = self._begin(title, total)

    def advance(self, amount: int = 1) -> None:
        if self._stage is not None:
            self._bars.advance(self._stage, amount)
            self._log(self._stage)

    def download(self, file: str, done: int, total: int | None) -> None:
        if (total or done) < _SMALLEST_SHOWN:
            return
        if file not in self._downloads:
            self._downloads[file] = self._begin(f"Downloading {file}", total, in_bytes=True)
        self._bars.update(self._downloads[file], completed=done)
        self._log(self._downloads[file], at_once=done == total)
        if done == total:  # another repository may have a file of that name
            del self._downloads[file]

    def warn(self, message: str) -> None:
        self._bars.console.print(f"Warning: {message}", style="yellow", markup=False)

    def finish(self) -> None:
        if self._stage is not None:
            self._bars.update(self._stage, total=1, completed=1)

    def _begin(self, title: str, total: int | None, in_bytes: bool = False) -> rich.progress.TaskID:
        self._print_in_a_log(title)
        return self._bars.add_task(title, total=total, in_bytes=in_bytes)

    def _log(self, task_id: rich.progress.TaskID, at_once: bool = False) -> None:
        if at_once or self._bars.get_time() - self._last_line >= _SECONDS_BETWEEN_LINES:
            task = next(task for task in self._bars.tasks if task.id == task_id)
            if status := _Status().render(task):
                self._print_in_a_log(f"  {status}")

    def _print_in_a_log(self, line: str) -> None:
        self._last_line = self._bars.get_time()
        if self._bars.disable:
            self._bars.console.print(line, markup=False)


@contextmanager
def displaying_progress() -> Iterator[Progress]:
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    console = Console(stderr=True)
    columns = (
        rich.progress.SpinnerColumn(finished_text="✓"),
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(bar_width=20),
        rich.progress.TimeElapsedColumn(),
        _Status(),
    )
    with rich.progress.Progress(*columns, console=console, disable=not console.is_terminal) as bars:
        display = _Display(bars)
        yield display
        display.finish()
