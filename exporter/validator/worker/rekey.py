"""Applying the output topic's salted set to the events that go on."""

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

_LONGEST = 64
_SEED, _MIX = np.uint32(0x9747B28C), np.uint32(0x5BD1E995)


def entity_hashes(ids: Sequence[str | None]) -> NDArray[np.uint32]:
    encoded = [each.encode("utf-8", "replace") if each else id_bytes(each) for each in ids]
    lengths = np.fromiter(map(len, encoded), np.uint32, len(encoded))
    width = min(int(lengths.max(initial=0)), _LONGEST) // 4 + 1
    words = np.array(encoded, f"S{4 * width}").view("<u4").reshape(len(encoded), width)
    whole = np.minimum(lengths // 4, width - 1)

    state = _SEED ^ lengths
    for column in range(width - 1):
        word = words[:, column] * _MIX
        state = np.where(column < whole, state * _MIX ^ (word ^ word >> 24) * _MIX, state)
    spare = words[np.arange(len(encoded)), whole]
    state = np.where(lengths % 4 > 0, (state ^ spare) * _MIX, state)
    state = (state ^ state >> 13) * _MIX
    hashes: NDArray[np.uint32] = ((state ^ state >> 15) & 0x7FFFFFFF).astype(np.uint32)

    for index in np.flatnonzero(lengths > _LONGEST).tolist():
        hashes[index] = entity_hash(encoded[index])
    return hashes


ORIGINAL_KEY = "original_key"
LOADING_SECONDS = 2
MAX_CACHED_KEYS = 100_000
LONGEST_CELL_KEY = 100


@dataclass(frozen=True, slots=True)
class _Route:
    choices: list[tuple[bytes, int]]
    """For each salt the key, and its partition."""
    header: Headers
    split_resolution: int | None


class Rekeyer(dict[bytes | None, _Route | None]):
    """One version of the set, for one list of partitions. It remembers the route of each key met."""

    def __init__(self, salted: SaltedSet, partitions: tuple[int, ...]) -> None:
        self.salted, self.partitions = salted, partitions
        self._entries = salted.by_cell()

    def __missing__(self, key: bytes | None) -> _Route | None:
        if key is None or len(key) > LONGEST_CELL_KEY:
            return None
        if len(self) >= MAX_CACHED_KEYS:
            self.clear()
        self[key] = route = self._route(key)
        return route

    def apply(self, copies: list[ProducerRecord], outcomes: Outcomes) -> list[int]:
        """Change the keys and partitions of the fit events in listed cells, and say which those are."""
        if not self._entries:
            return []
        moved, split, spread = [], [], []
        routes = [self[copy.key] if copy.value else None for copy in copies]
        for index, route in enumerate(routes):
            if route is None:
                continue
            if route.split_resolution is not None:
                split.append(index)
            elif len(route.choices) > 1:
                spread.append(index)
            else:
                moved.append(index)
        hashes = entity_hashes([outcomes.entities[index] for index in spread]).tolist()
        _redirect(copies, routes, moved, [0] * len(moved))
        _redirect(copies, routes, spread, hashes)
        _redirect(copies, routes, split, _children(routes, split, outcomes))
        return moved + split + spread

    def _route(self, key: bytes) -> _Route | None:
        for grid in GRIDS:
            read = read_key(key, grid)
            if read is not None and (entry := self._entries.get(read.cell)):
                # Salts land where they were planned to only under the partitioner they were placed for.
                choose = PARTITIONERS.get(entry.partitioner or "", murmur2_partition)
                keys = [salt_key(entry.cell, salt, entry.separator, read.prefix) for salt in entry.salts]
                choices = [(each, self.partitions[choose(each, len(self.partitions))]) for each in keys]
                resolution = int(entry.cell[1], 16) if entry.by == "child" else None
                return _Route(choices, [(ORIGINAL_KEY, key)], resolution)
        return None


def _children(routes: list[_Route | None], indexes: list[int], outcomes: Outcomes) -> list[int]:
    """An event without a position counts as being at the centre."""
    sizes = [route.split_resolution or 0 for index in indexes if (route := routes[index])]
    return [
        child_index(latlng_to_cell(lat, lon, size + 1), size) if lat == lat else 0
        for size, lat, lon in zip(
            sizes, outcomes.lats[indexes].tolist(), outcomes.lons[indexes].tolist(), strict=True
        )
    ]


def _redirect(
    copies: list[ProducerRecord], routes: list[_Route | None], indexes: list[int], numbers: Iterable[int]
) -> None:
    for index, number in zip(indexes, numbers, strict=True):
        copy, route = copies[index], routes[index]
        assert route is not None
        choices, header = route.choices, route.header
        copy.key, copy.partition = choices[number % len(choices)]
        copy.headers = [*copy.headers, *header] if copy.headers else header


class Rekeying:
    """Follows the set for a worker."""

    def __init__(self, orders: WorkerConfig) -> None:
        # The router only holds the set: cells come from the keys, whatever their grid and size.
        self._router = Router(0)
        self._follower = Follower.broker(
            self._router, orders.settings.output_topic, orders.broker, salted_topic=orders.salted_topic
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
        """Bare keys from a worker that has just started would undo the order of the salted cells."""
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
