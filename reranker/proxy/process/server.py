"""Listen, and serve from one event loop."""

import asyncio
import logging
import socket
import ssl
import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing, contextmanager
from dataclasses import dataclass

import uvloop
from aiohttp import web

from indexer.errors import EvenrankError
from reranker.config import ServerSettings, Settings
from reranker.proxy.indices.catalog import Catalog
from reranker.proxy.ledgers import check_ledgers
from reranker.proxy.routes.admin import Reload, admin_app
from reranker.proxy.routes.app import App
from reranker.proxy.service import Service
from reranker.proxy.telemetry.metrics import Metrics
from reranker.proxy.telemetry.sinks import open_sink

log = logging.getLogger(__name__)

DRAIN_SECONDS = 20.0
BACKLOG = 2048
FIXED_AT_START = ("host", "port", "admin_host", "admin_port", "workers", "cert_file", "key_file")


def prepare(settings: Settings, running: Catalog | None = None) -> Catalog:
    """Load and check everything that `settings` name, or raise `EvenrankError`."""
    for name in FIXED_AT_START:
        if running and getattr(settings.server, name) != getattr(running.settings.server, name):
            raise EvenrankError(f"[server] {name} cannot change in a reload. Restart the proxy.")
    open_sink(settings)
    catalog = Catalog(settings, running)
    check_ledgers(catalog)
    return catalog


@dataclass(frozen=True)
class Listeners:
    public: socket.socket
    admin: socket.socket
    tls: ssl.SSLContext | None

    @classmethod
    def open(cls, server: ServerSettings) -> "Listeners":
        tls = _tls(server)
        public = _listen(server.host, server.port, "port")
        try:
            return cls(public, _listen_for_operators(server), tls)
        except EvenrankError:
            public.close()
            raise

    def close(self) -> None:
        self.public.close()
        self.admin.close()

    @property
    def url(self) -> str:
        return _url("https" if self.tls else "http", self.public)

    @property
    def admin_url(self) -> str:
        return _url("http", self.admin)


@asynccontextmanager
async def serving(service: Service, listeners: Listeners, reload: Reload) -> AsyncIterator[None]:
    """Serve inside the block; on leaving it, finish the requests under way."""
    server = web.Server(
        App(service),
        access_log=None,
        auto_decompress=False,
        handler_cancellation=True,  # a caller who hangs up frees the cluster too
        max_field_size=2**16,
        max_line_size=2**16,
    )
    public = web.ServerRunner(server, shutdown_timeout=DRAIN_SECONDS)
    admin = web.AppRunner(admin_app(service, reload), access_log=None)
    try:
        for runner, sock, tls in (
            (public, listeners.public, listeners.tls),
            (admin, listeners.admin, None),
        ):
            await runner.setup()
            await web.SockSite(runner, sock, ssl_context=tls, backlog=BACKLOG).start()
        yield
    finally:
        await admin.cleanup()
        await public.cleanup()
        await service.close()


@contextmanager
def running(settings: Settings) -> Iterator[str]:
    """Run the proxy on a thread of this process, and yield its URL. Port 0 takes a free one."""
    catalog, started, stop = prepare(settings), threading.Event(), threading.Event()

    async def no_reload() -> str:
        return "Only `evenrank serve` reloads."

    async def serve(catalog: Catalog, listeners: Listeners) -> None:
        try:
            async with serving(Service(catalog, Metrics()), listeners, no_reload):
                started.set()
                await asyncio.to_thread(stop.wait)
        finally:
            started.set()

    with closing(Listeners.open(settings.server)) as listeners:
        url = listeners.url
        thread = threading.Thread(target=uvloop.run, args=(serve(catalog, listeners),), daemon=True)
        thread.start()
        try:
            started.wait()
            yield url
        finally:
            stop.set()
            thread.join()


def _url(scheme: str, listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def _listen_for_operators(server: ServerSettings) -> socket.socket:
    if server.admin_port is None and server.port:
        try:
            return _listen(server.admin_host, server.port + 1, "admin_port")
        except EvenrankError as error:  # a port that nobody asked for must not stop searches
            log.warning("%s Until then, a free port serves the operator's endpoints.", error)
    return _listen(server.admin_host, server.admin_port or 0, "admin_port")


def _listen(host: str, port: int, setting: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=BACKLOG)
    except OSError as error:
        raise EvenrankError(
            f"Cannot listen on {host}:{port}: {error.strerror}. "
            f"Stop what uses it, or change `{setting}` under [server]."
        ) from error


def _tls(server: ServerSettings) -> ssl.SSLContext | None:
    if server.cert_file is None:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(server.cert_file, server.key_file, password="")
    except OSError as error:
        raise EvenrankError(
            f"Cannot load [server] cert_file and key_file ({error}). "
            "Give a PEM certificate and its key, with no passphrase."
        ) from error
    return context
