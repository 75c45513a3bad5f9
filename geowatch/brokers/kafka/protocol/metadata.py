"""Defines the Metadata request: brokers, topics and partition leaders. It never creates a topic."""

import re
import struct
from collections.abc import Collection
from typing import NamedTuple

from geowatch.brokers.kafka.protocol.wire import Encoder, KafkaRequest, WireDecoder

TOPIC_NAME = re.compile(r"(?!\.\.?$)[A-Za-z0-9._-]{1,249}")

_PARTITION = struct.Struct(">hii")
_NO_ID = bytes(16)


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class TopicMetadata(NamedTuple):
    error: int
    leaders: dict[int, int]
    """The node for each partition number; -1 where there is none."""
    identity: str | None
    internal: bool
    operations: int | None
    """A bit for each operation that this principal may do. None if not requested or not reported."""


class Metadata(NamedTuple):
    nodes: dict[int, Address]
    controller: int
    topics: dict[str, TopicMetadata]


class MetadataCall(KafkaRequest[Metadata]):
    KEY, VERSIONS, FLEXIBLE_FROM = 3, range(4, 13), 9

    def __init__(self, topics: Collection[str] | None, *, operations: bool = False) -> None:
        self._topics = topics
        self._operations = operations

    def encode(self, out: Encoder, version: int) -> None:
        out.count(-1 if self._topics is None else len(self._topics))
        for name in self._topics or ():
            if version >= 10:
                out.data += _NO_ID
            out.text(name).end_struct()
        out.row("?", False)  # allow_auto_topic_creation
        if 8 <= version <= 10:
            out.row("?", False)  # include_cluster_authorized_operations
        if version >= 8:
            out.row("?", self._operations)

    def decode(self, reply: WireDecoder, version: int) -> Metadata:
        reply.int32()  # throttle time
        nodes = {}
        for _ in range(reply.count()):
            node = reply.int32()
            nodes[node] = Address(reply.text(), reply.int32())
            reply.text()  # rack
            reply.end_struct()
        reply.text()  # cluster id
        controller = reply.int32()
        return Metadata(nodes, controller, dict(_topic(reply, version) for _ in range(reply.count())))


def _topic(reply: WireDecoder, version: int) -> tuple[str, TopicMetadata]:
    error, name = reply.int16(), reply.text()
    identity = reply.take(16) if version >= 10 else _NO_ID
    internal = reply.take(1) != b"\0"
    leaders = _leaders(reply, version)
    operations = reply.int32() if version >= 8 else -1
    reply.end_struct()
    known = None if identity == _NO_ID else identity.hex()
    return name, TopicMetadata(error, leaders, known, internal, operations if operations >= 0 else None)


def _leaders(reply: WireDecoder, version: int) -> dict[int, int]:
    """Decode the leaders. Replica lists are not needed, and are skipped fast if they repeat."""
    leaders = {}
    data, fixed = reply.data, _PARTITION.size + (4 if version >= 7 else 0)
    lists = b""
    for _ in range(reply.count()):
        _, number, leader = _PARTITION.unpack_from(data, reply.at)
        leaders[number] = leader
        reply.at = start = reply.at + fixed
        if lists and data.startswith(lists, start):
            reply.at += len(lists)
            continue
        for _ in range(3 if version >= 5 else 2):
            reply.take(4 * reply.count())
        reply.end_struct()
        lists = data[start : reply.at]
    return leaders
