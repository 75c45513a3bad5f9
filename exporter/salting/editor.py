"""Changes a salted set: checks the change against the topic, records who made it, and stores it."""

import asyncio
import contextlib
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from pydantic import ValidationError

from exporter.salting.history import origin
from exporter.salting.plans import Plans, checked_cell, listed_cells, objection, predicted, refusal
from exporter.salting.store import Store
from exporter.sampling.cells import TrafficView
from geowatch.analysis.planning.model import PlanResult
from geowatch.api.plan import HandoverPrediction, Plan
from geowatch.api.salting import Proposal, Undo
from geowatch.brokers import Broker, Denied, TopicLimits, Unsupported
from geowatch.errors import BadInput, Conflict, NotFound
from geowatch.keys.salted import MAX_NOTE, Entry, HandoverMode, SaltedSet
from geowatch.text import printable


class Signature(NamedTuple):
    who: str
    when: datetime
    why: str | None


class Edit(NamedTuple):
    """The part of a plan that is stored."""

    changes: Sequence[Entry]
    removals: Sequence[str]
    partitions: int
    predicted_cv: float | None = None
    handover: HandoverMode | None = None
    """None where producers follow the set."""
    prediction: HandoverPrediction | None = None
    moved_share: float | None = None

    @classmethod
    def of(cls, result: PlanResult, view: TrafficView, handover: HandoverMode | None) -> "Edit":
        return cls(
            result.changes,
            result.removals,
            view.traffic.sample.partitions,
            result.forecast.cv_after,
            handover,
            predicted(result, handover or "immediate"),
            result.effect.moved_share,
        )


class Editor:
    def __init__(self, broker: Broker, store: Store, plans: Plans) -> None:
        self._broker = broker
        self._store = store
        self._plans = plans
        self._lock = asyncio.Lock()
        """Makes the callers of one exporter wait for each other, so that they get no version conflict."""

    async def apply(self, view: TrafficView, plan: Plan, who: str) -> SaltedSet:
        topic = view.watched.topic.name
        if plan.topic not in (None, topic):
            raise BadInput(f"This plan is for {printable(plan.topic or '', 80)}, not for {topic}.")
        if plan.cluster not in (None, self._plans.config.name):
            raise Conflict(f"This plan is for cluster {printable(plan.cluster or '', 40)}. Plan again here.")
        async with self._lock:
            current = await self._store.base(topic, plan.base_version)
            for cell in {entry.cell for entry in plan.changes} - current.by_cell().keys():
                checked_cell(cell, view.traffic.grid)
            mode = self._plans.handover_mode(topic, plan.handover)
            prediction = plan.ordered if mode == "ordered" else plan.immediate
            edit = Edit(
                plan.changes,
                plan.removals,
                plan.partitions,
                plan.cv_after,
                mode,
                prediction,
                plan.moved_share,
            )
            return await self._commit(current, edit, who, plan.why)

    async def commit(self, topic: str, base_version: int, edit: Edit, who: str, why: str) -> SaltedSet:
        """Store a change that the exporter has planned itself."""
        async with self._lock:
            return await self._commit(await self._store.base(topic, base_version), edit, who, why)

    async def change(self, view: TrafficView, proposal: Proposal, who: str, why: str | None) -> SaltedSet:
        async with self._lock:
            current = await self._store.base(view.watched.topic.name)
            result = await self._plans.evaluate(view, current, proposal)
            mode = self._plans.handover_mode(current.topic, proposal.handover)
            return await self._commit(current, Edit.of(result, view, mode), who, why)

    async def undo(self, view: TrafficView, undo: Undo, who: str) -> SaltedSet:
        async with self._lock:
            current = await self._store.base(view.watched.topic.name, undo.base_version)
            target, result = await self._plans.evaluate_undo(view, current)
            why = undo.why or f"Undo version {origin(current)}"
            mode = self._plans.handover_mode(current.topic, undo.handover, undone=current)
            return await self._commit(current, Edit.of(result, view, mode), who, why, origin(target))

    async def _commit(
        self, current: SaltedSet, edit: Edit, who: str, why: str | None, restores: int | None = None
    ) -> SaltedSet:
        await self._check_topic(current.topic, edit)
        if not edit.changes and not edit.removals and restores is None:
            return current
        return await self._store.commit(
            draft(current, edit, Signature(who, datetime.now(UTC), why), restores)
        )

    async def _check_topic(self, name: str, edit: Edit) -> None:
        """Check the topic on the broker, since the monitor's snapshot can be a poll old."""
        topic = (await self._broker.topics([name])).get(name)
        if topic is None:
            raise NotFound(f"Topic {name} no longer exists.")
        if len(topic.partitions) != edit.partitions:
            raise Conflict(
                f"{name} has {len(topic.partitions)} partitions, and this change was made for "
                f"{edit.partitions}. Plan again."
            )
        limits = TopicLimits()
        with contextlib.suppress(Denied, Unsupported):
            limits = (await self._broker.limits([name])).get(name, limits)
        if edit.changes and (reason := objection(topic, limits)):
            raise BadInput(reason)


def draft(current: SaltedSet, edit: Edit, signature: Signature, restores: int | None = None) -> SaltedSet:
    """Return the set with the changes made. It keeps the `version` that it builds on."""
    removals = set(listed_cells(current, edit.removals))
    entries = {cell: entry for cell, entry in current.by_cell().items() if cell not in removals}
    touched = [*removals, *(entry.cell for entry in edit.changes)]
    if len(set(touched)) < len(touched):
        raise BadInput("The plan names a cell twice: keep one change or removal for each.")
    signature = signature._replace(who=signature.who[:MAX_NOTE])
    for entry in edit.changes:
        entries[entry.cell] = _signed(entry, entries.get(entry.cell), signature, edit.partitions)
    prediction = edit.prediction or HandoverPrediction()
    try:
        return SaltedSet(
            topic=current.topic,
            version=current.version,
            entries=tuple(entries.values()),
            predicted_cv=edit.predicted_cv,
            predicted_recovery_seconds=prediction.recovery_seconds,
            predicted_overtaking_events=prediction.overtaking_events,
            moved_share=edit.moved_share,
            handover=edit.handover,
            restores=restores,
            **signature._asdict(),
        )
    except ValidationError as error:
        raise refusal(error) from None


def _signed(entry: Entry, old: Entry | None, signature: Signature, partitions: int) -> Entry:
    """Record who changed the entry. Adoption is measured from `when`, so that changes only with the keys."""
    same_keys = old is not None and old.routes_like(entry)
    return entry.model_copy(
        update={
            "who": signature.who,
            "when": old.when if old and same_keys else signature.when,
            "why": entry.why or signature.why,
            "partitions": entry.partitions or partitions,
        }
    )
