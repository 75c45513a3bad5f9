"""One interface to every broker.

Every call has a deadline, raises only `BrokerError`, and never creates a topic or joins a group
unless that is its purpose. Reads see committed records only.
"""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from typing import NamedTuple, Self

from geowatch.brokers.deprecated import BROKER_METHODS, CONSUMER_METHODS, RenamedMethods
from geowatch.brokers.types import (
    Commit,
    FetchResult,
    Finding,
    HeadRecord,
    Membership,
    Partition,
    ProducerRecord,
    Record,
    RequiredAccess,
    Topic,
    TopicLimits,
    Watermarks,
    Written,
)

READ_BYTES = 1 << 20


class Batch(NamedTuple):
    partition: int
    records: list[Record]


class GroupConsumer(RenamedMethods, ABC):
    """A member of a consumer group that turns the records of one topic into records on others.

    A partition has one owner at a time, so each key's order holds across members.
    """

    _renamed = CONSUMER_METHODS

    @abstractmethod
    async def poll(self, wait: float) -> list[Batch]:
        """The next records, bounded in count and bytes; empty after `wait` seconds without any."""

    @abstractmethod
    async def heartbeat(self) -> None:
        """Keep the partitions through long work on what was taken. Call it about once a second."""

    @abstractmethod
    async def produce(self, topic: str, records: Sequence[ProducerRecord]) -> None:
        """Hand over some outcomes ahead of `produce_and_commit`, to learn whether the topic takes them.

        After `Refused` the batch is still in hand. A broker that settles in one step writes them then.
        """

    @abstractmethod
    async def produce_and_commit(self, outcomes: Mapping[str, Sequence[ProducerRecord]]) -> None:
        """Write the outcomes, by topic, and commit what was taken only once all are acknowledged.

        After an error nothing is committed, and the next `poll` starts again at the last commit.
        """

    @abstractmethod
    async def rewind(self) -> None:
        """Give back what was taken, so that the next `poll` starts again at the last commit."""

    @abstractmethod
    async def close(self) -> None:
        """Leave the group. Returns promptly, also with the broker down."""


class Broker(RenamedMethods, ABC):
    """Making one does no I/O: it connects at the first call, and again after any outage."""

    _renamed = BROKER_METHODS

    kind: str
    """`kafka` or `redis`, for display only."""
    address: str
    """Where the broker is, without credentials."""

    @abstractmethod
    async def topics(self, names: Collection[str] | None = None) -> dict[str, Topic]:
        """Those of the named topics that exist and are visible; with None, all but internal ones."""

    @abstractmethod
    async def limits(self, topics: Collection[str]) -> dict[str, TopicLimits]:
        """Topics whose settings cannot be read are left out."""

    @abstractmethod
    async def watermarks(self, topics: Collection[str]) -> dict[Partition, Watermarks]:
        """A partition that does not answer in time is left out, and does not hold up the rest."""

    @abstractmethod
    async def groups(self, topics: Collection[str]) -> list[str]:
        """Consumer groups that may read these topics; `commits` tells which do."""

    @abstractmethod
    async def commits(self, group: str, topics: Collection[str]) -> dict[Partition, Commit]:
        """Partitions that the group never committed on are left out; a group-level error is raised."""

    @abstractmethod
    async def members(self, group: str) -> Membership | None:
        """None where the broker cannot tell."""

    @abstractmethod
    async def head_records(
        self, positions: Mapping[Partition, int], max_bytes: int
    ) -> dict[Partition, HeadRecord]:
        """Looked up in the given order; what does not fit the budget, or does not answer, is left out."""

    @abstractmethod
    async def read(
        self, partition: Partition, position: int, *, max_bytes: int = READ_BYTES, wait: float = 0
    ) -> FetchResult:
        """Records from `position` (or the log's start) on, waiting up to `wait` seconds for the first.

        The first record comes whatever its size. The position moves unless the log ends there.
        """

    @abstractmethod
    async def read_back(self, partition: Partition, floor: int, before: int, count: int) -> FetchResult:
        """Up to `count` of the last records with `floor <= position < before`, newest first.

        Its cost does not grow with the log. `next_position` is the next call's `before`, and
        equals `floor` once nothing is left.
        """

    @abstractmethod
    async def sample(
        self, partition: Partition, earlier: Watermarks, later: Watermarks, at: float, count: int
    ) -> FetchResult:
        """Up to `count` records, from the fraction `at` (0 to 1) of those written between two polls."""

    @abstractmethod
    async def position_at(self, partition: Partition, timestamp_ms: int) -> int:
        """The position of the first record at or after a time, else the end of the log."""

    @abstractmethod
    async def write(self, topic: str, records: Sequence[ProducerRecord]) -> list[Written]:
        """Return once the broker has every record, in order within each partition."""

    @abstractmethod
    async def create_topic(self, name: str, partitions: int, *, compacted: bool = False) -> None:
        """A topic that exists is left as it is. The error gives the command that would create it."""

    @abstractmethod
    async def delete_topic(self, name: str) -> None:
        """For the demo's own topics."""

    @abstractmethod
    def group_consumer(self, topic: str, group: str, member: str) -> GroupConsumer:
        """A new group starts at the earliest record."""

    @abstractmethod
    async def diagnose(self, needs: Sequence[RequiredAccess]) -> list[Finding]:
        """Try the connection, the login and each need, changing nothing."""

    @abstractmethod
    async def close(self) -> None:
        """Returns promptly, also with the broker down."""

    async def scan(self, partition: Partition, start: int, end: int) -> AsyncIterator[Record]:
        """Every record with `start <= position < end`, oldest first."""
        while start < end:
            run = await self.read(partition, start)
            for record in run.records:
                if record.position >= end:
                    return
                yield record
            if run.next_position <= start:
                return
            start = run.next_position

    def spell_position(self, position: int) -> int | str:
        """A position as the broker's own tools write it."""
        return position

    def parse_position(self, spelled: int | str) -> int:
        """The reverse of `spell_position`; raises ValueError."""
        return int(spelled)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
