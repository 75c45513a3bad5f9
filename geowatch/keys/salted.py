"""The salted set: which cells of a topic get which salts, and the key that an entry gives an event."""

from collections import Counter
from datetime import UTC, datetime
from functools import lru_cache
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, field_validator, model_validator

from geowatch.errors import BadInput
from geowatch.keys.partitioners import murmur2
from geowatch.spatial.grids import h3_resolution

Require = Literal["none", "entity", "cell"]
"""The order that a change must keep: none, each entity's within a cell, or the whole cell's."""

HandoverMode = Literal["ordered", "immediate"]
"""Whether the validator holds a changed cell's new events until its old ones are read."""

By = Literal["entity", "child"]

CHILDREN = 7
MAX_SALTS = 1024
MAX_SALT = 2**31 - 1
MAX_ENTRIES = 5000
MAX_NOTE = 500
_LONGEST_CACHED_ID = 64

Id = str | bytes | int
"""An entity's or an event's id. A number counts as its decimal text."""


def _in_utc(moment: datetime) -> datetime:
    try:
        return moment.replace(tzinfo=UTC) if moment.tzinfo is None else moment.astimezone(UTC)
    except OverflowError:
        raise ValueError("the time is out of range") from None


Moment = Annotated[datetime, AfterValidator(_in_utc)]
"""A time in UTC. A time without an offset is read as UTC."""
Salt = Annotated[int, Field(ge=0, le=MAX_SALT, strict=True)]
Note = Annotated[str, Field(max_length=MAX_NOTE)]


def canonical_cell(cell: str) -> str:
    """Return the spelling that routers look up: H3 in lower case, and any other cell unchanged."""
    return cell if h3_resolution(cell) is None else cell.lower()


class Entry(BaseModel):
    """Gives the salts of one cell, and says whether an event's entity or its child cell chooses one."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    topic: str
    cell: str = Field(pattern=r"^[0-9A-Za-z]{1,32}$")
    by: By
    salts: tuple[Salt, ...] = Field(min_length=1, max_length=MAX_SALTS)
    separator: str = Field(":", pattern=r"^[:#]$")
    who: Note | None = None
    when: Moment | None = None
    why: Note | None = None
    partitions: int | None = Field(None, ge=1)
    """The partition count that the salts were placed for."""
    partitioner: str | None = Field(None, max_length=100)
    prefix: str = Field("", max_length=32)
    """The version prefix that keys had when the salts were placed, such as `v2:`."""
    pinned_until: Moment | None = None

    _canonical = field_validator("cell")(canonical_cell)

    @model_validator(mode="after")
    def _splits_have_children(self) -> Self:
        if self.by == "child":
            if h3_resolution(self.cell) in (None, 15):
                raise ValueError(f"a split needs an H3 cell below resolution 15, which {self.cell} is not")
            if len(self.salts) != CHILDREN:
                raise ValueError(f"a split takes {CHILDREN} salts, one for each child; they may repeat")
        return self

    @property
    def kind(self) -> Literal["move", "split", "entity"]:
        if self.by == "child":
            return "split"
        return "move" if len(self.salts) == 1 else "entity"

    def pinned(self, now: datetime) -> bool:
        return self.pinned_until is not None and now < self.pinned_until

    def routes_like(self, other: "Entry") -> bool:
        """Whether both give every event the same key."""
        same_choice = (self.by, self.salts, self.separator) == (other.by, other.salts, other.separator)
        return self.cell == other.cell and same_choice


class SaltedSet(BaseModel):
    """One topic's whole set. Version 0 is the empty set before the first change."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    topic: str
    version: int = Field(0, ge=0, lt=2**53)
    entries: tuple[Entry, ...] = Field((), max_length=MAX_ENTRIES)
    who: Note | None = None
    when: Moment | None = None
    why: Note | None = None
    predicted_cv: float | None = None
    predicted_recovery_seconds: float | None = None
    predicted_overtaking_events: int | None = None
    moved_share: float | None = None
    """The share of the traffic that this version sends to other partitions, 0 to 1."""
    restores: int | None = None
    """For an undo, the earlier version whose entries these are."""
    handover: HandoverMode | None = None
    """How the validator hands over the cells that this version changes. None means the stream's setting."""

    @model_validator(mode="after")
    def _one_entry_per_cell(self) -> Self:
        for entry in self.entries:
            if entry.topic != self.topic:
                raise ValueError(f"the entry for {entry.cell} belongs to another topic")
        for cell, count in Counter(entry.cell for entry in self.entries).most_common(1):
            if count > 1:
                raise ValueError(f"cell {cell} is listed {count} times")
        return self

    def by_cell(self) -> dict[str, Entry]:
        return {entry.cell: entry for entry in self.entries}


def id_bytes(identity: Id | None) -> bytes:
    """Return the bytes to hash. A missing id counts as empty, so that such events stay in order."""
    if isinstance(identity, bytes):
        return identity
    return b"" if identity is None else str(identity).encode("utf-8", "replace")


# Entity ids repeat often, and murmur2 is the slowest step of routing.
_cached_murmur2 = lru_cache(maxsize=1 << 16)(murmur2)


def entity_hash(identity: Id | None) -> int:
    """Hash an id. The remainder after division by the number of salts picks the entity's salt."""
    data = id_bytes(identity)
    return (_cached_murmur2(data) if len(data) <= _LONGEST_CACHED_ID else murmur2(data)) & 0x7FFFFFFF


def child_index(fine: int, resolution: int) -> int:
    """Return which of a cell's seven sub-areas holds a point. `fine` is the point's next finer cell."""
    return (fine >> 3 * (14 - resolution)) & 7


def salt_index(entry: Entry, entity: Id | None = None, fine: int | str | None = None) -> int:
    """Return the index of the salt that an event gets.

    `fine` is the H3 cell of the event's point, one resolution finer than the entry's. In a split,
    an event without one counts as being at the centre.
    """
    if entry.by == "entity":
        return entity_hash(entity) % len(entry.salts) if len(entry.salts) > 1 else 0
    if fine is None:
        return 0
    resolution = int(entry.cell[1], 16)
    index = child_index(int(fine, 16) if isinstance(fine, str) else fine, resolution)
    if index == len(entry.salts):
        raise BadInput(f"To split {entry.cell}, give the point's H3 cell at resolution {resolution + 1}.")
    return index


def salt_key(cell: str, salt: int, separator: str = ":", prefix: str = "") -> bytes:
    return f"{prefix}{cell}{separator}{salt}".encode()


def entry_keys(entry: Entry) -> tuple[bytes, ...]:
    """Return the key for each of the entry's salts, in their order."""
    return tuple(salt_key(entry.cell, salt, entry.separator, entry.prefix) for salt in entry.salts)


def salted_key(entry: Entry, entity: Id | None = None, fine: int | str | None = None) -> bytes:
    """Return the key of an event in the entry's cell. Without an entity, pass the event's id."""
    salt = entry.salts[salt_index(entry, entity, fine)]
    return salt_key(entry.cell, salt, entry.separator, entry.prefix)
