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
    **{name: f"incidents:{name}_app" for name in ("incidents", "report", "usual")},
    **{name: f"{name}:app" for name in ("dlq", "validate", "feed", "advise", "demo")},
}
"""The module in `geowatch.cli` and the Typer app of each command."""

_CONTEXT_HELP = "A context in client.toml. Default: $GEOWATCH_CONTEXT, client.toml."


class _LazyCommands(TyperGroup):
    """Imports a command's module only when it is used, to keep start-up fast."""

    def list_commands(self, ctx: Any) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name not in COMMANDS:
            return None
        command = typer.main.get_command(pkgutil.resolve_name(f"geowatch.cli.{COMMANDS[cmd_name]}"))
        command.name = cmd_name
        for leaf in getattr(command, "commands", {cmd_name: command}).values():
            if any(parameter.name == "url" for parameter in leaf.params):
                leaf.params += _context_option()
        return command


def _context_option() -> list[Any]:
    """Every command that takes `--url` also takes `--context`, which `options.endpoint` reads."""
    holder = command_line()

    def remember(name: str | None) -> None:
        if options.not_empty(name):
            options.global_flags["context"] = str(name)

    option = typer.Option(
        "--context", metavar="NAME", help=_CONTEXT_HELP, expose_value=False, callback=remember
    )

    @holder.command()
    def declare(context: Annotated[str | None, option] = None) -> None: ...

    return typer.main.get_command(holder).params


app = command_line(cls=_LazyCommands, add_completion=True)


@app.callback(invoke_without_command=True, epilog="Example: geowatch --url http://127.0.0.1:10190")
def geowatch(
    context: typer.Context,
    url: options.Url = None,
    token_file: options.TokenFile = None,
    context_name: Annotated[
        str | None, typer.Option("--context", metavar="NAME", callback=options.not_empty, help=_CONTEXT_HELP)
    ] = None,
    read_only: Annotated[bool, typer.Option("--read-only", help="Turn the dashboard's actions off.")] = False,
    _version: Version = False,
) -> None:
    """Find the place that overloads a partition, and fix it. With no command, open the dashboard."""
    given = {"url": url, "token_file": token_file, "context": context_name}
    options.global_flags = {name: str(value) for name, value in given.items() if value is not None}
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
