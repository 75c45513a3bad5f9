"""What every command has: help with an example, a version, and completion."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from geowatch import __version__
from tests.support.manual import PROGRAMS, command_tree

COMMANDS = dict(pair for name, root in PROGRAMS.items() for pair in command_tree(root, (name,)))


def run(program, *arguments, **variables):
    command = [Path(sys.executable).with_name(program), *arguments]
    return subprocess.run(
        command, env=os.environ | variables, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )


@pytest.mark.parametrize("words", COMMANDS, ids=" ".join)
def test_the_help_has_an_example_that_the_command_takes(words):
    command = COMMANDS[words]
    assert command.help and "Example" in command.epilog
    example = command.epilog[command.epilog.index(" ".join(words)) :].splitlines()[0]
    arguments = shlex.split(example, comments=True)[len(words) :]
    if arguments and (*words, arguments[0]) in COMMANDS:
        command = COMMANDS[(*words, arguments.pop(0))]
    assert command.make_context(words[-1], arguments).args == []


@pytest.mark.parametrize("program", PROGRAMS)
def test_the_version(program):
    assert run(program, "--version").stdout == f"geowatch {__version__}\n"


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("geowatch sa", ["salt"]),
        ("geowatch dlq re", ["replay"]),
        ("geowatch plan --app", ["--apply"]),
        ("geowatch-exporter --che", ["--check"]),
    ],
)
def test_bash_completes(typed, offered):
    program, *rest = typed.split()
    asking = {f"_{program.upper().replace('-', '_')}_COMPLETE": "complete_bash"}
    assert run(program, COMP_WORDS=typed, COMP_CWORD=str(len(rest)), **asking).stdout.split() == offered


def test_the_dashboard_without_a_terminal_says_what_to_do():
    done = run("geowatch")
    assert done.returncode == 2
    assert done.stderr.count("\n") == 1 and "ssh -t" in done.stderr
