"""What one take of records turns into."""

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
"""The event passed every rule, but the output topic will not take it."""


def as_failure(refusal: Refused) -> Failure:
    return Failure(LIMIT if isinstance(refusal, TooLarge) else REFUSED, str(refusal))


async def write_what_fits(
    consumer: GroupConsumer, topic: str, records: Mapping[int, ProducerRecord]
) -> dict[int, Refused]:
    """Write all that the topic takes, in order within each partition; return why not for the rest."""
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

    shares: dict[int | None, list[int]] = defaultdict(list)
    for index, record in records.items():
        shares[record.partition].append(index)
    for share in shares.values():
        await write(share)
        await asyncio.sleep(0)  # A refusal may come without any I/O, and heartbeats need their turn.
    return refused


USUAL_RECORD_BYTES = 1_000_000
"""What a topic is taken to accept when it does not tell."""
_FRAMING_BYTES = 128
_HEADER_FRAMING_BYTES = 10
_LONGEST_CACHED_KEY = 64

_remembered_partition = lru_cache(maxsize=1 << 16)(murmur2_partition)


@dataclass(frozen=True)
class OutputTopic:
    topic: str
    partitions: tuple[int, ...]
    mirrors_input: bool
    """It has the input's partitions, so an event keeps its number."""
    room: int = USUAL_RECORD_BYTES

    @classmethod
    def of(cls, topic: Topic, source: Topic, limits: TopicLimits | None) -> Self:
        room = (limits and limits.max_record_bytes) or USUAL_RECORD_BYTES
        return cls(topic.name, topic.partitions, topic.partitions == source.partitions, room)

    def partition(self, source: int, key: bytes | None) -> int:
        """Events without a key stay together with the rest of their source partition."""
        if self.mirrors_input:
            return source
        count = len(self.partitions)
        if key is None:
            return self.partitions[source % count]
        choose = _remembered_partition if len(key) <= _LONGEST_CACHED_KEY else murmur2_partition
        return self.partitions[choose(key, count)]

    def surely_takes(self, records: list[ProducerRecord]) -> bool:
        """A larger record may still fit once compressed; only the broker can say."""
        largest = max([len(each.value or b"") + len(each.key or b"") for each in records], default=0)
        # Rekeyed events share their lists of headers, so few are left to measure.
        headers = {id(each.headers): each.headers for each in records if each.headers}
        return largest + max(map(_header_bytes, headers.values()), default=0) + _FRAMING_BYTES <= self.room


def _header_bytes(headers: Headers) -> int:
    return sum([len(name) + len(value or b"") + _HEADER_FRAMING_BYTES for name, value in headers])


async def find_output_topics(broker: Broker, settings: ValidatorSettings) -> tuple[OutputTopic, OutputTopic]:
    """The output and the dead-letter topic. Nothing is read until both exist."""
    names = settings.input_topic, settings.output_topic, settings.dlq_topic
    topics = await broker.topics(names)
    if absent := [name for name in names if name not in topics]:
        raise NoSuchTopic(
            f"The validator waits for topic {' and '.join(absent)}: create it, or check the name."
        )
    limits = await broker.limits(names[1:])
    source, output, dlq = (topics[name] for name in names)
    return OutputTopic.of(output, source, limits.get(output.name)), OutputTopic.of(
        dlq, source, limits.get(dlq.name)
    )


Locator = Callable[[int, Record], SourcePosition]


class ValidatedBatch:
    """The records of some batches in one row, with what the rules made of each."""

    def __init__(self, batches: list[Batch], outcomes: Outcomes) -> None:
        self.records: list[Record] = []
        self.partitions: list[int] = []
        for partition, records in batches:
            self.records += records
            self.partitions += [partition] * len(records)
        self.outcomes = outcomes
        self.failures = {index: failure for index, failure in enumerate(self.outcomes.failures) if failure}
        self.pointers: set[int] = set()
        """Those of the failed records whose letters cannot carry them."""
        self.rekeyed: list[int] = []
        for index in self.failures:
            if why := why_unread(self.records[index]):
                self.failures[index] = Failure(LIMIT, why)
                self.pointers.add(index)

    def __len__(self) -> int:
        return len(self.records)

    def copies(self, output: OutputTopic) -> list[ProducerRecord]:
        """One for every record, as it would go on; `fit` picks those that do."""
        partitions = self.partitions
        if not output.mirrors_input:
            partitions = list(map(output.partition, partitions, [record.key for record in self.records]))
        return [
            ProducerRecord(record.key, value, record.headers, record.timestamp_ms, partition)
            for record, value, partition in zip(self.records, self.outcomes.values, partitions, strict=True)
        ]

    def fit(self, copies: list[ProducerRecord]) -> list[ProducerRecord]:
        return list(compress(copies, self.outcomes.values))

    def letter(self, index: int, dlq: OutputTopic, locate: Locator) -> ProducerRecord:
        record, partition = self.records[index], self.partitions[index]
        make = pointer if index in self.pointers else letter
        made = make(record, locate(partition, record), *self.failures[index])
        made.partition = dlq.partition(partition, made.key)
        return made

    def tally(self) -> WorkerCounts:
        """For when the outcomes have just been acknowledged."""
        tally = WorkerCounts(valid=len(self) - len(self.failures), pointers=len(self.pointers))
        tally.rekeyed = len(self.rekeyed) - len(self.failures.keys() & self.rekeyed)
        for index, failure in self.failures.items():
            tally.reject(failure.rule, self.partitions[index])
        tally.warnings.update(each.rule for warnings in self.outcomes.warnings.values() for each in warnings)
        stamps = np.array([stamp for record in self.records if (stamp := record.timestamp_ms) is not None])
        waits = np.maximum(0, time.time() - stamps / 1000)
        tally.latencies.update(dict(enumerate(np.bincount(np.searchsorted(LATENCY_BOUNDS, waits)).tolist())))
        tally.latency_sum = float(waits.sum())
        return tally
