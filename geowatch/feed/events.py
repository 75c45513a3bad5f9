"""What comes out of a file of events, and the hints that reading one may need."""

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
    """Always with an offset, so that any two compare: a time written without one counts as UTC."""
    event_id: str | None
    entity: str | None
    entity_field: str | None
    """Where in `value` the entity is."""
    value: bytes
    """The event as JSON."""
    stamped: bool = False
    """It had no time, and `value` carries the time of reading."""


class Problem(NamedTuple):
    """A row that gives no position."""

    line: int
    reason: str
    value: bytes | None = None
    """Set where the row is an event all the same, for a validator to judge."""


@dataclass(frozen=True, slots=True)
class Hints:
    """Columns that are not named here are recognised by their usual names."""

    lon_column: str | None = None
    lat_column: str | None = None
    time_column: str | None = None
    entity_field: str | None = None
    date_order: DateOrder | None = None
    rules: RuleSettings = field(default_factory=RuleSettings)
    """The field paths and limits of events in JSON Lines."""


class Unreadable(Exception):
    """One row cannot be read; the rest of the file can."""
