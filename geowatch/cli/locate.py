"""`geowatch locate`."""

from typing import TYPE_CHECKING, Annotated

import typer

from geowatch.cli import options
from geowatch.cli.changing import parse_point
from geowatch.cli.output import UNKNOWN, print_json, print_table, say
from geowatch.commandline import command_line

if TYPE_CHECKING:
    from geowatch.api.client import Client
    from geowatch.api.salting import Destination, Location

app = command_line()


# A negative number looks like an option, so unknown options are let through as arguments.
@app.command(
    context_settings={"ignore_unknown_options": True, "help_option_names": ["-h", "--help"]},
    epilog="Example: geowatch locate 40.758 -73.985",
)
def locate(
    point: Annotated[list[str], typer.Argument(metavar="LAT LON", show_default=False)],
    entity: Annotated[
        str | None, typer.Option(metavar="ID", help="Whose key, in a cell salted by entity.")
    ] = None,
    topic: options.Topic = None,
    as_json: options.Json = False,
    url: options.Url = None,
    token_file: options.TokenFile = None,
) -> None:
    """A point's cell, key and partition, and the lag there."""
    lat, lon = parse_point(" ".join(point))

    async def work(client: "Client") -> "Location":
        return await client.locate(await options.choose_topic(client, topic), lat, lon, entity)

    location = options.with_client(url, token_file, work)
    if as_json:
        print_json(location)
        return
    say(f"{location.place}: cell {location.cell} of {location.topic}")
    rows = [(one.key, one.partition, _lags(one)) for one in location.destinations]
    print_table(["KEY", ">PARTITION", "LAG"], rows)


def _lags(destination: "Destination") -> str | None:
    lags = destination.lags.items()
    return ", ".join(f"{group} {UNKNOWN if lag is None else f'{lag:,}'}" for group, lag in lags) or None
