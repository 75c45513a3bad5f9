"""The ReplayLease allows one replay of a topic at a time, among any number of exporters.

A job writes a claim to the ledger and renews it. The ledger's order is the same for every reader, so
all agree on the oldest claim, whose job holds the lease. A claim that is not renewed in time is evicted.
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
from geowatch.tasks import is_set_within

_WITHDRAW_SECONDS = 12


class ReplayLease:
    def __init__(self, broker: Broker, ledger: Ledger, topic: str, job: str, seconds: float) -> None:
        self._spell = broker.spell_position
        self._ledger, self._topic, self._job, self._seconds = ledger, topic, job, seconds
        self._since: int | str | None = None
        self._renewed_at = -math.inf
        self._renewing = asyncio.Lock()
        self._done = asyncio.Event()

    async def __aenter__(self) -> Self:
        await self._ledger.read_until()
        await self._ledger.create()
        await self._renew()
        self._renewal_task = asyncio.create_task(self._keep_renewing())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._done.set()
        try:
            with contextlib.suppress(GeowatchError, TimeoutError):
                async with asyncio.timeout(_WITHDRAW_SECONDS):
                    await self._renewal_task
                    await self._ledger.append([(stored.claim_key(self._job), None)])
        finally:
            self._renewal_task.cancel()

    async def try_acquire(self) -> bool:
        """Return whether this job holds the lease now. Expired claims before its own are evicted."""
        await self._ledger.read_until()
        await self.confirm()
        for queued in self._ledger.queue(self._topic):
            if queued.job == self._job:
                return True
            if time.monotonic() - queued.renewed_at < self._seconds or not await self._evict(queued):
                return False
        return False

    async def confirm(self) -> None:
        """Raise an error unless the claim is still valid, with at least half of its time left."""
        if time.monotonic() - self._renewed_at > self._seconds / 2:
            await self._renew()
        if not self._is_queued(self._job):
            raise Conflict(
                "This job's lease expired, and another exporter took over. Run the replay again for the rest."
            )

    def _is_queued(self, job: str) -> bool:
        return any(queued.job == job for queued in self._ledger.queue(self._topic))

    async def _renew(self) -> None:
        async with self._renewing:
            began = time.monotonic()
            claim = stored.Claim(job=self._job, topic=self._topic, since=self._since)
            position = await self._ledger.append([(stored.claim_key(self._job), stored.encode(claim))])
            if self._since is None:
                self._since = self._spell(position)
            self._renewed_at = began

    async def _keep_renewing(self) -> None:
        """Renew the claim until the job ends. `confirm` reports a failure."""
        while not await is_set_within(self._done, self._seconds / 4):
            with contextlib.suppress(GeowatchError):
                await self._renew()

    async def _evict(self, queued: QueuedJob) -> bool:
        key = stored.eviction_key(queued.job)
        eviction = stored.Eviction(job=queued.job, heard=self._spell(queued.position))
        await self._ledger.append([(key, stored.encode(eviction))])
        evicted = not self._is_queued(queued.job)
        obsolete = [key, stored.claim_key(queued.job)] if evicted else [key]
        await self._ledger.append([(obsolete_key, None) for obsolete_key in obsolete])
        return evicted
