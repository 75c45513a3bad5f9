"""The salted set: which cells of a topic get which salts."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, ConfigDict

By = Literal["entity", "child"]


class Entry(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    topic: str
    cell: str
    by: By
    salts: tuple[int, ...]
    separator: str = ":"
    who: str | None = None
    when: datetime | None = None
    why: str | None = None
    partitions: int | None = None
    """The partition count that the salts were placed for."""
    partitioner: str | None = None
    pinned_until: datetime | None = None

    @property
    def kind(self) -> Literal["move", "split", "entity"]:
        if self.by == "child":
            return "split"
        return "move" if len(self.salts) == 1 else "entity"


class SaltedSet(BaseModel):
    """One topic's whole set. Version 0 is the empty set that nobody has written."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    topic: str
    version: int = 0
    entries: tuple[Entry, ...] = ()
    who: str | None = None
    when: datetime | None = None
    why: str | None = None
    predicted_cv: float | None = None
