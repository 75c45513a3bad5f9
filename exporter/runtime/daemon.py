"""Starts, supervises, reloads and stops the daemon's services."""

import asyncio
import contextlib
import logging
import signal
import time
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Protocol

from exporter.http.access import Access
from exporter.http.api import Api
from exporter.http.server import Listener, application, tls_context
from exporter.runtime.exposition import Exposition
from exporter.runtime.logs import configure_logs
from exporter.runtime.service import Service
from exporter.runtime.systemd import Notifier
from geowatch import __version__
from geowatch.brokers import BrokerSettings
from geowatch.config.daemon import Config
from geowatch.config.loader import Sources
from geowatch.errors import BadInput, GeowatchError
from geowatch.tasks import cancel_and_wait

log = logging.getLogger(__name__)

RESTART_SECONDS = 2
WATCH_SECONDS = 1


class PollLoop(Protocol):
    """What the daemon needs of the monitor, to report its health and to render metrics after each poll."""

    turned_at: float

    @property
    def fresh(self) -> bool: ...

    async def next_poll(self) -> None: ...


class Daemon:
    """Runs the services and the HTTP server until a signal stops them."""

    def __init__(
        self, sources: Sources, config: Config, services: Sequence[Service], monitor: PollLoop
    ) -> None:
        self._sources = sources
        self._config = config
        self._notifier = Notifier()
        self._monitor = monitor
        self._services = services
        self._exposition = Exposition(self._services)
        self._api = Api(
            config.http, [route for service in self._services for route in service.routes()], config.name
        )
        self._listener = Listener(config.http)
        self._loaded_files = self._file_versions()
        self._stop_requested = asyncio.Event()
        self._reload_requested = asyncio.Event()

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGHUP, self._reload_requested.set)
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self._stop_requested.set)
        app = application(self._api, self._exposition.packed_page, self._healthy, lambda: self._monitor.fresh)
        async with contextlib.AsyncExitStack() as stack:
            for service in self._services:
                stack.push_async_callback(service.stop)
                await service.start()
            await self._exposition.render()
            url = await stack.enter_async_context(self._listener.serving(app))
            jobs = [service.run for service in self._services]
            jobs += [self._render_metrics, self._handle_reloads, self._watchdog]
            jobs += [self._watch_files] if self._sources.watch else []
            tasks = [asyncio.create_task(_keep_running(job)) for job in jobs]
            log.info("listening", extra={"url": url, "version": __version__})
            self._notifier.ready(f"Listening on {url}")
            await self._stop_requested.wait()
            self._notifier.stopping()
            log.info("stopping")
            await cancel_and_wait(tasks)

    def _healthy(self) -> bool:
        """Whether the poll loop runs.

        It also runs while the broker is down, so an outage causes no restart.
        """
        monitor = self._config.monitor
        return time.monotonic() - self._monitor.turned_at < monitor.interval + monitor.stuck_after

    async def _render_metrics(self) -> None:
        rendered = None
        while True:
            if rendered == self._monitor.turned_at:
                await self._monitor.next_poll()
            rendered = self._monitor.turned_at
            await self._exposition.render()

    async def _watchdog(self) -> None:
        while seconds := self._notifier.watchdog_seconds:
            if self._healthy():
                self._notifier.alive()
            else:
                log.error("the poll loop is stuck; systemd's watchdog will restart the exporter")
            await asyncio.sleep(seconds / 4)

    async def _watch_files(self) -> None:
        """Reload when a file has changed and then stayed the same, so that half of a write is not read."""
        loaded = last = self._loaded_files
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            now = self._file_versions()
            if now == last != loaded:
                loaded = now
                self._reload_requested.set()
            last = now

    def _file_versions(self) -> list[tuple[int, int, int] | None]:
        http = self._config.http
        paths = [self._sources.file, http.token_file, http.cert_file, http.key_file]
        return [_version(path) for path in (*paths, *(token.file for token in http.tokens)) if path]

    async def _handle_reloads(self) -> None:
        while True:
            await self._reload_requested.wait()
            self._reload_requested.clear()
            self._notifier.reloading()
            status = "Reload failed: see the log"
            try:
                await self._reload()
                status = "Reloaded"
                log.info("reloaded")
            except GeowatchError as error:
                status = f"Reload refused: {error}"
                log.error("reload refused; the old config stays", extra={"error": str(error), "always": True})
            finally:
                if not self._stop_requested.is_set():
                    self._notifier.ready(status)

    async def _reload(self) -> None:
        """Load and apply the config. Everything that can fail is done before the first change."""
        old, new = self._config, self._sources.load()
        if BrokerSettings.of(new) != BrokerSettings.of(old):
            raise BadInput("The broker's settings changed: restart the exporter to use them.")
        if new.http.listen != old.http.listen or bool(new.http.cert_file) != bool(old.http.cert_file):
            raise BadInput("http.listen changed, or TLS was turned on or off: restart the exporter for that.")
        access, tls = Access(new.http), tls_context(new.http)
        for service in self._services:
            await service.reload(new)
        self._config, self._api.settings, self._api.access, self._listener.tls = new, new.http, access, tls
        self._api.cluster = new.name
        configure_logs(new.log.level, new.log.format)


def _version(path: Path) -> tuple[int, int, int] | None:
    """It follows links, since Kubernetes changes a file by pointing a link at a new one."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size


async def _keep_running(job: Callable[[], Awaitable[None]]) -> None:
    """Run a job again after an exception, so that a bug in one service does not stop the others."""
    while True:
        try:
            return await job()
        except Exception:
            log.exception("%s failed and will start again", job.__qualname__)
            await asyncio.sleep(RESTART_SECONDS)
