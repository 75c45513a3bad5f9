"""Both programs' commands, arguments and flags. test_exit_codes.py has their exit codes."""

import json
import typing

import typer

import exporter.main
import geowatch.cli.main
from tests.released import facts
from tests.released.facts import words


def choices(parameter):
    annotation = parameter.type_descriptor.annotation
    return typing.get_args(annotation) if typing.get_origin(annotation) is typing.Literal else ()


def describe(subject, command):
    arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    # Users do not type an argument's name, so its place stands for it.
    names = {argument.name: [f"argument{place}"] for place, argument in enumerate(arguments, 1)}
    found, required = {}, []
    for parameter in command.params:
        spellings = names.get(parameter.name) or [*parameter.opts, *parameter.secondary_opts]
        required += spellings if parameter.required else []
        traits = ["switch" if getattr(parameter, "is_flag", False) else "value"]
        traits += ["repeatable"] if parameter.multiple or parameter.nargs == -1 else []
        traits += [f"choice:{choice}" for choice in choices(parameter)]
        for spelling in spellings:
            flag = f"{subject} {spelling}"
            found[flag, "has"] = words(traits)
            if parameter.default is not None and parameter.default is not False:
                found[flag, "default"] = json.dumps(parameter.default, default=str)
            for kind in ("min", "max"):
                if (limit := getattr(parameter, kind, None)) is not None:
                    found[flag, kind] = str(limit)
    found = {(subject, "is"): "a command", (subject, "requires"): words(required), **found}
    if hasattr(command, "list_commands"):
        context = typer.Context(command)
        for name in command.list_commands(context):
            found |= describe(f"{subject} {name}", command.get_command(context, name))
    return found


def test_commands_and_flags():
    found = describe("geowatch", typer.main.get_command(geowatch.cli.main.app))
    found |= describe("geowatch-exporter", typer.main.get_command(exporter.main.app))
    facts.assert_compatible("commands", found)
