"""Plans as a person needs to see them: predicted, with their costs and the groups affected."""

import asyncio
import contextlib

from pydantic import ValidationError

from exporter.monitor.service import Monitor
from exporter.salting.adoption import flag
from exporter.salting.costs import costs, routing_note
from exporter.salting.drafts import checked_cell, listed_cells, refusal
from exporter.salting.history import difference, undo_target
from exporter.salting.store import Store
from exporter.sampling.service import Sampling
from geowatch.analysis.planning.advice import CANNOT_HELP
from geowatch.api.cells import Cells
from geowatch.api.plan import Plan, Prediction
from geowatch.api.salting import Proposal
from geowatch.api.state import GroupState
from geowatch.brokers import Topic, TopicLimits
from geowatch.config.validator import ValidatorSettings
from geowatch.errors import BadInput, NotFound, Unavailable
from geowatch.keys.salted import Require, SaltedSet


def objection(topic: Topic, limits: TopicLimits) -> str | None:
    """Why no cell of this topic may be salted."""
    if limits.compacted:
        return (
            f"{topic.name} is compacted, so it is not salted: a cell's last value would live on under each "
            "of its keys. Key it at a finer resolution instead."
        )
    return topic.unsaltable


class Previews:
    def __init__(
        self, validator: ValidatorSettings | None, monitor: Monitor, traffic: Sampling, store: Store
    ) -> None:
        self.validator = validator
        self._monitor = monitor
        self._traffic = traffic
        self._store = store

    async def keys(self, topic: str) -> Cells | None:
        """The grid, resolution and partitioners of the topic's keys, as far as sampling has shown them."""
        with contextlib.suppress(Unavailable):
            return await self._traffic.cells(topic, 1)
        return None

    async def best(self, current: SaltedSet, require: Require | None) -> Plan:
        watched = self._monitor.watched(current.topic)
        if reason := objection(watched.topic, watched.limits):
            return self._unpredicted(current, CANNOT_HELP, outcome="cannot_help", advice=[reason])
        return await self._traffic.plan(current, require)

    async def proposed(self, current: SaltedSet, proposal: Proposal) -> Plan:
        watched = self._monitor.watched(current.topic)
        if proposal.undo:
            if proposal.promote or proposal.demote or proposal.crowd:
                raise BadInput("An undo cannot be combined with other changes: preview them one by one.")
            return await self.restoring(current, await self.undo_target(current))
        removals = listed_cells(current, proposal.demote)
        if not proposal.promote and proposal.crowd is None:
            return await self._predict(current, self._unpredicted(current, removals=removals))
        if reason := objection(watched.topic, watched.limits):
            raise BadInput(reason)
        keys = await self.keys(current.topic)
        promote = {
            checked_cell(cell, keys.scheme if keys else None): how for cell, how in proposal.promote.items()
        }
        try:
            return await self._traffic.preview(
                current, promote=promote, removals=removals, crowd=proposal.crowd
            )
        except ValidationError as error:
            raise refusal(error) from None

    async def undo_target(self, current: SaltedSet) -> SaltedSet:
        return await asyncio.to_thread(undo_target, current, self._store.log.ledger.history(current.topic))

    async def restoring(self, current: SaltedSet, target: SaltedSet) -> Plan:
        changes, removals = difference(current, target)
        return await self._predict(current, self._unpredicted(current, changes=changes, removals=removals))

    async def explained(self, current: SaltedSet, plan: Plan) -> Plan:
        topic, validator = current.topic, self.validator
        watched = self._monitor.watched(topic)
        groups, downstream = list(watched.state.groups), []
        if validator is not None and topic == validator.input_topic and not validator.rekey:
            with contextlib.suppress(NotFound):
                more, prediction = await self._inherited(current, plan, validator.output_topic)
                groups += more
                downstream.append(prediction)
        warnings = [routing_note(topic, validator), self._store.problem(topic)]
        if plan.changes:
            keys = await self.keys(topic)
            warnings.append(await self._store.retention_warning())
            warnings += sorted({flag(entry, plan.partitions, keys) or "" for entry in plan.changes})
        rekeyed = validator is not None and validator.rekey and topic == validator.output_topic
        sentences = list(costs(plan, current, groups, watched.stream.entity_field, rekeyed))
        return plan.model_copy(
            update={
                "groups": sorted({group.group for group in groups}),
                "costs": [*filter(None, warnings), *sentences] if plan.changes or plan.removals else [],
                "downstream": downstream,
            }
        )

    async def _inherited(
        self, current: SaltedSet, plan: Plan, output: str
    ) -> tuple[list[GroupState], Prediction]:
        """The validator keeps a record's partition number where it can, and else hashes the same key."""
        watched = self._monitor.watched(output)
        count = len(watched.topic.partitions)
        if count != plan.partitions:
            blank = self._unpredicted(current, changes=plan.changes, removals=plan.removals)
            plan = await self._predict(current, blank, count)
        return watched.state.groups, Prediction(
            topic=output, cv_before=plan.cv_before, cv_after=plan.cv_after
        )

    async def _predict(self, current: SaltedSet, blank: Plan, partitions: int | None = None) -> Plan:
        """Taking a change back must be possible with no sample at all."""
        with contextlib.suppress(Unavailable):
            return await self._traffic.preview(
                current, entries=blank.changes, removals=blank.removals, partitions=partitions
            )
        return blank

    def _unpredicted(
        self, current: SaltedSet, summary: str = "The effect cannot be predicted yet.", **fields: object
    ) -> Plan:
        count = len(self._monitor.watched(current.topic).topic.partitions)
        known = {"topic": current.topic, "base_version": current.version, "partitions": count}
        return Plan.model_validate({**known, "summary": summary, **fields})
