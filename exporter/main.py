"""The `geowatch-exporter` command. It imports the daemon late, so that `--help` is fast."""

from pathlib import Path
from typing import Annotated

import typer

from geowatch.commandline import Version, command_line, run_command_line

app = command_line(add_completion=True)


@app.command(epilog="Example: geowatch-exporter --bootstrap localhost:9092 --topic spatial.raw")
def exporter(
    config: Annotated[Path | None, typer.Option(metavar="FILE", help="The TOML config file.")] = None,
    bootstrap: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Kafka's address.")] = None,
    redis: Annotated[str | None, typer.Option(metavar="URL", help="Redis, in place of Kafka.")] = None,
    topic: Annotated[
        list[str] | None, typer.Option(help="A topic to watch, in place of the file's streams; repeatable.")
    ] = None,
    group: Annotated[
        list[str] | None, typer.Option(help="A group to watch; repeatable. Default: all on the topic.")
    ] = None,
    listen: Annotated[str | None, typer.Option(metavar="ADDR", help="Default: 127.0.0.1:10190.")] = None,
    check: Annotated[bool, typer.Option("--check", help="Diagnose the setup, then exit.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Reload when the config file changes.")] = False,
    init: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write a config and a token from what the topics hold, then exit."),
    ] = None,
    _version: Version = False,
) -> None:
    """Watch topics keyed by place; serve Prometheus metrics and the state API."""
    import uvloop

    from exporter.runtime.logs import configure_logs
    from geowatch.config.loader import Sources

    sources = Sources(config, bootstrap, redis, tuple(topic or ()), tuple(group or ()), listen, watch)
    settings = sources.load()
    configure_logs(settings.log.level, settings.log.format)
    if init is not None:
        from exporter.check.init import run_init

        uvloop.run(run_init(settings, init))
        raise typer.Exit
    if check:
        from exporter.check.command import run_check

        raise typer.Exit(uvloop.run(run_check(settings)))
    from exporter.assembly import serve
    from exporter.runtime.memory import use_one_heap

    use_one_heap()
    uvloop.run(serve(sources, settings))


def main() -> None:
    run_command_line(app, "geowatch-exporter")
