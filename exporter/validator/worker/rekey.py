"""Gives valid events their keys and partitions: the cell of their position, and the salted set's routes."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
from operator import attrgetter

import numpy as np
from h3.api.basic_int import latlng_to_cell
from numpy.typing import NDArray

from exporter.validator.handover.versions import LONGEST_CELL_KEY, find_cell, version_of
from geowatch.brokers.columns import PolledColumns, ProducerColumns
from geowatch.keys.partitioners import PARTITIONERS, murmur2_partition
from geowatch.keys.salted import Entry, entity_hash, id_bytes, salt_key
from geowatch.routing import SaltedSet
from geowatch.validation.outcomes import Outcomes

ORIGINAL_KEY = "original_key"
SOURCE_POSITION = "source_position"
MAX_CACHED_KEYS = 100_000
MAX_PREFIXES = 8
"""With more version prefixes than this in the keys, a cell may have been on any partition."""
_MAX_VECTOR_ID_BYTES = 64
_SPLIT_RESOLUTION = attrgetter("split_resolution")

_SEED, _MIX = np.uint32(0x9747B28C), np.uint32(0x5BD1E995)


def entity_hashes(ids: Sequence[str | None]) -> NDArray[np.uint32]:
    """Compute `entity_hash` (murmur2) for many ids at once. Long ids are hashed one by one."""
    encoded = [entity.encode("utf-8", "replace") if entity else id_bytes(entity) for entity in ids]
    lengths = np.fromiter(map(len, encoded), np.uint32, len(encoded))
    width = min(int(lengths.max(initial=0)), _MAX_VECTOR_ID_BYTES) // 4 + 1
    words = np.array(encoded, f"S{4 * width}").view("<u4").reshape(len(encoded), width)
    whole = np.minimum(lengths // 4, width - 1)

    state = _SEED ^ lengths
    for column in range(width - 1):
        word = words[:, column] * _MIX
        state = np.where(column < whole, state * _MIX ^ (word ^ word >> 24) * _MIX, state)
    tail = words[np.arange(len(encoded)), whole]
    state = np.where(lengths % 4 > 0, (state ^ tail) * _MIX, state)
    state = (state ^ state >> 13) * _MIX
    hashes: NDArray[np.uint32] = ((state ^ state >> 15) & 0x7FFFFFFF).astype(np.uint32)

    for index in np.flatnonzero(lengths > _MAX_VECTOR_ID_BYTES).tolist():
        hashes[index] = entity_hash(encoded[index])
    return hashes


Placement = tuple[bytes, int]
"""A key and its partition."""


class CellKeys(dict[int, Placement]):
    """Keys events by the H3 cell of their position. It caches the placement of each cell."""

    def __init__(self, resolution: int, partitions: tuple[int, ...]) -> None:
        self.resolution, self.partitions = resolution, partitions

    def __missing__(self, cell: int) -> Placement:
        if len(self) >= MAX_CACHED_KEYS:
            self.clear()
        key = b"%x" % cell
        self[cell] = placement = key, self.partitions[murmur2_partition(key, len(self.partitions))]
        return placement

    def placements(self, outcomes: Outcomes) -> list[Placement | None]:
        """Return each event's placement, or None if it is invalid or has no position."""
        resolution = self.resolution
        return [
            self[latlng_to_cell(lat, lon, resolution)] if value and lat == lat else None
            for value, lat, lon in zip(
                outcomes.values, outcomes.lats.tolist(), outcomes.lons.tolist(), strict=True
            )
        ]

    def apply(self, copies: ProducerColumns, outcomes: Outcomes) -> list[int]:
        """Change the key and partition of each valid event with a position. Return their indexes."""
        placements = self.placements(outcomes)
        keys, partitions = copies.keys, copies.partitions
        for index, placement in enumerate(placements):
            if placement:
                keys[index], partitions[index] = placement
        return list(compress(range(len(copies)), placements))


@dataclass(frozen=True, slots=True)
class CellRoute:
    choices: list[Placement]
    """One for each salt."""
    split_resolution: int | None
    only: Placement | None
    """The placement of every event, if there is no choice."""


class Routes(dict[bytes | None, CellRoute | None]):
    """One version of the salted set on one list of partitions. It caches the route of each key."""

    def __init__(self, salted: SaltedSet, partitions: tuple[int, ...]) -> None:
        self.salted, self.partitions = salted, partitions
        self.version = version_of(salted)
        self.entries = salted.by_cell()
        self.prefixes: set[str] = set()
        """The version prefixes that the keys of salted cells have had, up to one more than `MAX_PREFIXES`."""

    def __missing__(self, key: bytes | None) -> CellRoute | None:
        if key is None or len(key) > LONGEST_CELL_KEY:
            return None
        if len(self) >= MAX_CACHED_KEYS:
            self.clear()
        route = None
        if read := find_cell(key, self.entries):
            entry = self.entries[read.cell]
            resolution = int(entry.cell[1], 16) if entry.by == "child" else None
            choices = self.placements(entry, read.prefix)
            route = CellRoute(choices, resolution, choices[0] if len(choices) == 1 else None)
            if len(self.prefixes) <= MAX_PREFIXES:
                self.prefixes.add(read.prefix)
        self[key] = route
        return route

    def placements(self, entry: Entry, prefix: str) -> list[Placement]:
        # Salts reach their planned partitions only with the partitioner that the plan assumed.
        choose = PARTITIONERS.get(entry.partitioner or "", murmur2_partition)
        keys = [salt_key(entry.cell, salt, entry.separator, prefix) for salt in entry.salts]
        return [(key, self.partitions[choose(key, len(self.partitions))]) for key in keys]

    def of(self, copies: ProducerColumns, rows: slice) -> list[CellRoute | None]:
        """Return the route of each valid event in a salted cell, and None for the others."""
        if not self.entries:
            return [None] * (rows.stop - rows.start)
        events = zip(copies.keys[rows], copies.values[rows], strict=True)
        return [None if value is None else self[key] for key, value in events]


def apply_salts(copies: ProducerColumns, routes: list[CellRoute | None], outcomes: Outcomes) -> list[int]:
    """Change the key and partition of each event that has a route. Return their indexes."""
    salted = list(compress(range(len(routes)), routes))
    keys, partitions = copies.keys, copies.partitions
    split, by_entity = [], []
    for index, route in zip(salted, filter(None, routes), strict=True):
        if route.only is not None:
            keys[index], partitions[index] = route.only
        elif route.split_resolution is None:
            by_entity.append(index)
        else:
            split.append(index)
    for indexes, choose in ((by_entity, _entity_hashes), (split, _children)):
        own = list(filter(None, map(routes.__getitem__, indexes)))
        for index, route, number in zip(indexes, own, choose(indexes, own, outcomes), strict=True):
            keys[index], partitions[index] = route.choices[number % len(route.choices)]
    return salted


def _entity_hashes(indexes: list[int], _: list[CellRoute], outcomes: Outcomes) -> list[int]:
    entities = outcomes.entities
    return entity_hashes([entities[index] for index in indexes]).tolist() if indexes else []


def _children(indexes: list[int], routes: list[CellRoute], outcomes: Outcomes) -> list[int]:
    """Return each event's child cell index. An event without a position gets the centre child."""
    rows = np.array(indexes, np.intp)
    sizes = np.fromiter(map(_SPLIT_RESOLUTION, routes), np.int64, len(routes))
    located = ~np.isnan(outcomes.lats[rows])
    lats, lons = outcomes.lats[rows[located]].tolist(), outcomes.lons[rows[located]].tolist()
    fine = np.zeros(len(rows), np.int64)
    fine[located] = np.fromiter(map(latlng_to_cell, lats, lons, (sizes[located] + 1).tolist()), np.int64)
    children: list[int] = ((fine >> 3 * (14 - sizes)) & 7).tolist()  # `child_index`, for arrays
    return children


def add_source_headers(
    copies: ProducerColumns,
    polled: PolledColumns,
    indexes: list[int],
    spell_position: Callable[[int], int | str],
) -> None:
    """Add each event's input partition and position, such as `4@431`, and its input key if that changed.

    The indexes must be in order.
    """
    is_offset = isinstance(spell_position(0), int)  # An offset needs no call for each record.
    keys, headers = copies.keys, copies.headers
    for partition, rows, positions in polled.spans:
        template = b"%d@%%d" % partition if is_offset else b"%d@%%b" % partition
        first = rows.start
        for index in indexes[bisect_left(indexes, first) : bisect_left(indexes, rows.stop)]:
            position = positions[index - first]
            source = (
                SOURCE_POSITION,
                template % (position if is_offset else str(spell_position(position)).encode()),
            )
            key, own = polled.keys[index], headers[index]
            added: list[tuple[str, bytes | None]]
            added = [source] if key is None or key == keys[index] else [(ORIGINAL_KEY, key), source]
            headers[index] = [*own, *added] if own else added
