"""`geowatch feed`."""

import contextlib
import math
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from geowatch.cli import eventfile, options
from geowatch.cli.eventfile import ProblemReport, printing, rules_of, section_of
from geowatch.cli.output import print_json, say
from geowatch.commandline import command_line, complain
from geowatch.errors import BadInput
from geowatch.text import counted, printable

if TYPE_CHECKING:
    from geowatch.brokers import BrokerSettings, ProducerRecord
    from geowatch.feed.feeding import FeedCounts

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
    resolution: Annotated[int, typer.Option(min=0, max=15, metavar="N", help="Of the H3 keys.")] = 7,
    rate: Annotated[float, typer.Option(min=0, metavar="N", help="Events a second; 0 for no limit.")] = 0,
    loop: Annotated[bool, typer.Option("--loop", help="Start again at the end, until interrupted.")] = False,
    follow: Annotated[bool, typer.Option(help="Salt the keys as the topic's salted set says.")] = True,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the events; publish nothing.")] = False,
    lon_column: eventfile.LonColumn = None,
    lat_column: eventfile.LatColumn = None,
    time_column: eventfile.TimeColumn = None,
    date_order: eventfile.DateOrder = None,
    entity_field: eventfile.EntityField = None,
    as_json: options.Json = False,
) -> None:
    """Publish a file of events, keyed by H3 cell.

    Exit status: 0 if every row went out, 1 if some could not be read, 2 if it cannot go on.
    """
    import asyncio

    from geowatch.config.section import read_toml
    from geowatch.feed.events import Hints
    from geowatch.feed.feeding import Feeding, FeedTarget
    from geowatch.keys.stored import DEFAULT_TOPIC as SALTED_TOPIC
    from geowatch.routing import Router

    if not math.isfinite(rate):
        raise BadInput("--rate must be a number of events a second, or 0 for no limit.")
    values = read_toml(config) if config else {}
    topic = topic or str(section_of(values, "validator").get("input_topic", DEFAULT_TOPIC))
    entity_field = entity_field or _configured_entity(values, topic)
    hints = Hints(lon_column, lat_column, time_column, entity_field, date_order, rules_of(values, config))
    feeding = Feeding(file, hints, Router(resolution), ProblemReport(file), loop=loop)
    if dry_run:
        with printing():
            _print_events(feeding.records())
    else:
        salted_topic = str(section_of(values, "salting").get("topic", SALTED_TOPIC)) if follow else None
        destination = FeedTarget(_broker(values, config, bootstrap, redis), topic, salted_topic, partitions)
        finished = False
        try:
            with _progress_bar() as on_progress:
                asyncio.run(feeding.send(destination, rate or None, on_progress))
            finished = True
        finally:
            if finished or feeding.tally.published:
                with printing():
                    _report(feeding.tally, topic, as_json)
    if feeding.tally.stamped:
        stamped = counted(feeding.tally.stamped, "event")
        complain(
            f"{stamped} got the time of reading. If a column holds the time, name it with --time-column."
        )
    raise typer.Exit(1 if feeding.tally.skipped else 0)


def _print_events(records: "Iterator[ProducerRecord]") -> None:
    """Byte for byte, except on a terminal, which would obey escape sequences."""
    if sys.stdout.isatty():
        for record in records:
            print(printable(record.value or b""))
    else:
        sys.stdout.buffer.writelines((record.value or b"") + b"\n" for record in records)


def _broker(
    values: dict[str, Any], config: Path | None, bootstrap: str | None, redis: str | None
) -> "BrokerSettings":
    from geowatch.brokers import BrokerSettings
    from geowatch.config.section import check

    sections = {name: section_of(values, name) for name in BrokerSettings.model_fields if name in values}
    for name, key, flag in (("kafka", "bootstrap", bootstrap), ("redis", "url", redis)):
        if flag is not None:
            sections[name] = {**sections.get(name, {}), key: flag}
    if len(sections) != 1:
        raise BadInput("Name one broker: --bootstrap HOST:PORT, --redis URL, or --config FILE.")
    return check(BrokerSettings, sections, config)


def _configured_entity(values: dict[str, Any], topic: str) -> str | None:
    streams = values.get("streams")
    for stream in streams if isinstance(streams, list) else ():
        if isinstance(stream, dict) and stream.get("topic") == topic and "entity_field" in stream:
            return str(stream["entity_field"])
    return None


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

        def update(tally: "FeedCounts") -> None:
            speed = tally.published / max(bar.tasks[0].elapsed or 0, 1)
            description = f"{counted(tally.published, 'event')}, {speed:,.0f}/s"
            bar.update(task, total=tally.fraction and 1, completed=tally.fraction, description=description)

        yield update


def _report(tally: "FeedCounts", topic: str, as_json: bool) -> None:
    if as_json:
        print_json(
            {"topic": topic, "published": tally.published, "unkeyed": tally.unkeyed, "skipped": tally.skipped}
        )
        return
    say(f"Published {counted(tally.published, 'event')} to {topic}.")
    if tally.unkeyed:
        say(f"{counted(tally.unkeyed, 'event')} had no position, and so no key.")
    if tally.skipped:
        say(f"Skipped {counted(tally.skipped, 'row')} that could not be read.")
