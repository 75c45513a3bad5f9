"""Defines the group consumer, which reads one topic and writes its results to others."""

import asyncio
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from geowatch.brokers.deprecated import CONSUMER_METHODS, RenamedMethods
from geowatch.brokers.errors import Refused, Unsupported
from geowatch.brokers.types import ProducerRecord, Record

ResetReason = Literal["expired", "truncated", "past_end", "recreated"]
"""Why reading could not go on where it had stopped."""


class Batch(NamedTuple):
    """The records that one poll returned for one partition, oldest first."""

    partition: int
    records: list[Record]


@dataclass(frozen=True, slots=True)
class ConsumerOptions:
    """How a group consumer reads and commits. A broker ignores the options that it does not need."""

    start: Literal["earliest", "latest"] = "earliest"
    """Where a group without any commit begins."""
    exactly_once: bool = False
    """Write the output and the commit in one transaction."""
    rebalance: Literal["eager", "cooperative", "consumer"] = "eager"
    bounded_reads: bool = False
    """Read the backlog that exists now with a strict limit on memory, although that is slower."""


@dataclass(slots=True)
class ConsumerEvents:
    """What happened to a consumer, apart from records and errors."""

    lost: Counter[int] = field(default_factory=Counter)
    """The number of records that were deleted before they were read, by partition."""
    resets: Counter[ResetReason] = field(default_factory=Counter)
    throttled_seconds: float = 0
    """How long the broker has delayed this client for a quota."""


class GroupConsumer(RenamedMethods, ABC):
    """Reads one topic as a member of a consumer group, and writes its results to other topics.

    Call `poll`, then either `produce_and_commit` or `rewind`. A partition has one owner at a time, so the
    records of each key stay in order across members.
    """

    _renamed = CONSUMER_METHODS

    options = ConsumerOptions()
    """Set this before the first `poll`."""

    @abstractmethod
    async def poll(self, wait: float) -> list[Batch]:
        """Return the next records, limited in count and bytes, or [] after `wait` seconds without any."""

    @abstractmethod
    async def heartbeat(self) -> None:
        """Tell the group that this member is alive. Call it about once a second during long work."""

    @abstractmethod
    async def produce(self, topic: str, records: Sequence[ProducerRecord]) -> None:
        """Send some output records before `produce_and_commit`, to learn whether the topic accepts them.

        After `Refused`, the polled records can still be committed. A broker that writes and commits in one
        step only checks the records here, and writes them in `produce_and_commit`.
        """

    @abstractmethod
    async def produce_and_commit(self, outcomes: Mapping[str, Sequence[ProducerRecord]]) -> None:
        """Write the output records of each topic, then commit the polled records.

        The commit happens only when all writes are acknowledged. After an error nothing is committed, and the
        consumer is as after `rewind`.
        """

    @abstractmethod
    async def rewind(self) -> None:
        """Drop the polled records, so that the next `poll` starts again at the last commit.

        This also ends every pause, and drops commit metadata that is not yet committed.
        """

    @abstractmethod
    async def close(self) -> None:
        """Leave the group. This returns quickly, even if the broker is down."""

    async def produce_accepted(self, topic: str, records: Sequence[ProducerRecord]) -> dict[int, Refused]:
        """Do `produce` for the records that the topic accepts. Return the others' errors, by index."""
        refused: dict[int, Refused] = {}

        async def bisect(indexes: list[int]) -> None:
            try:
                await self.produce(topic, [records[index] for index in indexes])
            except Refused as refusal:
                if len(indexes) == 1:
                    refused[indexes[0]] = refusal
                else:
                    await bisect(indexes[: len(indexes) // 2])
                    await bisect(indexes[len(indexes) // 2 :])

        by_partition: dict[int | None, list[int]] = defaultdict(list)
        for index, record in enumerate(records):
            by_partition[record.partition].append(index)
        for indexes in by_partition.values():
            await bisect(indexes)
            await asyncio.sleep(0)  # A refusal may need no I/O, so let other tasks run.
        return refused

    def take_events(self) -> ConsumerEvents:
        """Return what has happened since the last call."""
        return ConsumerEvents()

    @property
    def notice(self) -> str | None:
        """A sentence about something that slows this consumer now, such as a quota."""
        return None

    def assignment(self) -> frozenset[int]:
        """Return the partitions that this member owns and can read. They change only during `poll`."""
        raise self._cannot_pause()

    def paused(self) -> frozenset[int]:
        """Return the paused partitions. A pause ends when the group assigns the partition again."""
        raise self._cannot_pause()

    async def pause(self, partition: int, position: int) -> None:
        """Give back a partition's polled records from `position` on, and poll it no more until `resume`.

        Call it between `poll` and `produce_and_commit`, with the position of a polled record. The commit then
        covers only the records before that one.
        """
        raise self._cannot_pause()

    async def resume(self, partition: int) -> None:
        """Poll a paused partition again, from the first record that was given back."""
        raise self._cannot_pause()

    def commit_metadata(self, partition: int) -> str:
        """Return the text in an assigned partition's last commit, by any member. It is "" without one."""
        raise self._cannot_pause()

    def set_commit_metadata(self, partition: int, metadata: str) -> None:
        """Store a short text with an assigned partition's next commit. Later commits keep it.

        The next `produce_and_commit` commits the partition, even if it is paused or has no new records.
        """
        raise self._cannot_pause()

    def _cannot_pause(self) -> Unsupported:
        return Unsupported(f"{type(self).__name__} cannot pause a partition or store commit metadata.")
