"""The rules' ids, and how one fails."""

import json
from typing import Final, Literal, NamedTuple

from geowatch.text import printable

Mode = Literal["reject", "warn", "off"]

LIMIT: Final = "STR_LIMIT_001"
PARSE: Final = "STR_PARSE_001"
SCHEMA: Final = "STR_SCHEMA_001"
CRS: Final = "STR_CRS_001"
RANGE: Final = "STR_RANGE_001"
UNREADABLE: Final = "STR_GEOM_001"
EMPTY: Final = "STR_GEOM_002"
INVALID: Final = "STR_GEOM_003"
OUTSIDE: Final = "STR_AOI_001"

RULES: Final[dict[str, str]] = {
    LIMIT: "past a limit",
    PARSE: "not JSON",
    SCHEMA: "a field is missing or of the wrong kind",
    CRS: "not WGS 84",
    RANGE: "a coordinate is out of range",
    UNREADABLE: "unreadable geometry",
    EMPTY: "empty geometry",
    INVALID: "invalid geometry",
    OUTSIDE: "outside every operating area",
}
"""Every rule, in the order in which they run, with a few words for a summary."""


class Failure(NamedTuple):
    rule: str
    reason: str
    """One short printable line."""


class Unfit(Exception):
    """Raised where a failed rule leaves nothing more to read."""

    def __init__(self, rule: str, reason: str) -> None:
        super().__init__(reason)
        self.failure = Failure(rule, reason)


def quoted(value: object) -> str:
    """A piece of an event, short and harmless enough for a reason."""
    if isinstance(value, dict):
        return "an object"
    if isinstance(value, list):
        return "an array"
    if isinstance(value, str):
        return f'"{printable(value, 60)}"'
    return printable(json.dumps(value), 60)
