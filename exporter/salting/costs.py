"""Says in sentences what a change means for the topic's consumers and producers."""

from collections.abc import Iterator, Sequence

from geowatch.analysis.planning.model import Constraints, PlanResult
from geowatch.api.state import GroupState
from geowatch.keys.salted import Entry, SaltedSet
from geowatch.text import counted, duration


def costs(
    plan: PlanResult,
    current: SaltedSet,
    groups: Sequence[GroupState],
    constraints: Constraints,
    timeout: float,
) -> Iterator[str]:
    """`timeout` is the stream's `handover_timeout`."""
    listed = current.by_cell()
    rerouted = [
        new for new in plan.changes if new.cell not in listed or not listed[new.cell].routes_like(new)
    ]
    if not rerouted and not plan.removals:
        return
    yield from _order_kept(rerouted, constraints.entity_field)
    if plan.removals:
        yield f"Back to the bare key, and to one partition each: {counted(len(plan.removals), 'cell')}."
    worst = max(groups, key=lambda group: group.lag or 0, default=None)
    size = f": {counted(worst.lag, 'record')} for {worst.group}" if worst and worst.lag else ""
    yield f"The backlog already written stays where it is{size}."
    if constraints.handover == "ordered":
        yield from _holding(plan, timeout)
    else:
        yield "Until that backlog drains, a changed cell's new events can overtake its old ones."
    if constraints.rekeyed:
        yield "No producer needs to change: the validator applies the set, and keeps the old key in a header."
    else:
        yield "Producers must follow the set. While only some do, a changed cell has no order at all."
    if rerouted:
        example = rerouted[0]
        key = f"{example.prefix}{example.cell}{example.separator}{example.salts[0]}"
        yield f"Consumers that parse keys will see suffixes, as in {key}."


def _order_kept(rerouted: Sequence[Entry], entity_field: str | None) -> Iterator[str]:
    kinds = [entry.kind for entry in rerouted]
    if count := kinds.count("move"):
        yield f"Moved whole, and still in order: {counted(count, 'cell')}."
    if count := kinds.count("split"):
        yield f"Split, and in order only within each of seven sub-areas: {counted(count, 'cell')}."
    if count := kinds.count("entity"):
        if entity_field:
            yield f"Salted by entity, and in order only for each {entity_field}: {counted(count, 'cell')}."
        else:
            yield f"Salted with no order, since the events have no entity_field: {counted(count, 'cell')}."


def _holding(plan: PlanResult, timeout: float) -> Iterator[str]:
    yield "Until that backlog is read, the validator holds the input partitions of the changed cells."
    recovery = plan.effect.recoveries.get("ordered")
    if recovery and (recovery.hold_seconds or 0) > timeout:
        yield (
            f"That takes about {duration(recovery.hold_seconds or 0)}, and after {duration(timeout)} "
            "the change is abandoned. Raise handover_timeout, or choose an immediate handover."
        )
