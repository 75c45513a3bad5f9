"""Reads records outside any group: forwards, backwards, as samples, by time, and at given positions."""

import asyncio
import contextlib
from collections import defaultdict, deque
from collections.abc import Collection, Mapping

from aiokafka.errors import OffsetOutOfRangeError, TopicAuthorizationFailedError

from geowatch.brokers.errors import BrokerError
from geowatch.brokers.interface import READ_BYTES
from geowatch.brokers.kafka.client.admin import limits
from geowatch.brokers.kafka.client.cluster import Cluster
from geowatch.brokers.kafka.client.offsets import EARLIEST, LATEST, ListOffsetsCall, Offsets, offset_at
from geowatch.brokers.kafka.client.retry import RetriableError, gather_answers, retry
from geowatch.brokers.kafka.protocol.batches import MAX_READ_BYTES, MAX_RECORDS, decode_batches
from geowatch.brokers.kafka.protocol.fetch import FetchCall, FetchedPartition, FetchPosition, FetchReply
from geowatch.brokers.types import FetchResult, HeadRecord, Partition, Record, Watermarks

FIRST_TRY_BYTES = 2048
GROWTH = 8
MAX_ROUNDS = 8

MAX_OFFSET = 2**63 - 1
USUAL_RECORD_BYTES = 256
SAMPLE_EXPANDED_BYTES = 1 << 20
"""A sample decompresses no further batch after this much."""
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
        answers, _ = await gather_answers(requests, cluster.settings.straggler_wait)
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
    withheld: list[Partition] = []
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
        elif cost == 0 and _is_withheld(fetched, wanted.position):  # The first batch has no size limit.
            withheld.append(partition)
        else:
            with contextlib.suppress(BrokerError):
                outcomes[partition] = _head_or_next_fetch(partition, wanted, fetched)
        cost += len(fetched.data)
    if withheld:
        compacted = await _compacted(cluster, {partition.topic for partition in withheld})
        outcomes |= {p: HeadRecord(False, None) for p in withheld if p.topic in compacted}
    if out_of_range:
        starts: Offsets = await cluster.ask(node, ListOffsetsCall(out_of_range, EARLIEST))
        for topic, rows in starts.items():
            for partition, start in ((Partition(topic, n), start) for n, error, start in rows if not error):
                expired = start > asked[partition].position
                outcomes[partition] = (
                    FetchPosition(start, FIRST_TRY_BYTES) if expired else HeadRecord(False, None)
                )
    return outcomes, cost


def _is_withheld(fetched: FetchedPartition, position: int) -> bool:
    """Whether a fetch is empty although the log goes on.

    Tiered storage answers so, with no error, when a remote read is slow: the records exist, and may come at
    the next request. Only on a compacted topic, which is never tiered, can all of them have been removed.
    """
    return not fetched.data and position < fetched.stable_end


async def _compacted(cluster: Cluster, topics: Collection[str]) -> set[str]:
    return {topic for topic, found in (await limits(cluster, topics)).items() if found.compacted}


def _head_or_next_fetch(
    partition: Partition, wanted: FetchPosition, fetched: FetchedPartition
) -> HeadRecord | FetchPosition:
    records, position, _ = decode_batches(partition, fetched.data, fetched.aborted, wanted.position, 1)
    if records:
        return HeadRecord(True, records[0].timestamp_ms)
    if position >= fetched.end:
        return HeadRecord(False, None)
    if position >= fetched.stable_end:
        return HeadRecord(True, None)  # An open transaction is here, and may still commit.
    return FetchPosition(position, wanted.max_bytes * GROWTH)


async def read(
    cluster: Cluster,
    partition: Partition,
    position: int,
    max_bytes: int = READ_BYTES,
    wait: float = 0,
    count: int = MAX_RECORDS,
    enough_bytes: int = MAX_READ_BYTES,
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
        if _is_withheld(fetched, position):
            if await _compacted(cluster, [partition.topic]):
                return FetchResult([], fetched.stable_end, 0)
            raise RetriableError(
                f"Kafka sent no records at offset {position} of topic {partition.topic}, partition "
                f"{partition.number}, although it has some. Remote storage may be slow: try again, or raise "
                "the broker's remote.fetch.max.wait.ms."
            )
        return decode_batches(partition, fetched.data, fetched.aborted, position, count, enough_bytes)

    return await retry(attempt, cluster.settings.timeout)


async def sample(
    cluster: Cluster, partition: Partition, earlier: Watermarks, later: Watermarks, at: float, count: int
) -> FetchResult:
    first = max(earlier.end, later.start)
    if first >= later.end or count <= 0:
        return FetchResult([], later.end, 0)
    position = min(first + int(at * (later.end - first)), later.end - 1)
    count = min(count, later.end - position)
    max_bytes = count * USUAL_RECORD_BYTES
    fetched = await read(
        cluster, partition, position, max_bytes, count=count, enough_bytes=SAMPLE_EXPANDED_BYTES
    )
    records = [record for record in fetched.records if record.position < later.end]
    return FetchResult(
        records, min(fetched.next_position, later.end), fetched.fetched_bytes, fetched.expanded_bytes
    )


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
