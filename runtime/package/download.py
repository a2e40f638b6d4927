"""Downloads one file with huggingface_hub's client, which resumes after a dropped connection."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from http.client import responses
from pathlib import Path
from typing import Any, Self, cast

from huggingface_hub import errors, hf_hub_url
from huggingface_hub.file_download import http_get
from huggingface_hub.utils._headers import get_token_to_send

from aotpack.runtime.errors import PackageError
from aotpack.runtime.package.locations import HubFile, RemoteFile

Watcher = Callable[[int, int | None], None]  # takes the bytes so far, and the total if it is known

_MOST_RESTARTS = 3
_LOGGERS_OF_URLS = ("huggingface_hub.file_download", "huggingface_hub.utils._http", "httpx2")
_HUB_REFUSALS = {
    errors.GatedRepoError: "it is gated. Ask for access on the hub, and set HF_TOKEN",
    errors.RepositoryNotFoundError: "the hub has no such repository. A private one needs HF_TOKEN",
    errors.RevisionNotFoundError: "the repository has no such revision",
    errors.RemoteEntryNotFoundError: "the repository has no such file",
}


def download(remote: RemoteFile, destination: Path, watcher: Watcher | None = None) -> None:
    # The client's own headers would tell the hub about this process. A range of compressed bytes
    # could not be resumed.
    headers = {"user-agent": "aotpack", "accept-encoding": "identity"}
    try:
        if isinstance(remote, HubFile):
            url = hf_hub_url(remote.repository, remote.path, revision=remote.revision)
            if token := get_token_to_send(None):  # a redirect to another host drops it
                headers["authorization"] = f"Bearer {token}"
        else:
            url = remote.url.geturl()
        with destination.open("wb") as file, _without_logs():
            http_get(url, file, headers=headers, tqdm_class=cast(Any, partial(_Counter, watcher)))
    except Exception as error:  # the client's share no other base
        raise PackageError(f"cannot download {remote}: {_reason(error)}") from None


class _Counter:
    """Stands where the client expects a progress bar."""

    def __init__(self, watcher: Watcher | None, total: int | None, **_: object) -> None:
        self._watcher, self._total = watcher, total
        self._received = self._restarts = 0

    def __enter__(self) -> Self:
        self.update(0)
        return self

    def __exit__(self, *exception: object) -> None:
        pass

    def update(self, amount: int) -> None:
        # The client takes any bytes for progress, so it would start again without end.
        self._restarts += amount < 0
        if self._restarts > _MOST_RESTARTS:
            raise PackageError("the connection keeps dropping, and the server cannot resume")
        self._received += amount
        if self._watcher:
            self._watcher(self._received, self._total)


@contextmanager
def _without_logs() -> Iterator[None]:
    """The client logs whole URLs. What an app's other threads log is left alone."""
    thread = threading.get_ident()

    def is_of_another_thread(record: logging.LogRecord) -> bool:
        return threading.get_ident() != thread

    with ExitStack() as stack:
        for logger in map(logging.getLogger, _LOGGERS_OF_URLS):
            logger.addFilter(is_of_another_thread)
            stack.callback(logger.removeFilter, is_of_another_thread)
        yield


def _reason(error: Exception) -> str:
    """In our own words wherever the client's would quote the URL."""
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        answer = f"the server answered {status} {responses.get(status, '')}".strip()
        return _HUB_REFUSALS.get(type(error), answer)
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set"
    if isinstance(error, OSError):
        return error.strerror or "the server sent another length than it announced"
    return str(error) or type(error).__name__
