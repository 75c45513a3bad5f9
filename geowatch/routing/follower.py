"""Keeps a Router's salted set current, from the broker or from an exporter."""

import asyncio
import contextlib
import json
import logging
import ssl
import threading
from collections.abc import AsyncGenerator, AsyncIterable, Callable
from typing import NamedTuple, Self
from urllib.parse import quote, urlsplit

from pydantic import ValidationError

from geowatch.brokers import BrokerSettings
from geowatch.errors import BadInput, GeowatchError, Unavailable
from geowatch.keys.salted import SaltedSet
from geowatch.keys.stored import DEFAULT_TOPIC
from geowatch.routing.log import SaltedLog
from geowatch.routing.router import Router
from geowatch.text import printable

logger = logging.getLogger("geowatch.routing")

START_SECONDS = 10.0
_RESTART_PAUSE = 1.0
_MAX_WAIT_SECONDS = 5.0
_RETRY_PAUSE = 0.5
_MAX_REPLY_BYTES = 16 << 20


class SetUpdate(NamedTuple):
    salted: SaltedSet | None
    """None when the source could not be read."""
    problem: str | None = None


SetUpdates = AsyncGenerator[SetUpdate, None]


async def from_broker(settings: BrokerSettings, topic: str, salted_topic: str) -> SetUpdates:
    async with settings.connect() as broker:
        log = SaltedLog(broker, salted_topic, only=topic)
        while True:
            try:
                await log.catch_up()
                yield SetUpdate(log.current(topic), log.problem(topic))
                await log.wait(_MAX_WAIT_SECONDS)
            except GeowatchError as error:
                yield SetUpdate(None, str(error))
                await asyncio.sleep(_RETRY_PAUSE)


def salted_url(exporter: str, topic: str) -> str:
    try:
        parts = urlsplit(exporter)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or "@" in parts.netloc:
        raise BadInput("Give the exporter's address as http://HOST:PORT or https://HOST:PORT, with no login.")
    return f"{exporter.rstrip('/')}/api/v1/topics/{quote(topic, safe='')}/salted"


async def from_exporter(
    url: str, topic: str, token: str | None, tls: ssl.SSLContext | None, interval: float
) -> SetUpdates:
    import aiohttp

    headers = {"Authorization": f"Bearer {token}"} if token else {}
    current = SaltedSet(topic=topic)
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=10)) as session:
        while True:
            try:
                async with session.get(url, headers=headers, ssl=tls or True, allow_redirects=False) as reply:
                    if reply.status != 304:
                        received = _parse_reply(reply.status, await _body(reply.content.iter_any()), topic)
                        current = received if supersedes(received, current) else current
                        headers["If-None-Match"] = reply.headers.get("ETag", '""')
                yield SetUpdate(current)
            except (aiohttp.ClientError, OSError) as error:
                yield SetUpdate(None, f"{url} gave no answer ({type(error).__name__}).")
            except Unavailable as error:
                yield SetUpdate(None, f"{url} {error}")
            await asyncio.sleep(interval)


def supersedes(received: SaltedSet, current: SaltedSet) -> bool:
    """Whether a set is newer. An exporter may serve an old version, but a new topic restarts at 1."""
    written_later = received.when is not None and current.when is not None and received.when > current.when
    return received.version > current.version or written_later


async def _body(content: AsyncIterable[bytes]) -> bytes:
    body = bytearray()
    async for chunk in content:
        body += chunk
        if len(body) > _MAX_REPLY_BYTES:
            raise Unavailable(f"sent more than {_MAX_REPLY_BYTES:,} bytes.")
    return bytes(body)


def _parse_reply(status: int, body: bytes, topic: str) -> SaltedSet:
    try:
        fields = json.loads(body)
        if status != 200:
            raise Unavailable(f"answered {status}: {printable(str(fields['error']), 300)}")
        required = {"version": fields["version"], "entries": fields["entries"]}
        return SaltedSet.model_validate({**fields, **required, "topic": topic})
    except (ValueError, KeyError, TypeError, RecursionError):
        raise Unavailable(f"answered {status}, but with no salted set that this release can read.") from None


class Follower:
    """Updates a router from a thread and a connection of its own, so a busy producer cannot delay it.

    Use it with `with` or `async with`. Both wait up to ten seconds for the first set, and then go
    on with unsalted keys until it comes. During an outage the router keeps the last good set.
    """

    def __init__(self, router: Router, source: Callable[[], SetUpdates]) -> None:
        self.router = router
        self.problem: str | None = None
        """Why the router may be out of date; None if there is no problem."""
        self._source = source
        self._ready = threading.Event()
        self._running: tuple[threading.Thread, asyncio.Task[None]] | None = None

    @classmethod
    def broker(
        cls, router: Router, topic: str, settings: BrokerSettings, *, salted_topic: str = DEFAULT_TOPIC
    ) -> Self:
        """Follow the set of `topic`, the topic that the keys are for, on Kafka or Redis."""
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
        """Ask the exporter at `url` every `interval` seconds; an unchanged set is an empty 304 reply."""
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
        """Stop following. The router keeps its current set."""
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
                async with contextlib.aclosing(self._source()) as updates:
                    async for update in updates:
                        self._apply(update)
            except Exception as error:
                # Retry after any error. If the thread ended, the producer would never see a new set.
                cause = str(error) if isinstance(error, GeowatchError) else f"{type(error).__name__}."
                self._apply(SetUpdate(None, f"The follower starts again: {cause}"))
            await asyncio.sleep(_RESTART_PAUSE)

    def _apply(self, update: SetUpdate) -> None:
        salted, problem = update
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
    # When the runner closes, it ends the tasks that a client library left on the loop.
    with asyncio.Runner(loop_factory=task.get_loop) as runner:
        runner.run(asyncio.wait([task]))


def _settings(section: str, fields: dict[str, object]) -> BrokerSettings:
    try:
        return BrokerSettings.model_validate({section: fields})
    except ValidationError as error:
        first = error.errors()[0]
        raise BadInput(f"{'.'.join(map(str, first['loc']))}: {first['msg']}.") from None
