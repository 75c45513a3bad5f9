"""Whether producers follow a set, and whether its entries still fit their topic."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily

from geowatch.analysis.planning.adoption import in_force_since
from geowatch.api.cells import Cells
from geowatch.api.salting import ADOPTION_STATES, Adoption, AdoptionState, EntryAdoption
from geowatch.keys.salted import Entry, SaltedSet
from geowatch.spatial.grids import GRIDS
from geowatch.text import counted, duration

_SUMMARIES: Mapping[AdoptionState, str] = {
    "unknown": "Too little traffic has been sampled since the change to tell whether it is followed.",
    "idle": "The salted cells have no traffic now.",
    "none": "No producer follows the salted set: give them a follower, or turn validator.rekey on.",
    "partial": "Only some producers follow, so order is broken: update the rest, or undo the change.",
    "full": "The salted cells' traffic arrives salted.",
}


def flag(entry: Entry, partitions: int, keys: Cells | None) -> str | None:
    """Why the entry may not do what it was planned for."""
    if entry.partitions not in (None, partitions):
        return f"Placed for {entry.partitions} partitions, and the topic has {partitions}: plan again."
    if keys is None:
        return None
    if keys.source == "key" and keys.scheme in GRIDS and keys.resolution is not None:
        grid = GRIDS[keys.scheme]
        if grid.size_of(entry.cell) != keys.resolution:
            return f"The topic's keys are at {grid.size_name} {keys.resolution}, and this cell is not."
    if keys.partitioners and entry.partitioner:
        main = max(keys.partitioners, key=keys.partitioners.__getitem__)
        if main not in entry.partitioner:
            return f"Placed for {entry.partitioner}, and most traffic is now hashed by {main}: plan again."
    return None


def settling_note(salted: SaltedSet, rate_seconds: float, now: float) -> str | None:
    """`rate_seconds` is the time over which the monitor measures rates."""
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


def adoption(
    salted: SaltedSet, entries: list[EntryAdoption], measured_cv: float | None, notes: list[str]
) -> Adoption:
    state = overall(entries)
    summary = _SUMMARIES[state] if entries else "No cell is salted."
    if state == "partial" and all(entry.state != "partial" for entry in entries):
        ignored = sum(entry.state == "none" for entry in entries)
        summary = (
            f"No producer follows {counted(ignored, 'entry', 'entries')}: they may hold an older version."
        )
    return Adoption(
        topic=salted.topic,
        version=salted.version,
        state=state,
        summary=summary,
        predicted_cv=salted.predicted_cv,
        measured_cv=measured_cv,
        entries=entries,
        notes=notes,
    )


def salted_share(entries: Iterable[EntryAdoption]) -> float | None:
    known = [(e.rate, e.salted_share) for e in entries if e.rate and e.salted_share is not None]
    return sum(rate * share for rate, share in known) / sum(rate for rate, _ in known) if known else None


def metrics(reports: Sequence[Adoption], sound: Mapping[str, bool]) -> Iterator[Metric]:
    """Cells are unbounded, so the series are by topic."""

    def gauge(name: str, meaning: str, values: Mapping[str, float | None]) -> Metric:
        family = GaugeMetricFamily(name, meaning, labels=["topic"])
        for topic, value in values.items():
            if value is not None:
                family.add_metric([topic], value)
        return family

    salted = [report for report in reports if report.entries]
    yield gauge("geowatch_salted_set_ok", "Whether the newest salted set could be read.", sound)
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
