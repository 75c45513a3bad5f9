"""`geowatch demo`."""

import contextlib
import os
import shlex
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from geowatch.cli.output import say
from geowatch.commandline import command_line, complain
from geowatch.errors import BadInput

if TYPE_CHECKING:
    from geowatch.demo.launcher import DemoInfo

app = command_line()


@app.command(epilog="Example: geowatch demo --events trips.csv.gz --areas zones.geojson --area-id OBJECTID")
def demo(
    headless: Annotated[bool, typer.Option("--headless", help="No dashboard: print how to attach.")] = False,
    listen: Annotated[
        str | None,
        typer.Option(metavar="ADDR", help="Default: 127.0.0.1:10190, or a free port if that is taken."),
    ] = None,
    resolution: Annotated[int, typer.Option(min=0, max=15, metavar="N", help="For the H3 keys.")] = 7,
    rate: Annotated[int, typer.Option(min=50, max=20_000, metavar="N", help="Events a second.")] = 600,
    events: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="CSV or JSON Lines to use in place of the simulated city."),
    ] = None,
    areas: Annotated[Path | None, typer.Option(metavar="FILE", help="The operating areas.")] = None,
    area_id: Annotated[
        str | None, typer.Option(metavar="PROP", help="The property with an area's id.")
    ] = None,
    bootstrap: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Use this Kafka, in place of the embedded broker.")
    ] = None,
    redis: Annotated[str | None, typer.Option(metavar="URL", help="Use this Redis.")] = None,
    auto: Annotated[
        bool, typer.Option("--auto", help="Let the crowd move, and let the exporter salt by itself.")
    ] = False,
    immediate: Annotated[
        bool, typer.Option("--immediate", help="Change routes at once, to compare with the ordered handover.")
    ] = False,
) -> None:
    """Run everything at once: a broker, skewed traffic, consumers, the exporter and the dashboard.

    On your own broker it creates topics under a unique prefix, and deletes them when you quit.
    """
    from geowatch.demo.launcher import DemoOptions, run_demo

    if bootstrap is not None and redis is not None:
        raise BadInput("Give --bootstrap or --redis, not both.")
    if (areas is None) != (area_id is None):
        raise BadInput("--areas and --area-id go together: the file, and the property with each area's id.")
    if not headless and not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise BadInput("The dashboard needs a terminal: use `ssh -t`, or add --headless.")
    files = (str(path.absolute()) if path else None for path in (events, areas))
    options = DemoOptions(
        listen,
        resolution,
        rate,
        next(files),
        next(files),
        area_id,
        bootstrap,
        redis,
        auto,
        immediate,
        headless,
    )

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number == signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    print("Starting the demo…", file=sys.stderr)
    with contextlib.suppress(KeyboardInterrupt), run_demo(options) as started:
        for note in started.info.notes:
            complain(note)
        if headless:
            _say_how_to_attach(started.info)
            for line in started.news():
                say(line)
                sys.stdout.flush()
        else:
            _show_dashboard(started.info)


def _say_how_to_attach(info: "DemoInfo") -> None:
    flags = shlex.join(["--url", info.url, "--token-file", os.fspath(info.token_file)])
    topics = f", with topics named {info.prefix}*" if info.prefix else ""
    say(f"The demo runs on {info.broker}{topics}.")
    say(f"  URL:         {info.url}")
    say(f"  Token file:  {info.token_file}")
    say(f"  Metrics:     {info.url}/metrics")
    say(f"  Dashboard:   geowatch {flags}")
    say(f"  In a script: geowatch status {flags}")
    say("Ctrl-C ends it.")
    sys.stdout.flush()


def _show_dashboard(info: "DemoInfo") -> None:
    from geowatch.api.endpoint import Endpoint
    from geowatch.config.section import read_secret
    from geowatch.tui import run

    run(Endpoint(info.url, read_secret(info.token_file)))
