"""The salted set, its history, and requests to change it."""

from datetime import datetime
from typing import Literal, get_args

from pydantic import AwareDatetime, Field

from geowatch.api.model import Reason, Reply, Request
from geowatch.keys.salted import MAX_SALTS, By, Entry, Salt

AdoptionState = Literal["unknown", "idle", "none", "partial", "full"]
ADOPTION_STATES: tuple[AdoptionState, ...] = get_args(AdoptionState)


class Salted(Reply):
    """What producers follow. It changes only with `version`."""

    topic: str
    version: int
    entries: list[Entry]
    when: datetime | None = None


class EntryAdoption(Reply):
    entry: Entry
    place: str | None = None
    rate: float | None = None
    salted_share: float | None = None
    """The part of the cell's traffic that arrives with this entry's salts."""
    state: AdoptionState = "unknown"
    flag: str | None = None
    """Why the entry may no longer do what it was planned for."""


class Adoption(Reply):
    topic: str
    version: int
    state: AdoptionState
    summary: str
    predicted_cv: float | None = None
    measured_cv: float | None = None
    entries: list[EntryAdoption]
    notes: list[str] = []
    """What needs care, such as a stored record that cannot be read."""


class Change(Reply):
    version: int
    who: str | None
    when: datetime | None
    why: str | None
    added: list[str] = []
    changed: list[str] = []
    removed: list[str] = []
    restores: int | None = None
    """For an undo, the version that it went back to."""


class Changes(Reply):
    topic: str
    changes: list[Change]
    """Newest first."""


class Promotion(Request):
    """Whatever is left out, the planner chooses."""

    by: By | None = None
    salts: list[Salt] | None = Field(default=None, min_length=1, max_length=MAX_SALTS)
    separator: Literal[":", "#"] | None = None
    """Left out, that of the cell's present entry, else `:`."""
    pinned_until: AwareDatetime | None = None
    why: Reason | None = None


class Coordinates(Request):
    lat: float = Field(ge=-90, le=90)
    lon: float = Field(ge=-180, le=180)


class Spot(Coordinates):
    entity: str | None = Field(default=None, max_length=1000)


class Crowd(Coordinates):
    """Traffic that is expected around a point."""

    ring: int = Field(default=0, ge=0, le=10)
    rate: float = Field(gt=0, le=1e9)
    pinned_until: AwareDatetime | None = None


class Proposal(Request):
    """Changes to preview as a plan, which can then be applied."""

    promote: dict[str, Promotion] = Field(default={}, max_length=100)
    demote: list[str] = Field(default=[], max_length=1000)
    crowd: Crowd | None = None
    undo: bool = False


class Undo(Request):
    base_version: int | None = None
    """Where given, the undo is refused unless the set is still at this version."""
    why: Reason | None = None


class Destination(Reply):
    key: str
    partition: int | None
    lags: dict[str, int | None] = {}
    """By group."""


class Location(Reply):
    topic: str
    cell: str
    place: str
    destinations: list[Destination]
    """Several where the cell is salted by entity and none was named, or partitioners are mixed."""
