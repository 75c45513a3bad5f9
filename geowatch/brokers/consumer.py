"""Defines the group consumer, which reads one topic and writes its results to others."""

import asyncio
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from geowatch.brokers.columns import PolledColumns, ProducerColumns
from geowatch.brokers.deprecated import CONSUMER_METHODS, RenamedMethods
from geowatch.brokers.errors import Refused, Unsupported
from geowatch.brokers.types import Batch, ProducerRecord

ResetReason = Literal["expired", "truncated", "past_end", "recreated"]
"""Why reading could not go on where it had stopped."""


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

        Every partition gets a new epoch: see `assignment`.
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

    async def poll_columns(self, wait: float) -> PolledColumns:
        """Do `poll`, and return the records as columns. On Kafka this is faster."""
        return PolledColumns.of(await self.poll(wait))

    async def produce_columns(self, topic: str, columns: ProducerColumns) -> dict[int, Refused]:
        """Do `produce_accepted` for columns. Return the refused records' errors, by row."""
        records = dict(columns.records())
        refused, rows = await self.produce_accepted(topic, list(records.values())), list(records)
        return {rows[index]: refusal for index, refusal in refused.items()}

    def take_events(self) -> ConsumerEvents:
        """Return what has happened since the last call."""
        return ConsumerEvents()

    @property
    def notice(self) -> str | None:
        """A sentence about something that slows this consumer now, such as a quota."""
        return None

    def assignment(self) -> Mapping[int, int]:
        """Return the partitions that this member owns, each with an epoch.

        The epoch changes whenever the partition starts again at its last commit: after a new assignment, a
        `rewind` or a failed commit. In a new epoch the partition is not paused, and no metadata is set.
        """
        raise self._cannot_pause()

    def pause(self, partition: int, position: int | None = None) -> None:
        """Poll no more records of an assigned partition until `resume`.

        With the `position` of a record of the last poll, the records from there on are given back: the next
        commit stops before them. If all are given back and no metadata is set, nothing is committed for it.
        """
        raise self._cannot_pause()

    def resume(self, partition: int) -> None:
        """Poll a partition again, from the first record that was given back. It need not be paused."""
        raise self._cannot_pause()

    async def committed_metadata(self, partitions: Collection[int]) -> dict[int, str]:
        """Read the metadata of each partition's last commit, by any member. It is "" if there is none."""
        raise self._cannot_pause()

    def set_metadata(self, partition: int, metadata: str) -> None:
        """Store one short line of text with an assigned partition's next commit.

        The next `produce_and_commit` stores it or raises, even if the partition is paused, has no new records
        or has no commit yet. Later commits of the same epoch keep it. Other commits have no metadata.
        """
        raise self._cannot_pause()

    def _cannot_pause(self) -> Unsupported:
        return Unsupported(f"{type(self).__name__} cannot pause a partition or store commit metadata.")
