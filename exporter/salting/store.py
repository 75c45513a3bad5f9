"""The salted sets in their topic. It writes and creates nothing until it is asked for a change."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable

from geowatch.brokers import Broker, BrokerDown, BrokerError, NoSuchTopic, ProducerRecord
from geowatch.config.salting import SaltingSettings
from geowatch.errors import Conflict, Unavailable
from geowatch.keys.salted import SaltedSet
from geowatch.keys.stored import StoredSet, encode
from geowatch.routing.log import SaltedLog

logger = logging.getLogger(__name__)

_LEAST_PAUSE = 0.1
_IDLE_PAUSE = 5
_READ_PATIENCE = 4
_WRITE_PATIENCE = 15
_UNSURE = "The change may or may not be stored: look at `geowatch salt history` before you try again."


class Store:
    def __init__(self, broker: Broker, settings: SaltingSettings) -> None:
        self.settings = settings
        self.log = SaltedLog(broker, settings.topic)
        self.error: str | None = None
        """Why the last read failed."""
        self._broker = broker
        self._wanted = asyncio.Event()
        self._next_read = asyncio.Event()

    def reconfigure(self, settings: SaltingSettings) -> None:
        if settings.topic != self.settings.topic:
            self.log = SaltedLog(self._broker, settings.topic)
        self.settings = settings

    def known(self, topic: str) -> SaltedSet | None:
        """From memory; None until the topic has been read."""
        return None if self.log.exists is None else self.log.current(topic)

    def problem(self, topic: str) -> str | None:
        if self.error is not None:
            return f"{self.settings.topic} cannot be read, so the salted set may be out of date. {self.error}"
        return self.log.problem(topic)

    async def run(self) -> None:
        """Read now and then, and on demand. However many callers ask, they share one read."""
        task = asyncio.current_task()
        # A client library may swallow a cancellation, and a task group sends only one.
        while task is not None and not task.cancelling():
            self._wanted.clear()
            this_read, self._next_read = self._next_read, asyncio.Event()
            try:
                await self.log.catch_up()
                self.error = None
            except BrokerError as error:
                if self.error is None:
                    logger.warning("cannot read the salted set", extra={"error": str(error)})
                self.error = str(error)
            finally:
                this_read.set()
            await asyncio.sleep(_LEAST_PAUSE)
            await _within(_IDLE_PAUSE, self._wanted)

    async def current(self, topic: str) -> SaltedSet:
        """As the broker has it now; during an outage, as it was last read."""
        self._wanted.set()
        if self.error is None:
            await _within(_READ_PATIENCE, self._next_read)
        if (salted := self.known(topic)) is None:
            raise Unavailable(f"The salted set has not been read yet. {self.error or 'Try again shortly.'}")
        return salted

    async def base(self, topic: str, expected: int | None = None) -> SaltedSet:
        """The set for a change to build on, never from memory."""
        await self.log.catch_up()
        if any(stored.newer_format for stored in self.log.ledger.unread(topic)):
            raise Conflict(f"Nothing was changed. {self.log.problem(topic)}")
        current = self.log.current(topic)
        if expected is not None and expected != current.version:
            raise Conflict(
                f"The salted set of {topic} is at version {current.version}, and this change was made for "
                f"version {expected}. Look at it again, and plan afresh."
            )
        return current

    async def commit(self, draft: SaltedSet) -> SaltedSet:
        """Store the draft as the successor of its `version`, and return once it is seen to have won."""
        topic = draft.topic
        await self.base(topic, draft.version)
        highest = max((stored.version or 0 for stored in self.log.ledger.ranked(topic)), default=0)
        salted = draft.model_copy(update={"version": max(highest, draft.version) + 1})
        key, value = encode(salted)
        if not self.log.exists:
            await self._create()
        position = await self._write(key, value)
        if any(_beats(stored, salted.version, position) for stored in self.log.ledger.ranked(topic)):
            raise Conflict(
                f"Someone else changed the salted set of {topic} at the same moment, and this change has "
                "no effect. Look at it again, and plan afresh."
            )
        await self._trim(topic)
        return salted

    async def retention_warning(self) -> str | None:
        name = self.settings.topic
        with contextlib.suppress(BrokerError):
            limits = (await self._broker.limits([name])).get(name) if self.log.exists else None
            if limits is not None and limits.deletes and limits.retention_seconds is not None:
                return f"Retention will delete the salted set from {name}: set its cleanup.policy to compact."
        return None

    async def _create(self) -> None:
        name = self.settings.topic
        await self._broker.create_topic(name, 1, compacted=True)
        await self._read_until(lambda: bool(self.log.exists), f"{name} was created, but does not show yet.")

    async def _write(self, key: bytes, value: bytes) -> int:
        try:
            [written] = await self._broker.write(
                self.settings.topic, [ProducerRecord(key, value, partition=0)]
            )
            await self._read_until(lambda: self.log.has_read(written.position), "It could not be read back.")
        except BrokerDown as error:
            raise BrokerDown(f"{_UNSURE} {error}") from None
        return written.position

    async def _read_until(self, seen: Callable[[], bool], otherwise: str) -> None:
        deadline = time.monotonic() + _WRITE_PATIENCE
        while True:
            with contextlib.suppress(BrokerDown, NoSuchTopic):
                await self.log.catch_up()
            if seen():
                return
            if time.monotonic() > deadline:
                raise BrokerDown(otherwise)
            await asyncio.sleep(_LEAST_PAUSE)

    async def _trim(self, topic: str) -> None:
        """Records that this release cannot read are not its to delete."""
        ledger = self.log.ledger
        kept = ledger.history(topic)[: self.settings.history]
        oldest = min((stored.version or 0 for stored in kept), default=0)
        tombstones = [
            ProducerRecord(stored.key, None, partition=0)
            for stored in ledger.ranked(topic)
            if (stored.version or 0) < oldest and stored.key is not None and stored.readable
        ]
        try:
            if tombstones:
                await self._broker.write(self.settings.topic, tombstones)
        except BrokerError as error:
            logger.warning("old versions stay until the next change", extra={"error": str(error)})


def _beats(stored: StoredSet, version: int, position: int) -> bool:
    earlier_rival = stored.position < position and (stored.version or 0) >= version
    return earlier_rival and (stored.readable or stored.newer_format)


async def _within(seconds: float, event: asyncio.Event) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
