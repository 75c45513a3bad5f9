"""The best change to a topic's salted set."""

from collections.abc import Iterator

from geowatch.analysis.attribution.cells import Attribution, Z
from geowatch.analysis.planning import advice as words
from geowatch.analysis.planning.adoption import in_force_since
from geowatch.analysis.planning.constraints import Constraints, entry_for, peak, predicted, unpredicted
from geowatch.analysis.planning.loads import SMALLEST_CELL, Hashing, PartitionLoads, SaltChoice
from geowatch.analysis.planning.search import Search, excess
from geowatch.api.plan import Outcome, Plan
from geowatch.keys.salted import MAX_ENTRIES, SaltedSet
from geowatch.text import counted

_LEAST_GAIN = 0.05
"""Of the mean partition. Where the target is out of reach, a plan must remove this much overload."""
_MOST_UNSAMPLED = 0.2


def plan(traffic: Attribution, current: SaltedSet, terms: Constraints) -> Plan:
    sample = traffic.sample
    if not len(sample) or sample.unsampled_share > _MOST_UNSAMPLED:
        too_early = unpredicted(traffic, current, "Too little traffic has been sampled yet to plan.")
        return too_early.model_copy(update={"outcome": "waiting"})
    if sample.partitions == 1:
        reason = "The topic has one partition, so no key can spread its load: add partitions."
        return _hopeless(traffic, current, [reason])
    if traffic.source != "key":
        return _hopeless(traffic, current, list(words.not_cells(traffic)))
    if traffic.mix is None:
        return _hopeless(traffic, current, [words.NO_PARTITIONER], "Nothing can be predicted.")
    hashing = Hashing(traffic.mix, terms.rekeyed)
    layout = PartitionLoads(traffic, hashing, current)
    if waiting := _waiting(layout):
        return _unchanged(layout, *waiting)
    before = layout.load.copy()
    changes, capped = _balance(layout, terms)
    if not changes and (layout.load != before).any():
        # The search left behind changes that were not worth making.
        layout = PartitionLoads(traffic, hashing, current)
    removals = list(_demotions(layout, terms, changes))
    result = predicted(layout, before, [entry_for(layout, *change) for change in changes.items()], removals)
    advice = list(_advice(layout, terms, changes, capped))
    outcome, summary = (
        ("changes", words.describe(result)) if changes or removals else _why_no_change(layout, terms)
    )
    return result.model_copy(update={"outcome": outcome, "summary": summary, "advice": advice})


def _hopeless(
    traffic: Attribution, current: SaltedSet, advice: list[str], summary: str = words.CANNOT_HELP
) -> Plan:
    return unpredicted(traffic, current, summary, advice).model_copy(update={"outcome": "cannot_help"})


def _overloaded(layout: PartitionLoads, terms: Constraints) -> bool:
    return bool((layout.load - layout.doubt > terms.target * layout.mean).any())


def _unchanged(layout: PartitionLoads, summary: str, advice: str) -> Plan:
    said = {"outcome": "waiting", "summary": summary, "advice": [advice]}
    return predicted(layout, layout.load, [], []).model_copy(update=said)


def _waiting(layout: PartitionLoads) -> tuple[str, str] | None:
    """More salts on top of ones that nobody follows would only add to the confusion."""
    version, least = layout.current.version, SMALLEST_CELL * layout.mean
    states = [one.state for cell, one in layout.following.items() if layout.traffic.rate(cell) >= least]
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
    if "unknown" in states and layout.traffic.sample.start < in_force_since(layout.current):
        return f"Version {version} of the salted set is too new to judge.", "Plan again in a few seconds."
    return None


def _balance(layout: PartitionLoads, terms: Constraints) -> tuple[dict[str, SaltChoice], bool]:
    """The changes, and whether more were wanted than a plan may hold."""
    if not _overloaded(layout, terms):
        return {}, False
    limit = terms.target * layout.mean
    before, doubt = excess(layout.load, limit), float(layout.doubt[layout.load.argmax()])
    pinned = {cell for cell, entry in layout.entries.items() if entry.pinned(terms.now)}
    most = min(terms.max_changes, MAX_ENTRIES - len(layout.entries))
    changes = Search(layout, limit, terms.ways, pinned | layout.unforeseen, most).run()
    after = excess(layout.load, limit)
    if after > 0 and before - after < max(doubt, _LEAST_GAIN * layout.mean):
        return {}, False
    kept = {cell: SaltChoice.of(entry) for cell, entry in layout.entries.items()}
    hottest_first = sorted(changes, key=lambda cell: (-layout.demand(cell).rate, cell))
    new = {cell: changes[cell] for cell in hottest_first if changes[cell] != kept.get(cell)}
    return new, len(changes) >= most


def _demotions(layout: PartitionLoads, terms: Constraints, changes: dict[str, SaltChoice]) -> Iterator[str]:
    """An entry goes once its cell has cooled: well short of what would bring it back."""
    room = (terms.target - 1) / 2 * layout.mean
    if layout.traffic.sample.seconds < terms.hold / 2:
        return
    for entry in sorted(layout.current.entries, key=lambda one: (layout.traffic.rate(one.cell), one.cell)):
        settled = terms.now.timestamp() - in_force_since(layout.current, entry) >= terms.hold
        if entry.cell in changes or entry.pinned(terms.now) or not settled:
            continue
        number = layout.traffic.numbers.get(entry.cell)
        if number is None:
            # A thin sample can miss a busy cell.
            if Z**2 * layout.grain <= room:
                yield entry.cell
            continue
        bare = layout.demand(entry.cell).footprint(None)
        margin = layout.traffic.by_cell.margin[number]
        load = layout.without(entry.cell) + bare
        negligible = bare.sum() + margin < SMALLEST_CELL * layout.mean / 2
        rising = layout.traffic.by_cell.trend(number) == "rising"
        if negligible or (
            not rising and (load + layout.errors + margin)[bare > 0].max() <= layout.mean + room
        ):
            layout.put(entry.cell, bare)
            yield entry.cell


def _why_no_change(layout: PartitionLoads, terms: Constraints) -> tuple[Outcome, str]:
    busiest = f"the busiest partition has {peak(layout.load):.2f}× the mean"
    target = f"the target of {terms.target:g}×"
    if layout.load.max() <= terms.target * layout.mean:
        return "even", f"No change is needed: {busiest}, within {target}."
    if not _overloaded(layout, terms):
        return "even", f"No change is needed yet: {busiest}, within sampling error of {target}."
    return "cannot_help", f"Salting cannot help: {busiest}, and no allowed change lowers that."


def _advice(
    layout: PartitionLoads, terms: Constraints, changes: dict[str, SaltChoice], capped: bool
) -> Iterator[str]:
    traffic = layout.traffic
    if _overloaded(layout, terms):
        yield from words.shortfall(layout, terms, capped)
    if crowded := words.too_few_partitions(layout, terms.capacity):
        yield crowded
    if changes and traffic.sample.seconds < terms.hold / 4:
        yield "The sample is young, and may promise too much: a plan made a little later is surer."
    rising = [
        cell
        for cell in changes
        if traffic.rate(cell) and traffic.by_cell.trend(traffic.numbers[cell]) == "rising"
    ]
    if rising:
        yield f"Traffic is still rising in {counted(len(rising), 'changed cell')}: plan again in a minute."
