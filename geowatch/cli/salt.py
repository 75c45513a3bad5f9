"""`geowatch plan` and `geowatch salt`: the commands that show and change the salted set."""

import re
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from geowatch.analysis.key_source import key_source
from geowatch.cli import options
from geowatch.cli.output import print_json, say
from geowatch.cli.salt_output import show_adoption, show_history, show_outcome
from geowatch.commandline import command_line
from geowatch.errors import BadInput
from geowatch.textfile import read_text

if TYPE_CHECKING:
    from geowatch.api.client import Client
    from geowatch.api.plan import Plan
    from geowatch.api.salting import Adoption, AutoSalt, Changes, Crowd, Proposal

MAX_PLAN_BYTES = 4 << 20
_MAX_TOPICS_QUERIED = 20
_SPAN = re.compile(r"(\d{1,5}(?:\.\d+)?) ?([mhd])")
_UNITS = {"m": "minutes", "h": "hours", "d": "days"}

plan_app = command_line()
salt_app = command_line(
    help="Add, remove and list salted cells; see the history, undo, and switch auto_salt.",
    no_args_is_help=True,
    epilog="Example: geowatch salt list",
)


def _check_why(why: str | None) -> str | None:
    if why is not None and len(why) > 500:
        raise typer.BadParameter("at most 500 characters")
    return why and why.encode(errors="replace").decode()


Why = Annotated[
    str | None, typer.Option("--why", metavar="TEXT", callback=_check_why, help="A reason, for the history.")
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Show the change and its cost, and stop.")]
Handover = Annotated[
    Literal["ordered", "immediate"] | None,
    typer.Option(
        help="`ordered` holds a cell's new events until its old ones are read, and needs validator.rekey. "
        "Default: the stream's setting."
    ),
]


@plan_app.command(epilog='Example: geowatch plan --apply --why "Friday night in Midtown"')
def plan(
    topic: options.Topic = None,
    apply: Annotated[bool, typer.Option("--apply", help="Make the changes.")] = False,
    require: Annotated[
        Literal["none", "entity", "cell"] | None,
        typer.Option(help="The order that changes must keep. Default: the exporter's setting."),
    ] = None,
    handover: Handover = None,
    balance: Annotated[
        Literal["records", "bytes"] | None,
        typer.Option(help="What to make even. Default: bytes if they cause a group's lag."),
    ] = None,
    saved: Annotated[
        Path | None, typer.Option("--from", metavar="FILE", help="Use a plan that --json printed earlier.")
    ] = None,
    why: Why = None,
    as_json: options.Json = False,
    url: options.Url = None,
    token_file: options.TokenFile = None,
) -> None:
    """Show the fewest salts that would balance a topic's partitions. With --apply, store them."""
    for flag, given in (("--require", require), ("--handover", handover), ("--balance", balance)):
        if saved and given:
            raise BadInput(f"{flag} applies only to a new plan: leave out {flag} or --from.")
    reviewed = _read_plan(saved) if saved else None

    async def work(client: "Client") -> None:
        name = await topic_to_salt(client, topic or (reviewed.topic if reviewed else None))
        chosen = reviewed or await client.plan(name, require, handover, balance)
        salted = await client.apply(name, chosen, why) if apply else None
        show_outcome(chosen, salted, as_json, "add --apply to do it", options.program(client, url))

    options.with_client(url, token_file, work, changes=apply)


def _read_plan(path: Path) -> "Plan":
    from pydantic import ValidationError

    from geowatch.api.plan import Plan

    try:
        return Plan.model_validate_json(read_text(path, MAX_PLAN_BYTES))
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "the file"
        raise BadInput(
            f"{path} is not a plan from `geowatch plan --json` ({where}: {first['msg']})."
        ) from None


@salt_app.command(epilog="Example: geowatch salt add --at 40.7505,-73.9934 --ring 1 --rate 4000 --pin 6h")
def add(
    cells: Annotated[list[str] | None, typer.Argument(metavar="[CELL]...", show_default=False)] = None,
    by: Annotated[
        Literal["entity", "child"] | None,
        typer.Option(help="Salt by entity, or split by child cell. Default: the planner's choice."),
    ] = None,
    salts: Annotated[str | None, typer.Option(metavar="N,N", help="Default: the planner's choice.")] = None,
    at: Annotated[str | None, typer.Option(metavar="LAT,LON", help="Salt for a crowd expected here.")] = None,
    ring: Annotated[
        int | None, typer.Option(help="With --at: rings of neighbouring cells. Default: 0.")
    ] = None,
    rate: Annotated[float | None, typer.Option(help="With --at: the crowd's events per second.")] = None,
    pin: Annotated[
        str | None,
        typer.Option(metavar="UNTIL", help="Stop plans from removing it: 6h, or 2030-01-01T02:00Z."),
    ] = None,
    handover: Handover = None,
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
    promotion = options.request(Promotion, by=by, salts=_parse_salts(salts), pinned_until=until, why=why)
    crowd = _crowd(at, ring, rate, until)
    promote = dict.fromkeys(cells or (), promotion)
    proposal = options.request(Proposal, promote=promote, crowd=crowd, handover=handover)
    _change(url, token_file, topic, proposal, why, dry_run, as_json)


@salt_app.command(epilog='Example: geowatch salt remove 872a100d2ffffff --why "the concert is over"')
def remove(
    cells: Annotated[list[str], typer.Argument(metavar="CELL...", show_default=False)],
    handover: Handover = None,
    why: Why = None,
    dry_run: DryRun = False,
    topic: options.Topic = None,
    as_json: options.Json = False,
    url: options.Url = None,
    token_file: options.TokenFile = None,
) -> None:
    """Remove cells from the salted set, so that they use unsalted keys again."""
    from geowatch.api.salting import Proposal

    proposal = options.request(Proposal, demote=cells, handover=handover)
    _change(url, token_file, topic, proposal, why, dry_run, as_json)


@salt_app.command(epilog="Example: geowatch salt undo --dry-run")
def undo(
    handover: Handover = None,
    why: Why = None,
    dry_run: DryRun = False,
    topic: options.Topic = None,
    as_json: options.Json = False,
    url: options.Url = None,
    token_file: options.TokenFile = None,
) -> None:
    """Revert the last change. Each further undo reverts the change before that."""
    from geowatch.api.salting import Proposal

    proposal = Proposal(undo=True, handover=handover)
    _change(url, token_file, topic, proposal, why, dry_run, as_json)


@salt_app.command("list", epilog="Example: geowatch salt list --topic spatial.validated")
def list_cells(
    topic: options.Topic = None,
    as_json: options.Json = False,
    url: options.Url = None,
    token_file: options.TokenFile = None,
) -> None:
    """List the salted cells, whether they are followed, and what the last change did."""

    async def work(client: "Client") -> "Adoption":
        return await client.adoption(await salted_topic(client, topic))

    (print_json if as_json else show_adoption)(options.with_client(url, token_file, work))


@salt_app.command(epilog="Example: geowatch salt history --topic spatial.validated")
def history(
    topic: options.Topic = None,
    as_json: options.Json = False,
    url: options.Url = None,
    token_file: options.TokenFile = None,
) -> None:
    """Show who changed the salted set, when and why, and what auto_salt decided, newest first."""

    async def work(client: "Client") -> "Changes":
        return await client.changes(await salted_topic(client, topic))

    (print_json if as_json else show_history)(options.with_client(url, token_file, work))


@salt_app.command(epilog='Example: geowatch salt auto off --why "load test"')
def auto(
    state: Annotated[Literal["on", "off"], typer.Argument(metavar="on|off", show_default=False)],
    why: Why = None,
    topic: options.Topic = None,
    as_json: options.Json = False,
    url: options.Url = None,
    token_file: options.TokenFile = None,
) -> None:
    """Switch auto_salt off or on, for all exporters. `on` also starts it again after it has stopped."""
    from geowatch.api.salting import AutoSwitch

    async def work(client: "Client") -> "AutoSalt":
        switch = AutoSwitch(enabled=state == "on", why=why)
        return await client.switch_auto(await salted_topic(client, topic), switch)

    status = options.with_client(url, token_file, work, changes=True)
    if as_json:
        print_json(status)
    else:
        say(status.summary)


def _change(
    url: str | None,
    token_file: Path | None,
    topic: str | None,
    proposal: "Proposal",
    why: str | None,
    dry_run: bool,
    as_json: bool,
) -> None:
    from geowatch.api.salting import Undo

    async def work(client: "Client") -> None:
        choose = salted_topic if proposal.undo or proposal.demote else topic_to_salt
        name = await choose(client, topic)
        plan = await client.preview(name, proposal)
        if dry_run:
            salted = None
        elif proposal.undo:
            undo = Undo(base_version=plan.base_version, handover=plan.handover, why=why)
            salted = await client.undo(name, undo)
        else:
            salted = await client.apply(name, plan, why)
        program = None if proposal.undo else options.program(client, url)
        show_outcome(plan, salted, as_json, "leave out --dry-run to do it", program)

    options.with_client(url, token_file, work, changes=True)


def parse_until(text: str, now: datetime) -> datetime:
    """Parse `--pin`. A time needs a UTC offset: user, exporter and crowd may be in different time zones."""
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
        raise BadInput("A crowd needs --rate, its expected events per second.")
    lat, lon = options.parse_point(at)
    return options.request(Crowd, lat=lat, lon=lon, ring=ring or 0, rate=rate, pinned_until=until)


async def topic_to_salt(client: "Client", topic: str | None) -> str:
    """Choose the topic to salt.

    The default is never a validator's output without `rekey`, where salting has no effect.
    """
    chosen = await options.choose_topic(client, topic)
    validator = None if topic else await options.validator_of(client)
    return next(iter(key_source(chosen, validator).salted_sets), chosen)


async def salted_topic(client: "Client", topic: str | None) -> str:
    """Return the named topic, or else the only one whose salted set was ever changed.

    Skew cannot decide this: a fixed topic is no longer skewed, and an undo must not go to another topic that
    is.
    """
    if topic is not None:
        return topic
    watched = [state.topic for state in (await client.state()).topics]
    changed = watched
    if len(watched) <= _MAX_TOPICS_QUERIED:
        changed = [name for name in watched if (await client.salted(name)).version]
    if len(changed) > 1:
        raise BadInput(f"More than one topic may be salted: choose one with --topic, such as {changed[0]}.")
    return changed[0] if changed else await topic_to_salt(client, None)
