"""Plans the best change to a topic's salted set."""

from collections.abc import Iterator

from geowatch.analysis.attribution.cells import Attribution, Z
from geowatch.analysis.planning.adoption import in_force_since
from geowatch.analysis.planning.advice import (
    CANNOT_HELP,
    NO_PARTITIONER,
    describe,
    not_cells,
    shortfall,
    too_few_partitions,
)
from geowatch.analysis.planning.loads import SMALLEST_CELL, Hashing, PartitionLoads, SaltChoice
from geowatch.analysis.planning.model import Constraints, Forecast, PlanResult, peak
from geowatch.analysis.planning.search import Search, excess
from geowatch.api.plan import Outcome
from geowatch.keys.salted import MAX_ENTRIES, SaltedSet
from geowatch.text import counted, duration

_MIN_GAIN = 0.05
"""If the target cannot be met, a plan must remove this much overload, as a share of the mean load."""
_MAX_UNSAMPLED = 0.2


def plan(traffic: Attribution, current: SaltedSet, constraints: Constraints) -> PlanResult:
    sample, unknown = traffic.sample, Forecast.unknown(traffic)
    if not len(sample) or sample.unsampled_share > _MAX_UNSAMPLED:
        return PlanResult(unknown, "Too little traffic has been sampled yet to plan.", "waiting")
    if sample.partitions == 1:
        reason = "The topic has one partition, so no key can divide its load: add partitions."
        return PlanResult(unknown, CANNOT_HELP, "cannot_help", [reason])
    if traffic.source != "key":
        return PlanResult(unknown, CANNOT_HELP, "cannot_help", list(not_cells(traffic)))
    if traffic.mix is None:
        return PlanResult(unknown, "Nothing can be predicted.", "cannot_help", [NO_PARTITIONER])
    hashing = Hashing(traffic.mix, constraints.rekeyed)
    loads = PartitionLoads(traffic, hashing, current)
    before = loads.load.copy()
    if waiting := _waiting(loads):
        summary, next_step = waiting
        return PlanResult(Forecast.of(loads, before), summary, "waiting", [next_step])
    choices, capped = _balance(loads, constraints)
    if not choices and (loads.load != before).any():
        # Discard the changes that the search made but that gain too little.
        loads = PartitionLoads(traffic, hashing, current)
    removals = list(_removals(loads, constraints, choices))
    changes = [loads.entry(cell, choice) for cell, choice in choices.items()]
    forecast = Forecast.of(loads, before, changes, removals)
    advice = list(_advice(loads, constraints, choices, capped))
    if not changes and not removals:
        outcome, summary = _why_no_change(loads, constraints)
        return PlanResult(forecast, summary, outcome, advice)
    return PlanResult(forecast, describe(changes, removals, forecast), "changes", advice, changes, removals)


def _overloaded(loads: PartitionLoads, constraints: Constraints) -> bool:
    return bool((loads.load - loads.margin > constraints.target * loads.mean).any())


def _waiting(loads: PartitionLoads) -> tuple[str, str] | None:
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


def _balance(loads: PartitionLoads, constraints: Constraints) -> tuple[dict[str, SaltChoice], bool]:
    """Return the changes, and whether more were wanted than a plan may hold."""
    if not _overloaded(loads, constraints):
        return {}, False
    limit = constraints.target * loads.mean
    before, margin = excess(loads.load, limit), float(loads.margin[loads.load.argmax()])
    pinned = {cell for cell, entry in loads.entries.items() if entry.pinned(constraints.now)}
    most = min(constraints.max_changes, MAX_ENTRIES - len(loads.entries))
    changes = Search(loads, limit, constraints.ways, pinned | loads.unpredictable, most).run()
    after = excess(loads.load, limit)
    if after > 0 and before - after < max(margin, _MIN_GAIN * loads.mean):
        return {}, False
    kept = {cell: SaltChoice.of(entry) for cell, entry in loads.entries.items()}
    hottest_first = sorted(changes, key=lambda cell: (-loads.cell_traffic(cell).rate, cell))
    new = {cell: changes[cell] for cell in hottest_first if changes[cell] != kept.get(cell)}
    return new, len(changes) >= most


def _removals(
    loads: PartitionLoads, constraints: Constraints, changes: dict[str, SaltChoice]
) -> Iterator[str]:
    """Remove entries whose cells are now well below the rate at which they would be salted again."""
    room = (constraints.target - 1) / 2 * loads.mean
    if loads.traffic.sample.seconds < constraints.hold / 2:
        return
    for entry in sorted(
        loads.current.entries, key=lambda entry: (loads.traffic.rate(entry.cell), entry.cell)
    ):
        settled = constraints.now.timestamp() - in_force_since(loads.current, entry) >= constraints.hold
        if entry.cell in changes or entry.pinned(constraints.now) or not settled:
            continue
        number = loads.traffic.numbers.get(entry.cell)
        if number is None:
            # A thin sample can miss a busy cell.
            if Z**2 * loads.observation_rate <= room:
                yield entry.cell
            continue
        bare = loads.cell_traffic(entry.cell).cell_load(None)
        margin = loads.traffic.by_cell.margin[number]
        load = loads.without(entry.cell) + bare
        negligible = bare.sum() + margin < SMALLEST_CELL * loads.mean / 2
        rising = loads.traffic.by_cell.trend(number) == "rising"
        if negligible or (not rising and (load + loads.errors + margin)[bare > 0].max() <= loads.mean + room):
            loads.put(entry.cell, bare)
            yield entry.cell


def _why_no_change(loads: PartitionLoads, constraints: Constraints) -> tuple[Outcome, str]:
    busiest = f"the busiest partition has {peak(loads.load):.2f}× the mean"
    target = f"the target of {constraints.target:g}×"
    if loads.load.max() <= constraints.target * loads.mean:
        return "even", f"No change is needed: {busiest}, within {target}."
    if not _overloaded(loads, constraints):
        return "even", f"No change is needed yet: {busiest}, within sampling error of {target}."
    return "cannot_help", f"Salting cannot help: {busiest}, and no allowed change lowers that."


def _advice(
    loads: PartitionLoads, constraints: Constraints, changes: dict[str, SaltChoice], capped: bool
) -> Iterator[str]:
    traffic = loads.traffic
    if _overloaded(loads, constraints):
        yield from shortfall(loads, constraints, capped)
    if crowded := too_few_partitions(loads, constraints.capacity):
        yield crowded
    if changes and traffic.sample.seconds < constraints.hold / 4:
        yield f"Only {duration(traffic.sample.seconds)} of traffic is sampled. Wait for a more reliable plan."
    trends = [traffic.by_cell.trend(traffic.numbers[cell]) for cell in changes if traffic.rate(cell)]
    if rising := trends.count("rising"):
        yield f"Traffic is still rising in {counted(rising, 'changed cell')}: plan again in a minute."
