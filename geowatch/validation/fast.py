"""The fast path for JSON points: decodes events directly into arrays.

It never rejects an event. An event that it cannot accept gets NaN as its position, and goes to the reference
path, which finds the reason.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from itertools import chain
from operator import attrgetter
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import numpy as np
from msgspec import UNSET, Meta, UnsetType

from geowatch.config.rules import RuleSettings
from geowatch.validation.areas.index import Floats
from geowatch.validation.codecs.json import nests_deeper
from geowatch.validation.fields import MAX_EPOCH, MIN_EPOCH, as_degrees, id_text, is_wgs84, read_time
from geowatch.validation.geometry.wellknown import NO_POSITION, binary_point, plain_point
from geowatch.validation.outcomes import ADDED_FIELDS

_ID = Annotated[str, Meta(min_length=1)] | Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
_EPOCH = Annotated[float, Meta(gt=MIN_EPOCH, lt=MAX_EPOCH)]
_PRESENT = str | float | bool | list[Any] | dict[str, Any]
_USUAL_CRS = Literal["EPSG:4326", "epsg:4326", "4326", "CRS84", "OGC:CRS84", 4326]

CHUNK_EVENTS = 400
"""Events are decoded in chunks of this size, which fit in the processor's cache."""
_LONGEST_JOINED = 10_000


class Points(NamedTuple):
    """What a fast path reads from a batch. The longitude is NaN for an event that it does not accept."""

    lons: Floats
    lats: Floats
    entities: list[str | None]


class WantedField(NamedTuple):
    path: str
    kind: Any
    required: bool
    blank: Any
    """The value of an absent field, and of every field of an event that cannot be decoded."""


def build_struct(wanted: Mapping[str, WantedField]) -> tuple[type, Any, dict[str, str]]:
    """Return a struct type, its blank instance and each label's attribute. Raise ValueError on a conflict."""
    branches: defaultdict[str, dict[str, WantedField]] = defaultdict(dict)
    for label, field in wanted.items():
        name, _, rest = field.path.partition(".")
        branches[name][label] = field._replace(path=rest)

    fields: list[Any] = []
    blanks: dict[str, Any] = {}
    attributes: dict[str, str] = {}
    for number, (name, inner) in enumerate(branches.items()):
        attribute = f"field{number}"
        if all(field.path for field in inner.values()):
            kind, blank, deeper = build_struct(inner)
            attributes |= {label: f"{attribute}.{dotted}" for label, dotted in deeper.items()}
        elif len(inner) == 1:
            ((label, (_, kind, _, blank)),) = inner.items()
            attributes[label] = attribute
        else:
            raise ValueError(f"{name} is part of two conflicting field paths")
        required = any(field.required for field in inner.values())
        default = msgspec.NODEFAULT if required else blank
        fields.append((attribute, kind, msgspec.field(name=name, default=default)))
        blanks[attribute] = blank
    struct = msgspec.defstruct("Fields", fields, kw_only=True, frozen=True, gc=False)
    return struct, struct(**blanks), attributes


class _Point(msgspec.Struct, gc=False, frozen=True):
    type: Literal["Point"]
    coordinates: tuple[float, float]
    bbox: None = None
    crs: None = None


class _AnyPoint(msgspec.Struct, gc=False, frozen=True):
    """A point with a height, or a point as Debezium sends it."""

    type: Literal["Point"] | UnsetType = UNSET
    coordinates: Annotated[tuple[float, ...], Meta(min_length=2)] = NO_POSITION
    bbox: None = None
    crs: None = None
    wkb: str = ""
    srid: Literal[4326] | None = None

    def position(self) -> tuple[float, ...]:
        return binary_point(self.wkb) if self.type is UNSET else self.coordinates[:2]


class FieldDecoder:
    """Decodes only the fields that the rules need. `place` is the type of the geometry, or of each degree.

    With `usual`, it takes only the usual spellings of a time and a CRS, and `invalid_rows` is not needed.
    It raises ValueError for conflicting field paths, such as one inside another.
    """

    def __init__(
        self,
        settings: RuleSettings,
        entities: bool,
        entity_field: str | None,
        place: Any,
        *,
        usual: bool = False,
    ) -> None:
        self._settings, self._has_entities = settings, entities
        crs, time = (_USUAL_CRS, datetime) if usual else (str | int, str)
        kind, self.blank, at = build_struct(_wanted(settings, entities, entity_field, crs, time, place))
        self.get = {label: attrgetter(dotted) for label, dotted in at.items()}
        pair = (at["lon"], at["lat"]) if "lon" in at else (f"{at['geometry']}.coordinates",)
        self.position: Callable[[Any], Any] = attrgetter(*pair)
        self._decode: Callable[[bytes], Any] = msgspec.json.Decoder(kind).decode

    def decode_all(self, values: Sequence[bytes]) -> list[Any]:
        """Decode each value, or give `blank` for it."""
        events: list[Any] = []
        decoded = map(self._decode, _within_limits(values, self._settings))
        while True:
            try:
                # `extend` keeps what it got before an error, and `map` goes on after one.
                events.extend(decoded)
            except (ValueError, RecursionError):
                events.append(self.blank)
            else:
                return events

    def invalid_rows(self, events: list[Any]) -> list[int]:
        """Find the events with a wrong CRS or an unreadable time."""
        rows = _invalid_crs(list(map(self.get["crs"], events)))
        return rows + _invalid_times(map(self.get["ts"], events)) if "ts" in self.get else rows

    def entities(self, events: list[Any]) -> list[str | None]:
        if not self._has_entities:
            return [None] * len(events)
        ids: Iterable[Any] = map(self.get["id"], events)
        if "entity" in self.get:
            own = map(self.get["entity"], events)
            ids = [event if entity is None else entity for entity, event in zip(own, ids, strict=True)]
        return [found if type(found) is str else id_text(found) for found in ids]


class PointReader:
    """Decodes point events. It raises ValueError for conflicting field paths."""

    def __init__(self, settings: RuleSettings, *, entities: bool, entity_field: str | None) -> None:
        self._quoted_degrees = settings.quoted_degrees
        degrees = float | str if settings.quoted_degrees else float
        usual, varied = (_Point, _AnyPoint | str) if settings.lon_field is None else (float, degrees)
        self._usual = FieldDecoder(settings, entities, entity_field, usual, usual=True)
        self._varied = FieldDecoder(settings, entities, entity_field, varied)

    def read(self, values: Sequence[bytes]) -> Points:
        """Decode a batch. The decoder checks the usual spellings; the others get a second, slower pass."""
        count = len(values)
        points = Points(np.full(count, np.nan), np.full(count, np.nan), [None] * count)
        probes = self._usual.decode_all(values[:: count // 8 + 1])
        if any(probe is not self._usual.blank for probe in probes):
            for start in range(0, count, CHUNK_EVENTS):
                rows = slice(start, start + CHUNK_EVENTS)
                points.lons[rows], points.lats[rows], points.entities[rows] = self._read_usual(values[rows])
        others = np.flatnonzero(np.isnan(points.lons)).tolist()
        for start in range(0, len(others), CHUNK_EVENTS):
            some = others[start : start + CHUNK_EVENTS]
            points.lons[some], points.lats[some], entities = self._read_varied([values[row] for row in some])
            for row, entity in zip(some, entities, strict=True):
                points.entities[row] = entity
        return points

    def _read_usual(self, values: Sequence[bytes]) -> Points:
        decoder = self._usual
        events = decoder.decode_all(values)
        return Points(*split_pairs(map(decoder.position, events), len(events)), decoder.entities(events))

    def _read_varied(self, values: Sequence[bytes]) -> Points:
        decoder = self._varied
        events = decoder.decode_all(values)
        pairs: Iterable[tuple[float, float]] = map(decoder.position, events)
        if "geometry" in decoder.get:
            places = map(decoder.get["geometry"], events)
            pairs = [plain_point(place) if type(place) is str else place.position() for place in places]
        elif self._quoted_degrees:
            pairs = [(_degrees(lon), _degrees(lat)) for lon, lat in pairs]
        lons, lats = split_pairs(pairs, len(events))
        lons[decoder.invalid_rows(events)] = np.nan
        return Points(lons, lats, decoder.entities(events))


def _wanted(
    settings: RuleSettings, entities: bool, entity_field: str | None, crs: Any, time: Any, place: Any
) -> dict[str, WantedField]:
    required = settings.required_fields
    wanted = {"crs": WantedField(settings.crs_field, crs, settings.crs_field in required, 4326)}
    if settings.lon_field and settings.lat_field:
        wanted["lon"] = WantedField(settings.lon_field, place, True, NO_POSITION[0])
        wanted["lat"] = WantedField(settings.lat_field, place, True, NO_POSITION[1])
    else:
        wanted["geometry"] = WantedField(settings.geometry_field, place, True, _AnyPoint())
    if settings.ts_field in required:
        wanted["ts"] = WantedField(settings.ts_field, time | _EPOCH, True, 0.0)
    if settings.id_field in required or entities:
        wanted["id"] = WantedField(settings.id_field, _ID, settings.id_field in required, None)
    if entity_field is not None and entity_field != settings.id_field:
        needed = entity_field in required
        wanted["entity"] = WantedField(entity_field, _ID if needed else _ID | None, needed, None)
    for path in required:
        if all(path != field.path for field in wanted.values()):
            wanted[f"required {path}"] = WantedField(path, _PRESENT, True, None)
    return wanted | {name: WantedField(name, UnsetType, False, UNSET) for name in ADDED_FIELDS}


def split_pairs(pairs: Iterable[tuple[float, float]], count: int) -> tuple[Floats, Floats]:
    flat = np.fromiter(chain.from_iterable(pairs), np.float64, 2 * count)
    return flat[::2].copy(), flat[1::2].copy()


def _within_limits(values: Sequence[bytes], limits: RuleSettings) -> Sequence[bytes]:
    """Blank the values with a bad size, depth or encoding. The decoder ignores unknown fields."""
    longest = max(map(len, values), default=0)
    if longest <= min(limits.max_bytes, _LONGEST_JOINED):
        joined = b" ".join(values)
        is_shallow = longest <= 2 * limits.max_depth or _most_brackets(values, joined) <= limits.max_depth
        if is_shallow and _is_utf8(joined):
            return values
    return [
        value
        if len(value) <= limits.max_bytes and not nests_deeper(value, limits.max_depth) and _is_utf8(value)
        else b""
        for value in values
    ]


def _most_brackets(values: Sequence[bytes], joined: bytes) -> int:
    """Count the opening brackets of the value that has most. `joined` has one byte between the values."""
    data = np.frombuffer(joined, np.uint8)
    brackets = np.flatnonzero((data == ord("[")) | (data == ord("{")))
    ends = np.cumsum(np.fromiter(map(len, values), np.intp, len(values)) + 1)
    return int(np.diff(brackets.searchsorted(ends), prepend=0).max())


def _is_utf8(data: bytes) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True


def _degrees(value: float | str) -> float:
    number = as_degrees(value)
    return number if type(number) is float else NO_POSITION[0]


def _invalid_crs(column: list[str | int]) -> list[int]:
    invalid = {crs for crs in set(column) if not is_wgs84(crs)}
    return [index for index, crs in enumerate(column) if crs in invalid] if invalid else []


def _invalid_times(column: Iterable[str | float]) -> list[int]:
    invalid = []
    for index, time in enumerate(column):
        if isinstance(time, str):
            try:
                datetime.fromisoformat(time)
            except ValueError:
                if read_time(time) is None:
                    invalid.append(index)
    return invalid
