"""Turns validated records into records for the output topic and the dead-letter topic."""

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import compress, count
from operator import attrgetter
from typing import TypeVar

import numpy as np

from exporter.validator.messages import LABELLED_PARTITIONS, LATENCY_BOUNDS, WorkerCounts
from geowatch.brokers import (
    Batch,
    Broker,
    NoSuchTopic,
    ProducerRecord,
    Record,
    Refused,
    TooLarge,
)
from geowatch.brokers.types import why_unread
from geowatch.config.rules import LIMIT
from geowatch.config.validator import ValidatorSettings
from geowatch.deadletters.writing import WORKER_DIED, SourcePosition, letter, pointer
from geowatch.keys.partitioners import murmur2_partition
from geowatch.validation.outcomes import Outcomes
from geowatch.validation.rules import Failure

REFUSED = "STR_OUTPUT_001"
"""The rule id for an event that passed every rule, but that the output topic refused."""
WORKER_RULES = (REFUSED, WORKER_DIED)
_BUCKETS = len(LATENCY_BOUNDS) + 1
_LONGEST_CACHED_KEY = 64
_cached_partition = lru_cache(maxsize=1 << 16)(murmur2_partition)
_KEY, _HEADERS, _TIMESTAMP = map(attrgetter, ("key", "headers", "timestamp_ms"))
Item = TypeVar("Item")
Locator = Callable[[int, Record], SourcePosition]


def as_failure(refusal: Refused) -> Failure:
    return Failure(LIMIT if isinstance(refusal, TooLarge) else REFUSED, str(refusal))


@dataclass(frozen=True)
class OutputTopic:
    topic: str
    partitions: tuple[int, ...]
    mirrors_input: bool
    """Whether it has the same partitions as the input. Each event then keeps its partition number."""

    def partition(self, source: int, key: bytes | None) -> int:
        """Choose a partition. Events without a key stay with the others of their source partition."""
        if self.mirrors_input:
            return source
        count = len(self.partitions)
        if key is None:
            return self.partitions[source % count]
        choose = _cached_partition if len(key) <= _LONGEST_CACHED_KEY else murmur2_partition
        return self.partitions[choose(key, count)]


async def find_output_topics(broker: Broker, settings: ValidatorSettings) -> tuple[OutputTopic, OutputTopic]:
    """Look up the output and dead-letter topics. Raise NoSuchTopic if one of them or the input is missing."""
    names = settings.input_topic, settings.output_topic, settings.dlq_topic
    topics = await broker.topics(names)
    if absent := [name for name in names if name not in topics]:
        raise NoSuchTopic(
            f"The validator waits for topic {' and '.join(absent)}: create it, or check the name."
        )
    source, output, dlq = (topics[name].partitions for name in names)
    return OutputTopic(names[1], output, output == source), OutputTopic(names[2], dlq, dlq == source)


class ValidatedBatch:
    """The records of one poll as a flat list, with the outcome of each."""

    def __init__(self, batches: list[Batch], outcomes: Outcomes, *, pass_tombstones: bool = False) -> None:
        self.batches, self.outcomes = batches, outcomes
        self.records: list[Record] = []
        self.partitions: list[int] = []
        for partition, records in batches:
            self.records += records
            self.partitions += [partition] * len(records)
        failures = outcomes.failures
        self.failures = dict(zip(compress(count(), failures), filter(None, failures), strict=True))
        self.refused: list[int] = []
        """The indexes of valid records that the output topic refused."""
        self.pointers: set[int] = set()
        """The indexes of failed records whose dead letters only point at the source record."""
        self.rekeyed: list[int] = []
        for index in [index for index in self.failures if self.records[index].value is None]:
            if why := why_unread(self.records[index]):
                self.failures[index] = Failure(LIMIT, why)
                self.pointers.add(index)
            elif pass_tombstones and self.records[index].key is not None:
                del self.failures[index]

    def __len__(self) -> int:
        return len(self.records)

    def copies(self, output: OutputTopic) -> list[ProducerRecord]:
        """Make an output record for every input record. `valid` selects those to write."""
        partitions = self.partitions
        if not output.mirrors_input:
            partitions = list(map(output.partition, partitions, [record.key for record in self.records]))
        keys, times = map(_KEY, self.records), map(_TIMESTAMP, self.records)
        headers = self.outcomes.headers or map(_HEADERS, self.records)
        return list(map(ProducerRecord, keys, self.outcomes.values, headers, times, partitions))

    def valid(self, items: Iterable[Item]) -> list[Item]:
        """Select the items of the valid records, from one item for each record."""
        is_valid = bytearray(b"\1") * len(self)
        for index in self.failures:
            is_valid[index] = 0
        return list(compress(items, is_valid))

    def refuse(self, refusals: Mapping[int, Refused]) -> None:
        """Fail the records that the output topic refused. `refusals` counts only the valid records."""
        indexes = self.valid(range(len(self)))
        for position, refusal in refusals.items():
            self.failures[indexes[position]] = as_failure(refusal)
            self.refused.append(indexes[position])

    def letter(self, index: int, dlq: OutputTopic, locate: Locator) -> ProducerRecord:
        record, partition = self.records[index], self.partitions[index]
        make = pointer if index in self.pointers else letter
        made = make(record, locate(partition, record), *self.failures[index])
        made.partition = dlq.partition(partition, made.key)
        return made

    def count_outcomes(self) -> WorkerCounts:
        """Count the outcomes. Call it right after the commit, because it measures latency up to now."""
        counts = WorkerCounts(valid=len(self) - len(self.failures), pointers=len(self.pointers))
        counts.rekeyed = len(self.rekeyed) - len(self.failures.keys() & self.rekeyed)
        for index, failure in self.failures.items():
            counts.reject(failure.rule, self.partitions[index])
            counts.swapped += failure.axes_look_swapped
        for index in self.refused:
            counts.count_error(self.partitions[index], "refused")
        counts.warnings.update(warning.rule for found in self.outcomes.warnings.values() for warning in found)
        self._count_latencies(counts)
        return counts

    def _count_latencies(self, counts: WorkerCounts) -> None:
        times = np.fromiter([record.timestamp_ms for record in self.records], np.float64, len(self))
        numbers, lengths = zip(*((number, len(records)) for number, records in self.batches), strict=True)
        known = ~np.isnan(times)
        labels = np.repeat(np.minimum(numbers, LABELLED_PARTITIONS), lengths)[known]
        latencies = np.maximum(0, time.time() - times[known] / 1000)
        cells = np.bincount(labels * _BUCKETS + np.searchsorted(LATENCY_BOUNDS, latencies))
        sums = np.bincount(labels, latencies)
        for cell in np.flatnonzero(cells).tolist():
            label, bucket = divmod(cell, _BUCKETS)
            counts.partition_latencies[label, bucket] = int(cells[cell])
            counts.latencies[bucket] += int(cells[cell])
            counts.partition_latency_micros[label] = int(sums[label] * 1e6)
        counts.latency_sum = float(sums.sum())
