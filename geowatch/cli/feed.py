"""`geowatch feed`."""

import contextlib
import math
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from geowatch.cli import eventfile, options
from geowatch.cli.eventfile import ProblemReport, printing
from geowatch.cli.output import print_json, say
from geowatch.commandline import command_line, complain
from geowatch.errors import BadInput
from geowatch.text import counted, printable

if TYPE_CHECKING:
    from geowatch.brokers import ProducerRecord
    from geowatch.feed.publisher import FeedCounts

DEFAULT_TOPIC = "spatial.raw"

app = command_line()


@app.command(epilog="Example: geowatch feed trips.csv.gz --bootstrap localhost:9092 --rate 2000")
def feed(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="CSV or JSON Lines, gzipped or not; - for standard input.")
    ],
    bootstrap: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Kafka's address.")] = None,
    redis: Annotated[str | None, typer.Option(metavar="URL", help="Redis, in place of Kafka.")] = None,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="An exporter's config file, for a secured broker.")
    ] = None,
    topic: Annotated[
        str | None,
        typer.Option("--topic", "-t", help=f"Default: the validator's input, else {DEFAULT_TOPIC}."),
    ] = None,
    partitions: Annotated[
        int | None, typer.Option(min=1, max=4096, metavar="N", help="Create the topic if it is missing.")
    ] = None,
    resolution: Annotated[int, typer.Option(min=0, max=15, metavar="N", help="For the H3 keys.")] = 7,
    rate: Annotated[float, typer.Option(min=0, metavar="N", help="Events a second; 0 for no limit.")] = 0,
    loop: Annotated[bool, typer.Option("--loop", help="Start again at the end, until interrupted.")] = False,
    follow: Annotated[bool, typer.Option(help="Salt the keys as the topic's salted set says.")] = True,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the events; publish nothing.")] = False,
    lon_column: eventfile.LonColumn = None,
    lat_column: eventfile.LatColumn = None,
    geometry_column: eventfile.GeometryColumn = None,
    id_column: eventfile.IdColumn = None,
    time_column: eventfile.TimeColumn = None,
    no_time: eventfile.NoTime = False,
    date_order: eventfile.DateOrder = None,
    entity_field: eventfile.EntityField = None,
    as_json: options.Json = False,
) -> None:
    """Publish a file of events, keyed by H3 cell.

    Exit status: 0 if every row was published, 1 if some could not be read, 2 on any other error.
    """
    import asyncio

    from geowatch.brokers import BrokerSettings
    from geowatch.config.loader import PartialConfig, Sources
    from geowatch.feed.events import Hints
    from geowatch.feed.publisher import FeedTarget, FileFeed
    from geowatch.routing import Router

    if not math.isfinite(rate):
        raise BadInput("--rate must be a number of events a second, or 0 for no limit.")
    settings = PartialConfig(Sources(config, bootstrap, redis))
    topic = topic or settings.input_topic() or DEFAULT_TOPIC
    entity_field = entity_field or settings.entity_field(topic)
    hints = Hints(
        lon_column,
        lat_column,
        time_column,
        entity_field,
        date_order,
        settings.rules(),
        geometry_column,
        id_column,
        no_time,
    )
    file_feed = FileFeed(file, hints, Router(resolution), ProblemReport(file), loop=loop)
    if dry_run:
        with printing():
            _print_events(file_feed.records())
        if skipped := file_feed.counts.skipped:
            print(f"{counted(skipped, 'row')} skipped.", file=sys.stderr)
        if unkeyed := file_feed.counts.unkeyed:
            print(f"{counted(unkeyed, 'event')} had no position.", file=sys.stderr)
    else:
        salted_topic = settings.salted_topic() if follow else None
        destination = FeedTarget(BrokerSettings.of(settings.broker()), topic, salted_topic, partitions)
        finished = False
        try:
            with _progress_bar() as on_progress:
                asyncio.run(file_feed.send(destination, rate or None, on_progress))
            finished = True
        finally:
            if finished or file_feed.counts.published:
                with printing():
                    _report(file_feed.counts, topic, as_json)
    if file_feed.counts.numbered:
        complain(
            "The column id repeats, so events got their row numbers as ids. "
            "If it identifies a vehicle, name it with --entity-field. To keep it as the id, use --id-column."
        )
    if file_feed.counts.stamped and not no_time:
        stamped = counted(file_feed.counts.stamped, "event")
        complain(
            f"{stamped} got the time of reading. If a column holds the time, name it with --time-column."
        )
    raise typer.Exit(1 if file_feed.counts.skipped else 0)


def _print_events(records: "Iterator[ProducerRecord]") -> None:
    """Print the events unchanged. On a terminal, escape the control characters."""
    if sys.stdout.isatty():
        for record in records:
            print(printable(record.value or b""))
    else:
        sys.stdout.buffer.writelines((record.value or b"") + b"\n" for record in records)


@contextlib.contextmanager
def _progress_bar() -> "Iterator[Callable[[FeedCounts], None]]":
    from rich import progress
    from rich.console import Console

    columns = (
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.description}"),
        progress.TimeRemainingColumn(),
    )
    shown = sys.stderr.isatty()
    with progress.Progress(*columns, console=Console(stderr=True), transient=True, disable=not shown) as bar:
        task = bar.add_task("connecting", total=None)

        def update(counts: "FeedCounts") -> None:
            speed = counts.published / max(bar.tasks[0].elapsed or 0, 1)
            description = f"{counted(counts.published, 'event')}, {speed:,.0f}/s"
            bar.update(task, total=counts.fraction and 1, completed=counts.fraction, description=description)

        yield update


def _report(counts: "FeedCounts", topic: str, as_json: bool) -> None:
    if as_json:
        print_json(
            {
                "topic": topic,
                "published": counts.published,
                "unkeyed": counts.unkeyed,
                "skipped": counts.skipped,
            }
        )
        return
    say(f"Published {counted(counts.published, 'event')} to {topic}.")
    if counts.unkeyed:
        say(f"{counted(counts.unkeyed, 'event')} had no position, and so no key.")
    if counts.skipped:
        say(f"Skipped {counted(counts.skipped, 'row')} that could not be read.")
