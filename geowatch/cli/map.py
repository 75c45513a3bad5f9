"""`geowatch map`."""

import sys
from datetime import UTC, datetime
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from geowatch.cli import options
from geowatch.commandline import command_line

if TYPE_CHECKING:
    from geowatch.api.client import Client

app = command_line()


class Format(StrEnum):
    html = "html"
    geojson = "geojson"


@app.command(epilog="Example: geowatch map --topic spatial.validated --output hot-cells.html")
def export_map(
    topic: options.Topic = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help="- for standard output. Default: a new file here."
        ),
    ] = None,
    format: Annotated[Format | None, typer.Option(help="Default: by the file's ending, else html.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
    as_json: options.Json = False,
    url: options.Url = None,
    token_file: options.TokenFile = None,
) -> None:
    """Write the hot cells as a web page or as GeoJSON."""
    from geowatch.api.export import new_file, unused_path
    from geowatch.cli.output import print_json, say

    by_ending = Format.geojson if output and output.suffix.lower() in (".geojson", ".json") else Format.html
    kind = (format or by_ending).value

    async def fetch(client: "Client") -> tuple[str, bytes]:
        name = await options.choose_topic(client, topic)
        return name, await client.map(name, "html" if kind == "html" else "geojson")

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
