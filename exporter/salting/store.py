"""Reads and changes the salted sets in their topic. Only a change writes to it or creates it."""

import asyncio
import logging

from geowatch.brokers import Broker, BrokerDown, BrokerError
from geowatch.config.salting import SaltingSettings
from geowatch.errors import Conflict, Unavailable
from geowatch.keys.salted import SaltedSet
from geowatch.keys.stored import StoredSet, encode
from geowatch.routing.log import SaltedLog
from geowatch.tasks import is_set_within

logger = logging.getLogger(__name__)

_MIN_READ_INTERVAL = 0.1
_IDLE_READ_INTERVAL = 5
_READ_TIMEOUT = 4


class Store:
    def __init__(self, broker: Broker, settings: SaltingSettings) -> None:
        self.settings = settings
        self.log = SaltedLog(broker, settings.topic)
        self.error: str | None = None
        """Why the last read failed."""
        self._broker = broker
        self._read_requested = asyncio.Event()
        self._next_read = asyncio.Event()

    def reconfigure(self, settings: SaltingSettings) -> None:
        if settings.topic != self.settings.topic:
            self.log = SaltedLog(self._broker, settings.topic)
        self.settings = settings

    def known(self, topic: str) -> SaltedSet | None:
        """Return the set from memory, or None until the topic has been read."""
        return None if self.log.exists is None else self.log.current(topic)

    def problem(self, topic: str) -> str | None:
        if self.error is not None:
            return f"{self.settings.topic} cannot be read, so the salted set may be out of date. {self.error}"
        return self.log.problem(topic)

    async def run(self) -> None:
        """Read the topic at intervals, and on request. Callers that ask at the same time share one read."""
        task = asyncio.current_task()
        # A client library may swallow a cancellation, and a task group sends only one.
        while task is not None and not task.cancelling():
            self._read_requested.clear()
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
            await asyncio.sleep(_MIN_READ_INTERVAL)
            await is_set_within(self._read_requested, _IDLE_READ_INTERVAL)

    async def current(self, topic: str) -> SaltedSet:
        """Return the set as the broker has it now. During an outage, return it as it was last read."""
        self._read_requested.set()
        if self.error is None:
            await is_set_within(self._next_read, _READ_TIMEOUT)
        if (salted := self.known(topic)) is None:
            raise Unavailable(f"The salted set has not been read yet. {self.error or 'Try again shortly.'}")
        return salted

    async def base(self, topic: str, expected: int | None = None) -> SaltedSet:
        """Read the set that a change starts from. It never comes from memory."""
        await self.log.catch_up()
        if any(stored.newer_format for stored in self.log.sets.unread(topic)):
            raise Conflict(f"Nothing was changed. {self.log.problem(topic)}")
        current = self.log.current(topic)
        if expected is not None and expected != current.version:
            raise Conflict(
                f"The salted set of {topic} is at version {current.version}, and this change was made for "
                f"version {expected}. Look at the set again, and make a new plan."
            )
        return current

    async def commit(self, draft: SaltedSet) -> SaltedSet:
        """Store the draft as the next version. Raise Conflict if another writer's record came first."""
        topic = draft.topic
        await self.base(topic, draft.version)
        highest = max((stored.version or 0 for stored in self.log.sets.ranked(topic)), default=0)
        salted = draft.model_copy(update={"version": max(highest, draft.version) + 1})
        key, value = encode(salted)
        await self.log.create()
        try:
            position = await self.log.append([(key, value)])
        except BrokerDown as error:
            raise BrokerDown(
                "The change may or may not be stored: "
                f"look at `geowatch salt history` before you try again. {error}"
            ) from None
        if any(_wins_over(stored, salted.version, position) for stored in self.log.sets.ranked(topic)):
            raise Conflict(
                f"Someone else changed the salted set of {topic} at the same moment, and this change has "
                "no effect. Look at the set again, and make a new plan."
            )
        await self._trim(topic)
        return salted

    async def retention_warning(self) -> str | None:
        name, limits = self.settings.topic, await self.log.limits()
        if limits.deletes and limits.retention_seconds is not None:
            return f"Retention will delete the salted set from {name}: set its cleanup.policy to compact."
        return None

    async def _trim(self, topic: str) -> None:
        """Delete the versions beyond the history limit. Records that this release cannot read are kept."""
        kept = self.log.sets.history(topic)[: self.settings.history]
        oldest = min((stored.version or 0 for stored in kept), default=0)
        tombstones = [
            (stored.key, None)
            for stored in self.log.sets.ranked(topic)
            if (stored.version or 0) < oldest and stored.key is not None and stored.readable
        ]
        try:
            if tombstones:
                await self.log.write(tombstones)
        except BrokerError as error:
            logger.warning("old versions stay until the next change", extra={"error": str(error)})


def _wins_over(stored: StoredSet, version: int, position: int) -> bool:
    written_first = stored.position < position and (stored.version or 0) >= version
    return written_first and (stored.readable or stored.newer_format)
