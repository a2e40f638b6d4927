"""Fetches a URL from listed hosts only, within one deadline for the whole of it."""

import http.client
import socket
import string
import threading
import time
from collections.abc import Collection
from contextlib import closing, suppress
from urllib.parse import quote, urljoin, urlsplit

from aotpack.runtime.inputs.images.errors import MediaError

TIMEOUT_SECONDS = 10.0
MAX_REDIRECTS = 5
_CONNECTIONS: dict[str, type[http.client.HTTPConnection]] = {
    "http": http.client.HTTPConnection,
    "https": http.client.HTTPSConnection,
}
_REDIRECTS = (301, 302, 303, 307, 308)


def fetch(url: str, hosts: Collection[str], max_bytes: int) -> bytes:
    """Stops reading at `max_bytes`."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    try:
        for _ in range(MAX_REDIRECTS + 1):
            result = _get(url, hosts, max_bytes, deadline)
            if time.monotonic() >= deadline:
                raise TimeoutError
            if isinstance(result, bytes):
                return result
            url = urljoin(url, result)
    except (OSError, http.client.HTTPException, ValueError) as error:
        if time.monotonic() >= deadline:
            raise MediaError(f"fetching it took over {TIMEOUT_SECONDS:g} seconds") from None
        raise MediaError(f"cannot fetch it: {error}") from None
    raise MediaError(f"its URL redirects more than {MAX_REDIRECTS} times")


def _get(url: str, hosts: Collection[str], max_bytes: int, deadline: float) -> bytes | str:
    """The body, or where a redirect points."""
    parts = urlsplit(url)
    if parts.scheme not in _CONNECTIONS or not parts.hostname:
        raise MediaError("its URL, or a redirect from it, is not an http: or https: URL")
    if parts.hostname not in hosts:
        raise MediaError(
            f"{parts.hostname} is not in --allowed-media-domains; send the file as a data: URL"
        )
    kind, target = _CONNECTIONS[parts.scheme], parts._replace(scheme="", netloc="", fragment="")
    timeout = max(deadline - time.monotonic(), 1e-3)
    with closing(kind(parts.hostname, parts.port or kind.default_port, timeout=timeout)) as link:
        link.connect()
        # A socket's timeout is for each read, which a server that drips bytes never trips.
        watchdog = threading.Timer(deadline - time.monotonic(), _hang_up, [link.sock])
        watchdog.start()
        try:
            path = quote(target.geturl() or "/", safe=string.punctuation)
            link.request("GET", path, headers={"User-Agent": "aotpack", "Accept": "*/*"})
            with link.getresponse() as response:
                if response.status in _REDIRECTS and (location := response.getheader("Location")):
                    return location
                if response.status != 200:
                    raise MediaError(f"its URL answers with HTTP {response.status}")
                return response.read(max_bytes)
        finally:
            watchdog.cancel()


def _hang_up(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
