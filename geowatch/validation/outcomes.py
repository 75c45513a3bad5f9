"""Defines the results of validation, and adds the validator's fields to valid events."""

import codecs
import math
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from geowatch import __version__
from geowatch.validation.codecs.decoder import Headers
from geowatch.validation.rules import Failure

VALIDATED_BY = f"geowatch/{__version__}"
ADDED_FIELDS = ("area_id", "validated_by")


def _additions(area_id: str | None, has_layer: bool, present: Container[str]) -> dict[str, str | None]:
    """Return what a valid event gains. A name that is `present` is never written again."""
    added: dict[str, str | None] = {}
    if has_layer:
        added["validated_area_id" if "area_id" in present else "area_id"] = area_id
    added["validated_by"] = VALIDATED_BY
    return {name: value for name, value in added.items() if name not in present}


def added_headers(area_id: str | None, *, has_layer: bool, present: Container[str] = ()) -> Headers:
    """Return the headers that a valid event gains if it is not plain JSON."""
    added = _additions(area_id, has_layer, present)
    return [(name, None if value is None else value.encode()) for name, value in added.items()]


def added_fields(area_id: str | None, *, has_layer: bool, present: Container[str] = ()) -> bytes:
    """Return the bytes that replace the closing brace of a valid event in plain JSON."""
    added = _additions(area_id, has_layer, present)
    return b"," + msgspec.json.encode(added)[1:] if added else b"}"


def with_added_fields(value: bytes, end: bytes) -> bytes:
    opening = value.removeprefix(codecs.BOM_UTF8).rstrip()[:-1]
    return opening + (end[1:] if opening.strip() == b"{" else end)


class Outcome(NamedTuple):
    """One event's row of `Outcomes`."""

    failure: Failure | None
    warnings: tuple[Failure, ...] = ()
    area_id: str | None = None
    value: bytes | None = None
    position: tuple[float, float] | None = None
    """Longitude, latitude."""
    entity: str | None = None


@dataclass(frozen=True, slots=True)
class Outcomes:
    """Columns with one item for each event of a batch, in its order."""

    failures: list[Failure | None]
    """None for a valid event."""
    warnings: dict[int, tuple[Failure, ...]]
    """By index, for the few events that failed a rule in `warn` mode."""
    area_ids: list[str | None]
    values: list[bytes | None]
    """A valid event's bytes; None for the others. Plain JSON has `area_id` and `validated_by` added."""
    lons: NDArray[np.float64]
    """The longitude of a point on the geometry, even outside every area. NaN if there is none in range."""
    lats: NDArray[np.float64]
    entities: list[str | None]
    """A valid event's entity id, else its event id. All None unless the checker was asked for them."""
    headers: list[Headers] | None = None
    """The headers to write with each valid event: its own, and `area_id` and `validated_by` unless it is
    plain JSON. Events share these lists. None if all events keep their own headers."""

    def __len__(self) -> int:
        return len(self.failures)

    def __getitem__(self, index: int) -> Outcome:
        lon, lat = float(self.lons[index]), float(self.lats[index])
        return Outcome(
            self.failures[index],
            self.warnings.get(index, ()),
            self.area_ids[index],
            self.values[index],
            None if math.isnan(lon) else (lon, lat),
            self.entities[index],
        )

    def __iter__(self) -> Iterator[Outcome]:
        return map(self.__getitem__, range(len(self)))

    def put(self, index: int, outcome: Outcome) -> None:
        self.failures[index] = outcome.failure
        if outcome.warnings:
            self.warnings[index] = outcome.warnings
        self.area_ids[index] = outcome.area_id
        self.values[index] = outcome.value
        self.lons[index], self.lats[index] = outcome.position or (math.nan, math.nan)
        self.entities[index] = outcome.entity

    @classmethod
    def blank(cls, count: int) -> "Outcomes":
        lons, lats = np.full((2, count), np.nan)
        return cls([None] * count, {}, [None] * count, [None] * count, lons, lats, [None] * count)
