"""The repairs that a replay can make to events: their models, and the text in which people type them."""

import json
import re
import shlex
from collections.abc import Sequence
from typing import Annotated, Literal, Self

from pydantic import (
    ConfigDict,
    Field,
    JsonValue,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_validator,
)

from geowatch.api.model import Reply, Request
from geowatch.config.rules import FieldPath
from geowatch.errors import BadInput
from geowatch.text import printable

MAX_REPAIRS = 10
MAX_VALUE_CHARS = 1000
SYNTAX = "swap_axes, rename:FROM=TO, set:PATH=VALUE, default:PATH=VALUE or reproject:EPSG:3857"

_CRS_CODE = re.compile(r"(?:(?:.*[:/])?(EPSG|ESRI)(?:[:/][0-9.]*)?[:/]|SRID=)?([0-9]{4,6})", re.IGNORECASE)


def crs_code(crs: object) -> str | None:
    """Return a CRS as `EPSG:3857`, from a number, a code, a URN or a URL. Anything else gives None."""
    match = _CRS_CODE.fullmatch(str(crs).strip()[:200]) if isinstance(crs, str | int) else None
    return match and f"{(match[1] or 'EPSG').upper()}:{match[2]}"


class SwapAxes(Request):
    """Exchanges longitude and latitude. An event that is valid without this is not moved."""

    op: Literal["swap_axes"] = "swap_axes"


class Reproject(Request):
    """Converts the coordinates to WGS 84. An event that is valid without this is not moved."""

    op: Literal["reproject"] = "reproject"
    crs: str
    """The CRS that the coordinates are in, such as `EPSG:3857`. An event that names another is not moved."""

    @field_validator("crs", mode="before")
    @classmethod
    def _as_code(cls, crs: object) -> str:
        if code := crs_code(crs):
            return code
        raise ValueError("give the CRS as a code, such as EPSG:3857")


class Rename(Request):
    """Moves a field to another path. It never replaces a value that is already there."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    op: Literal["rename"] = "rename"
    from_: FieldPath = Field(validation_alias="from", serialization_alias="from")
    to: FieldPath

    @model_validator(mode="after")
    def _two_paths(self) -> Self:
        if self.from_ == self.to:
            raise ValueError("the old and the new path must differ")
        return self


class SetField(Request):
    """Gives a field a value."""

    op: Literal["set"] = "set"
    path: FieldPath
    value: JsonValue
    if_missing: bool = False
    """Set the field only where it is missing or null."""

    @field_validator("value")
    @classmethod
    def _small_value(cls, value: JsonValue) -> JsonValue:
        if value is None or len(json.dumps(value, allow_nan=False)) > MAX_VALUE_CHARS:
            raise ValueError(f"the value must not be null, or longer than {MAX_VALUE_CHARS:,} characters")
        return value


Repair = Annotated[SwapAxes | Reproject | Rename | SetField, Field(discriminator="op")]
_REPAIR: TypeAdapter[Repair] = TypeAdapter(Repair)


def changes_fields(repair: Repair) -> bool:
    """Whether a repair changes named fields. The other kinds move the event's position."""
    return isinstance(repair, Rename | SetField)


class ProposedRepair(Reply):
    """Repairs that would make some of the failing dead letters valid."""

    repairs: list[Repair]
    rescued: int
    """How many of the failing dead letters it would make valid."""
    estimated: bool = False
    """True if `rescued` comes from a sample. A dry run with these repairs gives the exact number."""


class FieldChange(Reply):
    """One difference between two events. The values are JSON text, or null for a field that is absent."""

    path: str
    before: str | None
    after: str | None


class RepairExample(Reply):
    """One event before and after its repair, as text of limited length."""

    partition: int
    offset: int | str
    before: str
    after: str
    changes: list[FieldChange] = []
    still_fails: str | None = None
    """Why the repaired event is invalid. The example is a valid event if there is one."""


def parse_repair(text: str) -> Repair:
    """Parse a repair as people type it. A value is JSON if it can be, and otherwise text."""
    op, colon, argument = text.partition(":")
    path, equals, value = argument.partition("=")
    fields: dict[str, object]
    match op.replace("-", "_"):
        case "swap_axes" if not colon:
            fields = {"op": "swap_axes"}
        case "reproject":
            fields = {"op": op, "crs": argument}
        case "rename" if equals:
            fields = {"op": op, "from": path, "to": value}
        case "set" | "default" if value:
            fields = {"op": "set", "path": path, "value": _json_or_text(value), "if_missing": op == "default"}
        case _:
            raise BadInput(f"{printable(text, 60)} is not a repair: write {SYNTAX}.")
    try:
        return _REPAIR.validate_python(fields)
    except ValidationError as error:
        problem = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise BadInput(f"{printable(text, 60)} is not a repair: {problem}.") from None


def parse_repairs(line: str) -> list[Repair]:
    """Parse repairs that are separated by spaces, and quoted as in a shell."""
    try:
        words = shlex.split(line)
    except ValueError:
        raise BadInput("The repairs have a quote that is not closed.") from None
    if len(words) > MAX_REPAIRS:
        raise BadInput(f"A replay makes at most {MAX_REPAIRS} repairs.")
    return [parse_repair(word) for word in words]


def repair_text(repair: Repair) -> str:
    """Return the text that `parse_repair` reads as this repair."""
    match repair:
        case SwapAxes():
            return repair.op
        case Reproject():
            return f"reproject:{repair.crs}"
        case Rename():
            return f"rename:{repair.from_}={repair.to}"
        case SetField(value=value):
            is_plain = isinstance(value, str) and value and _json_or_text(value) == value
            op = "default" if repair.if_missing else "set"
            return f"{op}:{repair.path}={value if is_plain else json.dumps(value)}"


def repairs_text(repairs: Sequence[Repair]) -> str:
    """Return the line that `parse_repairs` reads as these repairs."""
    return shlex.join(map(repair_text, repairs))


def _json_or_text(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
