"""What a plan is made for, and how its result is put."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from geowatch.analysis.attribution.cells import Attribution
from geowatch.analysis.attribution.detection import Mix
from geowatch.analysis.attribution.sample import Floats
from geowatch.analysis.planning.loads import PartitionLoads, SaltChoice
from geowatch.analysis.planning.search import ways_to_spread
from geowatch.api.plan import Plan
from geowatch.keys.salted import By, Entry, Require, SaltedSet


@dataclass(frozen=True)
class Constraints:
    now: datetime
    target: float = 1.15
    """The busiest partition's load over the mean, at most."""
    require: Require = "none"
    entity_field: str | None = None
    rekeyed: bool = False
    max_changes: int = 500
    hold: float = 60
    """Seconds for which a new entry is not proposed for demotion."""
    capacity: float | None = None
    """Records a second that the consumers can take from one partition, where that has shown."""

    @property
    def ways(self) -> tuple[By, ...]:
        return ways_to_spread(self.require, self.entity_field is not None)


def cv(load: Floats) -> float | None:
    return float(load.std() / load.mean()) if load.any() else None


def peak(load: Floats) -> float | None:
    return float(load.max() / load.mean()) if load.any() else None


def mix_name(mix: Mix) -> str:
    """`murmur2`, or `murmur2+crc32` with the larger share first."""
    return "+".join(sorted(mix, key=lambda name: -mix[name]))


def entry_for(layout: PartitionLoads, cell: str, choice: SaltChoice) -> Entry:
    return Entry(
        topic=layout.current.topic,
        cell=cell,
        by=choice.by,
        salts=choice.salts,
        separator=choice.separator,
        partitions=len(layout.load),
        partitioner=mix_name(layout.hashing.salted),
        prefix=layout.demand(cell).prefix,
    )


def unpredicted(traffic: Attribution, current: SaltedSet, summary: str, advice: Sequence[str] = ()) -> Plan:
    """Only what was measured."""
    sample = traffic.sample
    return Plan(
        topic=current.topic,
        base_version=current.version,
        partitions=sample.partitions,
        cv_before=cv(sample.rates),
        peak_before=peak(sample.rates),
        window_seconds=sample.seconds,
        sampled_records=len(sample),
        summary=summary,
        advice=list(advice),
    )


def predicted(
    layout: PartitionLoads, before: Floats, changes: Sequence[Entry], removals: Sequence[str]
) -> Plan:
    """The layout has the changes and removals made."""
    after, traffic = layout.load, layout.traffic
    entries = {cell: entry for cell, entry in layout.entries.items() if cell not in removals}
    entries |= {entry.cell: entry for entry in changes}
    figures: Mapping[str, object] = {
        "changes": list(changes),
        "removals": list(removals),
        "cv_before": cv(before),
        "cv_after": cv(after),
        "peak_before": peak(before),
        "peak_after": peak(after),
        "rates_before": before.tolist(),
        "rates_after": after.tolist(),
    }
    plan = unpredicted(traffic, layout.current, "").model_copy(update=figures)
    spread = sum(layout.demand(cell).rate for cell, entry in entries.items() if SaltChoice.of(entry).spreads)
    return plan.model_copy(
        update={"spread_share": min(spread / float(after.sum()), 1) if after.any() else None}
    )
