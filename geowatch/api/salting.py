"""The models for the salted set, its history, and requests to change it."""

from datetime import datetime
from typing import Literal, get_args

from pydantic import AwareDatetime, Field

from geowatch.api.model import Reason, Reply, Request
from geowatch.keys.salted import MAX_SALTS, By, Entry, Salt

AdoptionState = Literal["unknown", "idle", "none", "partial", "full"]
ADOPTION_STATES: tuple[AdoptionState, ...] = get_args(AdoptionState)


class Salted(Reply):
    """A topic's salted set, which producers follow. Every change increases `version`."""

    topic: str
    version: int
    entries: list[Entry]
    when: datetime | None = None


class EntryAdoption(Reply):
    entry: Entry
    place: str | None = None
    rate: float | None = None
    salted_share: float | None = None
    """The share of the cell's traffic that has this entry's salts, 0 to 1."""
    state: AdoptionState = "unknown"
    flag: str | None = None
    """A warning that the entry may no longer have its planned effect."""


class Adoption(Reply):
    """How much of the traffic follows the salted set, and the predicted and measured skew."""

    topic: str
    version: int
    state: AdoptionState
    summary: str
    predicted_cv: float | None = None
    measured_cv: float | None = None
    entries: list[EntryAdoption]
    notes: list[str] = []
    """Warnings, for example about a stored record that cannot be read."""


class Change(Reply):
    version: int
    who: str | None
    when: datetime | None
    why: str | None
    added: list[str] = []
    changed: list[str] = []
    removed: list[str] = []
    restores: int | None = None
    """For an undo, the version that it restored."""


class Changes(Reply):
    topic: str
    changes: list[Change]
    """The changes to the salted set, newest first."""


class Promotion(Request):
    """How to salt one cell. The planner chooses `by` and `salts` if they are omitted."""

    by: By | None = None
    salts: list[Salt] | None = Field(default=None, min_length=1, max_length=MAX_SALTS)
    separator: Literal[":", "#"] | None = None
    """The character between cell and salt. The default is that of the cell's current entry, or `:`."""
    pinned_until: AwareDatetime | None = None
    why: Reason | None = None


class Coordinates(Request):
    lat: float = Field(ge=-90, le=90)
    lon: float = Field(ge=-180, le=180)


class Spot(Coordinates):
    entity: str | None = Field(default=None, max_length=1000)


class Crowd(Coordinates):
    """Traffic expected at a point and in `ring` rings of cells around it, in records per second."""

    ring: int = Field(default=0, ge=0, le=10)
    rate: float = Field(gt=0, le=1e9)
    pinned_until: AwareDatetime | None = None


class Proposal(Request):
    """Changes to preview as a plan. `promote` salts cells, and `demote` removes them from the set."""

    promote: dict[str, Promotion] = Field(default={}, max_length=100)
    demote: list[str] = Field(default=[], max_length=1000)
    crowd: Crowd | None = None
    undo: bool = False


class Undo(Request):
    base_version: int | None = None
    """If given, the undo is refused unless the salted set is still at this version."""
    why: Reason | None = None


class Destination(Reply):
    key: str
    partition: int | None
    lags: dict[str, int | None] = {}
    """The lag of each consumer group on this partition."""


class Location(Reply):
    topic: str
    cell: str
    place: str
    destinations: list[Destination]
    """The keys and partitions for this point.

    There are several if the cell is salted by entity and no entity was given, or if producers use different
    partitioners.
    """
