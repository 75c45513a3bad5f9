"""The base of every config section, and TOML files read into one with errors that name the key."""

import difflib
import os
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, ValidationInfo
from pydantic_core import ErrorDetails

from geowatch.errors import BadInput
from geowatch.text import printable
from geowatch.textfile import read_text

Scope = Literal["read", "payloads", "write"]

MAX_SECRET_BYTES = 64 * 1024
CREDENTIALS = "CREDENTIALS_DIRECTORY"


ClusterName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.@-]{0,39}$")]


class Section(BaseModel):
    """A table of the config file. Errors never quote a value, since it may be a secret."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, hide_input_in_errors=True)


def _beside_the_file(path: Path, info: ValidationInfo) -> Path:
    if path.parts[:1] == (f"${CREDENTIALS}",):
        if CREDENTIALS not in os.environ:
            raise ValueError(f"${CREDENTIALS} is set only under systemd: run it there, or set the variable")
        return Path(os.environ[CREDENTIALS], *path.parts[1:])
    directory: Path = (info.context or {}).get("directory", Path.cwd())
    return directory / os.path.expanduser(path)


ConfigPath = Annotated[Path, AfterValidator(_beside_the_file)]
"""A path that, when relative, starts at the config file. It may start with `$CREDENTIALS_DIRECTORY`."""


def read_secret(path: Path) -> str:
    """The one secret in a file, without the white space around it."""
    secret = read_text(path, MAX_SECRET_BYTES).strip()
    if not secret:
        raise BadInput(f"{path} is empty: put the secret in it, or remove the setting that names it.")
    return secret


MAX_BYTES = 1 << 20
_SHOWN_ERRORS = 5

Model = TypeVar("Model", bound=BaseModel)


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path, MAX_BYTES)
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise BadInput(f"{path} is not valid TOML: its values nest too deeply.") from None
    except ValueError as error:
        raise BadInput(f"{path} is not valid TOML: {error}.{_likely_cause(text, str(error))}") from None


def _likely_cause(text: str, error: str) -> str:
    if any(mark in text for mark in "“”‘’"):  # noqa: RUF001
        return ' It holds curly quotes: use straight ones (").'
    if "\xa0" in text:
        return " It holds no-break spaces: use plain ones."
    if "\\" in error:
        return " Put a value that holds backslashes in single quotes."
    return ""


def check(model: type[Model], values: dict[str, Any], file: Path | None) -> Model:
    """`values` as a model; relative paths in it start at `file`."""
    directory = file.absolute().parent if file else Path.cwd()
    try:
        return model.model_validate(values, context={"directory": directory})
    except ValidationError as error:
        raise BadInput(f"{file or 'Settings'}: {explain(model, error)}") from None


def explain(model: type[BaseModel], error: ValidationError) -> str:
    """One line that quotes no value, since a value may be a secret."""
    # A misspelt key is also a missing one: the unknown key comes first, as it holds the hint.
    problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    told = "; ".join(_sentence(model, problem) for problem in problems[:_SHOWN_ERRORS])
    more = len(problems) - _SHOWN_ERRORS
    return told + (f"; and {more} more." if more > 0 else ".")


def _sentence(model: type[BaseModel], problem: ErrorDetails) -> str:
    location = problem["loc"]
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in location)
    where = printable("".join(steps).lstrip("."), 100)
    if problem["type"] == "extra_forbidden":
        known = list(_fields(model, location[:-1]))
        nearest = difflib.get_close_matches(str(location[-1]).lower()[:100], known, n=1, cutoff=0.5)
        hint = f"did you mean {nearest[0]}?" if nearest else f"known here: {', '.join(known) or 'none'}"
        return f"unknown key {where} ({hint})"
    if problem["type"] == "missing":
        return f"{where} is missing"
    if problem["type"] in ("tuple_type", "list_type", "frozen_set_type"):
        if isinstance(problem["input"], dict) and section_in(_annotation(model, location)):
            return f"{where} can repeat: write [[{where}]]"
        return f"{where}: write a list, in square brackets"
    message = printable(problem["msg"].removeprefix("Value error, ").rstrip("."), 400)
    return f"{where}: {message}" if where else message


def _fields(model: type[BaseModel], location: Sequence[str | int]) -> dict[str, Any]:
    for step in location:
        if step in model.model_fields:
            model = section_in(model.model_fields[str(step)].annotation) or model
    return model.model_fields


def _annotation(model: type[BaseModel], location: Sequence[str | int]) -> Any:
    return getattr(_fields(model, location[:-1]).get(str(location[-1])), "annotation", None)


def section_in(annotation: Any) -> type[BaseModel] | None:
    """The model that a field holds, alone, optionally or in a list."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(section_in, get_args(annotation))), None)
