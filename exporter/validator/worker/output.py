"""Turns validated records into records for the output topic and the dead-letter topic."""

import time
from array import array
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import compress, count
from typing import cast

import numpy as np

from exporter.validator.messages import LABELLED_PARTITIONS, LATENCY_BOUNDS, WorkerCounts
from geowatch.brokers import (
    Broker,
    NoSuchTopic,
    ProducerRecord,
    Record,
    Refused,
    TooLarge,
)
from geowatch.brokers.columns import NO_TIMESTAMP, HeaderList, PolledColumns, ProducerColumns
from geowatch.brokers.types import why_unread
from geowatch.config.rules import LIMIT
from geowatch.config.validator import ValidatorSettings
from geowatch.deadletters.writing import WORKER_DIED, SourcePosition, letter, pointer
from geowatch.keys.partitioners import cached_murmur2_partition
from geowatch.validation.outcomes import Outcomes
from geowatch.validation.rules import Failure

REFUSED = "STR_OUTPUT_001"
"""The rule id for an event that passed every rule, but that the output topic refused."""
WORKER_RULES = (REFUSED, WORKER_DIED)
_BUCKETS = len(LATENCY_BOUNDS) + 1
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
        return self.partitions[cached_murmur2_partition(key, count)]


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
    """The records of one poll, with the outcome of each row."""

    def __init__(self, polled: PolledColumns, outcomes: Outcomes, *, pass_tombstones: bool = False) -> None:
        self.polled, self.outcomes = polled, outcomes
        failures = outcomes.failures
        self.partitions = array("q")
        for partition, _, positions in polled.spans:
            self.partitions += array("q", [partition]) * len(positions)
        self.failures = dict(zip(compress(count(), failures), filter(None, failures), strict=True))
        self.refused: list[int] = []
        """The rows of valid records that the output topic refused."""
        self.pointers: set[int] = set()
        """The rows of failed records whose dead letters only point at the source record."""
        self.rekeyed: list[int] = []
        for row in [row for row in self.failures if polled.values[row] is None]:
            if why := why_unread(polled.record(row)[1]):
                self.failures[row] = Failure(LIMIT, why)
                self.pointers.add(row)
            elif pass_tombstones and polled.keys[row] is not None:
                del self.failures[row]

    def __len__(self) -> int:
        return len(self.polled)

    def copies(self, output: OutputTopic) -> ProducerColumns:
        """Make the output of the valid records. It shares columns with the poll, so they must not change."""
        polled, partitions = self.polled, self.partitions
        if not output.mirrors_input:
            partitions = array("q", list(map(output.partition, partitions, polled.keys)))
        headers = cast("list[HeaderList]", self.outcomes.headers or polled.headers)
        values, skipped = self.outcomes.values, set(self.failures)
        return ProducerColumns(polled.keys, values, headers, polled.timestamps, partitions, skipped)

    def refuse(self, refusals: Mapping[int, Refused]) -> None:
        """Fail the rows that the output topic refused."""
        self.failures |= {row: as_failure(refusal) for row, refusal in refusals.items()}
        self.refused += refusals

    def letter(self, row: int, dlq: OutputTopic, locate: Locator) -> ProducerRecord:
        partition, record = self.polled.record(row)
        make = pointer if row in self.pointers else letter
        made = make(record, locate(partition, record), *self.failures[row])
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
        times = np.array(self.polled.timestamps, np.float64)
        known = times != NO_TIMESTAMP
        labels = np.minimum(self.partitions, LABELLED_PARTITIONS)[known]
        latencies = np.maximum(0, time.time() - times[known] / 1000)
        cells = np.bincount(labels * _BUCKETS + np.searchsorted(LATENCY_BOUNDS, latencies))
        sums = np.bincount(labels, latencies)
        for cell in np.flatnonzero(cells).tolist():
            label, bucket = divmod(cell, _BUCKETS)
            counts.partition_latencies[label, bucket] = int(cells[cell])
            counts.latencies[bucket] += int(cells[cell])
            counts.partition_latency_micros[label] = int(sums[label] * 1e6)
        counts.latency_sum = float(sums.sum())
