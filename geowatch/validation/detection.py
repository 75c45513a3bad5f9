"""Detects where events hold their position, time, entity and id, from their field names and values.

A field is taken only if it is the one candidate. With several, none is taken and the user is asked.
"""

import difflib
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from geowatch.config.fields import FieldPaths
from geowatch.config.rules import RuleSettings
from geowatch.keys.spelling import read_key
from geowatch.spatial.grids import GRIDS
from geowatch.text import printable
from geowatch.validation.fields import find, id_text, read_time
from geowatch.validation.position import position_of

Role = Literal["position", "time", "entity", "id"]
Paths = dict[str, str]
"""Field paths by the name of their setting, such as `{"lon_field": "lng", "lat_field": "lat"}`."""

MAX_PATHS = 200
MAX_DEPTH = 5
_MAX_PATH_LENGTH = 200
_EARLIEST_YEAR, _LATEST_YEAR = 1990, 2100

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+")
_LON, _LAT = {"lon", "lng", "long", "longitude"}, {"lat", "latitude"}
_NOT_A_POSITION = {"err", "error", "accuracy", "delta", "offset", "min", "max", "std", "sigma", "variance"}
_TIME = {"ts", "time", "timestamp", "datetime", "date", "at"}
_EVENT_TIME = {"ts", "time", "timestamp", "eventtime", "eventts", "eventtimestamp"}
_ENTITIES = {"entity", "vehicle", "device", "driver", "asset", "courier", "rider", "bus", "taxi", "vessel"}
_ENTITY_IDS = {"mmsi", "icao24", "imei", "vin"}
_EVENT_IDS = {"eventid", "messageid", "uuid"}


class DecodedEvent(NamedTuple):
    key: bytes | None
    fields: dict[str, Any]


@dataclass(frozen=True)
class EventLayout:
    """The paths by which a topic's events are read."""

    rules: RuleSettings
    """The configured paths, with the detected ones in place of those that the events lack."""
    entity_field: str | None = None
    configured: frozenset[Role] = frozenset()
    """What the events hold at a configured or default path."""
    candidates: dict[Role, list[Paths]] = field(default_factory=dict)
    """For the other roles, every reading that fits the events."""

    @property
    def detected(self) -> dict[Role, Paths]:
        return {role: readings[0] for role, readings in self.candidates.items() if len(readings) == 1}

    def has(self, role: Role) -> bool:
        return role in self.configured or role in self.detected

    def notes(self) -> Iterator[str]:
        """Say what was detected and what the user must choose. The event id matters only to the validator."""
        detected = {role: paths for role, paths in self.detected.items() if role != "id"}
        if detected:
            found = (
                f"the {role} in {printable(' and '.join(paths.values()))}" for role, paths in detected.items()
            )
            yield f"Found {', '.join(found)}."
        if "entity" in detected:
            yield f"To keep each entity in order in a salted cell, set {settings_text(detected['entity'])}."
        for role, readings in self.candidates.items():
            if len(readings) > 1 and role in ("position", "entity"):
                choices = "; or ".join(map(settings_text, readings[:4]))
                yield f"Several fields could be the {role}, so none is used. Set in [[streams]]: {choices}."


def settings_text(paths: Paths) -> str:
    return printable(" and ".join(f'{name} = "{path}"' for name, path in paths.items()))


def detect_layout(
    events: Sequence[DecodedEvent], own: FieldPaths, defaults: RuleSettings, entity_field: str | None = None
) -> EventLayout:
    """Detect each role that the stream gives no path for, unless the default path is in most events."""
    rules = own.rules(defaults)
    paths = field_paths(events)
    given: dict[Role, object] = {
        "position": own.geometry_field or own.lon_field or has_positions(events, rules),
        "time": own.ts_field or _in_most(events, rules.ts_field, read_time),
        "entity": entity_field,
        "id": own.id_field or _in_most(events, rules.id_field, id_text),
    }
    finders: dict[Role, Callable[[], list[Paths]]] = {
        "position": lambda: _positions(events, paths, rules),
        "time": lambda: [{"ts_field": path} for path in _times(events, paths)],
        "entity": lambda: [{"entity_field": path} for path in _entities(events, paths)],
        "id": lambda: [{"id_field": path} for path in _event_ids(events, paths)],
    }
    candidates = {role: found for role, finder in finders.items() if not given[role] and (found := finder())}
    taken = {
        name: path for found in candidates.values() if len(found) == 1 for name, path in found[0].items()
    }
    entity_field = taken.pop("entity_field", entity_field)
    configured = frozenset(role for role in given if given[role])
    return EventLayout(FieldPaths(**taken).rules(rules), entity_field, configured, candidates)


def field_paths(events: Sequence[DecodedEvent]) -> list[str]:
    """List the dotted paths in the events, of objects too, in the order in which they first appear."""
    paths: dict[str, None] = {}

    def add(fields: dict[str, Any], prefix: str, depth: int) -> None:
        for name, value in fields.items():
            if len(paths) >= MAX_PATHS:
                return
            if name and "." not in name and len(path := prefix + name) <= _MAX_PATH_LENGTH:
                paths[path] = None
                if isinstance(value, dict) and depth < MAX_DEPTH:
                    add(value, f"{path}.", depth + 1)

    for event in events:
        add(event.fields, "", 1)
    return list(paths)


def nearest_path(path: str, paths: Sequence[str]) -> str | None:
    """Return the path that the user most probably meant: `driver_id` for `driverId`."""
    by_letters = {"".join(_words(known)): known for known in paths}
    nearest = difflib.get_close_matches("".join(_words(path)), by_letters, n=1)
    return by_letters[nearest[0]] if nearest else None


def has_positions(events: Sequence[DecodedEvent], rules: RuleSettings) -> bool:
    return _most(events, lambda event: position_of(event.fields, rules))


def _most(events: Sequence[DecodedEvent], test: Callable[[DecodedEvent], object]) -> bool:
    """Whether at least a third pass. A bad release of half of the producers must not hide a field."""
    return 3 * sum(bool(test(event)) for event in events) >= max(len(events), 1)


def _in_most(events: Sequence[DecodedEvent], path: str, test: Callable[[Any], object]) -> bool:
    return _most(events, lambda event: test(find(event.fields, path)))


def _words(path: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(path)]


def _name(path: str) -> list[str]:
    return _words(path.rpartition(".")[2])


def _positions(events: Sequence[DecodedEvent], paths: list[str], rules: RuleSettings) -> list[Paths]:
    """Keys that are cells decide between readings. `x` and `y` could be anything, so they need such keys."""

    def with_paths(reading: Paths) -> RuleSettings:
        return FieldPaths(**reading).rules(rules)

    geometries = [
        {"geometry_field": path}
        for path in paths
        if _in_most(events, path, lambda value: isinstance(value, str | bytes | dict))
    ]
    named = [
        reading
        for reading in (*geometries, *_pairs(paths, _LON, _LAT))
        if has_positions(events, with_paths(reading))
    ]
    in_cell = [
        reading
        for reading in (*named, *_pairs(paths, {"x"}, {"y"}))
        if _keys_agree(events, with_paths(reading))
    ]
    readings = in_cell or named
    # A geometry and its parts, such as Debezium's `{wkb, x, y}`, are one reading.
    whole = tuple(f"{reading['geometry_field']}." for reading in readings if "geometry_field" in reading)
    return [reading for reading in readings if not all(path.startswith(whole) for path in reading.values())]


def _pairs(paths: list[str], lon_words: set[str], lat_words: set[str]) -> Iterator[Paths]:
    """Pair the paths that differ only in the word for the axis, such as `pickup_lng` and `pickup_lat`."""
    by_rest: dict[tuple[str, ...], dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for path in paths:
        words = _name(path)
        for setting, axis in (("lon_field", lon_words), ("lat_field", lat_words)):
            rest = [word for word in words if word not in axis]
            if len(rest) < len(words) and not _NOT_A_POSITION.intersection(rest):
                by_rest[path.rpartition(".")[0], *rest][setting].append(path)
    for axes in by_rest.values():
        yield from (
            {"lon_field": lon, "lat_field": lat} for lon in axes["lon_field"] for lat in axes["lat_field"]
        )


def _keys_agree(events: Sequence[DecodedEvent], rules: RuleSettings) -> bool:
    """Whether nearly every event's position lies in the cell that its key names."""

    def agrees(event: DecodedEvent) -> bool:
        position = position_of(event.fields, rules)
        return position is not None and any(
            (key := read_key(event.key, name)) and grid.cell(position[1], position[0], key.size) == key.cell
            for name, grid in GRIDS.items()
        )

    return sum(map(agrees, events)) >= 0.9 * len(events)


def _times(events: Sequence[DecodedEvent], paths: list[str]) -> list[str]:
    """A plain name such as `timestamp` is the event's own time, also beside one such as `created_at`."""

    def is_recent(value: object) -> bool:
        time = read_time(value)
        return time is not None and _EARLIEST_YEAR <= time.year <= _LATEST_YEAR

    found = [path for path in paths if _TIME.intersection(_name(path)) and _in_most(events, path, is_recent)]
    return [path for path in found if "".join(_name(path)) in _EVENT_TIME] or found


def _entities(events: Sequence[DecodedEvent], paths: list[str]) -> list[str]:
    def is_entity(words: list[str]) -> bool:
        named = words[:-1] if words[-1:] == ["id"] else words
        return bool(named) and (
            named[-1] in _ENTITIES or "".join(named[-2:]) in _ENTITY_IDS or named[-1] in _ENTITY_IDS
        )

    return [path for path in paths if is_entity(_words(path)) and _in_most(events, path, id_text)]


def _event_ids(events: Sequence[DecodedEvent], paths: list[str]) -> list[str]:
    """A bare `id` may be a vehicle's, so it counts only if no value repeats."""

    def is_unique(path: str) -> bool:
        values = [id_text(find(event.fields, path)) for event in events]
        return len(set(values)) == len(values)

    return [
        path
        for path in paths
        if ("".join(_name(path)) in _EVENT_IDS or (path == "id" and is_unique(path)))
        and _in_most(events, path, id_text)
    ]
