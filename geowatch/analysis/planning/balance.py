"""Chooses a plan's salts: those that even out the load, or others if they clear a backlog much sooner."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from geowatch.analysis.attribution.sample import Floats
from geowatch.analysis.planning.backlog import NEAR_CAPACITY, GroupBacklog
from geowatch.analysis.planning.loads import PartitionLoads, SaltChoice, reweighted
from geowatch.analysis.planning.model import Constraints
from geowatch.analysis.planning.search import Search, excess
from geowatch.keys.salted import MAX_ENTRIES

_MIN_GAIN = 0.05
"""If the target cannot be met, a plan must remove this much overload, as a share of the mean load."""
_MIN_SECONDS_SAVED = 10
_MIN_SHARE_SAVED = 0.1
"""More changes are worth it only if they shorten the recovery by this share, and by `_MIN_SECONDS_SAVED`."""
_DEADLINES = (2.2, 1.6, 1.3, 1.1)
"""Recovery times to aim for, as multiples of the time that the backlog needs with no new traffic."""
_HELD_WEIGHTS = (1.1, 1.25, 1.5, 2.0)
_MAX_EXTRA_CHANGES = 20
_SLACK = 1.04
"""Cells come whole, so a search needs this much room above a perfectly even load."""


@dataclass(frozen=True)
class ChosenSalts:
    choices: dict[str, SaltChoice] = field(default_factory=dict)
    capped: bool = False
    """Whether more changes were wanted than a plan may hold."""
    spared: list[int] = field(default_factory=list)


def overloaded(loads: PartitionLoads, constraints: Constraints) -> bool:
    return bool((loads.load - loads.margin > constraints.target * loads.mean).any())


def select(loads: PartitionLoads, constraints: Constraints) -> ChosenSalts:
    """Return the changes to make. `loads` is not changed."""
    best = _even(loads, constraints)
    # No salts can clear the backlog of a group that is too slow for the whole topic.
    groups = [g for g in constraints.groups if g.capacity is not None and g.capacity.sum() > loads.load.sum()]
    if not constraints.spare_late or not any(group.lag.any() for group in groups):
        return best

    def seconds(selection: ChosenSalts) -> float:
        rerouting = constraints.rerouting(loads, selection.choices)
        return rerouting.recovery(groups, constraints.handover, constraints.source).seconds or 0

    shortest, most = seconds(best), 2 * len(best.choices) + _MAX_EXTRA_CHANGES
    if constraints.handover == "ordered":
        candidates = _sharing_held(loads, constraints, groups, best)
    else:
        candidates = _sparing(loads, constraints, groups)
    for candidate in candidates:
        taken = seconds(candidate) if len(candidate.choices) <= most else math.inf
        if taken < min(shortest - _MIN_SECONDS_SAVED, shortest * (1 - _MIN_SHARE_SAVED)):
            best, shortest = candidate, taken
    return best


def _even(loads: PartitionLoads, constraints: Constraints) -> ChosenSalts:
    if not overloaded(loads, constraints):
        return ChosenSalts()
    limit, tried = constraints.target * loads.mean, loads.copy()
    selection = _search(tried, constraints, limit)
    before, after = excess(loads.load, limit), excess(tried.load, limit)
    least = max(float(loads.margin[loads.load.argmax()]), _MIN_GAIN * loads.mean)
    return ChosenSalts() if after > 0 and before - after < least else selection


def _sparing(
    loads: PartitionLoads, constraints: Constraints, groups: list[GroupBacklog]
) -> Iterator[ChosenSalts]:
    """Yield plans that give the late partitions ever less, while the others can take the rest."""
    fastest = max(float(waits.max()) for group in groups if (waits := group.waits) is not None)
    safe = NEAR_CAPACITY * np.min([group.allowance(math.inf) for group in groups], axis=0)
    late = np.any([group.lag > 0 for group in groups], axis=0)
    for deadline in _DEADLINES:
        allowed = np.min([group.allowance(deadline * fastest) for group in groups], axis=0)
        needed = _SLACK * _level(allowed, float(loads.load.sum()))
        limit = max(constraints.target * loads.mean, needed)
        if needed > max(constraints.target * loads.mean, safe.max()):
            return
        # The search sees the room that a backlog needs as load that it cannot move.
        tried = loads.copy()
        tried.load += np.maximum(limit - allowed, 0)
        selection = _search(tried, constraints, limit)
        spared = np.flatnonzero(late & (allowed < loads.mean)).tolist()
        yield ChosenSalts(selection.choices, selection.capped, spared)


def _level(allowed: Floats, total: float) -> float:
    """Return the lowest common limit under which `total` fits, if no partition gets more than is allowed."""
    left = len(allowed)
    for most in np.sort(allowed).tolist():
        if most * left >= total:
            return total / left
        total, left = total - most, left - 1
    return math.inf


def _sharing_held(
    loads: PartitionLoads, constraints: Constraints, groups: list[GroupBacklog], even: ChosenSalts
) -> Iterator[ChosenSalts]:
    """Yield plans that divide the late partitions' traffic ever more widely.

    An ordered handover holds that traffic, so a late partition needs no sparing. What is held must be read
    afterwards, and that is quicker on many partitions. The load must stay within the target, or as even as
    with `even`.
    """
    late = np.any([group.lag > 0 for group in groups], axis=0)[loads.record_partitions]
    limit = max(constraints.target * loads.mean, constraints.rerouting(loads, even.choices).rates.max())
    for weight in _HELD_WEIGHTS:
        traffic = reweighted(loads.traffic, np.where(late, weight, 1))
        tried = PartitionLoads(traffic, loads.hashing, loads.current)
        selection = _search(tried, constraints, min(_SLACK, constraints.target) * tried.mean)
        if constraints.rerouting(loads, selection.choices).rates.max() <= limit:
            yield selection


def _search(loads: PartitionLoads, constraints: Constraints, limit: float) -> ChosenSalts:
    fixed = {cell for cell, entry in loads.entries.items() if entry.pinned(constraints.now)}
    fixed |= loads.unpredictable | constraints.resting
    most = min(constraints.max_changes, MAX_ENTRIES - len(loads.entries))
    found = Search(loads, limit, constraints.ways, fixed, most).run()
    kept = {cell: SaltChoice.of(entry) for cell, entry in loads.entries.items()}
    hottest_first = sorted(found, key=lambda cell: (-loads.cell_traffic(cell).rate, cell))
    new = [cell for cell in hottest_first if not (cell in kept and kept[cell].same_keys(found[cell]))]
    return ChosenSalts({cell: found[cell] for cell in new}, len(found) >= most)
