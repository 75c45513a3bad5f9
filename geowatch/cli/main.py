"""`geowatch`: the dashboard, and a command for each thing that it does."""

import importlib
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from geowatch.cli import options
from geowatch.commandline import Version, command_line, run_command_line
from geowatch.errors import BadInput

COMMANDS = ("status", "cells", "plan", "salt", "map", "locate", "dlq", "validate", "feed", "advise", "demo")


class _Commands(TyperGroup):
    """Imports `geowatch.cli.<name>`, whose `app` is the command, only when it is asked for."""

    def list_commands(self, ctx: Any) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name not in COMMANDS:
            return None
        command = typer.main.get_command(importlib.import_module(f"geowatch.cli.{cmd_name}").app)
        command.name = cmd_name
        return command


app = command_line(cls=_Commands, add_completion=True)


@app.callback(invoke_without_command=True, epilog="Example: geowatch --url http://127.0.0.1:10190")
def geowatch(
    context: typer.Context,
    url: options.Url = None,
    token_file: options.TokenFile = None,
    read_only: Annotated[bool, typer.Option("--read-only", help="Turn the dashboard's actions off.")] = False,
    _version: Version = False,
) -> None:
    """Find the place that floods a partition, and fix it. With no command, open the dashboard."""
    given = {"url": url, "token_file": token_file}
    options.before_the_command = {name: str(value) for name, value in given.items() if value}
    if context.invoked_subcommand is not None:
        if read_only:
            raise BadInput("--read-only is for the dashboard: to limit commands, use a read-only token.")
        return
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise BadInput("The dashboard needs a terminal: use `ssh -t`, or `geowatch status` in a script.")
    from geowatch.tui import run

    run(options.endpoint(url, token_file), read_only=read_only)


def main() -> None:
    run_command_line(app, "geowatch")
