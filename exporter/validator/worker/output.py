"""Turns validated records into records for the output topic and the dead-letter topic."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import compress
from typing import Self

import numpy as np

from exporter.validator.messages import LATENCY_BOUNDS, WorkerCounts
from geowatch.brokers import (
    Batch,
    Broker,
    GroupConsumer,
    Headers,
    NoSuchTopic,
    ProducerRecord,
    Record,
    Refused,
    TooLarge,
    Topic,
    TopicLimits,
)
from geowatch.brokers.types import why_unread
from geowatch.config.rules import LIMIT
from geowatch.config.validator import ValidatorSettings
from geowatch.deadletters.writing import SourcePosition, letter, pointer
from geowatch.keys.partitioners import murmur2_partition
from geowatch.validation.outcomes import Outcomes
from geowatch.validation.rules import Failure

REFUSED = "STR_OUTPUT_001"
"""The rule id for an event that passed every rule, but that the output topic refused."""
DEFAULT_RECORD_BYTES = 1_000_000
"""The assumed size limit of a topic that does not report one."""
_FRAMING_BYTES = 128
_HEADER_FRAMING_BYTES = 10
_LONGEST_CACHED_KEY = 64
_cached_partition = lru_cache(maxsize=1 << 16)(murmur2_partition)
Locator = Callable[[int, Record], SourcePosition]


def as_failure(refusal: Refused) -> Failure:
    return Failure(LIMIT if isinstance(refusal, TooLarge) else REFUSED, str(refusal))


async def produce_accepted(
    consumer: GroupConsumer, topic: str, records: Mapping[int, ProducerRecord]
) -> dict[int, Refused]:
    """Write the records in partition order, bisecting refused writes. Return the refusals by record index."""
    refused: dict[int, Refused] = {}

    async def write(indexes: list[int]) -> None:
        try:
            await consumer.produce(topic, [records[index] for index in indexes])
        except Refused as refusal:
            if len(indexes) == 1:
                refused[indexes[0]] = refusal
            else:
                await write(indexes[: len(indexes) // 2])
                await write(indexes[len(indexes) // 2 :])

    by_partition: dict[int | None, list[int]] = defaultdict(list)
    for index, record in records.items():
        by_partition[record.partition].append(index)
    for indexes in by_partition.values():
        await write(indexes)
        await asyncio.sleep(0)  # A refusal may need no I/O, so let the heartbeat task run.
    return refused


@dataclass(frozen=True)
class OutputTopic:
    topic: str
    partitions: tuple[int, ...]
    mirrors_input: bool
    """Whether it has the same partitions as the input. Each event then keeps its partition number."""
    max_bytes: int = DEFAULT_RECORD_BYTES

    @classmethod
    def of(cls, topic: Topic, source: Topic, limits: TopicLimits | None) -> Self:
        max_bytes = (limits and limits.max_record_bytes) or DEFAULT_RECORD_BYTES
        return cls(topic.name, topic.partitions, topic.partitions == source.partitions, max_bytes)

    def partition(self, source: int, key: bytes | None) -> int:
        """Choose a partition. Events without a key stay with the others of their source partition."""
        if self.mirrors_input:
            return source
        count = len(self.partitions)
        if key is None:
            return self.partitions[source % count]
        choose = _cached_partition if len(key) <= _LONGEST_CACHED_KEY else murmur2_partition
        return self.partitions[choose(key, count)]

    def is_within_limit(self, records: list[ProducerRecord]) -> bool:
        """Whether all records fit uncompressed. If not, the broker may still accept them compressed."""
        largest = max([len(record.value or b"") + len(record.key or b"") for record in records], default=0)
        # Rekeyed events share their lists of headers, so few are left to measure.
        headers = {id(record.headers): record.headers for record in records if record.headers}
        return (
            largest + max(map(_header_bytes, headers.values()), default=0) + _FRAMING_BYTES <= self.max_bytes
        )


def _header_bytes(headers: Headers) -> int:
    return sum([len(name) + len(value or b"") + _HEADER_FRAMING_BYTES for name, value in headers])


async def find_output_topics(broker: Broker, settings: ValidatorSettings) -> tuple[OutputTopic, OutputTopic]:
    """Look up the output and dead-letter topics. Raise NoSuchTopic if one of them or the input is missing."""
    names = settings.input_topic, settings.output_topic, settings.dlq_topic
    topics = await broker.topics(names)
    if absent := [name for name in names if name not in topics]:
        raise NoSuchTopic(
            f"The validator waits for topic {' and '.join(absent)}: create it, or check the name."
        )
    limits = await broker.limits(names[1:])
    source = topics[settings.input_topic]
    output, dlq = (OutputTopic.of(topics[name], source, limits.get(name)) for name in names[1:])
    return output, dlq


class ValidatedBatch:
    """The records of one poll as a flat list, with the outcome of each."""

    def __init__(self, batches: list[Batch], outcomes: Outcomes) -> None:
        self.records: list[Record] = []
        self.partitions: list[int] = []
        for partition, records in batches:
            self.records += records
            self.partitions += [partition] * len(records)
        self.outcomes = outcomes
        self.failures = {index: failure for index, failure in enumerate(self.outcomes.failures) if failure}
        self.pointers: set[int] = set()
        """The indexes of failed records whose dead letters only point at the source record."""
        self.rekeyed: list[int] = []
        for index in self.failures:
            if why := why_unread(self.records[index]):
                self.failures[index] = Failure(LIMIT, why)
                self.pointers.add(index)

    def __len__(self) -> int:
        return len(self.records)

    def copies(self, output: OutputTopic) -> list[ProducerRecord]:
        """Make an output record for every input record. `valid` selects those to write."""
        partitions = self.partitions
        if not output.mirrors_input:
            partitions = list(map(output.partition, partitions, [record.key for record in self.records]))
        return [
            ProducerRecord(record.key, value, record.headers, record.timestamp_ms, partition)
            for record, value, partition in zip(self.records, self.outcomes.values, partitions, strict=True)
        ]

    def valid(self, copies: list[ProducerRecord]) -> list[ProducerRecord]:
        return list(compress(copies, self.outcomes.values))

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
        counts.warnings.update(warning.rule for found in self.outcomes.warnings.values() for warning in found)
        times = np.array([ms for record in self.records if (ms := record.timestamp_ms) is not None])
        latencies = np.maximum(0, time.time() - times / 1000)
        counts.latencies.update(
            dict(enumerate(np.bincount(np.searchsorted(LATENCY_BOUNDS, latencies)).tolist()))
        )
        counts.latency_sum = float(latencies.sum())
        return counts
