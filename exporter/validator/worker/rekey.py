"""Gives valid events their keys and partitions: the cell of their position, and the salted set's routes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np
from h3.api.basic_int import latlng_to_cell
from numpy.typing import NDArray

from exporter.validator.handover.versions import LONGEST_CELL_KEY, find_cell, version_of
from exporter.validator.worker.output import ValidatedBatch
from geowatch.brokers import ProducerRecord
from geowatch.keys.partitioners import PARTITIONERS, murmur2_partition
from geowatch.keys.salted import Entry, child_index, entity_hash, id_bytes, salt_key
from geowatch.routing import SaltedSet
from geowatch.validation.outcomes import Outcomes

ORIGINAL_KEY = "original_key"
SOURCE_POSITION = "source_position"
MAX_CACHED_KEYS = 100_000
MAX_PREFIXES = 8
"""With more version prefixes than this in the keys, a cell may have been on any partition."""
_MAX_VECTOR_ID_BYTES = 64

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

    def apply(self, copies: list[ProducerRecord], outcomes: Outcomes) -> list[int]:
        """Change the key and partition of each valid event with a position. Return their indexes."""
        placements = self.placements(outcomes)
        for copy, placement in zip(copies, placements, strict=True):
            if placement:
                copy.key, copy.partition = placement
        return list(compress(range(len(copies)), placements))


@dataclass(frozen=True, slots=True)
class CellRoute:
    choices: list[Placement]
    """One for each salt."""
    split_resolution: int | None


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
            route = CellRoute(self.placements(entry, read.prefix), resolution)
            if len(self.prefixes) <= MAX_PREFIXES:
                self.prefixes.add(read.prefix)
        self[key] = route
        return route

    def placements(self, entry: Entry, prefix: str) -> list[Placement]:
        # Salts reach their planned partitions only with the partitioner that the plan assumed.
        choose = PARTITIONERS.get(entry.partitioner or "", murmur2_partition)
        keys = [salt_key(entry.cell, salt, entry.separator, prefix) for salt in entry.salts]
        return [(key, self.partitions[choose(key, len(self.partitions))]) for key in keys]

    def of(self, copies: list[ProducerRecord]) -> list[CellRoute | None]:
        """Return the route of each valid event in a salted cell, and None for the others."""
        if not self.entries:
            return [None] * len(copies)
        return [self[copy.key] if copy.value else None for copy in copies]


def apply_salts(
    copies: list[ProducerRecord], routes: list[CellRoute | None], outcomes: Outcomes
) -> list[int]:
    """Change the key and partition of each event that has a route. Return their indexes."""
    salted = list(compress(range(len(routes)), routes))
    split, by_entity = [], []
    for index, route in zip(salted, filter(None, routes), strict=True):
        if route.split_resolution is not None:
            split.append(index)
        elif len(route.choices) > 1:
            by_entity.append(index)
        else:
            copy = copies[index]
            copy.key, copy.partition = route.choices[0]
    if by_entity:
        entities = outcomes.entities
        _redirect(copies, routes, by_entity, entity_hashes([entities[index] for index in by_entity]).tolist())
    if split:
        _redirect(copies, routes, split, _children(routes, split, outcomes))
    return salted


def _children(routes: list[CellRoute | None], indexes: list[int], outcomes: Outcomes) -> list[int]:
    """Return each event's child cell index. An event without a position gets the centre child."""
    sizes = [route.split_resolution or 0 for index in indexes if (route := routes[index])]
    return [
        child_index(latlng_to_cell(lat, lon, size + 1), size) if lat == lat else 0
        for size, lat, lon in zip(
            sizes, outcomes.lats[indexes].tolist(), outcomes.lons[indexes].tolist(), strict=True
        )
    ]


def _redirect(
    copies: list[ProducerRecord], routes: list[CellRoute | None], indexes: list[int], numbers: Iterable[int]
) -> None:
    for index, number in zip(indexes, numbers, strict=True):
        copy, route = copies[index], routes[index]
        assert route is not None
        choices = route.choices
        copy.key, copy.partition = choices[number % len(choices)]


def add_source_headers(
    copies: list[ProducerRecord],
    batch: ValidatedBatch,
    indexes: Iterable[int],
    spell_position: Callable[[int], int | str],
) -> None:
    """Add each event's input partition and position, such as `4@431`, and its input key if that changed."""
    records, partitions = batch.records, batch.partitions
    for index in indexes:
        copy, record = copies[index], records[index]
        source = SOURCE_POSITION, f"{partitions[index]}@{spell_position(record.position)}".encode()
        if (key := record.key) is None or key == copy.key:
            copy.headers = [*copy.headers, source]
        else:
            copy.headers = [*copy.headers, (ORIGINAL_KEY, key), source]
