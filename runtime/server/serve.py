"""The server's process: its socket, its log, its start and its end."""

import asyncio
import gc
import logging
import signal
import socket
import string
import sys
from collections.abc import Sequence
from contextlib import closing
from ipaddress import ip_address
from types import FrameType
from urllib.parse import quote

import uvicorn

from aotpack.runtime.errors import OptionError
from aotpack.runtime.params.engine import EngineOptions
from aotpack.runtime.server.app import create_app
from aotpack.runtime.server.errors import HttpError
from aotpack.runtime.server.loading import Loaded, Loader, Source
from aotpack.runtime.server.models import Models
from aotpack.runtime.server.options import ServerOptions

STALLED_READER_SECONDS = 120
# Longer than load balancers keep an idle connection, so that they never reuse one as it closes.
KEEP_ALIVE_SECONDS = 120
_SAFE_IN_LOG = string.punctuation.replace('"', "")

logger = logging.getLogger("aotpack")


def serve(sources: Sequence[Source], engine_options: EngineOptions, options: ServerOptions) -> None:
    """Returns once SIGTERM or SIGINT has come and the open requests have ended."""
    loader = Loader(sources, engine_options)
    if sys.platform != "win32":  # one that comes while they load waits for the loop
        signal.signal(signal.SIGHUP, lambda *_: loader.ask_to_reload())
    # The port first: learning that it is taken should not wait for a large model to load.
    with _bind(options) as listener:
        asyncio.run(_serve(loader.load_all(options.served_model_name), loader, listener, options))


async def _serve(
    loaded: list[Loaded], loader: Loader, listener: socket.socket, options: ServerOptions
) -> None:
    with closing(Models(options)) as models:
        while loaded:  # emptied, so that nothing here keeps a package that is later replaced
            models.add(*loaded.pop(0))
        if sys.platform != "win32":
            asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, loader.ask_to_reload)
        duties = loader.reload_when_asked(models), _log_throughput(models, options)
        tasks = [asyncio.create_task(duty) for duty in duties]
        try:
            await _Server(models, options).serve([listener])
        finally:
            for task in tasks:
                task.cancel()


async def _log_throughput(models: Models, options: ServerOptions) -> None:
    while not options.disable_log_stats:
        await asyncio.sleep(options.log_stats_interval)
        # A variable that held a service would keep it alive after a reload has replaced it.
        for index in range(len(models.services)):
            models.services[index].metrics.log_throughput(names_the_model=len(models.services) > 1)


class _Server(uvicorn.Server):
    def __init__(self, models: Models, options: ServerOptions) -> None:
        config = uvicorn.Config(
            create_app(models, options),
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=not options.disable_uvicorn_access_log,
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
        )
        super().__init__(config)
        self._models = models
        self._options = options

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        assert sockets
        try:
            await super().startup(sockets)
        except OSError as error:  # another process began to listen while the model loaded
            raise _cannot_listen(self._options, error) from None
        gc.freeze()  # a full collection would otherwise walk every module, with the engine stopped
        host, port = sockets[0].getsockname()[:2]
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        for service in self._models.services:
            device = service.frontend.engine.executor.device
            logger.info("Serving %s on %s at http://%s", service.names[0], device, address)
        if not self._options.api_key and not ip_address(host).is_loopback:
            logger.warning("There is no --api-key, so anyone who can reach this port can use it.")

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's, it does not die of the signal afterwards: a drain is a success."""
        self.force_exit = self.should_exit and sig == signal.SIGINT
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        services, timeout = self._models.services, self._options.shutdown_timeout
        clients = [service.client for service in (*services, *self._models.draining)]
        load = sum(client.load for client in clients)
        logger.info("Draining %d open requests, for up to %g seconds.", load, timeout)
        draining = asyncio.create_task(super().shutdown(sockets))
        await asyncio.wait([draining], timeout=timeout)
        for client in clients:
            client.fail_all(HttpError(503, "the server is shutting down"))
        await asyncio.wait([draining], timeout=1)
        # Those left are not reading, or have yet to finish sending.
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await asyncio.wait([draining], timeout=1)


def _bind(options: ServerOptions) -> socket.socket:
    listener = None
    try:
        found = socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found, key=lambda each: each[0])  # IPv4 first
        listener = socket.socket(family, kind, protocol)
        # On Windows, SO_REUSEADDR would let two servers share the port.
        reuse = getattr(socket, "SO_EXCLUSIVEADDRUSE", socket.SO_REUSEADDR)
        listener.setsockopt(socket.SOL_SOCKET, reuse, 1)
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # each connection inherits it
            milliseconds = 1000 * STALLED_READER_SECONDS
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        if listener:
            listener.close()
        raise _cannot_listen(options, error) from None
    return listener


def _cannot_listen(options: ServerOptions, error: Exception) -> OptionError:
    reason = getattr(error, "strerror", None) or error
    return OptionError(f"cannot listen on --host {options.host} --port {options.port}: {reason}")


def set_up_log() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logger.setLevel(logging.INFO)
    access = logging.getLogger("uvicorn.access")
    access.setLevel(logging.INFO)
    access.addFilter(_sanitize)


def _sanitize(record: logging.LogRecord) -> bool:
    """A client may put a key or a prompt in a query, and escape codes in X-Forwarded-For."""
    record.args = tuple(
        quote(each.partition("?")[0], _SAFE_IN_LOG) if isinstance(each, str) else each
        for each in record.args or ()
    )
    return True
