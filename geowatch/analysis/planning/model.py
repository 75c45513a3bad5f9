"""Defines the planner's input and output. `exporter.salting.plans` turns the output into the API's `Plan`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime

from geowatch.analysis.attribution.cells import Attribution
from geowatch.analysis.attribution.sample import Floats
from geowatch.analysis.planning.loads import PartitionLoads, SaltChoice
from geowatch.api.plan import Outcome
from geowatch.keys.salted import By, Entry, Require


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
    """Seconds for which a new entry is not proposed for removal."""
    capacity: float | None = None
    """Records a second that the consumers can take from one partition, if that is known."""

    @property
    def ways(self) -> tuple[By, ...]:
        """List the ways to divide a cell that keep the required order, the best for order first.

        A split loses the order of an entity that crosses sub-areas. Entity salts with no entity keep none.
        """
        has_entity = self.entity_field is not None
        if self.require == "cell":
            return ()
        if self.require == "entity":
            return ("entity",) if has_entity else ()
        return ("entity", "child") if has_entity else ("child", "entity")


def cv(load: Floats) -> float | None:
    return float(load.std() / load.mean()) if load.any() else None


def peak(load: Floats) -> float | None:
    return float(load.max() / load.mean()) if load.any() else None


@dataclass(frozen=True)
class Forecast:
    """The load before and after a change. The fields have the same meaning as in the API's `Plan`."""

    cv_before: float | None
    peak_before: float | None
    cv_after: float | None = None
    peak_after: float | None = None
    rates_before: list[float] = field(default_factory=list)
    rates_after: list[float] = field(default_factory=list)
    spread_share: float | None = None

    @classmethod
    def unknown(cls, traffic: Attribution) -> "Forecast":
        """Give only the measured figures, for a change whose effect cannot be predicted."""
        return cls(cv(traffic.sample.rates), peak(traffic.sample.rates))

    @classmethod
    def of(
        cls,
        loads: PartitionLoads,
        before: Floats,
        changes: Sequence[Entry] = (),
        removals: Sequence[str] = (),
    ) -> "Forecast":
        """Compare `before` with `layout`, in which the changes and removals are already made."""
        after = loads.load
        entries = {cell: entry for cell, entry in loads.entries.items() if cell not in removals}
        entries |= {entry.cell: entry for entry in changes}
        divided = sum(
            loads.cell_traffic(cell).rate for cell, entry in entries.items() if SaltChoice.of(entry).spreads
        )
        share = min(divided / float(after.sum()), 1) if after.any() else None
        return cls(cv(before), peak(before), cv(after), peak(after), before.tolist(), after.tolist(), share)


@dataclass(frozen=True)
class PlanResult:
    forecast: Forecast
    summary: str
    outcome: Outcome | None = None
    advice: list[str] = field(default_factory=list)
    changes: list[Entry] = field(default_factory=list)
    removals: list[str] = field(default_factory=list)
