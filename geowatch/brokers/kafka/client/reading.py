"""Reads records outside any group: forwards, backwards, as samples, by time, and at given positions."""

import asyncio
import contextlib
from collections import defaultdict, deque
from collections.abc import Mapping

from aiokafka.errors import OffsetOutOfRangeError, TopicAuthorizationFailedError

from geowatch.brokers.errors import BrokerError
from geowatch.brokers.interface import READ_BYTES
from geowatch.brokers.kafka.client.cluster import Cluster
from geowatch.brokers.kafka.client.offsets import EARLIEST, LATEST, ListOffsetsCall, Offsets, offset_at
from geowatch.brokers.kafka.client.retry import RetriableError, retry, timely_answers
from geowatch.brokers.kafka.protocol.batches import MAX_RECORDS, committed_records
from geowatch.brokers.kafka.protocol.fetch import FetchCall, FetchedPartition, FetchPosition, FetchReply
from geowatch.brokers.types import FetchResult, HeadRecord, Partition, Record, Watermarks

FIRST_TRY_BYTES = 2048
GROWTH = 8
MAX_ROUNDS = 8

MAX_OFFSET = 2**63 - 1
USUAL_RECORD_BYTES = 256
MAX_PAGE_BYTES = 32 << 20
MAX_WIDENINGS = 8
"""How often `read_back` looks four times further back across gaps, before it returns a short page."""


async def head_records(
    cluster: Cluster, positions: Mapping[Partition, int], budget: int
) -> dict[Partition, HeadRecord]:
    """Find the first record at each position. Too large a batch is not sent, so each round asks for more."""
    layouts = await cluster.layouts({partition.topic for partition in positions})
    leaders = {p: layouts[p.topic].leaders.get(p.number, -1) for p in positions if p.topic in layouts}
    pending = {
        p: FetchPosition(max(0, at), FIRST_TRY_BYTES)
        for p, at in positions.items()
        if leaders.get(p, -1) >= 0
    }
    found: dict[Partition, HeadRecord] = {}
    for _ in range(MAX_ROUNDS):
        if not pending or budget <= 0:
            break
        asked: dict[int, dict[Partition, FetchPosition]] = defaultdict(dict)
        for partition in _within_budget(pending, budget):
            asked[leaders[partition]][partition] = pending[partition]
        requests = {node: _fetch_heads(cluster, node, asked[node]) for node in asked}
        answers, _ = await timely_answers(requests, cluster.settings.straggler_wait)
        for node, wanted in asked.items():
            outcomes, cost = answers.get(node, ({}, 0))
            budget -= cost
            for partition in wanted:
                if isinstance(outcome := outcomes.get(partition), FetchPosition):
                    pending[partition] = outcome
                    continue
                del pending[partition]
                if outcome is not None:
                    found[partition] = outcome
        unanswered = asked.keys() - answers.keys()
        pending = {p: wanted for p, wanted in pending.items() if leaders[p] not in unanswered}
    return found


def _within_budget(pending: Mapping[Partition, FetchPosition], budget: int) -> list[Partition]:
    chosen: list[Partition] = []
    for partition, wanted in pending.items():
        budget -= wanted.max_bytes
        if chosen and budget < 0:
            break
        chosen.append(partition)
    return chosen


async def _fetch_heads(
    cluster: Cluster, node: int, asked: Mapping[Partition, FetchPosition]
) -> tuple[dict[Partition, HeadRecord | FetchPosition], int]:
    """Fetch from one broker. Return each partition's head record or next request, and the bytes used."""
    reply: FetchReply = await cluster.ask(node, FetchCall(asked), "records")
    outcomes: dict[Partition, HeadRecord | FetchPosition] = {}
    out_of_range: dict[str, list[int]] = defaultdict(list)
    denied: dict[str, str] = {}
    cost = 0
    for partition, wanted in asked.items():
        if (fetched := reply.partitions.get(partition)) is None:
            continue
        if fetched.error == OffsetOutOfRangeError.errno:
            out_of_range[partition.topic].append(partition.number)
        elif fetched.error == TopicAuthorizationFailedError.errno:
            if partition.topic not in denied:  # Naming the principal may need a read of its certificate.
                denied[partition.topic] = str(cluster.failure(fetched.error, "Read", topic=partition.topic))
            outcomes[partition] = HeadRecord(True, None, denied[partition.topic])
        elif fetched.error:
            cluster.forget(partition.topic)
        else:
            with contextlib.suppress(BrokerError):
                outcomes[partition] = _head_or_next_fetch(
                    partition, wanted, fetched, had_no_size_limit=cost == 0
                )
        cost += len(fetched.data)
    if out_of_range:
        starts: Offsets = await cluster.ask(node, ListOffsetsCall(out_of_range, EARLIEST))
        for topic, rows in starts.items():
            for partition, start in ((Partition(topic, n), start) for n, error, start in rows if not error):
                expired = start > asked[partition].position
                outcomes[partition] = (
                    FetchPosition(start, FIRST_TRY_BYTES) if expired else HeadRecord(False, None)
                )
    return outcomes, cost


def _head_or_next_fetch(
    partition: Partition, wanted: FetchPosition, fetched: FetchedPartition, *, had_no_size_limit: bool
) -> HeadRecord | FetchPosition:
    records, position = committed_records(partition, fetched.data, fetched.aborted, wanted.position, 1)
    if records:
        return HeadRecord(True, records[0].timestamp_ms)
    if position >= fetched.end:
        return HeadRecord(False, None)
    if position >= fetched.stable_end:
        return HeadRecord(True, None)  # An open transaction is here, and may still commit.
    if not fetched.data and had_no_size_limit:
        return HeadRecord(False, None)  # Compaction has removed all the rest.
    return FetchPosition(position, wanted.max_bytes * GROWTH)


async def read(
    cluster: Cluster,
    partition: Partition,
    position: int,
    max_bytes: int = READ_BYTES,
    wait: float = 0,
    count: int = MAX_RECORDS,
) -> FetchResult:
    position = min(max(position, 0), MAX_OFFSET)

    async def attempt() -> FetchResult:
        nonlocal position
        call = FetchCall({partition: FetchPosition(position, max(1, max_bytes))}, wait)
        reply: FetchReply = await cluster.ask_leader(
            partition, "Read", call, "waiting" if wait else "records", wait
        )
        if (fetched := reply.partitions.get(partition)) is None:
            await asyncio.sleep(min(reply.throttle_seconds, cluster.settings.timeout))
            raise RetriableError(
                f"Kafka throttles reads of topic {partition.topic}: raise this client's quota."
            )
        if fetched.error == OffsetOutOfRangeError.errno:
            if (start := await offset_at(cluster, partition, EARLIEST)) > position:
                position = start
                raise RetriableError(f"Retention deletes topic {partition.topic} faster than it is read.")
            await asyncio.sleep(wait)
            return FetchResult([], position, 0)
        if fetched.error:
            raise cluster.failure(fetched.error, "Read", topic=partition.topic)
        return FetchResult(
            *committed_records(partition, fetched.data, fetched.aborted, position, count), len(fetched.data)
        )

    return await retry(attempt, cluster.settings.timeout)


async def sample(
    cluster: Cluster, partition: Partition, earlier: Watermarks, later: Watermarks, at: float, count: int
) -> FetchResult:
    first = max(earlier.end, later.start)
    if first >= later.end or count <= 0:
        return FetchResult([], later.end, 0)
    position = min(first + int(at * (later.end - first)), later.end - 1)
    count = min(count, later.end - position)
    fetched = await read(cluster, partition, position, count * USUAL_RECORD_BYTES, count=count)
    records = [record for record in fetched.records if record.position < later.end]
    return FetchResult(records, min(fetched.next_position, later.end), fetched.fetched_bytes)


async def read_back(
    cluster: Cluster, partition: Partition, floor: int, before: int, count: int
) -> FetchResult:
    lowest = max(floor, await offset_at(cluster, partition, EARLIEST))
    before = min(before, await offset_at(cluster, partition, LATEST))
    records: list[Record] = []
    cost, width = 0, count
    for _ in range(MAX_WIDENINGS):
        if before <= lowest or len(records) >= count:
            break
        start = max(lowest, before - width)
        page = await _last_between(cluster, partition, start, before, count - len(records))
        records += page.records
        before, cost, width = page.next_position, cost + page.fetched_bytes, 4 * width
        if before > start:
            break
    return FetchResult(records, floor if before <= lowest else before, cost)


async def _last_between(
    cluster: Cluster, partition: Partition, start: int, end: int, count: int
) -> FetchResult:
    """Return the last `count` records of a range. Kafka only reads forwards, so older ones are dropped."""
    kept: deque[Record] = deque()
    position, before, cost, size = start, start, 0, 0
    while position < end:
        left = min(end - position, MAX_RECORDS)
        fetched = await read(
            cluster, partition, position, min(READ_BYTES, 4 * USUAL_RECORD_BYTES * left), count=left
        )
        cost += fetched.fetched_bytes
        for record in fetched.records:
            if record.position < end:
                kept.append(record)
                size += len(record.value or b"")
            while len(kept) > count or (size > MAX_PAGE_BYTES and len(kept) > 1):
                size -= len(kept.popleft().value or b"")
                before = kept[0].position
        if fetched.next_position <= position:
            break
        position = fetched.next_position
    return FetchResult(list(reversed(kept)), before, cost)


async def position_at(cluster: Cluster, partition: Partition, timestamp_ms: int) -> int:
    # The end is read first, so that a record which arrives meanwhile is not skipped.
    end = await offset_at(cluster, partition, LATEST)
    if (found := await offset_at(cluster, partition, min(max(timestamp_ms, 0), MAX_OFFSET))) >= 0:
        return found
    # A broker without a time index also answers -1, so do a binary search.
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
