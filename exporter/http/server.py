"""The listening socket, and the pages that need no token."""

import asyncio
import contextlib
import errno
import socket
import ssl
from collections.abc import AsyncIterator, Callable, Iterator

from aiohttp import web

from exporter.http.api import Api
from exporter.http.connections import ClientConnections
from exporter.http.packed import PackedBody, PackedResponse
from geowatch.config.daemon import HttpSettings
from geowatch.errors import BadInput
from geowatch.tasks import cancel_and_wait

_BACKLOG = 1024
_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_INDEX = """<!doctype html><title>geowatch exporter</title><h1>geowatch exporter</h1>
<ul><li><a href="metrics">metrics</a><li><a href="healthz">healthz</a><li><a href="readyz">readyz</a>
<li><a href="api/v1/openapi.json">the state API</a></ul>
"""


def application(
    api: Api, metrics: Callable[[], PackedBody], healthy: Callable[[], bool], ready: Callable[[], bool]
) -> web.Application:
    async def index(_: web.Request) -> web.Response:
        return web.Response(text=_INDEX, content_type="text/html")

    async def scrape(_: web.Request) -> web.Response:
        return PackedResponse(metrics(), _METRICS_TYPE)

    async def health(_: web.Request) -> web.Response:
        return _probe(healthy(), "The poll loop is stuck: restart the exporter.")

    async def readiness(_: web.Request) -> web.Response:
        return _probe(ready(), "No recent poll has reached the broker: the log says why.")

    app = web.Application()
    pages = {"/": index, "/metrics": scrape, "/healthz": health, "/readyz": readiness}
    app.add_routes(web.get(path, handler) for path, handler in pages.items())
    api.install(app)
    return app


def _probe(ok: bool, problem: str) -> web.Response:
    return web.Response(text="ok\n") if ok else web.json_response({"error": problem}, status=503)


def tls_context(settings: HttpSettings) -> ssl.SSLContext | None:
    if settings.cert_file is None:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        # Without a password, OpenSSL would prompt on the terminal if the key is encrypted.
        context.load_cert_chain(settings.cert_file, settings.key_file, password="")
    except OSError as error:
        raise BadInput(
            f"Cannot serve TLS with {settings.cert_file}: {error.strerror}. "
            "http.cert_file and http.key_file must be a matching, unencrypted PEM pair."
        ) from None
    return context


class Listener:
    def __init__(self, settings: HttpSettings) -> None:
        self._settings = settings
        self.tls = tls_context(settings)
        """The context for new connections. A reload replaces it to renew the certificate."""
        if self.tls is not None:
            self.tls.sni_callback = lambda connection, *_: setattr(connection, "context", self.tls)

    @contextlib.asynccontextmanager
    async def serving(self, app: web.Application) -> AsyncIterator[str]:
        """Serve `app` and yield its URL, with the port that was bound."""
        connections = ClientConnections()
        app.middlewares.insert(0, connections.middleware)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=3, auto_decompress=False)
        await runner.setup()
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(runner.cleanup)
            listeners = [stack.enter_context(listener) for listener in self._listen()]
            assert runner.server is not None
            jobs = [connections.accept(listener, runner.server, self.tls) for listener in listeners]
            tasks = [asyncio.create_task(job) for job in (*jobs, connections.close_expired())]
            stack.push_async_callback(cancel_and_wait, tasks)
            host, port = listeners[0].getsockname()[:2]
            yield f"http{'s' if self.tls else ''}://{f'[{host}]' if ':' in host else host}:{port}"

    def _listen(self) -> Iterator[socket.socket]:
        """Bind each address of the host, except those of a family that this machine has turned off."""
        settings, bound = self._settings, False
        try:
            found = socket.getaddrinfo(
                settings.host or None, settings.port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
            )
            for count, (family, *_, address) in enumerate(addresses := list(dict.fromkeys(found)), 1):
                try:
                    listener = socket.create_server(address, family=family, backlog=_BACKLOG)
                except OSError as error:
                    is_off = error.errno in (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL)
                    if is_off and (bound or count < len(addresses)):
                        continue
                    raise
                listener.setblocking(False)
                bound = True
                yield listener
        except OSError as error:
            raise BadInput(
                f"Cannot listen on {settings.listen}: {error.strerror}. Choose another with --listen."
            ) from None
