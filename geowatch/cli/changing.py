"""What `plan`, `salt` and `locate` share: reading their flags, and showing a change."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from geowatch.cli.options import choose_topic, validator_of
from geowatch.cli.output import UNKNOWN, print_json, print_table, say
from geowatch.errors import BadInput
from geowatch.text import counted, duration

if TYPE_CHECKING:
    from geowatch.api.client import Client
    from geowatch.api.plan import Plan
    from geowatch.api.salting import Salted
    from geowatch.keys.salted import Entry

Model = TypeVar("Model")

_SALTS_SHOWN = 8
_TOPICS_ASKED = 20


def _short_enough(why: str | None) -> str | None:
    if why is not None and len(why) > 500:
        raise typer.BadParameter("at most 500 characters")
    return why and why.encode(errors="replace").decode()


Why = Annotated[
    str | None, typer.Option("--why", metavar="TEXT", callback=_short_enough, help="Kept in the history.")
]


def request(model: Callable[..., Model], **fields: object) -> Model:
    """A request's body from flags, with a wrong one reported in a line."""
    from pydantic import ValidationError

    try:
        return model(**fields)
    except ValidationError as error:
        first = error.errors()[0]
        raise BadInput(f"{first['loc'][0]}: {first['msg']}.") from None


async def topic_to_salt(client: "Client", topic: str | None) -> str:
    """Never by default a validator's output that is not rekeyed, where a set would have no effect."""
    chosen = await choose_topic(client, topic)
    validator = None if topic else await validator_of(client)
    if validator and chosen == validator.output_topic and not validator.rekey:
        return validator.input_topic
    return chosen


async def salted_topic(client: "Client", topic: str | None) -> str:
    """The named topic, else the only one whose set was ever changed.

    Skew is no guide here: a fixed topic has none, and an undo must not go to another that has.
    """
    if topic is not None:
        return topic
    watched = [one.topic for one in (await client.state()).topics]
    changed = watched
    if len(watched) <= _TOPICS_ASKED:
        changed = [name for name in watched if (await client.salted(name)).version]
    if len(changed) > 1:
        raise BadInput(f"Several topics may be meant: choose one with --topic, such as {changed[0]}.")
    return changed[0] if changed else await topic_to_salt(client, None)


def parse_point(text: str) -> tuple[float, float]:
    """Also as maps copy it: `40.758, -73.985`."""
    from geowatch.spatial.grids import check_point

    try:
        lat, lon = map(float, text.replace(",", " ").replace("−", "-").split())
    except ValueError:
        raise BadInput(f"Give latitude and longitude in degrees, as in 40.758 -73.985, not: {text}") from None
    check_point(lat, lon)
    return lat, lon


def figure(value: float | None, form: str = ".2f") -> str:
    return UNKNOWN if value is None else format(value, form)


def spell_salts(entry: "Entry") -> str:
    more = len(entry.salts) - _SALTS_SHOWN
    return ",".join(map(str, entry.salts[:_SALTS_SHOWN])) + (f" +{more}" if more > 0 else "")


def show_plan(plan: "Plan") -> None:
    say(f"{plan.topic}: {plan.summary}" if plan.topic else plan.summary)
    if plan.changes or plan.removals:
        rows: list[tuple[str | None, ...]] = []
        rows += [(new.kind, new.cell, plan.places.get(new.cell), spell_salts(new)) for new in plan.changes]
        rows += [("remove", cell, plan.places.get(cell), "") for cell in plan.removals]
        say()
        print_table(["CHANGE", "CELL", "PLACE", "SALTS"], rows)
        if plan.cv_before is not None:
            say()
            _show_prediction(plan)
    elif plan.sampled_records:
        say(_basis(plan))
    for title, sentences in (("Costs", plan.costs), ("Advice", plan.advice)):
        if sentences:
            say("\n".join([f"\n{title}:", *(f"  - {sentence}" for sentence in sentences)]))
    if plan.groups and plan.costs:
        say(f"\nGroups affected: {', '.join(plan.groups)}")


def _show_prediction(plan: "Plan") -> None:
    rows = [
        ("skew (CV)", plan.cv_before, plan.cv_after),
        ("busiest / mean", plan.peak_before, plan.peak_after),
    ]
    rows += [(f"skew of {other.topic}", other.cv_before, other.cv_after) for other in plan.downstream]
    print_table(["", ">BEFORE", ">AFTER"], [(name, figure(old), figure(new)) for name, old, new in rows])
    say(f"{_basis(plan)} Traffic in cells spread over several keys: {figure(plan.spread_share, '.0%')}.")


def _basis(plan: "Plan") -> str:
    return f"From {counted(plan.sampled_records, 'record')} sampled over {duration(plan.window_seconds)}."


def show_outcome(
    plan: "Plan", salted: "Salted | None", as_json: bool, how_to_apply: str, *, undone: bool = False
) -> None:
    """`salted` is the set after the plan was applied; None where it was only shown."""
    if as_json:
        print_json(salted or plan)
        return
    show_plan(plan)
    if salted is not None and salted.version != plan.base_version:
        say(f"\nStored as version {salted.version}, with {counted(len(salted.entries), 'salted cell')}.")
        if not undone:
            say("`geowatch salt list` shows whether it is followed; `geowatch salt undo` takes it back.")
    elif plan.changes or plan.removals:
        say(f"\nNothing was changed: {how_to_apply}.")
