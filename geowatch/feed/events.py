"""Defines the results of reading a file of events, and the options for reading it."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal, NamedTuple

from geowatch.config.rules import RuleSettings
from geowatch.errors import BadInput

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
    numbered: bool = False
    """True if the column `id` repeats, so that the event's id is made from its row number."""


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
    geometry_column: str | None = None
    id_column: str | None = None
    no_time: bool = False
    """No column is the event's time, whatever its name."""

    def __post_init__(self) -> None:
        if self.geometry_column and (self.lon_column or self.lat_column):
            raise BadInput("Give either --geometry-column, or --lon-column and --lat-column.")
        if self.no_time and self.time_column:
            raise BadInput("Give either --time-column or --no-time.")

    @property
    def names_place(self) -> bool:
        return bool(self.lon_column or self.lat_column or self.geometry_column)


class Unreadable(Exception):
    """One row cannot be read; the rest of the file can."""
