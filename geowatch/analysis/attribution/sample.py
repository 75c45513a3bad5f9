"""Holds sampled records, each weighted by the traffic that it represents."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from h3.api.basic_int import latlng_to_cell
from numpy.typing import NDArray

from geowatch.keys.partitioners import murmur2_partition
from geowatch.keys.salted import entity_hash

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]

LONGEST_KEY = 96
NO_ENTITY = -1
NO_CELL = 0

_PAYLOAD = np.dtype(
    [("entity", "i4"), ("lat", "f8"), ("lon", "f8"), ("cell", "i8"), ("size", "i4"), ("has_id", "?")]
)


class SampledRecord(NamedTuple):
    """The fields of one record that attribution uses."""

    key: bytes | None
    point: tuple[float, float] | None = None
    """Latitude, then longitude."""
    entity: str | None = None
    size: int = 1
    """The bytes of its key, value and headers, before compression."""
    has_id: bool = True
    """Whether the event has an id, which chooses the salt where there is no entity."""


@dataclass(frozen=True, slots=True)
class Fetch:
    """One run of consecutive records. Its records are not independent: they may be one producer's batch."""

    partition: int
    since: float
    """Seconds since 1970. No record of the run was written earlier."""
    stands_for: float
    """How many of the partition's records the run represents."""
    keys: tuple[bytes | None, ...]
    payloads: NDArray[np.void]


def fetch_of(
    partition: int, since: float, stands_for: float, run: Iterable[SampledRecord], resolution: int
) -> Fetch:
    """Pack each record into a few dozen bytes. `resolution` is for the H3 cell of each point."""
    keys: list[bytes | None] = []
    payloads = []
    distinct: dict[bytes | None, bytes | None] = {}
    for key, point, entity, size, has_id in run:
        short = _shortened(key)
        keys.append(distinct.setdefault(short, short))
        place = (*point, latlng_to_cell(*point, resolution)) if point else (np.nan, np.nan, NO_CELL)
        payloads.append((NO_ENTITY if entity is None else entity_hash(entity), *place, max(size, 1), has_id))
    return Fetch(partition, since, stands_for, tuple(keys), np.array(payloads, _PAYLOAD))


def _shortened(key: bytes | None) -> bytes | None:
    """Replace the end of a long key with its digest. The result is longer than any key that is kept whole."""
    if key is None or len(key) <= LONGEST_KEY:
        return key
    return b"%b...%b" % (key[:LONGEST_KEY], hashlib.blake2b(key, digest_size=6).hexdigest().encode())


@dataclass(frozen=True)
class Sample:
    """A window of one topic's traffic. The arrays from `key` on have a row for each record."""

    start: float
    seconds: float
    rates: Floats
    """By partition, from offsets: exact, and known also where nothing was sampled."""
    keys: list[bytes | None]
    key: Ints
    """An index into `keys`."""
    partition: Ints
    fetch: Ints
    since: Floats
    weight: Floats
    """Records a second. A sampled partition's weights add up to its rate."""
    payloads: NDArray[np.void]
    """The fields `entity` (its hash), `lat`, `lon`, `cell` (H3, as a number), `size` and `has_id`."""

    def __len__(self) -> int:
        return len(self.key)

    @property
    def partitions(self) -> int:
        return len(self.rates)

    @property
    def unsampled_share(self) -> float:
        """The part of the traffic that is on partitions which no fetch has reached."""
        total = float(self.rates.sum())
        return max(0.0, 1 - float(self.weight.sum()) / total) if total else 0.0

    def in_bytes(self) -> "Sample":
        """Return the same sample with its rates and weights in bytes a second.

        A partition that no fetch has reached is given the mean size of the topic's records.
        """
        weight = self.weight * self.payloads["size"]
        sampled = sums(self.partition, weight, self.partitions)
        mean_size = weight.sum() / self.weight.sum() if len(self) else 0
        return replace(self, weight=weight, rates=np.where(sampled > 0, sampled, self.rates * mean_size))

    def rehashed(self, partitions: int) -> "Sample":
        """Place the same records as murmur2 would on a topic of another size."""
        by_key = np.array(
            [-1 if key is None else murmur2_partition(key, partitions) for key in self.keys], int
        )
        partition = np.where(by_key[self.key] < 0, np.arange(len(self)) % partitions, by_key[self.key])
        unsampled = self.rates.sum() * self.unsampled_share / partitions
        return replace(self, partition=partition, rates=sums(partition, self.weight, partitions) + unsampled)


def sums(index: Ints, values: Floats, size: int = 0) -> Floats:
    """Add up the values that have the same index."""
    return np.bincount(index, values, size).astype(np.float64, copy=False)


def pool(fetches: Sequence[Fetch], rates: Floats, start: float, seconds: float) -> Sample:
    fetches = [fetch for fetch in fetches if fetch.keys and rates[fetch.partition] > 0]
    sizes = np.array([len(fetch.keys) for fetch in fetches], int)
    partition = np.array([fetch.partition for fetch in fetches], int)
    stands_for = np.array([fetch.stands_for for fetch in fetches], float)
    weight = rates[partition] * stands_for / sums(partition, stands_for)[partition] / sizes
    numbers: dict[bytes | None, int] = {}
    key = [numbers.setdefault(key, len(numbers)) for fetch in fetches for key in fetch.keys]
    return Sample(
        start=start,
        seconds=seconds,
        rates=rates,
        keys=list(numbers),
        key=np.array(key, int),
        partition=partition.repeat(sizes),
        fetch=np.arange(len(fetches)).repeat(sizes),
        since=np.array([fetch.since for fetch in fetches], float).repeat(sizes),
        weight=weight.repeat(sizes),
        # Joining bytes is many times quicker than concatenating thousands of structured arrays.
        payloads=np.frombuffer(b"".join([fetch.payloads.tobytes() for fetch in fetches]), _PAYLOAD),
    )
