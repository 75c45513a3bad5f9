"""Reports whether producers follow a salted set, and whether its entries still suit the topic."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily

from exporter.sampling.cells import TrafficView, place_of
from geowatch.analysis.attribution.cells import Attribution
from geowatch.analysis.key_source import KeySource
from geowatch.analysis.planning.adoption import following, in_force_since, is_full
from geowatch.analysis.planning.loads import Hashing, PartitionLoads
from geowatch.api.salting import ADOPTION_STATES, Adoption, AdoptionState, EntryAdoption
from geowatch.keys.salted import Entry, SaltedSet
from geowatch.spatial.grids import GRIDS
from geowatch.text import counted, duration

_SUMMARIES: Mapping[AdoptionState, str] = {
    "unknown": "Too little traffic has been sampled since the change to tell whether it is followed.",
    "idle": "The salted cells have no traffic now.",
    "none": "No producer follows the salted set: give them a follower, or turn validator.rekey on.",
    "partial": "Only some producers follow, so order is broken: update the rest, or undo the change.",
    "full": "All producers follow the salted set.",
}
_REKEYED_SUMMARIES: Mapping[AdoptionState, str] = {
    **_SUMMARIES,
    "none": "The validator does not apply this version yet: see `geowatch status`.",
    "partial": "Only part of the traffic is salted: check the workers, and who else writes this topic.",
    "full": "The validator applies the salted set.",
}
_MISPLACED = "Its events have the salts, but do not arrive on the planned partitions."
_ANONYMOUS = "Its events have neither an entity nor an id, so they all take the same salt."


def measure(view: TrafficView, salted: SaltedSet, rekeyed: bool) -> list[EntryAdoption]:
    """Measure each entry on the traffic since its `when`. To be `full`, it must also land as planned."""
    traffic = view.traffic
    hashing = Hashing.of(traffic, rekeyed) if traffic.source == "key" else None
    loads = hashing and PartitionLoads(traffic, hashing, salted)
    states = loads.following if loads else following(traffic, salted)
    faults = dict(_landing_faults(loads)) if loads else {}
    return [
        EntryAdoption(
            entry=entry,
            place=place_of(traffic, entry.cell, view.places),
            rate=traffic.rate(entry.cell) if traffic.source == "key" else None,
            salted_share=states[entry.cell].share,
            state="partial" if entry.cell in faults else states[entry.cell].state,
            flag=flag(entry, traffic, rekeyed) or faults.get(entry.cell),
        )
        for entry in salted.entries
    ]


def _landing_faults(loads: PartitionLoads) -> Iterator[tuple[str, str]]:
    for cell, entry in loads.entries.items():
        salted = loads.following[cell].state == "full"
        if salted and entry.kind == "entity" and loads.cell_traffic(cell).anonymous.mean() > 0.5:
            yield cell, _ANONYMOUS
        elif cell in loads.misplaced:
            yield cell, _MISPLACED


def flag(entry: Entry, traffic: Attribution, rekeyed: bool = False) -> str | None:
    """Say why the entry may not do what it was planned for."""
    partitions = traffic.sample.partitions
    if entry.partitions not in (None, partitions):
        return f"Placed for {entry.partitions} partitions, and the topic has {partitions}: plan again."
    if traffic.source == "key" and traffic.grid in GRIDS and traffic.size is not None:
        grid = GRIDS[traffic.grid]
        if grid.size_of(entry.cell) != traffic.size:
            return f"The topic's keys are at {grid.size_name} {traffic.size}, and this cell is not."
    # The validator places a salted key as its entry says, whatever the producers use.
    if traffic.mix and entry.partitioner and not rekeyed:
        main = max(traffic.mix, key=traffic.mix.__getitem__)
        if main not in entry.partitioner:
            return f"Placed for {entry.partitioner}, and most traffic is now hashed by {main}: plan again."
    return None


def routing_note(topic: str, source: KeySource) -> str | None:
    """Warn if, because of the validator, this topic's set does not decide the keys that consumers get."""
    if topic not in source.salted_sets:
        other = "".join(f", or salt {name} and have its producers follow" for name in source.salted_sets)
        return (
            f"The validator writes {topic} without applying its set, so this set has no effect there. "
            f"Turn validator.rekey on{other}."
        )
    if source.rekeyed_to:
        return f"The validator rekeys its output: to even out {source.rekeyed_to}, salt that topic."
    return None


def settling_note(salted: SaltedSet, rate_seconds: float, now: float) -> str | None:
    """Warn while the monitor's rates, which cover `rate_seconds`, include older traffic."""
    left = in_force_since(salted) + rate_seconds - now
    if left <= 0:
        return None
    return (
        f"For another {duration(math.ceil(left))}, the measured skew includes traffic from before the change."
    )


def overall(entries: Sequence[EntryAdoption]) -> AdoptionState:
    states = {entry.state for entry in entries}
    measured = states - {"unknown", "idle"}
    if len(measured) > 1:
        return "partial"
    return measured.pop() if measured else "unknown" if "unknown" in states else "idle"


def summary(entries: Sequence[EntryAdoption], rekeyed: bool = False) -> str:
    state = overall(entries)
    if not entries:
        return "No cell is salted."
    partial = [entry for entry in entries if entry.state == "partial"]
    if partial and all(is_full(entry.salted_share or 0) for entry in partial):
        return f"The traffic of {counted(len(partial), 'cell')} is salted, but does not land as planned."
    if state == "partial" and not partial and not rekeyed:
        ignored = sum(entry.state == "none" for entry in entries)
        return f"No producer follows {counted(ignored, 'entry', 'entries')}: they may hold an older version."
    return (_REKEYED_SUMMARIES if rekeyed else _SUMMARIES)[state]


def salted_share(entries: Iterable[EntryAdoption]) -> float | None:
    known = [
        (entry.rate, entry.salted_share) for entry in entries if entry.rate and entry.salted_share is not None
    ]
    return sum(rate * share for rate, share in known) / sum(rate for rate, _ in known) if known else None


def metrics(reports: Sequence[Adoption], readable: Mapping[str, bool]) -> Iterator[Metric]:
    """Yield series by topic, not by cell, since the number of cells has no limit."""

    def gauge(name: str, meaning: str, values: Mapping[str, float | None]) -> Metric:
        family = GaugeMetricFamily(name, meaning, labels=["topic"])
        for topic, value in values.items():
            if value is not None:
                family.add_metric([topic], value)
        return family

    salted = [report for report in reports if report.entries]
    yield gauge("geowatch_salted_set_ok", "Whether the newest salted set could be read.", readable)
    yield gauge("spatial_salted_version", "Version of the salted set.", {r.topic: r.version for r in reports})
    yield gauge(
        "spatial_salted_cells", "Cells in the salted set.", {r.topic: len(r.entries) for r in reports}
    )
    yield gauge(
        "spatial_salted_flagged_cells",
        "Entries that no longer fit the topic, such as those placed for another partition count.",
        {report.topic: sum(entry.flag is not None for entry in report.entries) for report in salted},
    )
    yield gauge(
        "spatial_salted_predicted_cv",
        "The skew that was predicted for the last change.",
        {report.topic: report.predicted_cv for report in salted},
    )
    yield gauge(
        "spatial_salt_adoption_ratio",
        "The part of the salted cells' traffic that arrives salted.",
        {report.topic: salted_share(report.entries) for report in salted},
    )
    states = GaugeMetricFamily(
        "spatial_salt_adoption", "1 for how far producers follow the salted set.", labels=["topic", "state"]
    )
    for report in salted:
        for state in ADOPTION_STATES:
            states.add_metric([report.topic, state], state == report.state)
    yield states
