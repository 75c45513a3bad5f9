"""What a change costs a topic's consumers, in sentences."""

from collections.abc import Iterator, Sequence

from geowatch.api.plan import Plan
from geowatch.api.state import GroupState
from geowatch.config.validator import ValidatorSettings
from geowatch.keys.salted import SaltedSet
from geowatch.text import counted


def routing_note(topic: str, validator: ValidatorSettings | None) -> str | None:
    """A warning where the validator stands between this topic's set and the keys that consumers get."""
    if validator is None:
        return None
    if topic == validator.output_topic and not validator.rekey:
        return (
            f"The validator writes {topic} with the keys that it reads, so this set has no effect there. "
            f"Turn validator.rekey on, or salt {validator.input_topic} and have its producers follow."
        )
    if topic == validator.input_topic and validator.rekey:
        return f"The validator rekeys its output: to even out {validator.output_topic}, salt that topic."
    return None


def costs(
    plan: Plan, current: SaltedSet, groups: Sequence[GroupState], entity_field: str | None, rekeyed: bool
) -> Iterator[str]:
    listed = current.by_cell()
    rerouted = [
        new for new in plan.changes if new.cell not in listed or not listed[new.cell].routes_like(new)
    ]
    if not rerouted and not plan.removals:
        return
    yield from _order([entry.kind for entry in rerouted], entity_field)
    if plan.removals:
        yield f"Back to the bare key, and to one partition each: {counted(len(plan.removals), 'cell')}."
    yield _backlog(groups)
    yield "Until that backlog drains, a changed cell's new events can overtake its old ones."
    if rekeyed:
        yield "No producer needs to change: the validator applies the set, and keeps the old key in a header."
    else:
        yield "Producers must follow the set. While only some do, a changed cell has no order at all."
    if rerouted:
        example = rerouted[0]
        key = f"{example.prefix}{example.cell}{example.separator}{example.salts[0]}"
        yield f"Consumers that parse keys will meet suffixes, as in {key}."


def _order(kinds: Sequence[str], entity_field: str | None) -> Iterator[str]:
    if count := kinds.count("move"):
        yield f"Moved whole, and still in order: {counted(count, 'cell')}."
    if count := kinds.count("split"):
        yield f"Split, and in order only within each of seven sub-areas: {counted(count, 'cell')}."
    if count := kinds.count("entity"):
        if entity_field:
            yield f"Spread, and in order only for each {entity_field}: {counted(count, 'cell')}."
        else:
            yield f"Spread with no order, since no entity_field is set: {counted(count, 'cell')}."


def _backlog(groups: Sequence[GroupState]) -> str:
    sentence = "The backlog already written stays where it is"
    worst = max(groups, key=lambda group: group.lag or 0, default=None)
    if worst is None or not worst.lag:
        return f"{sentence}."
    return f"{sentence}: {counted(worst.lag, 'record')} for {worst.group}."
