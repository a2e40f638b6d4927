"""Shows a batch on standard error: live on a terminal, and a line now and then in a log."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import click

from aotpack.cli.terminal import printable
from aotpack.runtime.batch.runner import Tally, Watcher

_SECONDS_BETWEEN_LOG_LINES = 10
_SECONDS_BETWEEN_LIVE_LINES = 0.1
_FAILURES_SHOWN = 10  # the results have them all
_CLEAR_LINE = "\r\x1b[K"


class _Display:
    def __init__(self, is_live: bool) -> None:
        self._is_live = is_live
        self._pause = _SECONDS_BETWEEN_LIVE_LINES if is_live else _SECONDS_BETWEEN_LOG_LINES
        self._began = self._shown_at = 0.0
        self._done_before: int | None = None
        self._failures = 0
        self.has_open_line = False

    def show(self, tally: Tally, failure: str | None) -> None:
        now = time.monotonic()
        if is_first := self._done_before is None:
            self._began, self._done_before = now, tally.done
        self._failures += failure is not None
        if failure and self._failures <= _FAILURES_SHOWN:
            self._print(f"Failed: {printable(failure)}", stays=True)
        is_due = now - self._shown_at >= self._pause or (self._is_live and failure)
        if is_first or is_due or tally.done == tally.total:
            self._shown_at = now
            self._print(self._status(tally, now - self._began), stays=not self._is_live)

    def _status(self, tally: Tally, seconds: float) -> str:
        parts = [f"{tally.done:,} of {tally.total:,} done"]
        if self._done_before:
            parts[0] += f" ({self._done_before:,} in earlier runs)"
        if tally.failed:
            parts.append(f"{tally.failed:,} failed")
        if new := tally.done - (self._done_before or 0):
            left = tally.total - tally.done
            span = timedelta(seconds=round(seconds * left / new if left else seconds))
            parts.append(f"{span} left" if left else f"in {span}")
        return ", ".join(parts)

    def _print(self, line: str, stays: bool) -> None:
        click.echo(_CLEAR_LINE * self.has_open_line + line, nl=stays, err=True)
        self.has_open_line = not stays


@contextmanager
def displaying_batch(writes_to_stdout: bool) -> Iterator[Watcher]:
    """Results on the same terminal would break a live line."""
    display = _Display(sys.stderr.isatty() and not (writes_to_stdout and sys.stdout.isatty()))
    try:
        yield display.show
    finally:
        click.echo(nl=display.has_open_line, err=True)
