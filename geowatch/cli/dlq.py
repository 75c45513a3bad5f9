"""The commands and flags of `geowatch dlq`. Each imports its work late, so that help starts quickly."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from geowatch.cli import options
from geowatch.commandline import command_line
from geowatch.errors import BadInput

app = command_line(
    help="Count, list, show, replay, dismiss and export dead letters.",
    no_args_is_help=True,
    epilog="Example: geowatch dlq summary",
)

Topic = Annotated[
    str | None,
    typer.Option(
        "--topic",
        "-t",
        callback=options.not_empty,
        help="Needed when several dead-letter topics are configured.",
    ),
]
Rule = Annotated[str | None, typer.Option(help="Only this rule, as `summary` shows it.")]
Since = Annotated[
    str | None, typer.Option(metavar="TIME", help="From 15m, 2h or 7d ago, or an ISO 8601 time.")
]
Until = Annotated[str | None, typer.Option(metavar="TIME", help="Before this time.")]
Key = Annotated[str | None, typer.Option(help="Only this key, salted or not.")]
Text = Annotated[str | None, typer.Option(help="Only with this text in the key, value or a header.")]
Letters = Annotated[
    list[str] | None,
    typer.Argument(metavar="[PARTITION:OFFSET]...", help="As `list` shows them.", show_default=False),
]
Everything = Annotated[bool, typer.Option("--all", help="Every letter in the topic.")]


@app.command(epilog="Example: geowatch dlq summary --topic spatial.dlq")
def summary(
    topic: Topic = None,
    as_json: options.Json = False,
    url: options.Url = None,
    token_file: options.TokenFile = None,
) -> None:
    """Count the dead letters by rule, over time."""
    from geowatch.cli import deadletters

    options.with_client(url, token_file, lambda client: deadletters.summary(client, topic, as_json))


@app.command("list", epilog="Example: geowatch dlq list --rule STR_AOI_001 --since 1h")
def list_letters(
    rule: Rule = None,
    since: Since = None,
    until: Until = None,
    key: Key = None,
    text: Text = None,
    limit: Annotated[int, typer.Option("--limit", "-n", min=1, max=100_000, help="How many to show.")] = 20,
    cursor: Annotated[str | None, typer.Option(help="Continue from the `next` of an earlier --json.")] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing new letters.")] = False,
    topic: Topic = None,
    as_json: options.Json = False,
    url: options.Url = None,
    token_file: options.TokenFile = None,
) -> None:
    """List dead letters, newest first."""
    from geowatch.cli import deadletters

    wanted = deadletters.parse_filter(rule, since, until, key, text)
    if follow and cursor:
        raise BadInput("--follow shows the newest letters: leave out --cursor.")
    if follow:
        options.with_client(
            url, token_file, lambda client: deadletters.follow(client, topic, wanted, limit, as_json)
        )
    else:
        options.with_client(
            url, token_file, lambda client: deadletters.page(client, topic, wanted, limit, cursor, as_json)
        )


@app.command(epilog="Example: geowatch dlq show 3:1842")
def show(
    letter: Annotated[str, typer.Argument(metavar="PARTITION:OFFSET", help="As `list` shows it.")],
    topic: Topic = None,
    as_json: options.Json = False,
    url: options.Url = None,
    token_file: options.TokenFile = None,
) -> None:
    """Show one dead letter: its source, headers and payload."""
    from geowatch.cli import deadletters

    position = deadletters.parse_position(letter)
    options.with_client(url, token_file, lambda client: deadletters.show(client, topic, position, as_json))


@app.command(epilog="Example: geowatch dlq replay --rule STR_AOI_001 --dry-run")
def replay(
    letters: Letters = None,
    rule: Rule = None,
    since: Since = None,
    until: Until = None,
    key: Key = None,
    text: Text = None,
    everything: Everything = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what would be sent, and stop.")] = False,
    include_failing: Annotated[
        bool, typer.Option("--include-failing", help="Also send letters that are invalid or unchecked.")
    ] = False,
    force: Annotated[bool, typer.Option("--force", help="Also send replayed or dismissed letters.")] = False,
    repair: Annotated[
        list[str] | None,
        typer.Option(
            "--repair",
            metavar="REPAIR",
            help="swap_axes, rename:FROM=TO, set:PATH=VALUE, default:PATH=VALUE or reproject:EPSG:3857. "
            "Can be repeated. A dry run proposes one.",
        ),
    ] = None,
    command: Annotated[
        str | None,
        typer.Option(
            "--command",
            metavar="COMMAND",
            callback=options.not_empty,
            help="Run this here for each letter: it reads the event, and prints the one to send.",
        ),
    ] = None,
    rate: Annotated[
        float | None, typer.Option(help="Records per second, below the exporter's own limit.")
    ] = None,
    why: Annotated[str | None, typer.Option(help="A reason, for the exporter's log.")] = None,
    topic: Topic = None,
    as_json: options.Json = False,
    url: options.Url = None,
    token_file: options.TokenFile = None,
) -> None:
    """Send dead letters that are now valid back to their source topic. Ctrl-C cancels the replay."""
    from geowatch.api.deadletters import ReplayRequest
    from geowatch.api.repairs import parse_repair
    from geowatch.cli import replay as work

    chosen = _chosen(letters, (rule, since, until, key, text), everything=everything, dry_run=dry_run)
    repairs = [parse_repair(typed) for typed in repair] if repair else None
    flags = {"dry_run": dry_run, "include_failing": include_failing, "force": force}
    body = options.request(ReplayRequest, rate=rate, why=why, repairs=repairs, **chosen, **flags)
    raise typer.Exit(
        options.with_client(
            url, token_file, lambda client: work.replay(client, topic, body, command, as_json), changes=True
        )
    )


@app.command(epilog='Example: geowatch dlq dismiss --key test-device --why "a load test"')
def dismiss(
    why: Annotated[str, typer.Option(metavar="TEXT", help="The reason, which is shown with the letters.")],
    letters: Letters = None,
    rule: Rule = None,
    since: Since = None,
    until: Until = None,
    key: Key = None,
    text: Text = None,
    everything: Everything = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Count the letters, and stop.")] = False,
    topic: Topic = None,
    as_json: options.Json = False,
    url: options.Url = None,
    token_file: options.TokenFile = None,
) -> None:
    """Mark dead letters as needing no replay. They are not deleted, and `replay --force` still sends them."""
    from geowatch.api.deadletters import DismissRequest
    from geowatch.cli import replay as work

    if not why.strip():
        raise BadInput("--why is empty: say why these letters need no replay.")
    chosen = _chosen(letters, (rule, since, until, key, text), everything=everything, dry_run=dry_run)
    body = options.request(DismissRequest, dry_run=dry_run, why=why, **chosen)
    raise typer.Exit(
        options.with_client(
            url, token_file, lambda client: work.dismiss(client, topic, body, as_json), changes=True
        )
    )


def _chosen(
    letters: list[str] | None, filters: tuple[str | None, ...], *, everything: bool, dry_run: bool
) -> dict[str, Any]:
    """Return the fields of a request that choose its letters. Only a dry run may choose none."""
    from geowatch.cli import deadletters

    wanted = deadletters.parse_filter(*filters).model_dump(exclude_none=True)
    if not (letters or wanted or everything or dry_run):
        raise BadInput("Choose letters: name them, filter with --rule, --since or --until, or pass --all.")
    if everything and (letters or wanted):
        raise BadInput("--all means every letter: leave it out, or leave out the letters and filters.")
    return wanted | {
        "records": [deadletters.parse_position(letter) for letter in letters] if letters else None
    }


@app.command(epilog="Example: geowatch dlq jobs --json")
def jobs(
    cancel: Annotated[str | None, typer.Option(metavar="JOB", help="Cancel this job first.")] = None,
    topic: Topic = None,
    as_json: options.Json = False,
    url: options.Url = None,
    token_file: options.TokenFile = None,
) -> None:
    """List this exporter's replays and dismissals, or cancel one."""
    from geowatch.cli import deadletters

    options.with_client(url, token_file, lambda client: deadletters.jobs(client, topic, cancel, as_json))


@app.command(epilog="Example: geowatch dlq export --rule STR_AOI_001 -o letters.csv")
def export(
    letters: Letters = None,
    rule: Rule = None,
    since: Since = None,
    until: Until = None,
    key: Key = None,
    text: Text = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Default: standard output.")
    ] = None,
    form: Annotated[
        Literal["jsonl", "csv"] | None,
        typer.Option(
            "--format", help="jsonl keeps every byte; csv is for spreadsheets. Default: by the file's name."
        ),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
    topic: Topic = None,
    as_json: options.Json = False,
    url: options.Url = None,
    token_file: options.TokenFile = None,
) -> None:
    """Export complete dead letters, newest first."""
    from geowatch.cli import deadletters

    wanted = deadletters.parse_filter(rule, since, until, key, text)
    if letters and wanted.model_dump(exclude_none=True):
        raise BadInput("Name letters or filter them, not both.")
    if as_json and form == "csv" and output is None:
        raise BadInput("--json and --format csv both use standard output: give the CSV a file with -o.")
    which = [deadletters.parse_position(letter) for letter in letters] if letters else wanted
    as_csv = form == "csv" or (form is None and output is not None and output.suffix.lower() == ".csv")
    target = deadletters.ExportTarget(output, as_csv, force)
    options.with_client(
        url, token_file, lambda client: deadletters.export(client, topic, which, target, as_json)
    )
