"""`geowatch cells`: the places behind a topic's traffic."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from geowatch.cli import options
from geowatch.cli.output import print_json, print_table, say
from geowatch.commandline import command_line
from geowatch.text import compact, counted, duration

if TYPE_CHECKING:
    from geowatch.api.cells import Cell, Cells, PartitionShare
    from geowatch.api.client import Client

_PARTITIONS_SHOWN = 3

app = command_line()


@app.command(epilog="Example: geowatch cells --topic spatial.validated --partition 4")
def cells(
    topic: options.Topic = None,
    partition: Annotated[
        int | None, typer.Option("--partition", "-p", min=0, metavar="N", help="Only the cells seen there.")
    ] = None,
    limit: Annotated[int, typer.Option("--limit", "-n", min=1, metavar="N", help="How many to list.")] = 20,
    as_json: options.Json = False,
    url: options.Url = None,
    token_file: options.TokenFile = None,
) -> None:
    """List the cells behind a topic's traffic, hottest first."""

    async def fetch(client: "Client") -> "Cells":
        return await client.cells(await options.choose_topic(client, topic), limit, partition)

    found = options.with_client(url, token_file, fetch)
    if as_json:
        print_json(found)
    else:
        _show(found, partition)


def _show(found: "Cells", partition: int | None) -> None:
    say(_heading(found))
    for note in found.notes:
        say(f"Note: {note}")
    if found.cells:
        say()
        share = ">SHARE" if partition is None else f">OF P{partition}"
        columns = ["CELL", "PLACE", ">RATE/S", ">±", share, ">×FAIR", "TREND", ">SALTED", "PARTITIONS"]
        print_table(columns, [_row(cell, partition) for cell in found.cells])
    if found.keys:
        say()
        rows = [
            [
                "(no key)" if key.key is None else key.key,
                compact(key.rate),
                f"{key.share:.1%}",
                _on(key.partitions),
            ]
            for key in found.keys
        ]
        print_table(["KEY", ">RATE/S", ">SHARE", "PARTITIONS"], rows)


def _heading(found: "Cells") -> str:
    if not found.sampled_records:
        return f"{found.topic}: no sample"
    sample = f"{counted(found.sampled_records, 'record')} sampled over {duration(found.window_seconds)}"
    shares = found.partitioners or {}
    mix = " + ".join(name if len(shares) == 1 else f"{name} {share:.0%}" for name, share in shares.items())
    grid = f"{counted(found.total_cells, 'cell')} ({found.scheme} {found.resolution})" if found.scheme else ""
    return f"{found.topic}: " + ", ".join(filter(None, (grid, sample, mix)))


def _row(cell: "Cell", partition: int | None) -> list[str | None]:
    here = [one.of_partition for one in cell.partitions if one.partition == partition]
    share = here[0] if here else cell.share
    return [
        cell.cell,
        cell.place,
        compact(cell.rate),
        None if cell.margin is None else compact(cell.margin),
        None if share is None else f"{share:.1%}",
        None if cell.fair_shares is None else f"{cell.fair_shares:.2f}",
        cell.trend,
        f"{cell.salted_share:.0%}",
        _on(cell.partitions),
    ]


def _on(partitions: Sequence["PartitionShare"]) -> str:
    if len(partitions) == 1:
        return str(partitions[0].partition)
    shown = [f"{one.partition} ({one.share:.0%})" for one in partitions[:_PARTITIONS_SHOWN]]
    rest = len(partitions) - len(shown)
    return ", ".join(shown) + (f" and {rest} more" if rest else "")
