"""Defines the requests that find the coordinators of groups and read their commits, many groups at once."""

import struct
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from geowatch.brokers.arrays import UNKNOWN, CommitArrays, Integers
from geowatch.brokers.kafka.protocol.metadata import Address
from geowatch.brokers.kafka.protocol.wire import Encoder, KafkaRequest, WireDecoder

_GROUP_KEY = 0
_COMMIT = struct.Struct(">iq")
_COMMIT_AND_EPOCH = struct.Struct(">iq4x")
_LAG = struct.Struct(">q")


class Coordinator(NamedTuple):
    error: int
    address: Address


class FindCoordinatorsCall(KafkaRequest[dict[str, Coordinator]]):
    """Finds the coordinator of each group. Before Kafka 3.0, a request can name only one."""

    KEY, VERSIONS, FLEXIBLE_FROM = 10, (1, 2, 4), 3

    def __init__(self, groups: Collection[str]) -> None:
        self._groups = groups

    def encode(self, out: Encoder, version: int) -> None:
        if version < 4:
            out.text(_only(self._groups)).row("b", _GROUP_KEY)
        else:
            out.row("b", _GROUP_KEY).texts(self._groups)

    def decode(self, reply: WireDecoder, version: int) -> dict[str, Coordinator]:
        reply.int32()  # throttle time
        if version < 4:
            error, _message, _node = reply.int16(), reply.text(), reply.int32()
            return {_only(self._groups): Coordinator(error, Address(reply.text(), reply.int32()))}
        found = {}
        for _ in range(reply.count()):
            group, _node, address = reply.text(), reply.int32(), Address(reply.text(), reply.int32())
            found[group] = Coordinator(reply.int16(), address)
            reply.text()  # error message
            reply.end_struct()
        return found


def _only(groups: Collection[str]) -> str:
    if len(groups) != 1:
        raise NotImplementedError("this version of the request takes one group")
    return next(iter(groups))


class CommittedOffsets(NamedTuple):
    errors: set[int]
    """The error codes of the group and of its partitions on the wanted topics."""
    topics: dict[str, CommitArrays]
    """The wanted topics on which the group has commits."""
    has_commits: bool
    """Whether the group has commits on any topic."""
    metadata: dict[str, dict[int, str]]
    """The metadata of the commits, by topic and partition. Only `CommitMetadataCall` fills it."""


class _Rows(NamedTuple):
    """The commits of one topic."""

    numbers: Integers
    offsets: Integers
    errors: set[int]
    metadata: dict[int, str]


class OffsetFetchCall(KafkaRequest[dict[str, CommittedOffsets]]):
    """Reads the commits of consumer groups. Before Kafka 3.0, a request can name only one group."""

    KEY, VERSIONS, FLEXIBLE_FROM = 9, (3, 4, 8), 6

    def __init__(
        self, wanted: Mapping[str, Collection[str]], named: Mapping[str, Collection[int]] | None = None
    ) -> None:
        """Ask for the `named` partitions, or for all if that is None. Keep each group's `wanted` topics."""
        self._wanted = wanted
        self._named = named

    def encode(self, out: Encoder, version: int) -> None:
        if version < 8:
            self._encode_group(out, _only(self._wanted))
            return
        out.count(len(self._wanted))
        for group in self._wanted:
            self._encode_group(out, group)
            out.end_struct()
        out.row("?", False)  # require_stable: a pending transactional commit must not fail the request

    def _encode_group(self, out: Encoder, group: str) -> None:
        out.text(group).count(-1 if self._named is None else len(self._named))
        for topic, numbers in (self._named or {}).items():
            out.text(topic).count(len(numbers)).row(f"{len(numbers)}i", *numbers).end_struct()

    def decode(self, reply: WireDecoder, version: int) -> dict[str, CommittedOffsets]:
        reply.int32()  # throttle time
        if version < 8:
            group = _only(self._wanted)
            return {group: self._group(reply, _COMMIT, self._wanted[group])}
        found = {}
        for _ in range(reply.count()):
            group = reply.text()
            found[group] = self._group(reply, _COMMIT_AND_EPOCH, self._wanted.get(group, ()))
            reply.end_struct()
        return found

    def _group(self, reply: WireDecoder, fixed: struct.Struct, wanted: Collection[str]) -> CommittedOffsets:
        errors, topics, metadata, topic_count = set(), {}, {}, reply.count()
        for _ in range(topic_count):
            topic = reply.text()
            numbers, offsets, codes, texts = self._topic(reply, fixed, reply.count())
            reply.end_struct()
            if topic in wanted:
                errors |= codes
                if texts:
                    metadata[topic] = texts
                if offsets.min(initial=0) < 0:
                    numbers, offsets = numbers[offsets >= 0], offsets[offsets >= 0]
                if len(offsets):
                    topics[topic] = CommitArrays(numbers, offsets, offsets)
        errors.add(reply.int16())
        return CommittedOffsets(errors - {0}, topics, topic_count > 0, metadata)

    def _topic(self, reply: WireDecoder, fixed: struct.Struct, count: int) -> _Rows:
        return _uniform_rows(reply, fixed, count) or _rows(reply, fixed, count)._replace(metadata={})


class CommitMetadataCall(OffsetFetchCall):
    """Reads commits with their metadata."""

    def _topic(self, reply: WireDecoder, fixed: struct.Struct, count: int) -> _Rows:
        return _rows(reply, fixed, count)


def _rows(reply: WireDecoder, fixed: struct.Struct, count: int) -> _Rows:
    """Decode the commits of one topic, row by row."""
    commits, errors, metadata = [], set(), {}
    for _ in range(count):
        commits.append(commit := reply.row(fixed))
        metadata[commit[0]] = reply.text()
        errors.add(reply.int16())
        reply.end_struct()
    numbers, offsets = np.array(commits, np.int64).reshape(count, 2).T
    return _Rows(numbers, offsets, errors, metadata)


def _uniform_rows(reply: WireDecoder, fixed: struct.Struct, count: int) -> _Rows | None:
    """Decode the commits of one topic without a loop, if all have the same metadata and error, as most do."""
    if not count:
        return None
    start = reply.at
    _commit, _metadata, error = reply.row(fixed), reply.text(), reply.int16()
    reply.end_struct()
    tail, size, reply.at = reply.data[start + fixed.size : reply.at], reply.at - start, start

    def column(kind: str, at: int) -> Integers:
        return np.ndarray((count,), kind, reply.data, start + at, (size,))

    end = start + count * size
    if end > len(reply.data) or column(f"V{len(tail)}", fixed.size).tobytes() != tail * count:
        return None
    reply.at = end
    return _Rows(column(">i4", 0).astype(np.int64), column(">i8", 4).astype(np.int64), {error}, {})


class ShareOffsetsCall(KafkaRequest[dict[str, CommittedOffsets]]):
    """Reads the start offsets of share groups (KIP-932), and from Kafka 4.2 on their lag."""

    KEY, VERSIONS, FLEXIBLE_FROM = 90, (0, 1), 0

    def __init__(self, wanted: Mapping[str, Collection[str]]) -> None:
        self._wanted = wanted

    def encode(self, out: Encoder, version: int) -> None:
        out.count(len(self._wanted))
        for group in self._wanted:
            out.text(group).count(-1).end_struct()

    def decode(self, reply: WireDecoder, version: int) -> dict[str, CommittedOffsets]:
        reply.int32()  # throttle time
        return {(group := reply.text()): self._group(reply, version, group) for _ in range(reply.count())}

    def _group(self, reply: WireDecoder, version: int, group: str) -> CommittedOffsets:
        errors, topics, topic_count = set(), {}, reply.count()
        for _ in range(topic_count):
            topic, _topic_id = reply.text(), reply.take(16)
            rows = [_share_row(reply, version) for _ in range(reply.count())]
            reply.end_struct()
            if topic in self._wanted.get(group, ()):
                errors |= {error for *_, error in rows}
                if started := [row for row in rows if row[1] >= 0 and not row[3]]:
                    numbers, offsets, lags, _ = np.array(started, np.int64).T
                    topics[topic] = CommitArrays(numbers, offsets, offsets, lags)
        errors.add(reply.int16())
        reply.text()  # error message
        reply.end_struct()
        return CommittedOffsets(errors - {0}, topics, topic_count > 0, {})


def _share_row(reply: WireDecoder, version: int) -> tuple[int, int, int, int]:
    """Return a partition's number, start offset, lag and error code."""
    number, offset = reply.row(_COMMIT_AND_EPOCH)
    lag = reply.row(_LAG)[0] if version >= 1 else UNKNOWN
    error, _message = reply.int16(), reply.text()
    reply.end_struct()
    return number, offset, max(lag, UNKNOWN), error
