"""Defines the planner's input and output. `exporter.salting.plans` turns the output into the API's `Plan`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime

import numpy as np

from geowatch.analysis.attribution.cells import Attribution
from geowatch.analysis.attribution.sample import Floats
from geowatch.analysis.planning.backlog import GroupBacklog
from geowatch.analysis.planning.loads import PartitionLoads, SaltChoice
from geowatch.analysis.planning.recovery import Choices, Recovery, Rerouting, ValidatorInput
from geowatch.api.plan import Balance, Outcome
from geowatch.keys.salted import By, Entry, HandoverMode, Require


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
    """Records a second that the consumers can take from one partition, if they are at their limit now."""
    sustained_rate: float | None = None
    """The topic's records a second, without a burst that has ended."""
    balance: Balance = "records"
    groups: Sequence[GroupBacklog] = ()
    """The groups that are reading."""
    spare_late: bool = True
    handover: HandoverMode = "immediate"
    """The handover that the salts are chosen for."""
    source: ValidatorInput | None = None
    """None if no ordered handover is possible."""
    resting: frozenset[str] = frozenset()
    """The cells that must not change now."""

    def in_bytes(self, traffic: Attribution) -> "Constraints":
        """Return the same constraints for `traffic.in_bytes`."""
        rates, byte_rates = traffic.sample.rates, traffic.in_bytes.sample.rates
        mean_size = np.full(len(rates), byte_rates.sum() / rates.sum())
        sizes = np.divide(byte_rates, rates, out=mean_size, where=rates > 0)
        return replace(self, capacity=None, groups=[group.scaled(sizes) for group in self.groups])

    def rerouting(self, loads: PartitionLoads, choices: Choices) -> Rerouting:
        return Rerouting(loads, choices, by_entity=self.entity_field is not None and self.require != "cell")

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
        """Compare `before` with `loads`, in which the changes and removals are already made."""
        after = loads.load
        entries = {cell: entry for cell, entry in loads.entries.items() if cell not in removals}
        entries |= {entry.cell: entry for entry in changes}
        divided = sum(
            loads.cell_traffic(cell).rate for cell, entry in entries.items() if SaltChoice.of(entry).spreads
        )
        share = min(divided / float(after.sum()), 1) if after.any() else None
        return cls(cv(before), peak(before), cv(after), peak(after), before.tolist(), after.tolist(), share)


def new_routes(loads: PartitionLoads, changes: Sequence[Entry], removals: Sequence[str]) -> Choices:
    """Return the salts of the cells whose keys change. An entry that only gets a pin is left out."""
    choices: dict[str, SaltChoice | None] = dict.fromkeys(removals)
    for entry in changes:
        if entry.cell not in loads.entries or not loads.entries[entry.cell].routes_like(entry):
            choices[entry.cell] = SaltChoice.of(entry)
    return choices


@dataclass(frozen=True)
class Effect:
    """What a change means for the groups."""

    moved_share: float | None = None
    recoveries: Mapping[HandoverMode, Recovery] = field(default_factory=dict)
    """For each handover that is possible."""

    @classmethod
    def of(
        cls,
        loads: PartitionLoads,
        constraints: Constraints,
        changes: Sequence[Entry],
        removals: Sequence[str],
    ) -> "Effect":
        """`loads` is the load before the change."""
        if not (choices := new_routes(loads, changes, removals)):
            return cls()
        rerouting, groups, source = (
            constraints.rerouting(loads, choices),
            constraints.groups,
            constraints.source,
        )
        modes: list[HandoverMode] = ["ordered", "immediate"] if source else ["immediate"]
        return cls(rerouting.moved_share, {mode: rerouting.recovery(groups, mode, source) for mode in modes})


@dataclass(frozen=True)
class PlanResult:
    forecast: Forecast
    summary: str
    outcome: Outcome | None = None
    advice: list[str] = field(default_factory=list)
    changes: list[Entry] = field(default_factory=list)
    removals: list[str] = field(default_factory=list)
    effect: Effect = field(default_factory=Effect)
    in_bytes: Forecast | None = None
    """The forecast in bytes a second, for a plan that balances bytes."""
    spared: list[int] = field(default_factory=list)
    """The late partitions that get less than their share."""
