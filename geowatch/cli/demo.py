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
    from geowatch.demo.script import DemoInfo

app = command_line()


@app.command(epilog="Example: geowatch demo --events trips.csv.gz --areas zones.geojson --area-id OBJECTID")
def demo(
    headless: Annotated[bool, typer.Option("--headless", help="No dashboard: print how to attach.")] = False,
    listen: Annotated[
        str | None,
        typer.Option(metavar="ADDR", help="Default: 127.0.0.1:10190, or a free port if that is taken."),
    ] = None,
    resolution: Annotated[int, typer.Option(min=0, max=15, metavar="N", help="Of the H3 keys.")] = 7,
    rate: Annotated[int, typer.Option(min=50, max=20_000, metavar="N", help="Events a second.")] = 600,
    events: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="CSV or JSON Lines to play, in place of the made-up city."),
    ] = None,
    areas: Annotated[Path | None, typer.Option(metavar="FILE", help="The operating areas.")] = None,
    area_id: Annotated[
        str | None, typer.Option(metavar="PROP", help="The property with an area's id.")
    ] = None,
    bootstrap: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Use this Kafka, in place of the embedded broker.")
    ] = None,
    redis: Annotated[str | None, typer.Option(metavar="URL", help="Use this Redis.")] = None,
) -> None:
    """Run everything at once: a broker, skewed traffic, consumers, the exporter and the dashboard.

    On a broker of yours it makes topics under a name of its own, and deletes them when you leave.
    """
    from geowatch.demo.running import running
    from geowatch.demo.script import DemoOptions

    if bootstrap is not None and redis is not None:
        raise BadInput("Give --bootstrap or --redis, not both.")
    if (areas is None) != (area_id is None):
        raise BadInput("--areas and --area-id go together: the file, and the property with each area's id.")
    if not headless and not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise BadInput("The dashboard needs a terminal: use `ssh -t`, or add --headless.")
    files = (str(path.absolute()) if path else None for path in (events, areas))
    script = DemoOptions(listen, resolution, rate, next(files), next(files), area_id, bootstrap, redis)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number == signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    print("Starting the demo…", file=sys.stderr)
    with contextlib.suppress(KeyboardInterrupt), running(script) as started:
        for note in started.cue.notes:
            complain(note)
        if headless:
            _say_how_to_attach(started.cue)
            started.wait()
        else:
            _show_dashboard(started.cue)


def _say_how_to_attach(cue: "DemoInfo") -> None:
    flags = shlex.join(["--url", cue.url, "--token-file", os.fspath(cue.token_file)])
    topics = f", with topics named {cue.prefix}*" if cue.prefix else ""
    say(f"The demo runs on {cue.broker}{topics}.")
    say(f"  URL:         {cue.url}")
    say(f"  Token file:  {cue.token_file}")
    say(f"  Metrics:     {cue.url}/metrics")
    say(f"  Dashboard:   geowatch {flags}")
    say(f"  In a script: geowatch status {flags}")
    say("Ctrl-C ends it.")
    sys.stdout.flush()


def _show_dashboard(cue: "DemoInfo") -> None:
    from geowatch.api.endpoint import Endpoint
    from geowatch.config.section import read_secret
    from geowatch.tui import run

    run(Endpoint(cue.url, read_secret(cue.token_file)))
