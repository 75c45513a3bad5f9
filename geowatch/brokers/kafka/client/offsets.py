"""Asks leaders about the edges of their logs, with one request for any number of partitions."""

import struct
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Any

from geowatch.brokers.kafka.client.cluster import Cluster
from geowatch.brokers.kafka.client.retry import gather_answers, retry
from geowatch.brokers.kafka.protocol.metadata import TopicMetadata
from geowatch.brokers.kafka.protocol.transactions import DescribeProducersCall, ListTransactionsCall
from geowatch.brokers.kafka.protocol.wire import Encoder, KafkaRequest, WireDecoder
from geowatch.brokers.types import OpenTransaction, Partition, Watermarks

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

    def __init__(self, partitions: PartitionNumbers, timestamp: int, *, committed: bool = False) -> None:
        """The end is the high watermark, as in Kafka's own tools. With `committed` it is the stable end."""
        self._committed = committed
        self._partitions = partitions
        self._timestamp = timestamp

    def encode(self, out: Encoder, version: int) -> None:
        out.row("ib", -1, self._committed).count(len(self._partitions))
        for topic, numbers in self._partitions.items():
            out.text(topic).count(len(numbers))
            out.data += b"".join([_REQUEST_ROW.pack(number, self._timestamp) for number in numbers])

    def decode(self, reply: WireDecoder, version: int) -> Offsets:
        reply.int32()  # throttle time
        return {reply.text(): list(reply.rows(_REPLY_ROW)) for _ in range(reply.count())}


async def watermarks(cluster: Cluster, topics: Collection[str]) -> dict[Partition, Watermarks]:
    by_leader = _by_leader(await cluster.layouts(topics, LAYOUT_FRESH_SECONDS))
    requests = {node: _watermarks_on(cluster, node, by_leader[node]) for node in by_leader}
    answers, failures = await gather_answers(requests, cluster.settings.straggler_wait)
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
    replies, failures = await gather_answers(requests, None)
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


async def stable_ends(cluster: Cluster, earlier: Mapping[Partition, Watermarks]) -> dict[Partition, int]:
    """Read the stable ends after the high watermarks, so that new records cannot look like a transaction."""
    topics = {partition.topic for partition in earlier}
    replies = await _ask_leaders(cluster, topics, lambda own: ListOffsetsCall(own, LATEST, committed=True))
    return {
        partition: min(end, earlier[partition].end)
        for reply in replies.values()
        for topic, rows in reply.items()
        for number, error, end in rows
        if not error and end >= 0 and (partition := Partition(topic, number)) in earlier
    }


async def open_transactions(
    cluster: Cluster, partitions: Collection[Partition]
) -> dict[Partition, OpenTransaction]:
    topics = {partition.topic for partition in partitions}
    replies = await _ask_leaders(cluster, topics, DescribeProducersCall, only=frozenset(partitions))
    oldest = {
        partition: (node, min(in_transaction, key=lambda producer: producer.transaction_start))
        for node, reply in replies.items()
        for partition, producers in reply.items()
        if (in_transaction := [producer for producer in producers if producer.transaction_start >= 0])
    }
    if not oldest:
        return {}
    call = ListTransactionsCall({producer.id for _, producer in oldest.values()})
    requests = {node: cluster.ask(node, call) for node in cluster.nodes}
    listings, _ = await gather_answers(requests, cluster.settings.straggler_wait)
    names = {producer: name for listing in listings.values() for producer, name in listing.items()}
    return {
        partition: OpenTransaction(producer, start, last_write_ms, names.get(producer), node)
        for partition, (node, (producer, last_write_ms, start)) in oldest.items()
    }


def _by_leader(
    layouts: Mapping[str, TopicMetadata], only: Collection[Partition] | None = None
) -> dict[int, dict[str, list[int]]]:
    by_leader: dict[int, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for topic, layout in layouts.items():
        for number, leader in layout.leaders.items():
            if leader >= 0 and (only is None or (topic, number) in only):
                by_leader[leader][topic].append(number)
    return by_leader


async def _ask_leaders(
    cluster: Cluster,
    topics: Collection[str],
    call: Callable[[PartitionNumbers], KafkaRequest[Any]],
    *,
    only: Collection[Partition] | None = None,
) -> dict[int, Any]:
    """Send each leader one request about its partitions. A leader that fails or is late is left out."""
    by_leader = _by_leader(await cluster.layouts(topics), only)
    requests = {node: cluster.ask(node, call(own)) for node, own in by_leader.items()}
    return (await gather_answers(requests, cluster.settings.straggler_wait))[0]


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
