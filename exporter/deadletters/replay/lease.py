"""One replay of a topic at a time, among any number of exporters.

A job writes a claim to the ledger and renews it. The ledger's order is the same for every reader, so
all agree on which claim is the oldest; that job sends. A claim that stays silent for a lease is evicted.
"""

import asyncio
import contextlib
import math
import time
from typing import Self

from exporter.deadletters.replay import ledger as stored
from exporter.deadletters.replay.ledger import Ledger, QueuedJob
from geowatch.brokers import Broker
from geowatch.errors import Conflict, GeowatchError

_WITHDRAW_SECONDS = 12


class ReplayLease:
    def __init__(self, broker: Broker, ledger: Ledger, topic: str, job: str, lease: float) -> None:
        self._spell = broker.spell_position
        self._ledger, self._topic, self._job, self._lease = ledger, topic, job, lease
        self._since: int | str | None = None
        self._renewed = -math.inf
        self._renewing = asyncio.Lock()
        self._done = asyncio.Event()

    async def __aenter__(self) -> Self:
        await self._ledger.create()
        await self._renew()
        self._keeper = asyncio.create_task(self._keep())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._done.set()
        try:
            with contextlib.suppress(GeowatchError, TimeoutError):
                async with asyncio.timeout(_WITHDRAW_SECONDS):
                    await self._keeper
                    await self._ledger.append([(stored.claim_key(self._job), None)])
        finally:
            self._keeper.cancel()

    async def has_come(self) -> bool:
        await self._ledger.read()
        await self.confirm()
        for place in self._ledger.queue(self._topic):
            if place.job == self._job:
                return True
            if time.monotonic() - place.heard_at < self._lease or not await self._evict(place):
                return False
        return False

    async def confirm(self) -> None:
        """Raises unless the claim stands, with at least half its lease left."""
        if time.monotonic() - self._renewed > self._lease / 2:
            await self._renew()
        if not self._queued(self._job):
            raise Conflict(
                "This job was silent for so long that another exporter took over. Run it again for the rest."
            )

    def _queued(self, job: str) -> bool:
        return any(place.job == job for place in self._ledger.queue(self._topic))

    async def _renew(self) -> None:
        async with self._renewing:
            began = time.monotonic()
            claim = stored.Claim(job=self._job, topic=self._topic, since=self._since)
            position = await self._ledger.append([(stored.claim_key(self._job), claim)])
            if self._since is None:
                self._since = self._spell(position)
            self._renewed = began

    async def _keep(self) -> None:
        """A failure here shows in `confirm`."""
        while not await is_set_within(self._done, self._lease / 4):
            with contextlib.suppress(GeowatchError):
                await self._renew()

    async def _evict(self, place: QueuedJob) -> bool:
        key = stored.eviction_key(place.job)
        await self._ledger.append([(key, stored.Eviction(job=place.job, heard=self._spell(place.position)))])
        gone = not self._queued(place.job)
        await self._ledger.append([(spent, None) for spent in (key, *[stored.claim_key(place.job)] * gone)])
        return gone


async def is_set_within(event: asyncio.Event, seconds: float) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()
