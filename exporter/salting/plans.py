"""Makes plans: asks the planner, then adds place names, costs and the affected groups."""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
from pydantic import ValidationError

from exporter.monitor.snapshot import WatchedTopic
from exporter.salting.adoption import flag, routing_note
from exporter.salting.costs import costs
from exporter.salting.history import difference, undo_target
from exporter.salting.store import Store
from exporter.sampling.cells import TrafficView, place_of
from exporter.sampling.service import Sampling
from exporter.validator.handover.policy import HandoverPolicy
from exporter.validator.supervisor.service import Validator
from geowatch.analysis.attribution.sample import NO_ENTITY
from geowatch.analysis.key_source import key_source
from geowatch.analysis.planning import planner
from geowatch.analysis.planning.advice import CANNOT_HELP, VALIDATOR_LATE
from geowatch.analysis.planning.backlog import GroupBacklog
from geowatch.analysis.planning.model import Constraints, Forecast, PlanResult
from geowatch.analysis.planning.preview import RequestedChanges, preview
from geowatch.analysis.planning.recovery import ValidatorInput
from geowatch.analysis.planning.resolutions import at_next_resolutions
from geowatch.api.handover import Handover
from geowatch.api.plan import HandoverPrediction, Plan, PlanQuery, Prediction, ResolutionPrediction
from geowatch.api.salting import Proposal
from geowatch.api.state import GroupState
from geowatch.brokers import Topic, TopicLimits
from geowatch.config.daemon import Config
from geowatch.errors import BadInput, NotFound
from geowatch.keys.salted import HandoverMode, SaltedSet, canonical_cell
from geowatch.spatial.grids import GRIDS
from geowatch.text import printable

_NOT_READING = ("stopped", "stalled")
_MIN_WITH_ENTITY = 0.99


class Plans:
    def __init__(self, config: Config, sampling: Sampling, store: Store, validator: Validator) -> None:
        self.config = config
        self._sampling = sampling
        self._store = store
        self._validator = validator

    async def best(self, view: TrafficView, current: SaltedSet, query: PlanQuery) -> Plan:
        """Plan the changes that even out the topic, and that clear its backlog."""
        constraints, unknown = self.constraints(view, query), Forecast.unknown(view.traffic)
        handover = self.handover_status(current.topic)
        if reason := objection(view.watched.topic, view.watched.limits):
            result = PlanResult(unknown, CANNOT_HELP, "cannot_help", [reason])
        elif handover and any(state.phase != "waiting" for state in handover.partitions):
            advice = ["Plan again when the handover has ended, or undo the change."]
            result = PlanResult(unknown, handover.summary or "", "waiting", advice)
        else:
            result = await asyncio.to_thread(planner.plan, view.traffic, current, constraints)
            late = [VALIDATOR_LATE] if self.is_validator_late(current.topic) else []
            result = replace(result, advice=[*view.notes, *late, *result.advice])
        finer = await asyncio.to_thread(lambda: list(at_next_resolutions(view.traffic)))
        return await self._build(view, current, result, constraints, finer)

    async def preview(self, view: TrafficView, current: SaltedSet, proposal: Proposal) -> Plan:
        """Plan the changes that a user asks for."""
        mode = self.handover_mode(current.topic, proposal.handover, undone=current if proposal.undo else None)
        constraints = self.constraints(view, PlanQuery(handover=mode, balance="records"))
        return await self._build(view, current, await self.evaluate(view, current, proposal), constraints)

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
        return await asyncio.to_thread(preview, traffic, current, self.constraints(view), requested)

    def constraints(self, view: TrafficView, query: PlanQuery | None = None) -> Constraints:
        settings, watched, query = self.config.planner, view.watched, query or PlanQuery()
        topic, state = watched.topic.name, watched.state
        by_bytes = any(group.cause == "bytes" for group in state.groups)
        return Constraints(
            now=datetime.now(UTC),
            target=settings.target,
            require=query.require or watched.stream.require or settings.require,
            entity_field=entity_field(view),
            rekeyed=key_source(topic, self.config.validator).rekeyed,
            max_changes=settings.max_changes,
            hold=self.config.sampler.window,
            capacity=_capacity(watched),
            sustained_rate=state.sustained_rate,
            balance=query.balance or ("bytes" if by_bytes else "records"),
            groups=self.backlogs(watched),
            spare_late=settings.spare_late,
            handover=self.handover_mode(topic, query.handover) or "immediate",
            source=self._validator_input(watched),
        )

    def backlogs(self, watched: WatchedTopic) -> list[GroupBacklog]:
        """Describe the reading groups, and those of an output that has the same keys and partitions."""
        count = len(watched.topic.partitions)
        policy, usual_wait = HandoverPolicy.of(self.config), self.config.monitor.behind_after
        return [
            GroupBacklog.of(group, count, usual_wait, protected=policy.protects(group.group))
            for group in self._groups(watched)
            if group.verdict not in _NOT_READING
        ]

    def stuck_groups(self, watched: WatchedTopic) -> list[str]:
        """Name the groups that do not read their backlog now, and that are expected to read it later."""
        awaited = HandoverPolicy.of(self.config).protect or ()
        return [
            group.group
            for group in self._groups(watched)
            if group.verdict == "stalled" or (group.verdict == "stopped" and group.group in awaited)
        ]

    def _groups(self, watched: WatchedTopic) -> list[GroupState]:
        groups, output = list(watched.state.groups), self._copy_of(watched.topic.name)
        if output and len(output.topic.partitions) == len(watched.topic.partitions):
            groups += output.state.groups
        return [group for group in groups if not group.left]

    def handover_mode(
        self, topic: str, wanted: HandoverMode | None = None, *, undone: SaltedSet | None = None
    ) -> HandoverMode | None:
        """Return how the validator hands a change over, or None where producers follow the set."""
        if reason := self._only_immediate(topic):
            if wanted == "ordered":
                raise BadInput(reason)
            return None
        if wanted is None and undone is not None and undone.handover == "ordered":
            return "ordered"
        return wanted or HandoverPolicy.of(self.config).mode

    def handover_status(self, topic: str) -> Handover | None:
        return self._validator.handover if key_source(topic, self.config.validator).rekeyed else None

    def is_handing_over(self, salted: SaltedSet) -> bool:
        """Whether the validator has yet to finish with this version, or to be seen doing so."""
        handover = self.handover_status(salted.topic)
        if handover is None:
            return key_source(salted.topic, self.config.validator).rekeyed
        return handover.pending or handover.version < salted.version

    def is_validator_late(self, topic: str) -> bool:
        """Whether the validator writes this topic and has a backlog, which makes partitions look empty."""
        validator = self.config.validator
        if validator is None or validator.shadow or topic != validator.output_topic:
            return False
        if (source := self._watched(validator.input_topic)) is None:
            return False
        late = [group.group for group in self.backlogs(source) if group.lag.any()]
        late += [group.group for group in source.state.groups if group.verdict in _NOT_READING]
        return validator.group in late

    def why_not_automatic(self, current: SaltedSet) -> str | None:
        """Say so if the set has no effect, or if a validator applies it that this exporter does not know."""
        source = key_source(current.topic, self.config.validator)
        if current.handover and self.config.validator is None:
            return "A validator applies this set. This exporter needs its [validator] section."
        return None if current.topic in source.salted_sets else routing_note(current.topic, source)

    def _only_immediate(self, topic: str) -> str | None:
        validator = self.config.validator
        if key_source(topic, validator).rekeyed:
            return None
        in_shadow = validator is not None and validator.shadow and validator.rekey
        why = (
            "the validator is in shadow mode and does not rekey" if in_shadow else "producers follow the set"
        )
        return f"Only an immediate handover is possible, since {why}. An ordered one needs validator.rekey."

    def _validator_input(self, watched: WatchedTopic) -> ValidatorInput | None:
        validator = self.config.validator
        if validator is None or self._only_immediate(watched.topic.name):
            return None
        source = self._watched(validator.input_topic) or watched
        return ValidatorInput(len(source.topic.partitions), keyed_by_cell=validator.key_resolution is None)

    def _copy_of(self, topic: str) -> WatchedTopic | None:
        output = key_source(topic, self.config.validator).copied_to
        return self._watched(output) if output else None

    def _watched(self, topic: str) -> WatchedTopic | None:
        try:
            return self._sampling.view(topic).watched
        except NotFound:
            return None

    async def _build(
        self,
        view: TrafficView,
        current: SaltedSet,
        result: PlanResult,
        constraints: Constraints,
        resolutions: Sequence[ResolutionPrediction] = (),
    ) -> Plan:
        topic, sample, forecast = current.topic, view.traffic.sample, result.forecast
        groups, downstream = list(view.watched.state.groups), []
        if output := self._copy_of(topic):
            groups += output.state.groups
            downstream.append(await self._downstream(view, current, result, output.topic))
        sentences = []
        if result.changes or result.removals:
            timeout = HandoverPolicy.of(self.config).timeout
            sentences = await self._warnings(view, result, groups)
            sentences += costs(result, current, groups, constraints, timeout)
        chosen = predicted(result, constraints.handover) or HandoverPrediction()
        in_bytes = result.in_bytes or Forecast(None, None)
        return Plan(
            topic=current.topic,
            cluster=self.config.name,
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
            advice=[*result.advice, *filter(None, [_entity_note(view)])],
            groups=sorted({group.group for group in groups}),
            costs=sentences,
            downstream=downstream,
            handover=constraints.handover,
            recovery_seconds=chosen.recovery_seconds,
            overtaking_events=chosen.overtaking_events,
            ordered=predicted(result, "ordered"),
            immediate=predicted(result, "immediate"),
            only_immediate=self._only_immediate(topic),
            backlog=max((int(group.lag.sum()) for group in constraints.groups), default=None),
            spared=result.spared,
            moved_share=result.effect.moved_share,
            balance=constraints.balance,
            byte_rates_before=in_bytes.rates_before,
            byte_rates_after=in_bytes.rates_after,
            byte_cv_before=in_bytes.cv_before,
            byte_cv_after=in_bytes.cv_after,
            byte_peak_before=in_bytes.peak_before,
            byte_peak_after=in_bytes.peak_after,
            entities_in_order=constraints.entity_field is not None,
            resolutions=list(resolutions),
        )

    async def _warnings(
        self, view: TrafficView, result: PlanResult, groups: Sequence[GroupState]
    ) -> list[str]:
        topic = view.watched.topic.name
        source = key_source(topic, self.config.validator)
        warnings = [routing_note(topic, source), self._store.problem(topic)]
        if result.changes:
            warnings.append(await self._store.retention_warning())
            warnings += sorted({flag(entry, view.traffic, source.rekeyed) or "" for entry in result.changes})
        if idle := [group.group for group in groups if group.verdict in _NOT_READING and group.lag]:
            names = printable(", ".join(idle), 200)
            warnings.append(f"The predictions leave out groups that are stopped or stalled: {names}.")
        return list(filter(None, warnings))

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


def predicted(result: PlanResult, mode: HandoverMode) -> HandoverPrediction | None:
    if (recovery := result.effect.recoveries.get(mode)) is None:
        return None
    recovers = None if recovery.seconds is None else math.isfinite(recovery.seconds)
    return HandoverPrediction(
        recovery_seconds=recovery.seconds if recovers else None,
        recovers=recovers,
        slowest_group=recovery.slowest_group,
        overtaking_events=recovery.overtaken,
        hold_seconds=recovery.hold_seconds,
    )


def entity_field(view: TrafficView) -> str | None:
    """Return the stream's `entity_field`, unless the sampled events show that it does not exist."""
    with_entity, readable = _count_entities(view)
    return None if readable and not with_entity else view.watched.stream.entity_field


def _count_entities(view: TrafficView) -> tuple[int, int]:
    """Count the sampled events that hold the entity field, and those that could be read at all."""
    payloads = view.traffic.sample.payloads
    with_entity = payloads["entity"] != NO_ENTITY
    return int(with_entity.sum()), int((with_entity | np.isfinite(payloads["lat"])).sum())


def _entity_note(view: TrafficView) -> str | None:
    field, (with_entity, readable) = view.watched.stream.entity_field, _count_entities(view)
    if field is None or with_entity >= _MIN_WITH_ENTITY * readable:
        return None
    found = f'entity_field = "{printable(field, 80)}" is in {with_entity:,} of {readable:,} sampled events'
    if with_entity:
        return f"{found}. The others have no order in a cell that is salted by entity."
    return f"{found}, so no entity's order can be kept. `geowatch-exporter --check` suggests the right path."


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
