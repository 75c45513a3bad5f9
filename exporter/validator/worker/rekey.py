"""Gives valid events the keys and partitions that the output topic's salted set asks for."""

import asyncio
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from h3.api.basic_int import latlng_to_cell
from numpy.typing import NDArray

from exporter.validator.messages import WorkerConfig
from exporter.validator.worker.output import OutputTopic
from geowatch.brokers import Headers, ProducerRecord
from geowatch.errors import Unavailable
from geowatch.keys.partitioners import PARTITIONERS, murmur2_partition
from geowatch.keys.salted import child_index, entity_hash, id_bytes, salt_key
from geowatch.keys.spelling import read_key
from geowatch.routing import Follower, Router, SaltedSet
from geowatch.spatial.grids import GRIDS
from geowatch.validation.outcomes import Outcomes

ORIGINAL_KEY = "original_key"
LOADING_SECONDS = 2
MAX_CACHED_KEYS = 100_000
LONGEST_CELL_KEY = 100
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


@dataclass(frozen=True, slots=True)
class _CellRoute:
    choices: list[tuple[bytes, int]]
    """The key and the partition for each salt."""
    header: Headers
    split_resolution: int | None


class Rekeyer(dict[bytes | None, _CellRoute | None]):
    """Applies one version of the salted set to one list of partitions. It caches the route of each key."""

    def __init__(self, salted: SaltedSet, partitions: tuple[int, ...]) -> None:
        self.salted, self.partitions = salted, partitions
        self._entries = salted.by_cell()

    def __missing__(self, key: bytes | None) -> _CellRoute | None:
        if key is None or len(key) > LONGEST_CELL_KEY:
            return None
        if len(self) >= MAX_CACHED_KEYS:
            self.clear()
        self[key] = route = self._route(key)
        return route

    def apply(self, copies: list[ProducerRecord], outcomes: Outcomes) -> list[int]:
        """Change the key and partition of each valid event in a salted cell. Return their indexes."""
        if not self._entries:
            return []
        moved, split, by_entity = [], [], []
        routes = [self[copy.key] if copy.value else None for copy in copies]
        for index, route in enumerate(routes):
            if route is None:
                continue
            if route.split_resolution is not None:
                split.append(index)
            elif len(route.choices) > 1:
                by_entity.append(index)
            else:
                moved.append(index)
        hashes = entity_hashes([outcomes.entities[index] for index in by_entity]).tolist()
        _redirect(copies, routes, moved, [0] * len(moved))
        _redirect(copies, routes, by_entity, hashes)
        _redirect(copies, routes, split, _children(routes, split, outcomes))
        return moved + split + by_entity

    def _route(self, key: bytes) -> _CellRoute | None:
        for grid in GRIDS:
            read = read_key(key, grid)
            if read is not None and (entry := self._entries.get(read.cell)):
                # Salts reach their planned partitions only with the partitioner that the plan assumed.
                choose = PARTITIONERS.get(entry.partitioner or "", murmur2_partition)
                keys = [salt_key(entry.cell, salt, entry.separator, read.prefix) for salt in entry.salts]
                choices = [(salted, self.partitions[choose(salted, len(self.partitions))]) for salted in keys]
                resolution = int(entry.cell[1], 16) if entry.by == "child" else None
                return _CellRoute(choices, [(ORIGINAL_KEY, key)], resolution)
        return None


def _children(routes: list[_CellRoute | None], indexes: list[int], outcomes: Outcomes) -> list[int]:
    """Return each event's child cell index. An event without a position gets the centre child."""
    sizes = [route.split_resolution or 0 for index in indexes if (route := routes[index])]
    return [
        child_index(latlng_to_cell(lat, lon, size + 1), size) if lat == lat else 0
        for size, lat, lon in zip(
            sizes, outcomes.lats[indexes].tolist(), outcomes.lons[indexes].tolist(), strict=True
        )
    ]


def _redirect(
    copies: list[ProducerRecord], routes: list[_CellRoute | None], indexes: list[int], numbers: Iterable[int]
) -> None:
    for index, number in zip(indexes, numbers, strict=True):
        copy, route = copies[index], routes[index]
        assert route is not None
        choices, header = route.choices, route.header
        copy.key, copy.partition = choices[number % len(choices)]
        copy.headers = [*copy.headers, *header] if copy.headers else header


class FollowingRekeyer:
    """Follows the salted set on the broker, and rekeys with its latest version."""

    def __init__(self, config: WorkerConfig) -> None:
        # The router only holds the set: cells come from the keys, whatever their grid and size.
        self._router = Router(0)
        self._follower = Follower.broker(
            self._router, config.settings.output_topic, config.broker, salted_topic=config.salted_topic
        )
        self._follower.start(wait=0)
        self._rekeyer = Rekeyer(self._router.salted, ())

    @property
    def version(self) -> int | None:
        return self._router.salted.version if self._follower.ready else None

    @property
    def problem(self) -> str | None:
        return self._follower.problem

    async def ready(self) -> None:
        """Wait for the salted set. Without it, a new worker would write unsalted keys and break order."""
        deadline = time.monotonic() + LOADING_SECONDS
        while not self._follower.ready:
            if time.monotonic() > deadline:
                raise Unavailable(f"The validator waits for the salted set. {self.problem or ''}".strip())
            await asyncio.sleep(0.02)

    def apply(self, copies: list[ProducerRecord], outcomes: Outcomes, output: OutputTopic) -> list[int]:
        salted = self._router.salted
        if salted is not self._rekeyer.salted or output.partitions != self._rekeyer.partitions:
            self._rekeyer = Rekeyer(salted, output.partitions)
        return self._rekeyer.apply(copies, outcomes)

    async def close(self) -> None:
        await asyncio.to_thread(self._follower.stop)
