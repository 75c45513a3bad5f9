"""Defines the requests that describe groups. Each of Kafka's four group protocols has its own."""

import contextlib
import struct
from abc import abstractmethod
from collections.abc import Collection, Sequence
from typing import NamedTuple

from geowatch.brokers.kafka.protocol.wire import Encoder, KafkaRequest, WireDecoder

Assignment = list[tuple[str, Sequence[int]]]
"""Topics, each with partition numbers."""


class Member(NamedTuple):
    id: str
    instance: str
    client: str
    host: str
    subscribed: Sequence[str]
    assignment: Assignment


class GroupDescription(NamedTuple):
    error: int
    state: str
    protocol: str
    members: list[Member]
    operations: int | None = None
    error_message: str = ""


class DescribeGroupsCall(KafkaRequest[dict[str, GroupDescription]]):
    """Describes groups of the classic protocol. Kafka reports any other group as dead."""

    KEY, VERSIONS, FLEXIBLE_FROM = 15, range(1, 5), 5

    def __init__(self, groups: Collection[str], *, operations: bool = False) -> None:
        self._groups = groups
        self._operations = operations

    def encode(self, out: Encoder, version: int) -> None:
        out.texts(self._groups)
        if version >= 3:
            out.row("?", self._operations)

    def decode(self, reply: WireDecoder, version: int) -> dict[str, GroupDescription]:
        reply.int32()  # throttle time
        found = {}
        for _ in range(reply.count()):
            error, group, state = reply.int16(), reply.text(), reply.text()
            protocol, _assignor = reply.text(), reply.text()
            members = [_classic_member(reply, version, protocol) for _ in range(reply.count())]
            operations = reply.int32() if version >= 3 else -1
            found[group] = GroupDescription(
                error, state, protocol, members, operations if operations >= 0 else None
            )
        return found


def _classic_member(reply: WireDecoder, version: int, protocol: str) -> Member:
    member, instance = reply.text(), reply.text() if version >= 4 else ""
    client, host, subscription, assignment = reply.text(), reply.text(), reply.blob(), reply.blob()
    if protocol != "consumer":
        return Member(member, instance, client, host, [], [])
    return Member(
        member, instance, client, host, subscribed_topics(subscription), assigned_partitions(assignment)
    )


def subscribed_topics(subscription: bytes) -> list[str]:
    """Decode a member's subscription. A member may send any bytes; unknown formats give []."""
    with contextlib.suppress(ValueError, struct.error):
        return WireDecoder(subscription[2:]).texts()  # after the version
    return []


def assigned_partitions(assignment: bytes) -> Assignment:
    """Decode a member's assignment. The group's leader may send any bytes; unknown formats give []."""
    decoder = WireDecoder(assignment[2:])  # after the version
    with contextlib.suppress(ValueError, struct.error):
        return [(decoder.text(), decoder.int32s()) for _ in range(decoder.count())]
    return []


class ModernDescribeCall(KafkaRequest[dict[str, GroupDescription]]):
    """Describes groups of a protocol in which the broker assigns the partitions."""

    FLEXIBLE_FROM = 0

    def __init__(self, groups: Collection[str]) -> None:
        self._groups = groups

    def encode(self, out: Encoder, version: int) -> None:
        out.texts(self._groups).row("?", False)  # include_authorized_operations

    def decode(self, reply: WireDecoder, version: int) -> dict[str, GroupDescription]:
        reply.int32()  # throttle time
        found = {}
        for _ in range(reply.count()):
            error, message, group, state = reply.int16(), reply.text(), reply.text(), reply.text()
            reply.take(8)  # group and assignment epochs
            found[group] = GroupDescription(error, state, "consumer", self._members(reply), None, message)
            reply.int32()  # authorized operations
            reply.end_struct()
        return found

    @abstractmethod
    def _members(self, reply: WireDecoder) -> list[Member]: ...


class ConsumerGroupDescribeCall(ModernDescribeCall):
    """Describes groups of the consumer protocol (KIP-848)."""

    KEY, VERSIONS = 69, (0,)

    def _members(self, reply: WireDecoder) -> list[Member]:
        reply.text()  # assignor
        members = []
        for _ in range(reply.count()):
            member, instance, _rack, _epoch = reply.text(), reply.text(), reply.text(), reply.int32()
            client, host, subscribed, _pattern = reply.text(), reply.text(), reply.texts(), reply.text()
            owned, _target = _assignment(reply), _assignment(reply)
            reply.end_struct()
            members.append(Member(member, instance, client, host, subscribed, owned))
        return members


class ShareGroupDescribeCall(ModernDescribeCall):
    """Describes share groups (KIP-932). Several members can read one partition."""

    KEY, VERSIONS = 77, (1,)

    def _members(self, reply: WireDecoder) -> list[Member]:
        reply.text()  # assignor
        members = []
        for _ in range(reply.count()):
            member, _rack, _epoch = reply.text(), reply.text(), reply.int32()
            members.append(Member(member, "", reply.text(), reply.text(), reply.texts(), _assignment(reply)))
            reply.end_struct()
        return members


def _assignment(reply: WireDecoder) -> Assignment:
    owned: Assignment = []
    for _ in range(reply.count()):
        reply.take(16)  # topic id
        owned.append((reply.text(), reply.int32s()))
        reply.end_struct()
    reply.end_struct()
    return owned


class StreamsGroupDescribeCall(ModernDescribeCall):
    """Describes groups of the Streams protocol (KIP-1071). A task reads one partition of each source."""

    KEY, VERSIONS = 89, (0,)

    def _members(self, reply: WireDecoder) -> list[Member]:
        sources = _source_topics(reply) if reply.present() else {}
        subscribed = [topic for topics in sources.values() for topic in topics]
        members = []
        for _ in range(reply.count()):
            member, _epoch, instance, _rack = reply.text(), reply.int32(), reply.text(), reply.text()
            client, host, _topology_epoch, _process = reply.text(), reply.text(), reply.int32(), reply.text()
            if reply.present():
                reply.skip("text", 2)  # the endpoint's host and port
            reply.skip_array("text", "text")  # client tags
            reply.skip_array("text", 12)  # task offsets
            reply.skip_array("text", 12)  # task end offsets
            active, _target = _active_tasks(reply), _active_tasks(reply)
            reply.skip(1)  # is_classic
            owned = [(topic, numbers) for part, numbers in active for topic in sources.get(part, ())]
            members.append(Member(member, instance, client, host, subscribed, owned))
        return members


def _source_topics(reply: WireDecoder) -> dict[str, list[str]]:
    """Decode a topology. Return the topics that each subtopology reads."""
    reply.int32()  # epoch
    sources = {}
    for _ in range(reply.count()):
        part, topics, _sinks = reply.text(), reply.texts(), reply.texts()
        _changelogs, repartitioned = _internal_topics(reply), _internal_topics(reply)
        reply.end_struct()
        sources[part] = topics + repartitioned
    reply.end_struct()
    return sources


def _internal_topics(reply: WireDecoder) -> list[str]:
    names = []
    for _ in range(reply.count()):
        names.append(reply.text())
        reply.take(6)  # partitions and replication factor
        reply.skip_array("text", "text")  # settings
        reply.end_struct()
    return names


def _active_tasks(reply: WireDecoder) -> list[tuple[str, Sequence[int]]]:
    """Decode a member's tasks. Return the active ones, as subtopologies with partition numbers."""
    active, _standby, _warmup = _tasks(reply), _tasks(reply), _tasks(reply)
    reply.end_struct()
    return active


def _tasks(reply: WireDecoder) -> list[tuple[str, Sequence[int]]]:
    tasks = []
    for _ in range(reply.count()):
        tasks.append((reply.text(), reply.int32s()))
        reply.end_struct()
    return tasks
