"""`geowatch incidents`, `report` and `usual`: what the exporter's history holds."""

import sys
from datetime import UTC, datetime
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from geowatch.cli import options
from geowatch.cli.output import figure, print_json, print_table, say
from geowatch.commandline import command_line
from geowatch.text import duration

if TYPE_CHECKING:
    from geowatch.api.client import Client
    from geowatch.api.incidents import Incident, PastRate, Usual

incidents_app, report_app, usual_app = command_line(), command_line(), command_line()


class ReportFormat(StrEnum):
    html = "html"
    md = "md"


@incidents_app.command(epilog="Example: geowatch incidents --topic spatial.validated")
def incidents(
    topic: Annotated[
        str | None, typer.Option("--topic", "-t", callback=options.not_empty, help="Default: all.")
    ] = None,
    limit: Annotated[int, typer.Option(min=1, max=200, metavar="N", help="The most incidents to list.")] = 20,
    as_json: options.Json = False,
    url: options.Url = None,
    token_file: options.TokenFile = None,
) -> None:
    """List the times when a group was not healthy, newest first."""
    found = options.with_client(url, token_file, lambda client: client.incidents(topic, limit))
    if as_json:
        print_json(found)
        return
    if found.incidents:
        columns = [
            ">ID",
            "STARTED (UTC)",
            ">LASTED",
            "TOPIC",
            "GROUP",
            "VERDICT",
            "CAUSE",
            ">PEAK LAG",
            ">CHANGES",
        ]
        print_table(columns, [_row(incident) for incident in found.incidents])
    say("\n".join([*([] if found.incidents else ["No incident is recorded."]), *found.notes]))


def _row(incident: "Incident") -> tuple[object, ...]:
    lasted = duration(((incident.ended_at or datetime.now(UTC)) - incident.started_at).total_seconds())
    return (
        incident.id,
        f"{incident.started_at:%Y-%m-%d %H:%M:%S}",
        lasted if incident.ended_at else f"{lasted} so far",
        incident.topic,
        incident.group,
        incident.verdict,
        incident.cause or "-",
        figure(incident.peak_lag, ","),
        sum(event.kind == "change" for event in incident.events),
    )


@report_app.command(epilog="Example: geowatch report 12 --output incident.html")
def report(
    incident: Annotated[
        int | None, typer.Argument(metavar="[ID]", min=1, help="Default: the latest incident.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help="- for standard output. Default: a new file here."
        ),
    ] = None,
    format: Annotated[
        ReportFormat | None, typer.Option(help="Default: by the file's extension, else html.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
    url: options.Url = None,
    token_file: options.TokenFile = None,
) -> None:
    """Write an incident's timeline, charts, maps and changes as one file, for a post-mortem."""
    from geowatch.api.export import new_file, unused_path

    is_markdown = format == "md" if format else bool(output and output.suffix.lower() in (".md", ".markdown"))
    content = options.with_client(
        url, token_file, lambda client: client.report(incident, "md" if is_markdown else "html")
    )
    if output == Path("-"):
        sys.stdout.buffer.write(content)
        return
    suffix = ".md" if is_markdown else ".html"
    path = output or unused_path(Path.cwd(), "incident", str(incident or "latest"), suffix, datetime.now(UTC))
    with new_file(path.absolute(), overwrite=force) as file:
        file.write(content)
    say(str(path.absolute()))


@usual_app.command(epilog="Example: geowatch usual --topic spatial.validated")
def usual(
    topic: options.Topic = None,
    as_json: options.Json = False,
    url: options.Url = None,
    token_file: options.TokenFile = None,
) -> None:
    """Compare the busiest cells with the same hour yesterday and last week: is this crowd usual?"""

    async def fetch(client: "Client") -> "Usual":
        return await client.usual(await options.choose_topic(client, topic))

    found = options.with_client(url, token_file, fetch)
    if as_json:
        print_json(found)
        return
    rows = [
        (cell.place, cell.cell, f"{cell.rate:,.1f}", _past(cell.yesterday), _past(cell.last_week))
        for cell in found.cells
    ]
    print_table(["PLACE", "CELL", ">RECORDS/S", ">YESTERDAY", ">LAST WEEK"], rows)


def _past(past: "PastRate | None") -> str:
    return "not recorded" if past is None else f"{'≤ ' if past.at_most else ''}{past.rate:,.1f}"
