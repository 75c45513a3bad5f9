"""The `geowatch` command, which opens the dashboard or runs a subcommand."""

import pkgutil
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from geowatch.cli import options
from geowatch.commandline import Version, command_line, run_command_line
from geowatch.errors import BadInput

COMMANDS = {
    "status": "status:app",
    "cells": "cells:cells_app",
    "plan": "salt:plan_app",
    "salt": "salt:salt_app",
    "map": "cells:map_app",
    "locate": "cells:locate_app",
    **{name: f"{name}:app" for name in ("dlq", "validate", "feed", "advise", "demo")},
}
"""The module in `geowatch.cli` and the Typer app of each command."""


class _LazyCommands(TyperGroup):
    """Imports a command's module only when it is used, to keep start-up fast."""

    def list_commands(self, ctx: Any) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name not in COMMANDS:
            return None
        command = typer.main.get_command(pkgutil.resolve_name(f"geowatch.cli.{COMMANDS[cmd_name]}"))
        command.name = cmd_name
        return command


app = command_line(cls=_LazyCommands, add_completion=True)


@app.callback(invoke_without_command=True, epilog="Example: geowatch --url http://127.0.0.1:10190")
def geowatch(
    context: typer.Context,
    url: options.Url = None,
    token_file: options.TokenFile = None,
    read_only: Annotated[bool, typer.Option("--read-only", help="Turn the dashboard's actions off.")] = False,
    _version: Version = False,
) -> None:
    """Find the place that overloads a partition, and fix it. With no command, open the dashboard."""
    given = {"url": url, "token_file": token_file}
    options.global_flags = {name: str(value) for name, value in given.items() if value}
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
