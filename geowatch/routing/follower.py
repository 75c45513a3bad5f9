"""Keeping a Router current."""

import asyncio
import contextlib
import logging
import ssl
import threading
from collections.abc import Callable
from typing import Self

from pydantic import ValidationError

from geowatch.brokers import BrokerSettings
from geowatch.errors import BadInput, GeowatchError, Unavailable
from geowatch.routing.router import Router
from geowatch.routing.sources import Reading, Readings, from_broker, from_exporter, salted_url
from geowatch.routing.stored import DEFAULT_TOPIC

logger = logging.getLogger("geowatch.routing")

START_SECONDS = 10.0
_RESTART_PAUSE = 1.0


class Follower:
    """Updates a router from a thread and a connection of its own, so a busy producer cannot starve it.

    Use it with `with` or `async with`. Both wait up to ten seconds for the first set, and then go
    on with bare keys until it comes. Through any outage the router keeps the last good set.
    """

    def __init__(self, router: Router, source: Callable[[], Readings]) -> None:
        self.router = router
        self.problem: str | None = None
        """Why the router may be out of date; None while all is well."""
        self._source = source
        self._ready = threading.Event()
        self._running: tuple[threading.Thread, asyncio.Task[None]] | None = None

    @classmethod
    def broker(
        cls, router: Router, topic: str, settings: BrokerSettings, *, salted_topic: str = DEFAULT_TOPIC
    ) -> Self:
        """Follow the set of `topic`, the one that the keys are for, on either kind of broker."""
        return cls(router, lambda: from_broker(settings, topic, salted_topic))

    @classmethod
    def kafka(
        cls, router: Router, topic: str, bootstrap: str, *, salted_topic: str = DEFAULT_TOPIC, **more: object
    ) -> Self:
        """Further keywords are those of the config file's `[kafka]` section."""
        settings = _settings("kafka", {"bootstrap": bootstrap, **more})
        return cls.broker(router, topic, settings, salted_topic=salted_topic)

    @classmethod
    def redis(
        cls, router: Router, topic: str, url: str, *, salted_topic: str = DEFAULT_TOPIC, **more: object
    ) -> Self:
        """Further keywords are those of the config file's `[redis]` section."""
        return cls.broker(router, topic, _settings("redis", {"url": url, **more}), salted_topic=salted_topic)

    @classmethod
    def http(
        cls,
        router: Router,
        topic: str,
        url: str,
        *,
        token: str | None = None,
        tls: ssl.SSLContext | None = None,
        interval: float = 1.0,
    ) -> Self:
        """Ask the exporter at `url` every `interval` seconds; an unchanged set costs a bodiless 304."""
        address = salted_url(url, topic)
        token = token and token.strip()
        if token and not (token.isascii() and token.isprintable()):
            raise BadInput("The token must be one line of ASCII text.")
        if not interval > 0:
            raise BadInput("The follower's interval must be above 0 seconds.")
        return cls(router, lambda: from_exporter(address, topic, token, tls, interval))

    @property
    def ready(self) -> bool:
        """Whether a set, even an empty one, has been read."""
        return self._ready.is_set()

    def start(self, wait: float = START_SECONDS, *, required: bool = False) -> None:
        """With `required`, stop and raise Unavailable unless the first set comes within `wait` seconds."""
        self._launch()
        if self._ready.wait(wait) or not (wait or required):
            return
        reason = self.problem or "There was no answer."
        if required:
            self.stop()
            raise Unavailable(f"The salted set could not be read in {wait:g} s. {reason}")
        logger.warning("Keys stay bare until the salted set can be read. %s", reason)

    def stop(self) -> None:
        """The router keeps the set that it has."""
        running, self._running = self._running, None
        if running is None:
            return
        thread, task = running
        # A client library may swallow a cancellation that meets one of its own timeouts.
        while thread.is_alive():
            with contextlib.suppress(RuntimeError):
                task.get_loop().call_soon_threadsafe(task.cancel)
            thread.join(5)

    def __enter__(self) -> Self:
        self.start(START_SECONDS)
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    async def __aenter__(self) -> Self:
        self._launch()
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(START_SECONDS):
                    while not self.ready:
                        await asyncio.sleep(0.01)
        except asyncio.CancelledError:
            await asyncio.to_thread(self.stop)
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.stop)

    def _launch(self) -> None:
        if self._running is None:
            loop = asyncio.new_event_loop()
            task = loop.create_task(self._follow())
            thread = threading.Thread(target=_run, args=(task,), name="geowatch-follower", daemon=True)
            self._running = thread, task
            thread.start()

    async def _follow(self) -> None:
        while True:
            try:
                async with contextlib.aclosing(self._source()) as readings:
                    async for reading in readings:
                        self._take(reading)
            except Exception as error:
                # Whatever went wrong, a producer is better served by another try than by a dead thread.
                told = str(error) if isinstance(error, GeowatchError) else f"{type(error).__name__}."
                self._take(Reading(None, f"The follower starts again: {told}"))
            await asyncio.sleep(_RESTART_PAUSE)

    def _take(self, reading: Reading) -> None:
        salted, problem = reading
        if problem is not None and problem != self.problem:
            logger.warning("Keeping version %d of the salted set. %s", self.router.salted.version, problem)
        self.problem = problem
        if salted is None:
            return
        if salted.version and salted is not self.router.salted:
            self.router.update(salted)
            logger.info("Following version %d of the salted set of %s.", salted.version, salted.topic)
        self._ready.set()


def _run(task: asyncio.Task[None]) -> None:
    # The runner is here for its clean-up, which ends whatever a client library left on the loop.
    with asyncio.Runner(loop_factory=task.get_loop) as runner:
        runner.run(asyncio.wait([task]))


def _settings(section: str, fields: dict[str, object]) -> BrokerSettings:
    try:
        return BrokerSettings.model_validate({section: fields})
    except ValidationError as error:
        first = error.errors()[0]
        raise BadInput(f"{'.'.join(map(str, first['loc']))}: {first['msg']}.") from None
