"""Changes to a salted set: checked against the topic as it is now, signed, and stored."""

import asyncio
import contextlib
from datetime import UTC, datetime

from exporter.salting.drafts import Signature, checked_cell, draft
from exporter.salting.history import origin
from exporter.salting.previews import Previews, objection
from exporter.salting.store import Store
from geowatch.api.plan import Plan
from geowatch.api.salting import Proposal, Undo
from geowatch.brokers import Broker, Denied, TopicLimits, Unsupported
from geowatch.errors import BadInput, Conflict, NotFound
from geowatch.keys.salted import SaltedSet
from geowatch.text import printable


class Editor:
    def __init__(self, broker: Broker, store: Store, previews: Previews) -> None:
        self._broker = broker
        self._store = store
        self._previews = previews
        self._turn = asyncio.Lock()
        """One change at a time, so that callers of one exporter queue instead of colliding."""

    async def apply(self, topic: str, plan: Plan, who: str) -> SaltedSet:
        if plan.topic not in (None, topic):
            raise BadInput(f"This plan is for {printable(plan.topic or '', 80)}, not for {topic}.")
        keys = await self._previews.keys(topic)
        async with self._turn:
            current = await self._store.base(topic, plan.base_version)
            for cell in {entry.cell for entry in plan.changes} - current.by_cell().keys():
                checked_cell(cell, keys.scheme if keys else None)
            return await self._commit(current, plan, who, plan.why)

    async def change(self, topic: str, proposal: Proposal, who: str, why: str | None) -> SaltedSet:
        async with self._turn:
            current = await self._store.base(topic)
            return await self._commit(current, await self._previews.proposed(current, proposal), who, why)

    async def undo(self, topic: str, undo: Undo, who: str) -> SaltedSet:
        async with self._turn:
            current = await self._store.base(topic, undo.base_version)
            target = await self._previews.undo_target(current)
            plan = await self._previews.restoring(current, target)
            why = undo.why or f"Undo version {origin(current)}"
            return await self._commit(current, plan, who, why, origin(target))

    async def _commit(
        self, current: SaltedSet, plan: Plan, who: str, why: str | None, restores: int | None = None
    ) -> SaltedSet:
        await self._check_topic(current.topic, plan)
        if not plan.changes and not plan.removals and restores is None:
            return current
        return await self._store.commit(
            draft(current, plan, Signature(who, datetime.now(UTC), why), restores)
        )

    async def _check_topic(self, name: str, plan: Plan) -> None:
        """Asks the broker, since the monitor's snapshot can be a poll old."""
        topic = (await self._broker.topics([name])).get(name)
        if topic is None:
            raise NotFound(f"Topic {name} no longer exists.")
        if len(topic.partitions) != plan.partitions:
            raise Conflict(
                f"{name} has {len(topic.partitions)} partitions, and this change was made for "
                f"{plan.partitions}. Plan afresh."
            )
        limits = TopicLimits()
        with contextlib.suppress(Denied, Unsupported):
            limits = (await self._broker.limits([name])).get(name, limits)
        if plan.changes and (reason := objection(topic, limits)):
            raise BadInput(reason)
