"""Reading one partition: forwards, backwards, at random and by time."""

import asyncio
from collections import deque

from aiokafka.errors import OffsetOutOfRangeError

from geowatch.brokers.interface import READ_BYTES
from geowatch.brokers.kafka.asking import Passing, patiently
from geowatch.brokers.kafka.batches import MAX_RECORDS, committed_records
from geowatch.brokers.kafka.cluster import Cluster
from geowatch.brokers.kafka.fetch import FetchCall, FetchReply, Wanted
from geowatch.brokers.kafka.offsets import EARLIEST, LATEST, offset_at
from geowatch.brokers.types import Log, Partition, Record, Run

MAX_OFFSET = 2**63 - 1
USUAL_RECORD_BYTES = 256
MAX_PAGE_BYTES = 32 << 20
WIDENINGS = 8
"""How often `read_back` looks four times further back across gaps, before it gives a short page."""


async def read(
    cluster: Cluster,
    partition: Partition,
    position: int,
    max_bytes: int = READ_BYTES,
    wait: float = 0,
    count: int = MAX_RECORDS,
) -> Run:
    position = min(max(position, 0), MAX_OFFSET)

    async def attempt() -> Run:
        nonlocal position
        call = FetchCall({partition: Wanted(position, max(1, max_bytes))}, wait)
        reply: FetchReply = await cluster.ask_leader(
            partition, "Read", call, "waiting" if wait else "records", wait
        )
        if (fetched := reply.partitions.get(partition)) is None:
            await asyncio.sleep(min(reply.throttle_seconds, cluster.settings.timeout))
            raise Passing(f"Kafka holds back reads of topic {partition.topic}: raise this client's quota.")
        if fetched.error == OffsetOutOfRangeError.errno:
            if (start := await offset_at(cluster, partition, EARLIEST)) > position:
                position = start
                raise Passing(f"Retention outruns the reading of topic {partition.topic}.")
            await asyncio.sleep(wait)
            return Run([], position, 0)
        if fetched.error:
            raise cluster.failure(fetched.error, "Read", topic=partition.topic)
        return Run(
            *committed_records(partition, fetched.data, fetched.aborted, position, count), len(fetched.data)
        )

    return await patiently(attempt, cluster.settings.timeout)


async def sample(
    cluster: Cluster, partition: Partition, earlier: Log, later: Log, at: float, count: int
) -> Run:
    first = max(earlier.end, later.start)
    if first >= later.end or count <= 0:
        return Run([], later.end, 0)
    position = min(first + int(at * (later.end - first)), later.end - 1)
    count = min(count, later.end - position)
    run = await read(cluster, partition, position, count * USUAL_RECORD_BYTES, count=count)
    records = [record for record in run.records if record.position < later.end]
    return Run(records, min(run.next_position, later.end), run.fetched_bytes)


async def read_back(cluster: Cluster, partition: Partition, floor: int, before: int, count: int) -> Run:
    lowest = max(floor, await offset_at(cluster, partition, EARLIEST))
    before = min(before, await offset_at(cluster, partition, LATEST))
    records: list[Record] = []
    cost, width = 0, count
    for _ in range(WIDENINGS):
        if before <= lowest or len(records) >= count:
            break
        start = max(lowest, before - width)
        page = await _last_between(cluster, partition, start, before, count - len(records))
        records += page.records
        before, cost, width = page.next_position, cost + page.fetched_bytes, 4 * width
        if before > start:
            break
    return Run(records, floor if before <= lowest else before, cost)


async def _last_between(cluster: Cluster, partition: Partition, start: int, end: int, count: int) -> Run:
    """Kafka only reads forwards, so older records make room for newer ones."""
    kept: deque[Record] = deque()
    position, before, cost, size = start, start, 0, 0
    while position < end:
        left = min(end - position, MAX_RECORDS)
        run = await read(
            cluster, partition, position, min(READ_BYTES, 4 * USUAL_RECORD_BYTES * left), count=left
        )
        cost += run.fetched_bytes
        for record in run.records:
            if record.position < end:
                kept.append(record)
                size += len(record.value or b"")
            while len(kept) > count or (size > MAX_PAGE_BYTES and len(kept) > 1):
                size -= len(kept.popleft().value or b"")
                before = kept[0].position
        if run.next_position <= position:
            break
        position = run.next_position
    return Run(list(reversed(kept)), before, cost)


async def position_at(cluster: Cluster, partition: Partition, timestamp_ms: int) -> int:
    # The end is read first, so that a record which arrives meanwhile is not passed over.
    end = await offset_at(cluster, partition, LATEST)
    if (found := await offset_at(cluster, partition, min(max(timestamp_ms, 0), MAX_OFFSET))) >= 0:
        return found
    # A broker without a time index gives the same answer as one with no such record, so look.
    low, high = await offset_at(cluster, partition, EARLIEST), end
    probe = high - 1
    while low < high:
        records = (await read(cluster, partition, probe, 1, count=1)).records
        if records and (records[0].timestamp_ms or 0) >= timestamp_ms:
            high = probe
        else:
            low = probe + 1
        probe = (low + high) // 2
    return high
