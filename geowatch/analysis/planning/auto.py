"""Decides what `auto_salt` does next. It does no I/O: `exporter.salting.auto` carries the decisions out."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np

from geowatch.analysis.attribution.cells import Attribution
from geowatch.analysis.attribution.sample import Floats
from geowatch.analysis.planning.adoption import in_force_since
from geowatch.analysis.planning.advice import VALIDATOR_LATE
from geowatch.analysis.planning.backlog import NEAR_CAPACITY
from geowatch.analysis.planning.balance import overloaded
from geowatch.analysis.planning.loads import Hashing, PartitionLoads, reweighted
from geowatch.analysis.planning.model import Constraints, PlanResult
from geowatch.analysis.planning.planner import plan, reason_to_wait, remove_unneeded
from geowatch.analysis.planning.preview import RequestedChanges, preview
from geowatch.config.salting import PlannerSettings
from geowatch.keys.salted import SaltedSet
from geowatch.text import counted, duration, printable

Action = Literal["apply", "remove", "hold", "stop"]

AUTHOR = "auto_salt"
"""The `who` of automatic changes."""
BUDGET_SECONDS = 3600

_MIN_RECORDS_A_PARTITION = 30
_IDLE = 0.05
"""A cell is idle below this share of the mean partition load."""
_REMOVED_AT_ONCE = 0.25
_RECOVERY_TOLERANCE = 1.5
_TRAFFIC_TOLERANCE = 0.1
"""The traffic has changed if a partition exceeds its predicted rate by this share of the mean."""


class PastChange(NamedTuple):
    when: float
    automatic: bool
    cells: frozenset[str]
    moved_share: float


@dataclass(frozen=True)
class Situation:
    traffic: Attribution
    current: SaltedSet
    constraints: Constraints
    past: Sequence[PastChange] = ()
    """The changes to the set, newest first. All exporters read the same, so they agree on the limits."""
    validator_late: bool = False
    """Whether the validator that writes the topic has a backlog."""
    stuck_groups: Sequence[str] = ()
    """The groups with a backlog that they do not read now. No prediction covers them."""
    handover_pending: bool = False
    handover_timeout: float = math.inf
    accepted_version: int = 0
    """The set's version when a person last switched `auto_salt` on. Its result is not judged again."""

    @property
    def now(self) -> float:
        return self.constraints.now.timestamp()


class Expectation(NamedTuple):
    """What the last automatic plan predicted."""

    version: int
    rates: Floats
    recovery_seconds: float


@dataclass(frozen=True)
class Memory:
    """What one exporter keeps between decisions. Losing it only delays the next change."""

    near_capacity_since: float | None = None
    next_plan_at: float = -math.inf
    """Planning is costly, so a plan that could not be applied is not made again at every poll."""
    unneeded_since: Mapping[str, float] = field(default_factory=dict)
    handover_seen_at: float = -math.inf
    expected: Expectation | None = None


@dataclass(frozen=True)
class Decision:
    action: Action
    reason: str
    """One word that stays the same while the same decision is repeated."""
    why: str
    result: PlanResult | None = None
    """The change to make, for `apply` and `remove`."""


def decide(situation: Situation, memory: Memory, settings: PlannerSettings) -> tuple[Decision | None, Memory]:
    """Return the next decision, or None if nothing calls for one, and the memory for the next call."""
    now, constraints = situation.now, situation.constraints
    if situation.handover_pending:
        # Held and released traffic says nothing about the load to come.
        return None, Memory(handover_seen_at=now, expected=memory.expected)
    traffic = _since(situation.traffic, memory.handover_seen_at)
    if (loads := _loads(traffic, situation)) is None:
        late = any(group.lag.any() for group in constraints.groups) and len(traffic.sample) > 0
        summary = plan(traffic, situation.current, constraints).summary if late else None
        return (Decision("hold", "no_plan", summary) if summary else None), memory
    miss, memory = _judge_last_change(loads, situation, memory)
    if miss:
        return Decision("stop", "missed", miss), Memory()
    resting = {
        cell for change in situation.past if now - change.when < settings.auto_rest for cell in change.cells
    }
    situation = replace(
        situation, traffic=traffic, constraints=replace(constraints, resting=frozenset(resting))
    )
    if pressure := _pressure(loads, situation):
        since = now if memory.near_capacity_since is None else memory.near_capacity_since
        memory = replace(memory, near_capacity_since=since, unneeded_since={})
        if now - since < settings.auto_after:
            wait = f"An overload must last {duration(settings.auto_after)} before a change."
            return Decision("hold", "too_short", f"{pressure} {wait}"), memory
        if now < memory.next_plan_at:
            return None, memory
        return _relieve(situation, memory, settings, pressure)
    return _clean_up(loads, situation, replace(memory, near_capacity_since=None), settings)


def _since(traffic: Attribution, moment: float) -> Attribution:
    """Return the part of the sample that was written after `moment`."""
    sample, recent = traffic.sample, traffic.sample.since >= moment
    if recent.all():
        return traffic
    end = sample.start + sample.seconds
    start = float(sample.since[recent].min(initial=end))
    part = reweighted(traffic, np.where(recent, sample.seconds / (end - start) if end > start else 0.0, 0.0))
    return replace(part, sample=replace(part.sample, start=start, seconds=end - start))


def _loads(traffic: Attribution, situation: Situation) -> PartitionLoads | None:
    usable = len(traffic.sample) and traffic.source == "key"
    hashing = Hashing.of(traffic, situation.constraints.rekeyed) if usable else None
    return None if hashing is None else PartitionLoads(traffic, hashing, situation.current)


def _pressure(loads: PartitionLoads, situation: Situation) -> str | None:
    """Say which group is near its capacity, if one is. The capacity is known once a group has been late."""
    groups = situation.constraints.groups
    needs = [(group.utilization(loads.load - loads.margin) or 0, group.group) for group in groups]
    need, name = max(needs, default=(0, ""))
    return f"{printable(name, 80)} needs {need:.0%} of its capacity." if need >= NEAR_CAPACITY else None


def _judge_last_change(
    loads: PartitionLoads, situation: Situation, memory: Memory
) -> tuple[str | None, Memory]:
    """Say how the last automatic change missed its prediction. Traffic that has changed since is no miss."""
    current, window = situation.current, situation.constraints.hold
    if current.who != AUTHOR or current.version <= situation.accepted_version:
        return None, memory
    changed = situation.past[0].cells if situation.past else frozenset()
    missed = f"Version {current.version} missed its prediction:"
    if cells := sorted(changed & loads.misplaced):
        return f"{missed} the events of cell {cells[0]} do not arrive on the planned partitions.", memory
    age = situation.now - max(in_force_since(current), memory.handover_seen_at)
    ignored = [cell for cell in sorted(changed & loads.entries.keys()) if loads.following[cell].is_ignored]
    if ignored and age > window:
        return f"{missed} after {duration(age)}, not all events of cell {ignored[0]} are salted.", memory
    expected, late = (
        memory.expected,
        [group.group for group in situation.constraints.groups if group.lag.any()],
    )
    if expected is None or expected.version != current.version or len(expected.rates) != len(loads.load):
        return None, memory
    other_traffic = loads.load - loads.margin > expected.rates + _TRAFFIC_TOLERANCE * loads.mean
    if not late or (other_traffic.any() and not reason_to_wait(loads)):
        return None, replace(memory, expected=None)
    age = situation.now - in_force_since(current)
    if age > _RECOVERY_TOLERANCE * expected.recovery_seconds + window:
        times = f"after {duration(age)}, and {duration(expected.recovery_seconds)} was predicted"
        return f"{missed} {printable(late[0], 80)} is still behind {times}.", memory
    return None, memory


def _objection(
    loads: PartitionLoads, situation: Situation, settings: PlannerSettings
) -> tuple[str, str] | None:
    """Return a reason and a sentence if no change of any kind may be made now."""
    sample = loads.traffic.sample
    ages = (situation.now - change.when for change in situation.past if not change.automatic)
    if (age := min(ages, default=math.inf)) < settings.auto_rest:
        rest = duration(settings.auto_rest)
        return "person", f"A person changed the set {duration(max(age, 0))} ago, so it rests for {rest}."
    if waiting := reason_to_wait(loads):
        return "not_followed", waiting[0]
    if situation.validator_late:
        return "validator_late", VALIDATOR_LATE
    if situation.stuck_groups:
        name = printable(situation.stuck_groups[0], 80)
        return "group_stuck", f"{name} is not reading. A change would wait for its backlog, or overtake it."
    brief = sample.seconds < min(settings.auto_after, situation.constraints.hold) / 2
    if brief or len(sample) < _MIN_RECORDS_A_PARTITION * sample.partitions:
        size = f"{counted(len(sample), 'record')} over {duration(sample.seconds)}"
        return "thin_sample", f"The sample is too thin to act on: {size}."
    return None


def _relieve(
    situation: Situation, memory: Memory, settings: PlannerSettings, pressure: str
) -> tuple[Decision, Memory]:
    """Plan on the traffic since the overload began. Older traffic would make a new crowd look smaller."""

    def hold(reason: str, why: str) -> tuple[Decision, Memory]:
        return Decision("hold", reason, f"{pressure} {why}"), memory

    constraints, current = situation.constraints, situation.current
    traffic = _since(situation.traffic, memory.near_capacity_since or 0)
    if (loads := _loads(traffic, situation)) is None:
        return hold("thin_sample", "No traffic has been sampled since the overload began.")
    if objection := _objection(loads, situation, settings):
        return hold(*objection)
    if constraints.balance == "records" and not overloaded(loads, constraints):
        return hold("even", "The load is even, so salts cannot help: it needs more or faster consumers.")
    result = plan(traffic, current, constraints, remove=False)
    memory = replace(memory, next_plan_at=situation.now + settings.auto_after)
    if not result.changes:
        unrested = replace(constraints, resting=frozenset())
        if constraints.resting and plan(traffic, current, unrested, remove=False).changes:
            return hold(
                "rest", f"The cells to change were changed less than {duration(settings.auto_rest)} ago."
            )
        return hold("no_plan", " ".join([result.summary, *result.advice[:1]]))
    if excess := _over_budget(result, situation, settings):
        return hold("budget", excess)
    recovery = result.effect.recoveries[constraints.handover]
    if (held := recovery.hold_seconds or 0) > situation.handover_timeout:
        return hold(
            "timeout", f"An ordered handover would hold events for {duration(held)}, past handover_timeout."
        )
    expected = None
    if recovery.seconds is not None:
        expected = Expectation(current.version + 1, np.array(result.forecast.rates_after), recovery.seconds)
    return Decision("apply", "near_capacity", f"{pressure} {result.summary}", result), Memory(
        expected=expected
    )


def _over_budget(result: PlanResult, situation: Situation, settings: PlannerSettings) -> str | None:
    recent = (
        past for past in situation.past if past.automatic and situation.now - past.when < BUDGET_SECONDS
    )
    left = max(settings.auto_budget - sum(change.moved_share for change in recent), 0)
    if (moved := result.effect.moved_share or 0) <= left:
        return None
    return f"It would move {moved:.0%} of the traffic, and {left:.0%} is left of this hour's auto_budget."


def _clean_up(
    loads: PartitionLoads, situation: Situation, memory: Memory, settings: PlannerSettings
) -> tuple[Decision | None, Memory]:
    """Remove a few of the entries that have not been needed for a whole rest, while no group is late."""
    now, constraints, current = situation.now, situation.constraints, situation.current
    unneeded = [] if any(group.lag.any() for group in constraints.groups) else _unneeded(loads, constraints)
    memory = replace(memory, unneeded_since={cell: memory.unneeded_since.get(cell, now) for cell in unneeded})
    due = [cell for cell, since in memory.unneeded_since.items() if now - since >= settings.auto_rest]
    if not due:
        return None, memory
    idle = f"{counted(len(due), 'entry', 'entries')} had no use for {duration(settings.auto_rest)}."
    if objection := _objection(loads, situation, settings):
        return Decision("hold", objection[0], f"{idle} {objection[1]}"), memory
    removals = due[: math.ceil(_REMOVED_AT_ONCE * len(current.entries))]
    result = preview(loads.traffic, current, constraints, RequestedChanges(removals=removals))
    if excess := _over_budget(result, situation, settings):
        return Decision("hold", "budget", f"{idle} {excess}"), memory
    return Decision("remove", "unneeded", f"{idle} {result.summary}", result), Memory()


def _unneeded(loads: PartitionLoads, constraints: Constraints) -> list[str]:
    """List the entries that neither the records nor the bytes need, since either may have called for them."""
    if not (unneeded := _unneeded_for(loads, constraints)):
        return []
    for_bytes = _unneeded_for(
        PartitionLoads(loads.traffic.in_bytes, loads.hashing, loads.current), constraints
    )
    return sorted(unneeded & for_bytes, key=lambda cell: (loads.traffic.rate(cell), cell))


def _unneeded_for(loads: PartitionLoads, constraints: Constraints) -> set[str]:
    """Return the idle cells, and the divided cells that would fit on their own partitions again.

    A move costs no order while it stays, and its removal would move traffic. So it stays until it is idle.
    """
    free = {cell for cell, entry in loads.entries.items() if not entry.pinned(constraints.now)}
    idle = {cell for cell in free - constraints.resting if loads.traffic.rate(cell) < _IDLE * loads.mean}
    moves = {cell for cell, entry in loads.entries.items() if entry.kind == "move"}
    return idle | set(remove_unneeded(loads.copy(), constraints, idle | moves))
