"""Defines the values that brokers accept and return.

An *offset* counts records, so the difference of two offsets gives lag or a rate. A *position* is the address
of a record. Positions rise along a partition, with gaps of any size, and a read can always continue at
`position + 1`. On Kafka the two are equal. On Redis a position is the entry id packed into one integer, which
can exceed 64 bits.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Self

import msgspec

Headers = Sequence[tuple[str, bytes | None]]

_UNREAD_HEADER = "geowatch.unread"


class Partition(NamedTuple):
    topic: str
    number: int


class Record(msgspec.Struct, gc=False):
    """A record that was read from a partition."""

    position: int
    timestamp_ms: int | None
    key: bytes | None
    value: bytes | None
    headers: Headers = ()


class Batch(NamedTuple):
    """The records that one poll returned for one partition, oldest first."""

    partition: int
    records: list[Record]


class ProducerRecord(msgspec.Struct, gc=False):
    """A record to write. Without `partition`, murmur2 of the key chooses it. A None value is a tombstone."""

    key: bytes | None
    value: bytes | None
    headers: Headers = ()
    timestamp_ms: int | None = None
    partition: int | None = None


class Written(NamedTuple):
    """Where the broker stored a record."""

    partition: int
    position: int


class _FetchedRecords(NamedTuple):
    records: list[Record]
    next_position: int
    """Where the next read starts, after any gaps, markers and aborted records."""
    fetched_bytes: int
    """The bytes that the broker sent, including the unused parts of batches."""


class FetchResult(_FetchedRecords):
    """Consecutive committed records of one partition. It unpacks to its first three fields."""

    expanded_bytes: int = 0
    """The bytes that were decoded, after decompression. They tell how much CPU the fetch cost."""

    def __new__(
        cls, records: list[Record], next_position: int, fetched_bytes: int, expanded_bytes: int = 0
    ) -> Self:
        result = super().__new__(cls, records, next_position, fetched_bytes)
        result.expanded_bytes = max(expanded_bytes, fetched_bytes)
        return result


@dataclass(frozen=True, slots=True)
class Topic:
    name: str
    partitions: tuple[int, ...]
    identity: str | None = None
    """Changes when the topic is deleted and created again. None if the broker does not report it."""
    labels: Mapping[int, str] = field(default_factory=dict)
    """The name of each partition that has one, such as a Redis stream's key."""
    partitioner: str | None = None
    """The partitioner that all producers must use, if the broker has such a rule."""
    unsaltable: str | None = None
    """A sentence that says why salting cannot work, if keys do not choose the partition."""


@dataclass(frozen=True, slots=True)
class TopicLimits:
    """A topic's retention and size limits. None means unknown, or no limit."""

    compacted: bool | None = None
    deletes: bool | None = None
    """Whether retention removes old records; a topic can be both compacted and deleting."""
    retention_seconds: float | None = None
    max_record_bytes: int | None = None


class Watermarks(NamedTuple):
    """The start (inclusive) and end (exclusive) of a partition, as offsets and as positions."""

    start: int
    end: int
    start_position: int
    end_position: int


class Commit(NamedTuple):
    """How far a consumer group has processed one partition."""

    offset: int | None
    """The offset of the first unfinished record. None if the broker cannot count it."""
    position: int
    """The position of the first unfinished record, or a lower one."""


class HeadRecord(NamedTuple):
    """Describes the first committed record at or after some position."""

    exists: bool
    """False when only markers, aborted records or gaps lie between the position and the end."""
    timestamp_ms: int | None
    refusal: str | None = None
    """Why reading this topic is denied. If it is set, the other fields have no meaning."""


class OpenTransaction(NamedTuple):
    """The oldest open transaction of a partition. Readers of committed records stop at its first offset."""

    producer_id: int
    first_offset: int
    last_write_ms: int
    transactional_id: str | None
    """None if its coordinator no longer knows it, or if this principal may not describe it."""
    broker_id: int
    """The partition's leader."""


class PartitionOwners(Mapping[Partition, str]):
    """The owners of partitions, kept by topic so that a large group needs no object for each partition."""

    def __init__(self, by_topic: Mapping[str, Mapping[int, str]]) -> None:
        self.by_topic = by_topic

    def __getitem__(self, partition: Partition) -> str:
        topic, number = partition
        return self.by_topic[topic][number]

    def __iter__(self) -> Iterator[Partition]:
        return (Partition(topic, number) for topic, owners in self.by_topic.items() for number in owners)

    def __len__(self) -> int:
        return sum(map(len, self.by_topic.values()))

    def __repr__(self) -> str:
        return repr(dict(self))


@dataclass(frozen=True, slots=True)
class Membership:
    """How many members a consumer group has, and which partitions they own."""

    members: int
    owners: Mapping[Partition, str]
    """For each partition with a known owner, a name that identifies the owner's process."""
    complete: bool = True
    """True if a partition that is not in `owners` certainly has no reader."""
    subscribers: Mapping[str, int] = field(default_factory=dict, compare=False)
    """How many members subscribe to each topic, or read it. Empty if the broker does not report it."""
    rebalancing: bool = field(default=False, compare=False)
    """True while partitions move between members. Some may then have no owner for a moment."""

    @property
    def owners_by_topic(self) -> Mapping[str, Mapping[int, str]]:
        """Return `owners` by topic, then by partition number."""
        if isinstance(self.owners, PartitionOwners):
            return self.owners.by_topic
        by_topic: dict[str, dict[int, str]] = {}
        for (topic, number), owner in self.owners.items():
            by_topic.setdefault(topic, {})[number] = owner
        return by_topic


@dataclass(frozen=True, slots=True)
class RequiredAccess:
    """A permission that a feature needs. `Broker.diagnose` checks it."""

    feature: str
    kind: Literal["topic", "group", "transactional_id"]
    name: str
    """For `transactional_id`, the group whose members use transactions."""
    access: Literal["describe", "configs", "read", "write", "create"]
    optional: bool = False
    """True if the exporter can run without this permission, and only shows less."""


@dataclass(frozen=True, slots=True)
class Finding:
    """The result of one check by `Broker.diagnose`."""

    level: Literal["ok", "warning", "failure"]
    subject: str
    message: str
    fix: str | None = None


def unread(position: int, why: str) -> Record:
    """Make a placeholder for a record that could not be read. A header holds the reason."""
    return Record(position, None, None, None, [(_UNREAD_HEADER, why.encode())])


def why_unread(record: Record) -> str | None:
    """Return the reason from a placeholder that `unread` made, or None for any other record."""
    if record.value is not None:
        return None
    return (dict(record.headers).get(_UNREAD_HEADER) or b"").decode(errors="replace") or None
