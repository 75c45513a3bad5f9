"""The command-line setup that both programs share: plain help, `--version`, and one-line errors."""

import io
import sys
from typing import Annotated, Any

import typer

from geowatch import __version__
from geowatch.errors import GeowatchError
from geowatch.text import printable

CANNOT_RUN = 2


def command_line(*, add_completion: bool = False, **options: Any) -> typer.Typer:
    """Create a Typer app.

    Typer's own tracebacks are off, because they can print local variables such as tokens.
    """
    return typer.Typer(
        add_completion=add_completion,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
        **options,
    )


def _show_version(asked: bool) -> None:
    if asked:
        print(f"geowatch {__version__}")
        raise typer.Exit


Version = Annotated[
    bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
]


def complain(message: object, program: str = "geowatch") -> None:
    print(f"{program}: {printable(str(message), newlines=True)}", file=sys.stderr)


def run_command_line(app: typer.Typer, program: str) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # place names must not fail in an ASCII locale
    try:
        app(prog_name=program)
    except (GeowatchError, OSError) as error:
        complain(error, program)
        sys.exit(CANNOT_RUN)
