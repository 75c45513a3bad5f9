"""Defines the results of reading a file of events, and the options for reading it."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal, NamedTuple

from geowatch.config.rules import RuleSettings

DateOrder = Literal["dmy", "mdy"]


class Event(NamedTuple):
    line: int
    lat: float
    lon: float
    time: datetime | None
    """Always has an offset, so that any two times can be compared. The default is UTC."""
    event_id: str | None
    entity: str | None
    entity_field: str | None
    """The path of the entity id in `value`."""
    value: bytes
    """The event as JSON."""
    stamped: bool = False
    """True if the row had no time, so that `value` has the time of reading."""


class Problem(NamedTuple):
    """A row that gives no position."""

    line: int
    reason: str
    value: bytes | None = None
    """The event as JSON, if the row can still be sent to a validator."""


@dataclass(frozen=True, slots=True)
class Hints:
    """Options for reading a file. Columns that are not named here are recognised by their usual names."""

    lon_column: str | None = None
    lat_column: str | None = None
    time_column: str | None = None
    entity_field: str | None = None
    date_order: DateOrder | None = None
    rules: RuleSettings = field(default_factory=RuleSettings)
    """The field paths and limits of events in JSON Lines."""


class Unreadable(Exception):
    """One row cannot be read; the rest of the file can."""
