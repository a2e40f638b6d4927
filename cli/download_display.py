"""Shows a download on standard error: live on a terminal, and a line now and then in a log."""

import signal
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING

import click

from aotpack.runtime.sizes import format_size

if TYPE_CHECKING:
    from aotpack.runtime.package.hub_client import Watcher

_SECONDS_BETWEEN_LOG_LINES = 10
_CLEAR_LINE = "\r\x1b[K"


def download_status(received: int, total: int | None, seconds: float) -> str:
    parts = [format_size(received) + (f" of {format_size(total)}" if total else "")]
    if received and seconds:
        speed = received / seconds
        parts.append(f"{format_size(speed)}/s")
        if total:
            parts.append(f"{timedelta(seconds=round((total - received) / speed))} left")
    return ", ".join(parts)


@contextmanager
def displaying_download() -> Iterator["Watcher"]:
    """It does nothing until a download begins."""
    is_live = sys.stderr.isatty()
    began: float | None = None
    logged = 0.0

    def show(received: int, total: int | None) -> None:
        nonlocal began, logged
        now = time.monotonic()
        if is_first := began is None:
            # So that the partial file is removed.
            before = signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
            afterwards.callback(signal.signal, signal.SIGTERM, before)
            afterwards.callback(click.echo, nl=is_live, err=True)  # ends the live line
        began = began or now
        line = f"Downloading: {download_status(received, total, now - began)}"
        if is_live:
            click.echo(_CLEAR_LINE + line, nl=False, err=True)
        elif is_first or received == total or now - logged >= _SECONDS_BETWEEN_LOG_LINES:
            click.echo(line, err=True)
            logged = now

    with ExitStack() as afterwards:
        yield show
