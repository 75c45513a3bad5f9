"""Plans the best change to a topic's salted set."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np

from geowatch.analysis.attribution.cells import Attribution, Z
from geowatch.analysis.planning.adoption import in_force_since
from geowatch.analysis.planning.advice import (
    CANNOT_HELP,
    NO_PARTITIONER,
    describe,
    not_cells,
    shortfall,
    sparing,
    too_few_partitions,
    unit,
)
from geowatch.analysis.planning.balance import ChosenSalts, overloaded, select
from geowatch.analysis.planning.loads import SMALLEST_CELL, Hashing, PartitionLoads
from geowatch.analysis.planning.model import Constraints, Effect, Forecast, PlanResult, new_routes, peak
from geowatch.api.plan import Outcome
from geowatch.keys.salted import SaltedSet
from geowatch.text import counted, duration

_MAX_UNSAMPLED = 0.2


def plan(
    traffic: Attribution, current: SaltedSet, constraints: Constraints, *, remove: bool = True
) -> PlanResult:
    """With `remove`, the plan also removes the entries that are no longer needed."""
    sample, unknown = traffic.sample, Forecast.unknown(traffic)
    if not len(sample) or sample.unsampled_share > _MAX_UNSAMPLED:
        return PlanResult(unknown, "Too little traffic has been sampled yet to plan.", "waiting")
    if sample.partitions == 1:
        reason = "The topic has one partition, so no key can divide its load: add partitions."
        return PlanResult(unknown, CANNOT_HELP, "cannot_help", [reason])
    if traffic.source != "key":
        return PlanResult(unknown, CANNOT_HELP, "cannot_help", list(not_cells(traffic)))
    if (hashing := Hashing.of(traffic, constraints.rekeyed)) is None:
        return PlanResult(unknown, "Nothing can be predicted.", "cannot_help", [NO_PARTITIONER])
    records = PartitionLoads(traffic, hashing, current)
    if waiting := reason_to_wait(records):
        summary, next_step = waiting
        return PlanResult(Forecast.of(records, records.load), summary, "waiting", [next_step])
    if constraints.balance == "records":
        return _plan(records, constraints, remove)
    result = _plan(PartitionLoads(traffic.in_bytes, hashing, current), constraints.in_bytes(traffic), remove)
    return _counted_in_records(result, records, constraints)


def _plan(before: PartitionLoads, constraints: Constraints, remove: bool) -> PlanResult:
    selection, loads = select(before, constraints), before.copy()
    for cell, choice in selection.choices.items():
        loads.route(cell, choice)
    removals = list(remove_unneeded(loads, constraints, selection.choices)) if remove else []
    changes = [loads.entry(cell, choice) for cell, choice in selection.choices.items()]
    forecast = Forecast.of(loads, before.load, changes, removals)
    advice = list(_advice(loads, constraints, selection))
    if not changes and not removals:
        outcome, summary = _why_no_change(loads, constraints, selection)
        return PlanResult(forecast, summary, outcome, advice)
    return PlanResult(
        forecast,
        describe(changes, removals, forecast, constraints.balance),
        "changes",
        advice,
        changes,
        removals,
        Effect.of(before, constraints, changes, removals),
        spared=selection.spared,
    )


def _counted_in_records(in_bytes: PlanResult, before: PartitionLoads, constraints: Constraints) -> PlanResult:
    """Give a plan that was made in bytes its figures in records. Its times stay, since bytes decide them."""
    changes, removals, loads = in_bytes.changes, in_bytes.removals, before.copy()
    for cell, choice in new_routes(before, changes, removals).items():
        loads.route(cell, choice)
    effect = Effect.of(before, constraints, changes, removals)
    recoveries = {
        mode: replace(recovery, overtaken=effect.recoveries[mode].overtaken)
        for mode, recovery in in_bytes.effect.recoveries.items()
    }
    return replace(
        in_bytes,
        forecast=Forecast.of(loads, before.load, changes, removals),
        effect=replace(effect, recoveries=recoveries),
        in_bytes=in_bytes.forecast,
    )


def reason_to_wait(loads: PartitionLoads) -> tuple[str, str] | None:
    """Return a summary and advice if planning must wait until producers follow the current set."""
    version, least = loads.current.version, SMALLEST_CELL * loads.mean
    states = [entry.state for cell, entry in loads.following.items() if loads.traffic.rate(cell) >= least]
    if "partial" in states or ("none" in states and "full" in states):
        return (
            f"Only some producers follow version {version} of the salted set, so no more is planned.",
            "The salted cells have no order meanwhile: update the other producers, or undo the change.",
        )
    if "none" in states:
        return (
            f"No producer follows version {version} of the salted set, so no more is planned.",
            "Give the producers a follower, or turn validator.rekey on, or undo the change.",
        )
    if "unknown" in states and loads.traffic.sample.start < in_force_since(loads.current):
        return f"Version {version} of the salted set is too new to judge.", "Plan again in a few seconds."
    return None


def remove_unneeded(loads: PartitionLoads, constraints: Constraints, kept: Collection[str]) -> Iterator[str]:
    """Remove entries whose cells are now well below the rate at which they would be salted again.

    Each cell that is yielded has its bare key in `loads`. No traffic is moved to or from a late partition.
    """
    late = np.any([np.zeros(len(loads.load)), *(group.lag for group in constraints.groups)], axis=0)
    room = (constraints.target - 1) / 2 * loads.mean
    if loads.traffic.sample.seconds < constraints.hold / 2:
        return
    for entry in sorted(
        loads.current.entries, key=lambda entry: (loads.traffic.rate(entry.cell), entry.cell)
    ):
        settled = constraints.now.timestamp() - in_force_since(loads.current, entry) >= constraints.hold
        if entry.cell in kept or entry.cell in constraints.resting:
            continue
        if entry.pinned(constraints.now) or not settled:
            continue
        number = loads.traffic.numbers.get(entry.cell)
        if number is None:
            # A thin sample can miss a busy cell.
            if Z**2 * loads.observation_rate <= room:
                yield entry.cell
            continue
        bare = loads.cell_traffic(entry.cell).cell_load(None)
        if late[(bare > 0) | (loads.cell_load(entry.cell) > 0)].any():
            continue
        margin = loads.traffic.by_cell.margin[number]
        load = loads.without(entry.cell) + bare
        negligible = bare.sum() + margin < SMALLEST_CELL * loads.mean / 2
        rising = loads.traffic.by_cell.trend(number) == "rising"
        if negligible or (not rising and (load + loads.errors + margin)[bare > 0].max() <= loads.mean + room):
            loads.put(entry.cell, bare)
            yield entry.cell


def _why_no_change(
    loads: PartitionLoads, constraints: Constraints, selection: ChosenSalts
) -> tuple[Outcome, str]:
    if selection.spared:
        return "waiting", "No change is planned until the backlog is read: an even load would delay that."
    busiest = f"the busiest partition has {peak(loads.load):.2f}× the mean{unit(constraints.balance)}"
    target = f"the target of {constraints.target:g}×"
    if loads.load.max() <= constraints.target * loads.mean:
        return "even", f"No change is needed: {busiest}, within {target}."
    if not overloaded(loads, constraints):
        return "even", f"No change is needed yet: {busiest}, within sampling error of {target}."
    return "cannot_help", f"Salting cannot help: {busiest}, and no allowed change lowers that."


def _advice(loads: PartitionLoads, constraints: Constraints, selection: ChosenSalts) -> Iterator[str]:
    traffic, changes = loads.traffic, selection.choices
    if selection.spared:
        yield sparing(selection.spared, uneven=overloaded(loads, constraints))
    elif overloaded(loads, constraints):
        yield from shortfall(loads, constraints, selection.capped)
    if crowded := too_few_partitions(loads, constraints):
        yield crowded
    if changes and traffic.sample.seconds < constraints.hold / 4:
        yield f"Only {duration(traffic.sample.seconds)} of traffic is sampled. Wait for a more reliable plan."
    trends = [traffic.by_cell.trend(traffic.numbers[cell]) for cell in changes if traffic.rate(cell)]
    if rising := trends.count("rising"):
        yield f"Traffic is still rising in {counted(rising, 'changed cell')}: plan again in a minute."
