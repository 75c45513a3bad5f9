"""Defines small requests that each ask the broker one question, and change nothing."""

import struct

from geowatch.brokers.kafka.protocol.wire import Encoder, KafkaRequest, WireDecoder
from geowatch.brokers.types import Partition

_EPOCH_END = struct.Struct(">h8xq")


class EpochEndCall(KafkaRequest[tuple[int, int]]):
    """OffsetForLeaderEpoch: an error code, and the offset at which a leader epoch ended (-1 if unknown)."""

    KEY, VERSIONS, FLEXIBLE_FROM = 23, range(2, 3), 4

    def __init__(self, partition: Partition, epoch: int) -> None:
        self._partition, self._epoch = partition, epoch

    def encode(self, out: Encoder, version: int) -> None:
        out.count(1).text(self._partition.topic).count(1).row("iii", self._partition.number, -1, self._epoch)

    def decode(self, reply: WireDecoder, version: int) -> tuple[int, int]:
        reply.take(8)  # throttle time, count of topics
        reply.text()
        error, end = next(reply.rows(_EPOCH_END))
        return error, end


class TransactionProbe(KafkaRequest[int]):
    """EndTxn for a producer that does not exist. Its error code shows whether Write on the id is granted."""

    KEY, VERSIONS, FLEXIBLE_FROM = 26, range(3), 3

    def __init__(self, transactional_id: str) -> None:
        self._id = transactional_id

    def encode(self, out: Encoder, version: int) -> None:
        out.text(self._id).row("qh?", -1, -1, False)

    def decode(self, reply: WireDecoder, version: int) -> int:
        reply.int32()  # throttle time
        return reply.int16()


class ReplicasCall(KafkaRequest[int]):
    """Metadata, for the number of replicas of a topic's first partition. It is 0 for an absent topic."""

    KEY, VERSIONS, FLEXIBLE_FROM = 3, range(4, 5), 9

    def __init__(self, topic: str) -> None:
        self._topic = topic

    def encode(self, out: Encoder, version: int) -> None:
        out.count(1).text(self._topic).row("?", False)  # Naming the topic must not create it.

    def decode(self, reply: WireDecoder, version: int) -> int:
        reply.int32()  # throttle time
        for _ in range(reply.count()):
            reply.int32(), reply.text(), reply.int32(), reply.text()  # a broker: id, host, port, rack
        reply.text(), reply.take(10), reply.text(), reply.take(1)  # cluster, controller; the topic's head
        if not reply.count():
            return 0
        reply.take(10)  # error, number, leader
        return reply.count()
