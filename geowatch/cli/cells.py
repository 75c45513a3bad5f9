"""`geowatch cells`, `locate` and `map`: the commands that show where a topic's traffic comes from."""

import sys
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from geowatch.analysis.overview import describe_fields
from geowatch.cli import options
from geowatch.cli.output import UNKNOWN, print_json, print_table, say
from geowatch.commandline import command_line
from geowatch.text import compact, counted, duration, printable

if TYPE_CHECKING:
    from geowatch.api.cells import Cell, Cells, PartitionShare
    from geowatch.api.client import Client
    from geowatch.api.salting import Destination, Location

_PARTITIONS_SHOWN = 3

cells_app = command_line()
locate_app = command_line()
map_app = command_line()


@cells_app.command(epilog="Example: geowatch cells --topic spatial.validated --partition 4")
def cells(
    topic: options.Topic = None,
    partition: Annotated[
        int | None,
        typer.Option("--partition", "-p", min=0, metavar="N", help="Only cells on this partition."),
    ] = None,
    limit: Annotated[int, typer.Option("--limit", "-n", min=1, metavar="N", help="How many to list.")] = 20,
    by_bytes: Annotated[bool, typer.Option("--bytes", help="Rank by bytes, not by records.")] = False,
    as_json: options.Json = False,
    url: options.Url = None,
    token_file: options.TokenFile = None,
) -> None:
    """List the cells of a topic, busiest first."""

    async def fetch(client: "Client") -> "Cells":
        name = await options.choose_topic(client, topic)
        return await client.cells(name, limit, partition, "bytes" if by_bytes else "records")

    found = options.with_client(url, token_file, fetch)
    if as_json:
        print_json(found)
    else:
        _show(found, partition)


def _show(found: "Cells", partition: int | None) -> None:
    say(_heading(found))
    if fields := describe_fields(found.fields):
        say(printable(fields))
    for note in found.notes:
        say(f"Note: {note}")
    if found.cells:
        say()
        share = ">SHARE" if partition is None else f">OF P{partition}"
        records = [">RATE/S", ">±", share, ">×FAIR"]
        columns = ["CELL", "PLACE", *records, ">BYTES/S", ">OF BYTES", "TREND", ">SALTED", "PARTITIONS"]
        print_table(columns, [_row(cell, partition) for cell in found.cells])
    if found.keys:
        say()
        rows = []
        for key in found.keys:
            name = "(no key)" if key.key is None else key.key
            size = None if key.byte_rate is None else compact(key.byte_rate)
            rows.append([name, compact(key.rate), f"{key.share:.1%}", size, _partitions(key.partitions)])
        print_table(["KEY", ">RATE/S", ">SHARE", ">BYTES/S", "PARTITIONS"], rows)


def _heading(found: "Cells") -> str:
    if not found.sampled_records:
        return f"{found.topic}: no sample"
    sample = f"{counted(found.sampled_records, 'record')} sampled over {duration(found.window_seconds)}"
    shares = found.partitioners or {}
    mix = " + ".join(name if len(shares) == 1 else f"{name} {share:.0%}" for name, share in shares.items())
    grid = f"{counted(found.total_cells, 'cell')} ({found.scheme} {found.resolution})" if found.scheme else ""
    return f"{found.topic}: " + ", ".join(filter(None, (grid, sample, mix)))


def _row(cell: "Cell", partition: int | None) -> list[str | None]:
    here = next((item for item in cell.partitions if item.partition == partition), None)
    share, byte_share = (
        (here.of_partition, here.of_partition_bytes) if here else (cell.share, cell.byte_share)
    )
    return [
        cell.cell,
        cell.place,
        compact(cell.rate),
        None if cell.margin is None else compact(cell.margin),
        None if share is None else f"{share:.1%}",
        None if cell.fair_shares is None else f"{cell.fair_shares:.2f}",
        None if cell.byte_rate is None else compact(cell.byte_rate),
        None if byte_share is None else f"{byte_share:.1%}",
        cell.trend,
        f"{cell.salted_share:.0%}",
        _partitions(cell.partitions),
    ]


def _partitions(partitions: Sequence["PartitionShare"]) -> str:
    if len(partitions) == 1:
        return str(partitions[0].partition)
    shown = [f"{item.partition} ({item.share:.0%})" for item in partitions[:_PARTITIONS_SHOWN]]
    rest = len(partitions) - len(shown)
    return ", ".join(shown) + (f" and {rest} more" if rest else "")


# A negative number looks like an option, so unknown options are accepted as arguments.
@locate_app.command(
    context_settings={"ignore_unknown_options": True, "help_option_names": ["-h", "--help"]},
    epilog="Example: geowatch locate 40.758 -73.985",
)
def locate(
    point: Annotated[list[str], typer.Argument(metavar="LAT LON", show_default=False)],
    entity: Annotated[
        str | None, typer.Option(metavar="ID", help="The entity's id, for a cell salted by entity.")
    ] = None,
    topic: options.Topic = None,
    as_json: options.Json = False,
    url: options.Url = None,
    token_file: options.TokenFile = None,
) -> None:
    """Show a point's cell, key, partition and lag."""
    lat, lon = options.parse_point(" ".join(point))

    async def work(client: "Client") -> "Location":
        return await client.locate(await options.choose_topic(client, topic), lat, lon, entity)

    location = options.with_client(url, token_file, work)
    if as_json:
        print_json(location)
        return
    say(f"{location.place}: cell {location.cell} of {location.topic}")
    rows = [(item.key, item.partition, _lags(item)) for item in location.destinations]
    print_table(["KEY", ">PARTITION", "LAG"], rows)


def _lags(destination: "Destination") -> str | None:
    lags = destination.lags.items()
    return ", ".join(f"{group} {UNKNOWN if lag is None else f'{lag:,}'}" for group, lag in lags) or None


Format = Literal["html", "geojson", "svg"]
_FORMAT_BY_SUFFIX: dict[str, Format] = {".geojson": "geojson", ".json": "geojson", ".svg": "svg"}


@map_app.command(epilog="Example: geowatch map --topic spatial.validated --output hot-cells.html")
def export_map(
    topic: options.Topic = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help="- for standard output. Default: a new file here."
        ),
    ] = None,
    format: Annotated[
        Format | None, typer.Option(help="Default: by the file's extension, else html.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
    as_json: options.Json = False,
    url: options.Url = None,
    token_file: options.TokenFile = None,
) -> None:
    """Write the hot cells as a web page, GeoJSON or an SVG picture."""
    from geowatch.api.export import new_file, unused_path

    by_ending = _FORMAT_BY_SUFFIX.get(output.suffix.lower() if output else "", "html")
    kind = format or by_ending

    async def fetch(client: "Client") -> tuple[str, bytes]:
        name = await options.choose_topic(client, topic)
        return name, await client.map(name, kind)

    name, content = options.with_client(url, token_file, fetch)
    if output == Path("-"):
        sys.stdout.buffer.write(content)
        return
    path = (output or unused_path(Path.cwd(), name, "map", f".{kind}", datetime.now(UTC))).absolute()
    with new_file(path, overwrite=force) as file:
        file.write(content)
    if as_json:
        print_json({"topic": name, "format": kind, "path": str(path)})
    else:
        say(str(path))
