"""`geowatch advise`."""

import dataclasses
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from geowatch.cli import eventfile, options
from geowatch.cli.output import figure, print_json, print_table, say
from geowatch.commandline import command_line
from geowatch.errors import BadInput
from geowatch.feed.lines import name_of
from geowatch.text import counted

if TYPE_CHECKING:
    from geowatch.analysis.keying import KeyingComparison, Partitioning, Score
    from geowatch.feed.events import Event
    from geowatch.feed.topic import TopicEvents

MAX_PARTITIONS = 100_000
MAX_SAMPLE = 200_000
_BATCH = 2000

app = command_line()


@app.command(epilog="Example: geowatch advise rides.csv --partitions 24")
def advise(
    context: typer.Context,
    file: Annotated[
        Path | None, typer.Argument(metavar="[FILE]", help="CSV or JSON Lines, gzipped or not.")
    ] = None,
    topic: Annotated[
        str | None, typer.Option("--topic", "-t", help="Read this topic, in place of a file.")
    ] = None,
    bootstrap: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Kafka's address.")] = None,
    redis: Annotated[str | None, typer.Option(metavar="URL", help="Redis, in place of Kafka.")] = None,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="An exporter's config, for a login or a registry.")
    ] = None,
    sample: Annotated[
        int,
        typer.Option(
            min=1, max=MAX_SAMPLE, metavar="N", help="How many of the topic's latest records to read."
        ),
    ] = 20_000,
    partitions: Annotated[
        int,
        typer.Option(
            min=1, max=MAX_PARTITIONS, metavar="N", help="With --topic, by default the topic's count."
        ),
    ] = 12,
    grow_to: Annotated[
        int | None,
        typer.Option(metavar="N", help="Partitions after adding some. Default: 50% more."),
    ] = None,
    partitioner: Annotated[
        Literal["murmur2", "crc32", "fnv1a"],
        typer.Option(help="murmur2: Java. crc32: librdkafka. fnv1a: Sarama."),
    ] = "murmur2",
    window: Annotated[
        int, typer.Option(min=1, metavar="SECONDS", help="Window of windowed entity keys.")
    ] = 3600,
    areas: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The regions. Default: squares of one degree.")
    ] = None,
    area_id: Annotated[
        str | None, typer.Option(metavar="PROP", help="The property that names a region.")
    ] = None,
    entity_field: eventfile.EntityField = None,
    lon_column: eventfile.LonColumn = None,
    lat_column: eventfile.LatColumn = None,
    time_column: eventfile.TimeColumn = None,
    geometry_column: eventfile.GeometryColumn = None,
    id_column: eventfile.IdColumn = None,
    no_time: eventfile.NoTime = False,
    date_order: eventfile.DateOrder = None,
    as_json: options.Json = False,
) -> None:
    """Compare key strategies on a file of events, or on the latest events of a topic."""
    from geowatch.analysis.keying import Partitioning, recommendation
    from geowatch.feed.events import Hints
    from geowatch.feed.reader import read_events
    from geowatch.keys.partitioners import PARTITIONERS

    if (file is None) == (topic is None):
        raise BadInput("Give either a file of events, or --topic with the broker's address.")
    if file is not None:
        problems = eventfile.ProblemReport(file)
        hints = Hints(
            lon_column,
            lat_column,
            time_column,
            entity_field,
            date_order,
            geometry_column=geometry_column,
            id_column=id_column,
            no_time=no_time,
        )
        comparison = _compare(read_events(file, hints, problems), window, areas, area_id)
        source, skipped_rows, found = name_of(file), problems.count, []
    else:
        paths = {
            "lon_field": lon_column,
            "lat_field": lat_column,
            "ts_field": time_column,
            "geometry_field": geometry_column,
        }
        live = _read_topic(str(topic), sample, config, bootstrap, redis, paths, entity_field)
        comparison = _compare(iter(live.events), window, areas, area_id)
        source, skipped_rows, found = f"Topic {topic}", live.skipped, live.notes
        origin = context.get_parameter_source("partitions")
        partitions = live.partitions if origin and origin.name == "DEFAULT" else partitions
    if not comparison.events:
        raise BadInput(" ".join([f"{source} holds no event with a position.", *found]))
    if grow_to is not None and grow_to <= partitions:
        raise BadInput(f"--grow-to must be above --partitions, which is {partitions}.")
    partitioning = Partitioning(
        PARTITIONERS[partitioner], partitions, grow_to or partitions + (partitions + 1) // 2
    )
    scores = list(comparison.scores(partitioning))
    advice, notes = recommendation(scores), [*found, *comparison.caveats(partitioning)]
    with eventfile.printing():
        if as_json:
            counts = {"events": comparison.events, "skipped": skipped_rows}
            sizes = {"partitions": partitions, "grow_to": partitioning.grown, "partitioner": partitioner}
            strategies = [dataclasses.asdict(score) for score in scores]
            print_json({**counts, **sizes, "strategies": strategies, "advice": advice, "notes": notes})
            return
        skipped = f" ({counted(skipped_rows, 'row')} skipped)" if skipped_rows else ""
        layout = f"on {counted(partitions, 'partition')}, by {partitioner}"
        say(f"{counted(comparison.events, 'event')}{skipped} {layout}\n")
        _show(scores, partitioning)
        say("\n".join(["", advice, *notes]))


def _read_topic(
    topic: str,
    count: int,
    config: Path | None,
    bootstrap: str | None,
    redis: str | None,
    paths: dict[str, str | None],
    entity_field: str | None,
) -> "TopicEvents":
    import asyncio

    from geowatch.brokers import BrokerSettings
    from geowatch.config.fields import FieldPaths
    from geowatch.config.loader import PartialConfig, Sources
    from geowatch.config.section import check
    from geowatch.feed.topic import read_topic

    settings = PartialConfig(Sources(config, bootstrap, redis))
    own = settings.field_paths(topic).own_settings
    if paths["lon_field"] or paths["geometry_field"]:
        own = {
            name: value
            for name, value in own.items()
            if name not in ("lon_field", "lat_field", "geometry_field")
        }
    fields = check(FieldPaths, own | {name: path for name, path in paths.items() if path}, None)
    broker, entity_field = BrokerSettings.of(settings.broker()), entity_field or settings.entity_field(topic)
    return asyncio.run(
        read_topic(broker, topic, count, fields, settings.rules(), entity_field, settings.registry())
    )


def _compare(
    events: "Iterator[Event]", window: int, areas: Path | None, area_id: str | None
) -> "KeyingComparison":
    from geowatch.analysis.keying import KeyingComparison

    if (areas is None) != (area_id is None):
        raise BadInput("--areas and --area-id go together: the layer, and the property that names a region.")
    layer = None if areas is None or area_id is None else eventfile.load_areas_and_warn(areas, area_id)
    comparison = KeyingComparison(window) if layer is None else KeyingComparison(window, "area")
    while batch := list(islice(events, _BATCH)):
        regions = None
        if layer is not None:
            found = layer.locate([event.lon for event in batch], [event.lat for event in batch])
            regions = ["outside" if index < 0 else layer.ids[index] for index in found.tolist()]
        comparison.add(batch, regions)
    return comparison


def _show(scores: "list[Score]", partitioning: "Partitioning") -> None:
    print_table(
        ["KEY", ">KEYS", ">CV", ">PEAK/MEAN", f">MOVED AT {partitioning.grown}", "IN ORDER"],
        [
            (
                score.name,
                figure(score.keys, ","),
                figure(score.cv),
                figure(score.peak),
                figure(score.moved_share, ".0%"),
                score.in_order,
            )
            for score in scores
        ],
    )
