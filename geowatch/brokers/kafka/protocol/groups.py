"""Defines the requests that read a consumer group without joining it."""

import struct
from collections.abc import Collection, Mapping
from typing import NamedTuple

from geowatch.brokers.kafka.protocol.wire import INT32, Decoder, Encoder, KafkaRequest
from geowatch.brokers.types import Commit, Partition

_COMMIT = struct.Struct(">iqh")
_NO_ERROR = b"\0\0"


class CommittedOffsets(NamedTuple):
    error: int
    commits: dict[Partition, Commit]
    topic_errors: dict[str, int]


class OffsetFetchCall(KafkaRequest[CommittedOffsets]):
    KEY, VERSIONS, FLEXIBLE_FROM = 9, range(3, 5), 6

    def __init__(
        self, group: str, topics: Collection[str], named: Mapping[str, Collection[int]] | None
    ) -> None:
        """Ask for the `named` partitions, or for all if that is None. The result has only `topics`."""
        self._group = group
        self._topics = frozenset(topics)
        self._named = named

    def encode(self, out: Encoder, version: int) -> None:
        out.text(self._group).count(-1 if self._named is None else len(self._named))
        for topic, numbers in (self._named or {}).items():
            out.text(topic).count(len(numbers)).row(f"{len(numbers)}i", *numbers)

    def decode(self, reply: Decoder, version: int) -> CommittedOffsets:
        reply.int32()  # throttle time
        commits, errors, data = {}, {}, reply.data
        for _ in range(reply.count()):
            topic, count = reply.text(), reply.count()
            wanted, at = topic in self._topics, reply.at
            for _ in range(count):
                number, offset, metadata_size = _COMMIT.unpack_from(data, at)
                at += _COMMIT.size + 2 + (metadata_size if metadata_size > 0 else 0)
                if not wanted:
                    continue
                if (error := data[at - 2 : at]) != _NO_ERROR:
                    errors[topic] = int.from_bytes(error, signed=True)
                elif offset >= 0:
                    commits[Partition(topic, number)] = Commit(offset, offset)
            reply.at = at
        return CommittedOffsets(reply.int16(), commits, errors)


class Member(NamedTuple):
    id: str
    instance: str
    client: str
    host: str
    partitions: list[Partition]


class GroupDescription(NamedTuple):
    error: int
    state: str
    protocol: str
    members: list[Member]
    operations: int | None = None
    error_message: str = ""


class DescribeGroupCall(KafkaRequest[GroupDescription]):
    """Describes a group of the classic protocol. Kafka reports any other group as dead."""

    KEY, VERSIONS, FLEXIBLE_FROM = 15, range(1, 5), 5

    def __init__(self, group: str, *, operations: bool = False) -> None:
        self._group = group
        self._operations = operations

    def encode(self, out: Encoder, version: int) -> None:
        out.count(1).text(self._group)
        if version >= 3:
            out.row("?", self._operations)

    def decode(self, reply: Decoder, version: int) -> GroupDescription:
        reply.take(8)  # throttle time, and the number of groups (always 1)
        error, _, state, protocol, _ = reply.int16(), reply.text(), reply.text(), reply.text(), reply.text()
        members = []
        for _ in range(reply.count()):
            member, instance = reply.text(), reply.text() if version >= 4 else ""
            client, host, _, assignment = reply.text(), reply.text(), reply.blob(), reply.blob()
            owned = assigned_partitions(assignment) if protocol == "consumer" else []
            members.append(Member(member, instance, client, host, owned))
        operations = reply.int32() if version >= 3 else -1
        return GroupDescription(error, state, protocol, members, operations if operations >= 0 else None)


def assigned_partitions(assignment: bytes) -> list[Partition]:
    """Decode a member's assignment. The group's leader may send any bytes; unknown formats give []."""
    decoder, owned = Decoder(assignment), []
    try:
        decoder.int16()  # version
        for _ in range(decoder.count()):
            topic = decoder.text()
            owned += [Partition(topic, number) for (number,) in decoder.rows(INT32)]
    except (ValueError, struct.error):
        return []
    return owned


class ConsumerGroupDescribeCall(KafkaRequest[GroupDescription]):
    """Describes a group of the consumer protocol of KIP-848."""

    KEY, VERSIONS, FLEXIBLE_FROM = 69, range(1), 0

    def __init__(self, group: str) -> None:
        self._group = group

    def encode(self, out: Encoder, version: int) -> None:
        out.count(1).text(self._group).row("?", False)

    def decode(self, reply: Decoder, version: int) -> GroupDescription:
        reply.int32()  # throttle time
        reply.count()
        error, error_message, _, state = reply.int16(), reply.text(), reply.text(), reply.text()
        reply.take(8)  # group and assignment epochs
        reply.text()  # assignor
        members = [self._member(reply) for _ in range(reply.count())]
        return GroupDescription(error, state, "consumer", members, error_message=error_message)

    def _member(self, reply: Decoder) -> Member:
        member, instance, _rack, _epoch = reply.text(), reply.text(), reply.text(), reply.int32()
        client, host = reply.text(), reply.text()
        for _ in range(reply.count() + 1):  # subscribed topics, then the subscribed pattern
            reply.text()
        owned, _target = self._assignment(reply), self._assignment(reply)
        reply.end_struct()
        return Member(member, instance, client, host, owned)

    def _assignment(self, reply: Decoder) -> list[Partition]:
        owned = []
        for _ in range(reply.count()):
            reply.take(16)  # topic id
            topic = reply.text()
            owned += [Partition(topic, number) for (number,) in reply.rows(INT32)]
            reply.end_struct()
        reply.end_struct()
        return owned
