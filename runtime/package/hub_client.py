"""Has huggingface_hub's client report a download to us, and not to a bar or a log."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self

from aotpack.runtime.errors import PackageError

Watcher = Callable[[int, int | None], None]  # takes the bytes so far, and the total if it is known

_MOST_RESTARTS = 3
_LOGGERS_OF_URLS = ("huggingface_hub.file_download", "huggingface_hub.utils._http", "httpx2")


@contextmanager
def without_logs() -> Iterator[None]:
    """The client logs whole URLs. What an app's other threads log is left alone."""
    thread = threading.get_ident()

    def is_of_another_thread(record: logging.LogRecord) -> bool:
        return threading.get_ident() != thread

    with ExitStack() as stack:
        for logger in map(logging.getLogger, _LOGGERS_OF_URLS):
            logger.addFilter(is_of_another_thread)
            stack.callback(logger.removeFilter, is_of_another_thread)
        yield


def counter_class(watcher: Watcher | None) -> Any:
    """For the client's `tqdm_class`."""
    return type("Counter", (_Counter,), {"watcher": watcher and staticmethod(watcher)})


class _Counter:
    watcher: Watcher | None

    def __init__(self, total: int | None = None, **_: object) -> None:
        self.total = total
        self.n = self._restarts = 0
        self.update(0)

    def update(self, amount: int) -> None:
        # The client takes any bytes for progress, so it would start again without end.
        self._restarts += amount < 0
        if self._restarts > _MOST_RESTARTS:
            raise PackageError("the connection keeps dropping, and the server cannot resume")
        self.n += amount
        if self.watcher:
            self.watcher(self.n, self.total)

    def __enter__(self) -> Self:
        return self

    def _ignore(self, *_: object, **__: object) -> None:
        pass

    # With update_transfer, Xet's client makes one bar for a file instead of two.
    update_transfer = set_transfer_postfix_str = set_postfix_str = close = __exit__ = _ignore
