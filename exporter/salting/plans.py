"""Makes plans: asks the planner, then adds place names, costs and the affected groups."""

import asyncio
import contextlib
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from pydantic import ValidationError

from exporter.monitor.snapshot import WatchedTopic
from exporter.salting.adoption import flag, routing_note
from exporter.salting.history import difference, undo_target
from exporter.salting.store import Store
from exporter.sampling.cells import TrafficView, place_of
from exporter.sampling.service import Sampling
from geowatch.analysis.key_source import key_source
from geowatch.analysis.planning import planner
from geowatch.analysis.planning.advice import CANNOT_HELP
from geowatch.analysis.planning.model import Constraints, Forecast, PlanResult
from geowatch.analysis.planning.preview import RequestedChanges, preview
from geowatch.api.plan import Plan, Prediction
from geowatch.api.salting import Proposal
from geowatch.api.state import GroupState
from geowatch.brokers import Topic, TopicLimits
from geowatch.config.daemon import Config
from geowatch.errors import BadInput, NotFound
from geowatch.keys.salted import Require, SaltedSet, canonical_cell
from geowatch.spatial.grids import GRIDS
from geowatch.text import counted, printable


class Plans:
    def __init__(self, config: Config, sampling: Sampling, store: Store) -> None:
        self.config = config
        self._sampling = sampling
        self._store = store

    async def best(self, view: TrafficView, current: SaltedSet, require: Require | None) -> Plan:
        """Plan the changes that even out the topic."""
        if reason := objection(view.watched.topic, view.watched.limits):
            result = PlanResult(Forecast.unknown(view.traffic), CANNOT_HELP, "cannot_help", [reason])
            return await self._build(view, current, result)
        result = await asyncio.to_thread(
            planner.plan, view.traffic, current, self._constraints(view, require)
        )
        return await self._build(view, current, result, view.notes)

    async def preview(self, view: TrafficView, current: SaltedSet, proposal: Proposal) -> Plan:
        """Plan the changes that a user asks for."""
        return await self._build(view, current, await self.evaluate(view, current, proposal))

    async def evaluate(self, view: TrafficView, current: SaltedSet, proposal: Proposal) -> PlanResult:
        """Check a proposal, choose any salts that it leaves open, and predict its effect."""
        if proposal.undo:
            if proposal.promote or proposal.demote or proposal.crowd:
                raise BadInput("An undo cannot be combined with other changes: preview them one by one.")
            _, result = await self.evaluate_undo(view, current)
            return result
        watched, removals = view.watched, listed_cells(current, proposal.demote)
        if (proposal.promote or proposal.crowd) and (reason := objection(watched.topic, watched.limits)):
            raise BadInput(reason)
        promote = {checked_cell(cell, view.traffic.grid): how for cell, how in proposal.promote.items()}
        requested = RequestedChanges((), promote, removals, proposal.crowd, watched.stream.resolution)
        try:
            return await self._predict(view, current, requested)
        except ValidationError as error:
            raise refusal(error) from None

    async def evaluate_undo(self, view: TrafficView, current: SaltedSet) -> tuple[SaltedSet, PlanResult]:
        """Return the set that an undo restores, and the changes that lead to it. No sample is needed."""
        target = await asyncio.to_thread(undo_target, current, self._store.log.sets.history(current.topic))
        changes, removals = difference(current, target)
        return target, await self._predict(view, current, RequestedChanges(changes, removals=removals))

    async def _predict(
        self,
        view: TrafficView,
        current: SaltedSet,
        requested: RequestedChanges,
        partitions: int | None = None,
    ) -> PlanResult:
        """With `partitions`, predict for a topic of that size that gets the same keys."""
        traffic = await asyncio.to_thread(view.traffic.rehashed, partitions) if partitions else view.traffic
        return await asyncio.to_thread(preview, traffic, current, self._constraints(view), requested)

    def _constraints(self, view: TrafficView, require: Require | None = None) -> Constraints:
        settings, watched = self.config.planner, view.watched
        return Constraints(
            now=datetime.now(UTC),
            target=settings.target,
            require=require or watched.stream.require or settings.require,
            entity_field=watched.stream.entity_field,
            rekeyed=key_source(watched.topic.name, self.config.validator).rekeyed,
            max_changes=settings.max_changes,
            hold=self.config.sampler.window,
            capacity=_capacity(watched),
        )

    async def _build(
        self, view: TrafficView, current: SaltedSet, result: PlanResult, notes: Sequence[str] = ()
    ) -> Plan:
        source = key_source(current.topic, self.config.validator)
        sample, forecast = view.traffic.sample, result.forecast
        groups, downstream = list(view.watched.state.groups), []
        if source.copied_to:
            with contextlib.suppress(NotFound):
                output = self._sampling.view(source.copied_to).watched
                groups += output.state.groups
                downstream.append(await self._downstream(view, current, result, output.topic))
        costs = []
        if result.changes or result.removals:
            warnings = [routing_note(current.topic, source), self._store.problem(current.topic)]
            if result.changes:
                warnings.append(await self._store.retention_warning())
                warnings += sorted({flag(entry, view.traffic) or "" for entry in result.changes})
            entity_field = view.watched.stream.entity_field
            costs = [*filter(None, warnings), *_costs(result, current, groups, entity_field, source.rekeyed)]
        return Plan(
            topic=current.topic,
            base_version=current.version,
            partitions=sample.partitions,
            cv_before=forecast.cv_before,
            cv_after=forecast.cv_after,
            peak_before=forecast.peak_before,
            peak_after=forecast.peak_after,
            rates_before=forecast.rates_before,
            rates_after=forecast.rates_after,
            spread_share=forecast.spread_share,
            changes=result.changes,
            removals=result.removals,
            places=await asyncio.to_thread(_places, view, result),
            window_seconds=sample.seconds,
            sampled_records=len(sample),
            outcome=result.outcome,
            summary=result.summary,
            advice=[*notes, *result.advice],
            groups=sorted({group.group for group in groups}),
            costs=costs,
            downstream=downstream,
        )

    async def _downstream(
        self, view: TrafficView, current: SaltedSet, result: PlanResult, output: Topic
    ) -> Prediction:
        """Predict the validator's output, which has the same partitions unless its count differs."""
        if len(output.partitions) != view.traffic.sample.partitions:
            requested = RequestedChanges(result.changes, removals=result.removals)
            result = await self._predict(view, current, requested, len(output.partitions))
        return Prediction(
            topic=output.name, cv_before=result.forecast.cv_before, cv_after=result.forecast.cv_after
        )


def objection(topic: Topic, limits: TopicLimits) -> str | None:
    """Say why no cell of this topic may be salted."""
    if limits.compacted:
        return (
            f"{topic.name} is compacted, so it is not salted: a cell's last value would be kept under each "
            "of its keys. Key it at a finer resolution instead."
        )
    return topic.unsaltable


def refusal(error: ValidationError) -> BadInput:
    first = error.errors()[0]
    where = "".join(f"{step}: " for step in first["loc"][:1])
    return BadInput(f"The change cannot be made: {where}{first['msg'].removeprefix('Value error, ')}.")


def checked_cell(text: str, scheme: str | None) -> str:
    """Return the cell's canonical id. `scheme` is the grid of the topic's keys, if that is known."""
    cell = canonical_cell(text)
    # A mistyped H3 cell is often a valid S2 token, of a cell a few centimetres wide.
    h3_shaped = len(cell) == 15 and cell.startswith("8")
    names = [scheme] if scheme in GRIDS else ["h3"] if h3_shaped else list(GRIDS)
    if all(GRIDS[name].size_of(cell) is None for name in names if name):
        raise BadInput(
            f"{printable(text, 40)} is not a cell of this topic's grid: copy one from `geowatch cells`, "
            "or ask `geowatch locate LAT LON`."
        )
    return cell


def listed_cells(current: SaltedSet, cells: Sequence[str]) -> list[str]:
    listed = current.by_cell()
    wanted = list(dict.fromkeys(map(canonical_cell, cells)))
    for cell in wanted:
        if cell not in listed:
            raise NotFound(
                f"{printable(cell, 40)} is not salted on {current.topic}: `geowatch salt list` shows what is."
            )
    return wanted


def _capacity(watched: WatchedTopic) -> float | None:
    """Estimate a consumer's top rate from the partitions where lag grows. The slowest group decides."""
    rates = [
        max(
            (partition.consume_rate or 0 for partition in group.partitions if partition.falling_behind),
            default=0,
        )
        for group in watched.state.groups
        if group.verdict in ("skewed", "under_scaled")
    ]
    return min(filter(None, rates), default=None)


def _places(view: TrafficView, result: PlanResult) -> dict[str, str]:
    cells = [*(entry.cell for entry in result.changes), *result.removals]
    return {cell: place for cell in cells if (place := place_of(view.traffic, cell, view.places))}


def _costs(
    plan: PlanResult,
    current: SaltedSet,
    groups: Sequence[GroupState],
    entity_field: str | None,
    rekeyed: bool,
) -> Iterator[str]:
    """Say what the change means for the topic's consumers and producers."""
    listed = current.by_cell()
    rerouted = [
        new for new in plan.changes if new.cell not in listed or not listed[new.cell].routes_like(new)
    ]
    if not rerouted and not plan.removals:
        return
    kinds = [entry.kind for entry in rerouted]
    if count := kinds.count("move"):
        yield f"Moved whole, and still in order: {counted(count, 'cell')}."
    if count := kinds.count("split"):
        yield f"Split, and in order only within each of seven sub-areas: {counted(count, 'cell')}."
    if count := kinds.count("entity"):
        if entity_field:
            yield f"Salted by entity, and in order only for each {entity_field}: {counted(count, 'cell')}."
        else:
            yield f"Salted with no order, since no entity_field is set: {counted(count, 'cell')}."
    if plan.removals:
        yield f"Back to the bare key, and to one partition each: {counted(len(plan.removals), 'cell')}."
    worst = max(groups, key=lambda group: group.lag or 0, default=None)
    size = f": {counted(worst.lag, 'record')} for {worst.group}" if worst and worst.lag else ""
    yield f"The backlog already written stays where it is{size}."
    yield "Until that backlog drains, a changed cell's new events can overtake its old ones."
    if rekeyed:
        yield "No producer needs to change: the validator applies the set, and keeps the old key in a header."
    else:
        yield "Producers must follow the set. While only some do, a changed cell has no order at all."
    if rerouted:
        example = rerouted[0]
        key = f"{example.prefix}{example.cell}{example.separator}{example.salts[0]}"
        yield f"Consumers that parse keys will see suffixes, as in {key}."
