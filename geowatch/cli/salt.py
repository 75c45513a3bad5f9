"""`geowatch salt`: the salted set, cell by cell."""

import re
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from geowatch.cli import options
from geowatch.cli.changing import (
    Why,
    figure,
    parse_point,
    request,
    salted_topic,
    show_outcome,
    spell_salts,
    topic_to_salt,
)
from geowatch.cli.output import print_json, print_table, say
from geowatch.commandline import command_line
from geowatch.errors import BadInput
from geowatch.text import compact

if TYPE_CHECKING:
    from geowatch.api.client import Client
    from geowatch.api.salting import Adoption, Change, Crowd, Proposal

app = command_line(
    help="Add, remove and list salted cells; see the history, and undo.",
    no_args_is_help=True,
    epilog="Example: geowatch salt list",
)

DryRun = Annotated[bool, typer.Option("--dry-run", help="Show the change and its cost, and stop.")]

_SPAN = re.compile(r"(\d{1,5}(?:\.\d+)?) ?([mhd])")
_UNITS = {"m": "minutes", "h": "hours", "d": "days"}


@app.command(epilog="Example: geowatch salt add --at 40.7505,-73.9934 --ring 1 --rate 4000 --pin 6h")
def add(
    cells: Annotated[list[str] | None, typer.Argument(metavar="[CELL]...", show_default=False)] = None,
    by: Annotated[
        Literal["entity", "child"] | None,
        typer.Option(help="What picks the salt. Default: the planner's choice."),
    ] = None,
    salts: Annotated[str | None, typer.Option(metavar="N,N", help="Default: the planner's choice.")] = None,
    at: Annotated[str | None, typer.Option(metavar="LAT,LON", help="Salt ahead of a crowd here.")] = None,
    ring: Annotated[
        int | None, typer.Option(help="With --at: rings of neighbouring cells. Default: 0.")
    ] = None,
    rate: Annotated[float | None, typer.Option(help="With --at: the crowd's events a second.")] = None,
    pin: Annotated[
        str | None,
        typer.Option(metavar="UNTIL", help="Keep plans from removing it: 6h, or 2030-01-01T02:00Z."),
    ] = None,
    why: Why = None,
    dry_run: DryRun = False,
    topic: options.Topic = None,
    as_json: options.Json = False,
    url: options.Url = None,
    token_file: options.TokenFile = None,
) -> None:
    """Salt cells, or the cells where a crowd is expected."""
    from geowatch.api.salting import Promotion, Proposal

    if not cells and at is None:
        raise BadInput("Name a cell from `geowatch cells`, or a crowd with --at LAT,LON and --rate N.")
    if not cells and (by or salts):
        raise BadInput("--by and --salts are for named cells; a crowd's salts are planned.")
    until = None if pin is None else parse_until(pin, datetime.now(UTC))
    promotion = request(Promotion, by=by, salts=_parse_salts(salts), pinned_until=until, why=why)
    crowd = _crowd(at, ring, rate, until)
    proposal = request(Proposal, promote=dict.fromkeys(cells or (), promotion), crowd=crowd)
    options.with_client(url, token_file, lambda client: _make(client, topic, proposal, why, dry_run, as_json))


@app.command(epilog='Example: geowatch salt remove 872a100d2ffffff --why "the concert is over"')
def remove(
    cells: Annotated[list[str], typer.Argument(metavar="CELL...", show_default=False)],
    why: Why = None,
    dry_run: DryRun = False,
    topic: options.Topic = None,
    as_json: options.Json = False,
    url: options.Url = None,
    token_file: options.TokenFile = None,
) -> None:
    """Give cells their bare keys again."""
    from geowatch.api.salting import Proposal

    proposal = request(Proposal, demote=cells)
    options.with_client(url, token_file, lambda client: _make(client, topic, proposal, why, dry_run, as_json))


@app.command(epilog="Example: geowatch salt undo --dry-run")
def undo(
    why: Why = None,
    dry_run: DryRun = False,
    topic: options.Topic = None,
    as_json: options.Json = False,
    url: options.Url = None,
    token_file: options.TokenFile = None,
) -> None:
    """Take back the last change. Each further undo goes one change further back."""
    from geowatch.api.salting import Proposal

    proposal = Proposal(undo=True)
    options.with_client(url, token_file, lambda client: _make(client, topic, proposal, why, dry_run, as_json))


@app.command("list", epilog="Example: geowatch salt list --topic spatial.validated")
def list_cells(
    topic: options.Topic = None,
    as_json: options.Json = False,
    url: options.Url = None,
    token_file: options.TokenFile = None,
) -> None:
    """The salted cells, and whether producers follow them."""

    async def work(client: "Client") -> "Adoption":
        return await client.adoption(await salted_topic(client, topic))

    (print_json if as_json else _show_adoption)(options.with_client(url, token_file, work))


@app.command(epilog="Example: geowatch salt history --topic spatial.validated")
def history(
    topic: options.Topic = None,
    as_json: options.Json = False,
    url: options.Url = None,
    token_file: options.TokenFile = None,
) -> None:
    """Who changed the salted set, when and why; newest first."""

    async def work(client: "Client") -> None:
        past = await client.changes(await salted_topic(client, topic))
        if as_json:
            print_json(past)
        elif past.changes:
            rows = [(one.version, _time(one.when), one.who, _cells(one), one.why) for one in past.changes]
            print_table([">VERSION", "WHEN", "WHO", "CELLS", "WHY"], rows)
        else:
            say(f"The salted set of {past.topic} has never been changed.")

    options.with_client(url, token_file, work)


async def _make(
    client: "Client", topic: str | None, proposal: "Proposal", why: str | None, dry_run: bool, as_json: bool
) -> None:
    from geowatch.api.salting import Undo

    choose = salted_topic if proposal.undo or proposal.demote else topic_to_salt
    name = await choose(client, topic)
    plan = await client.preview(name, proposal)
    if dry_run:
        salted = None
    elif proposal.undo:
        salted = await client.undo(name, Undo(base_version=plan.base_version, why=why))
    else:
        salted = await client.apply(name, plan, why)
    show_outcome(plan, salted, as_json, "leave out --dry-run to do it", undone=proposal.undo)


def parse_until(text: str, now: datetime) -> datetime:
    """A time without an offset is refused: the operator, the exporter and the crowd may be in three zones."""
    try:
        span = _SPAN.fullmatch(text.strip())
        until = now + timedelta(**{_UNITS[span[2]]: float(span[1])}) if span else datetime.fromisoformat(text)
    except ValueError:
        until = None
    if until is None or until.tzinfo is None:
        raise BadInput("--pin takes a span (90m, 6h, 2d) or a time with its offset (2030-01-01T02:00-05:00).")
    if until <= now:
        raise BadInput("--pin is in the past: give a time after the crowd has left.")
    return until


def _parse_salts(text: str | None) -> list[int] | None:
    if text is not None and not re.fullmatch(r" *\d{1,10}( *, *\d{1,10})* *", text):
        raise BadInput("--salts takes whole numbers with commas between them, such as 3,17,4.")
    return None if text is None else [int(salt) for salt in text.split(",")]


def _crowd(at: str | None, ring: int | None, rate: float | None, until: datetime | None) -> "Crowd | None":
    from geowatch.api.salting import Crowd

    if at is None:
        if ring is not None or rate is not None:
            raise BadInput("--ring and --rate describe a crowd: say where it is with --at LAT,LON.")
        return None
    if rate is None:
        raise BadInput("A crowd needs --rate, its expected events a second.")
    lat, lon = parse_point(at)
    return request(Crowd, lat=lat, lon=lon, ring=ring or 0, rate=rate, pinned_until=until)


def _time(moment: datetime | None) -> str | None:
    return None if moment is None else f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S}Z"


def _cells(change: "Change") -> str:
    marked = (("+", change.added), ("~", change.changed), ("-", change.removed))
    cells = [mark + cell for mark, listed in marked for cell in listed]
    return " ".join(cells[:3]) + (f" and {len(cells) - 3:,} more" if len(cells) > 3 else "")


def _show_adoption(report: "Adoption") -> None:
    say(f"{report.topic}, version {report.version}: {report.summary}")
    if report.entries:
        say(f"Skew (CV): predicted {figure(report.predicted_cv)}, measured {figure(report.measured_cv)}.\n")
        rows = [
            (
                *(one.entry.cell, one.place, one.entry.kind, spell_salts(one.entry)),
                *(
                    None if one.rate is None else compact(one.rate),
                    figure(one.salted_share, ".0%"),
                    one.state,
                ),
                *(one.entry.who, _time(one.entry.pinned_until)),
            )
            for one in report.entries
        ]
        print_table(["CELL", "PLACE", "KIND", "SALTS", ">RATE", ">SALTED", "FOLLOWED", "WHO", "PINNED"], rows)
    for note in [*report.notes, *(f"{one.entry.cell}: {one.flag}" for one in report.entries if one.flag)]:
        say(f"! {note}")
