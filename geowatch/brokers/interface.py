"""Defines the interface that every broker implements.

Every call has a deadline and raises only `BrokerError`. No call creates a topic or joins a group unless that
is its purpose. Reads return committed records only. See `types` for offsets and positions.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Self, TypeVar

from geowatch.brokers.consumer import GroupConsumer
from geowatch.brokers.deprecated import BROKER_METHODS, RenamedMethods
from geowatch.brokers.errors import BrokerError
from geowatch.brokers.types import (
    Commit,
    FetchResult,
    Finding,
    HeadRecord,
    Membership,
    OpenTransaction,
    Partition,
    ProducerRecord,
    Record,
    RequiredAccess,
    Topic,
    TopicLimits,
    Watermarks,
    Written,
)

if TYPE_CHECKING:
    from geowatch.brokers.arrays import CommitArrays

READ_BYTES = 1 << 20
MAX_EXPANDED_BYTES = 64 << 20
"""A read decompresses one batch up to this size. For a larger one it raises `TooLarge`."""

_Answer = TypeVar("_Answer")


class Broker(RenamedMethods, ABC):
    """Reads and writes the topics of a Kafka cluster or a Redis server.

    The constructor does no I/O. The broker connects at the first call, and again after an outage.
    """

    _renamed = BROKER_METHODS

    kind: str
    """`kafka` or `redis`, for display only."""
    address: str
    """Where the broker is, without credentials."""

    @abstractmethod
    async def topics(self, names: Collection[str] | None = None) -> dict[str, Topic]:
        """Describe the named topics that exist and are visible. None means all but internal topics."""

    @abstractmethod
    async def limits(self, topics: Collection[str]) -> dict[str, TopicLimits]:
        """Return each topic's retention and size limits. A topic with unreadable settings is left out."""

    @abstractmethod
    async def watermarks(self, topics: Collection[str]) -> dict[Partition, Watermarks]:
        """Return the start and end of each partition. One that does not answer in time is left out."""

    @abstractmethod
    async def groups(self, topics: Collection[str]) -> list[str]:
        """List the consumer groups that might read these topics. `commits` shows which of them do."""

    async def all_groups(self, topics: Collection[str]) -> list[str]:
        """List them as `groups` does, but raise an error if some may be missing because a broker is down."""
        return await self.groups(topics)

    @abstractmethod
    async def commits(self, group: str, topics: Collection[str]) -> dict[Partition, Commit]:
        """Return a group's commit on each partition where it has one. A group-level error is raised."""

    @abstractmethod
    async def members(self, group: str) -> Membership | None:
        """Return a group's members and their partitions, or None if the broker cannot tell."""

    @abstractmethod
    async def head_records(
        self, positions: Mapping[Partition, int], max_bytes: int
    ) -> dict[Partition, HeadRecord]:
        """Look up the first record at or after each position, in the given order.

        A partition is left out if it does not answer, if its record is in remote storage and did not come
        in time, or if `max_bytes` is used up before its turn. Ask for it again later.
        """

    @abstractmethod
    async def read(
        self, partition: Partition, position: int, *, max_bytes: int = READ_BYTES, wait: float = 0
    ) -> FetchResult:
        """Read records from `position` on, or from the partition's start if that is later.

        The call waits up to `wait` seconds for the first record, and returns that record even if it is larger
        than `max_bytes`. `next_position` is greater than `position`, except at the partition's end.
        """

    @abstractmethod
    async def read_back(self, partition: Partition, floor: int, before: int, count: int) -> FetchResult:
        """Read the last `count` records, or fewer, with `floor <= position < before`, newest first.

        Pass `next_position` as the next call's `before`; it equals `floor` when nothing is left. The cost
        does not grow with the size of the partition.
        """

    @abstractmethod
    async def sample(
        self, partition: Partition, earlier: Watermarks, later: Watermarks, at: float, count: int
    ) -> FetchResult:
        """Read up to `count` of the records that were written between two watermarks.

        `at` says where to start: 0 is the first of those records, and 1 is the last.
        """

    @abstractmethod
    async def position_at(self, partition: Partition, timestamp_ms: int) -> int:
        """Return the position of the first record at or after a time, or the end if there is none."""

    @abstractmethod
    async def write(self, topic: str, records: Sequence[ProducerRecord]) -> list[Written]:
        """Write records, in order within each partition. Return when all are acknowledged."""

    @abstractmethod
    async def create_topic(self, name: str, partitions: int, *, compacted: bool = False) -> None:
        """Create a topic unless it exists. On failure, the error gives the command that creates it."""

    @abstractmethod
    async def delete_topic(self, name: str) -> None:
        """Delete a topic and its records. The demo uses this for its own topics."""

    @abstractmethod
    def group_consumer(self, topic: str, group: str, member: str) -> GroupConsumer:
        """Make a member of a consumer group. By default a new group starts at the earliest record."""

    @abstractmethod
    async def diagnose(self, needs: Sequence[RequiredAccess]) -> list[Finding]:
        """Check the connection, the login and each required permission. This changes nothing."""

    @abstractmethod
    async def close(self) -> None:
        """Close all connections. This returns quickly, even if the broker is down."""

    async def scan(self, partition: Partition, start: int, end: int) -> AsyncIterator[Record]:
        """Yield every record with `start <= position < end`, oldest first."""
        while start < end:
            fetched = await self.read(partition, start)
            for record in fetched.records:
                if record.position >= end:
                    return
                yield record
            if fetched.next_position <= start:
                return
            start = fetched.next_position

    async def group_commits(
        self, wanted: Mapping[str, Collection[str]]
    ) -> "dict[str, dict[str, CommitArrays] | BrokerError]":
        """Return the commits of many groups, each on its wanted topics, as arrays by topic.

        A topic without a commit is left out. A group's error is its result, and does not fail the others.
        """
        from geowatch.brokers.arrays import to_arrays

        answers = await each_answer({group: self.commits(group, topics) for group, topics in wanted.items()})
        return {
            group: answer if isinstance(answer, BrokerError) else to_arrays(answer)
            for group, answer in answers.items()
        }

    async def group_members(self, groups: Collection[str]) -> dict[str, Membership | BrokerError | None]:
        """Return what `members` does for many groups. A group's error is its result."""
        return await each_answer({group: self.members(group) for group in set(groups)})

    async def stable_ends(self, watermarks: Mapping[Partition, Watermarks]) -> dict[Partition, int]:
        """Return the offset up to which each partition's records can be read as committed.

        It is below the given end only if a transaction is open. A partition that does not answer is left out.
        """
        return {partition: marks.end for partition, marks in watermarks.items()}

    async def open_transactions(self, partitions: Collection[Partition]) -> dict[Partition, OpenTransaction]:
        """Name each partition's oldest open transaction. Leave it out if there is none, or no answer."""
        return {}

    async def commit_metadata(self, group: str, topic: str) -> dict[int, str]:
        """Return the metadata of a group's last commit on each partition that has any."""
        return {}

    def spell_position(self, position: int) -> int | str:
        """Format a position as the broker's own tools do: an offset, or a Redis entry id."""
        return position

    def parse_position(self, spelled: int | str) -> int:
        """Parse the result of `spell_position`. Raise ValueError if it is not valid."""
        return int(spelled)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


async def each_answer(calls: Mapping[str, Awaitable[_Answer]]) -> dict[str, _Answer | BrokerError]:
    """Make calls at once, and return each one's answer or `BrokerError`."""

    async def outcome(call: Awaitable[_Answer]) -> _Answer | BrokerError:
        try:
            return await call
        except BrokerError as error:
            return error

    return dict(zip(calls, await asyncio.gather(*map(outcome, calls.values())), strict=True))
