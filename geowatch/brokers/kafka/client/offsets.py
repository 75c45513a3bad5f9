"""Fetches watermarks, with two requests to each leader for any number of partitions."""

import struct
from collections import defaultdict
from collections.abc import Collection, Mapping

from geowatch.brokers.kafka.client.cluster import Cluster
from geowatch.brokers.kafka.client.retry import retry, timely_answers
from geowatch.brokers.kafka.protocol.wire import Decoder, Encoder, KafkaRequest
from geowatch.brokers.types import Partition, Watermarks

EARLIEST, LATEST = -2, -1
LAYOUT_FRESH_SECONDS = 1.0
"""A poll that has just listed its topics does not list them again."""

_REQUEST_ROW = struct.Struct(">iq")
_REPLY_ROW = struct.Struct(">ih8xq")

PartitionNumbers = Mapping[str, Collection[int]]
Offsets = dict[str, list[tuple[int, int, int]]]
"""By topic: partition, error code, offset."""


class ListOffsetsCall(KafkaRequest[Offsets]):
    KEY, VERSIONS, FLEXIBLE_FROM = 2, range(2, 4), 6

    def __init__(self, partitions: PartitionNumbers, timestamp: int) -> None:
        self._partitions = partitions
        self._timestamp = timestamp

    def encode(self, out: Encoder, version: int) -> None:
        # As an uncommitted reader, so that the end is the high watermark, as in Kafka's own tools.
        out.row("ib", -1, 0).count(len(self._partitions))
        for topic, numbers in self._partitions.items():
            out.text(topic).count(len(numbers))
            out.data += b"".join([_REQUEST_ROW.pack(number, self._timestamp) for number in numbers])

    def decode(self, reply: Decoder, version: int) -> Offsets:
        reply.int32()  # throttle time
        return {reply.text(): list(reply.rows(_REPLY_ROW)) for _ in range(reply.count())}


async def watermarks(cluster: Cluster, topics: Collection[str]) -> dict[Partition, Watermarks]:
    by_leader: dict[int, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for topic, layout in (await cluster.layouts(topics, LAYOUT_FRESH_SECONDS)).items():
        for number, leader in layout.leaders.items():
            by_leader[leader][topic].append(number)
    by_leader.pop(-1, None)
    requests = {node: _watermarks_on(cluster, node, by_leader[node]) for node in by_leader}
    answers, failures = await timely_answers(requests, cluster.settings.straggler_wait)
    for node in by_leader.keys() - answers.keys():
        for topic in by_leader[node]:
            cluster.forget(topic)
    if failures and not answers and len(failures) >= len(cluster.nodes):
        raise next(iter(failures.values()))
    found: dict[Partition, Watermarks] = {}
    for answer in answers.values():
        found |= answer
    return found


async def _watermarks_on(
    cluster: Cluster, node: int, partitions: PartitionNumbers
) -> dict[Partition, Watermarks]:
    """Request starts and ends together. Leave out a partition if retention moved its start past that end."""
    requests = {edge: cluster.ask(node, ListOffsetsCall(partitions, edge)) for edge in (EARLIEST, LATEST)}
    replies, failures = await timely_answers(requests, None)
    if failures:
        raise next(iter(failures.values()))
    starts, ends = replies[EARLIEST], replies[LATEST]
    found = {}
    for topic, rows in ends.items():
        first = {number: offset for number, error, offset in starts.get(topic, ()) if not error}
        for number, error, end in rows:
            if not error and 0 <= (start := first.get(number, -1)) <= end:
                found[Partition(topic, number)] = Watermarks(start, end, start, end)
            else:
                cluster.forget(topic)
    return found


async def offset_at(cluster: Cluster, partition: Partition, timestamp: int) -> int:
    """Return the offset for a time, EARLIEST or LATEST. Return -1 if no record is that late."""
    topic, number = partition

    async def attempt() -> int:
        call = ListOffsetsCall({topic: [number]}, timestamp)
        replies: Offsets = await cluster.ask_leader(partition, "Describe", call)
        _, error, offset = replies[topic][0]
        if error:
            raise cluster.failure(error, "Describe", topic=topic)
        return offset

    return await retry(attempt, cluster.settings.timeout)
