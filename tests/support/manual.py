"""The manual's pages, and the examples in them."""

import re

import typer

import exporter.main
import geowatch.cli.main
from tests.support.machine import ROOT

PAGES = [ROOT / "README.md", ROOT / "systemd" / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
PROGRAMS = {
    "geowatch": typer.main.get_command(geowatch.cli.main.app),
    "geowatch-exporter": typer.main.get_command(exporter.main.app),
}

_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def title(page):
    return str(page.relative_to(ROOT))


def prose(page):
    return _BLOCK.sub("", page.read_text())


def blocks(page, *languages):
    return [text for language, text in _BLOCK.findall(page.read_text()) if language in languages]


def commands(page):
    """The shell lines that call one of our programs or the API, without their comments."""
    lines = "\n".join(blocks(page, "sh", "console")).replace("\\\n", " ").splitlines()
    calls = (re.fullmatch(r"(?:\$ )?((?:geowatch|curl)\b.*?)(?:\s+#.*)?", line) for line in lines)
    return [call[1] for call in calls if call]


def command_tree(command, words):
    """`(words, command)` for a command and all those under it."""
    yield words, command
    for name in command.list_commands(None) if hasattr(command, "list_commands") else ():
        yield from command_tree(command.get_command(None, name), (*words, name))
