"""The salted set: which cells of a topic get which salts."""

import re
from collections import Counter
from datetime import UTC, datetime
from typing import Annotated, Literal, Self

import h3
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, field_validator, model_validator

By = Literal["entity", "child"]

CHILDREN = 7
MAX_SALTS = 1024
MAX_SALT = 2**31 - 1
MAX_ENTRIES = 5000
MAX_NOTE = 500

_H3_SPELLING = re.compile("8[0-9a-fA-F]{14}")


def _in_utc(moment: datetime) -> datetime:
    try:
        return moment.replace(tzinfo=UTC) if moment.tzinfo is None else moment.astimezone(UTC)
    except OverflowError:
        raise ValueError("the time is out of range") from None


Moment = Annotated[datetime, AfterValidator(_in_utc)]
"""A time in UTC, which is also what a time without an offset means."""
Salt = Annotated[int, Field(ge=0, le=MAX_SALT, strict=True)]
Note = Annotated[str, Field(max_length=MAX_NOTE)]


def h3_resolution(cell: str) -> int | None:
    """The resolution of an H3 cell written in hex; None for any other text."""
    if _H3_SPELLING.fullmatch(cell) and h3.is_valid_cell(cell):
        return int(cell[1], 16)
    return None


def canonical_cell(cell: str) -> str:
    """The spelling that routers look a cell up by: H3 in lower case, any other cell as it is."""
    return cell if h3_resolution(cell) is None else cell.lower()


class Entry(BaseModel):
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
    """One topic's whole set. Version 0 is the empty set that nobody has written."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    topic: str
    version: int = Field(0, ge=0, lt=2**53)
    entries: tuple[Entry, ...] = Field((), max_length=MAX_ENTRIES)
    who: Note | None = None
    when: Moment | None = None
    why: Note | None = None
    predicted_cv: float | None = None
    restores: int | None = None
    """For an undo, the earlier version whose entries these are."""

    @model_validator(mode="after")
    def _one_entry_a_cell(self) -> Self:
        for entry in self.entries:
            if entry.topic != self.topic:
                raise ValueError(f"the entry for {entry.cell} belongs to another topic")
        for cell, count in Counter(entry.cell for entry in self.entries).most_common(1):
            if count > 1:
                raise ValueError(f"cell {cell} is listed {count} times")
        return self

    def by_cell(self) -> dict[str, Entry]:
        return {entry.cell: entry for entry in self.entries}
