"""What brokers hold, in the domain's words.

An *offset* counts records, so differences of offsets give lag and rates. A *position* addresses a
record: positions rise along a partition and may leave gaps of any size, and `position + 1` is a
valid place to read on from. On Kafka the two are equal; on Redis a position is the entry id packed
into one integer, which can exceed 64 bits.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import msgspec

Headers = Sequence[tuple[str, bytes | None]]


class Partition(NamedTuple):
    topic: str
    number: int


class Record(msgspec.Struct, gc=False):
    position: int
    timestamp_ms: int | None
    key: bytes | None
    value: bytes | None
    headers: Headers = ()


class ProducerRecord(msgspec.Struct, gc=False):
    """A record to write. With no `partition`, murmur2 of the key chooses; a None value is a tombstone."""

    key: bytes | None
    value: bytes | None
    headers: Headers = ()
    timestamp_ms: int | None = None
    partition: int | None = None


class Written(NamedTuple):
    partition: int
    position: int


class FetchResult(NamedTuple):
    """Consecutive committed records of one partition."""

    records: list[Record]
    next_position: int
    """Where to read on, past any gaps, markers and aborted records."""
    fetched_bytes: int
    """What the read cost on the wire, whole batches included."""


@dataclass(frozen=True, slots=True)
class Topic:
    name: str
    partitions: tuple[int, ...]
    identity: str | None = None
    """Changes when the topic is deleted and made again, where the broker tells."""
    labels: Mapping[int, str] = field(default_factory=dict)
    """The partitions' own names, where they have any."""
    partitioner: str | None = None
    """Set where the broker's convention leaves producers no choice."""
    unsaltable: str | None = None
    """Why keys do not choose the partition here, as a sentence."""


@dataclass(frozen=True, slots=True)
class TopicLimits:
    """None means unknown, or no limit."""

    compacted: bool | None = None
    deletes: bool | None = None
    """Whether retention removes old records; a topic can be both compacted and deleting."""
    retention_seconds: float | None = None
    max_record_bytes: int | None = None


class Watermarks(NamedTuple):
    """One partition's extent. Starts are inclusive and ends exclusive."""

    start: int
    end: int
    start_position: int
    end_position: int


class Commit(NamedTuple):
    """How far a group has got on one partition."""

    offset: int | None
    """Of the first unfinished record. None: the group has a place here, but the broker cannot count it."""
    position: int
    """Of the first unfinished record, or at most that."""


class HeadRecord(NamedTuple):
    """The first record that a committed reader would get from some position."""

    exists: bool
    """False when only markers, aborted records or gaps lie between the position and the end."""
    timestamp_ms: int | None
    refusal: str | None = None
    """Why this topic may not be looked at; the rest then tells nothing."""


@dataclass(frozen=True, slots=True)
class Membership:
    members: int
    owners: Mapping[Partition, str]
    """A name that a person can find the process by, for each partition whose owner is known."""
    complete: bool = True
    """Whether a partition without an owner is one that no member reads."""


@dataclass(frozen=True, slots=True)
class RequiredAccess:
    """A right that some feature needs, for diagnosis."""

    feature: str
    kind: Literal["topic", "group"]
    name: str
    access: Literal["describe", "configs", "read", "write", "create"]
    optional: bool = False
    """The exporter runs without it, with less to show."""


@dataclass(frozen=True, slots=True)
class Finding:
    level: Literal["ok", "warning", "failure"]
    subject: str
    message: str
    fix: str | None = None


_WHY = "geowatch.unread"


def unread(position: int, why: str) -> Record:
    return Record(position, None, None, None, [(_WHY, why.encode())])


def why_unread(record: Record) -> str | None:
    if record.value is not None:
        return None
    return (dict(record.headers).get(_WHY) or b"").decode(errors="replace") or None
