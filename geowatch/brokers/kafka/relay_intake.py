"""Reading a member's partitions: fetched ahead while a batch is worked on, and expanded only as needed."""

import asyncio
import logging
import random
from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass, field

from aiokafka.errors import OffsetOutOfRangeError

from geowatch.brokers.consumer import Batch
from geowatch.brokers.errors import BrokerError, TooLarge
from geowatch.brokers.kafka.client.cluster import Cluster
from geowatch.brokers.kafka.client.offsets import EARLIEST, offset_at
from geowatch.brokers.kafka.client.retry import RetriableError
from geowatch.brokers.kafka.protocol.batches import HEADER, MAX_EXPANDED_BYTES, BatchHeader, committed_records
from geowatch.brokers.kafka.protocol.fetch import FetchCall, FetchedPartition, FetchPosition, FetchReply
from geowatch.brokers.types import Partition, Record, unread

TAKE_RECORDS = 5000
TAKE_BYTES = 4 << 20
FETCH_BYTES = 6 << 20
"""Shared by the member's partitions, each within `PARTITION_BYTES`."""
PARTITION_BYTES = (32 << 10, 1 << 20)
EXPAND_RECORDS = 20_000
LONG_POLL = 0.5
RETRY_PAUSE = 0.2
_BEFORE_LENGTH_COUNTS = 12
_HEADER_BYTES = 64
"""What even an empty header takes in memory."""

log = logging.getLogger(__name__)


@dataclass
class _Piece:
    """What one fetch brought for one partition."""

    partition: Partition
    fetched: FetchedPartition
    expanded_to: int
    records: list[Record] = field(default_factory=list)


class Intake:
    """Reads on from the given positions. To go back, close it and make another."""

    def __init__(self, cluster: Cluster, topic: str, positions: Mapping[int, int | None]) -> None:
        self._cluster, self._topic = cluster, topic
        self._positions = dict(positions)
        """Past everything handed out; None for the earliest record."""
        self._moved: dict[int, int] = {}
        self._pieces: deque[_Piece] = deque()
        self._fetches: dict[int, asyncio.Task[None]] = {}
        self._busy: set[int] = set()
        """Partitions that are being fetched, or have a piece waiting."""
        self._starved: set[int] = set()
        least, most = PARTITION_BYTES
        self._share = min(most, max(least, FETCH_BYTES // max(1, len(positions))))

    def fetch(self, leaders: Mapping[int, int]) -> list[asyncio.Task[None]]:
        """Keep one fetch going to each leader whose last reply is used up. Raises what one of them met."""
        for node, task in list(self._fetches.items()):
            if task.done():
                self._fetches.pop(node).result()
        led = defaultdict(list)
        for number in self._positions:
            led[leaders.get(number, -1)].append(number)
        for node, numbers in led.items():
            if node not in self._fetches and self._busy.isdisjoint(numbers):
                self._busy.update(numbers)
                self._fetches[node] = asyncio.create_task(self._fetch(node, numbers))
        return list(self._fetches.values())

    def batches(self) -> list[Batch]:
        """What has arrived, up to the bounds of one take."""
        found: dict[int, list[Record]] = defaultdict(list)
        count, size = TAKE_RECORDS, TAKE_BYTES
        while self._pieces and count > 0 and size > 0:
            piece = self._pieces[0]
            number = piece.partition.number
            if not piece.records and not self._expand(piece):
                self._busy.discard(self._pieces.popleft().partition.number)
                continue
            records, used = _within(piece.records[:count], size)
            del piece.records[: len(records)]
            count, size = count - len(records), size - used
            found[number] += records
            position = piece.records[0].position if piece.records else piece.expanded_to
            self._positions[number] = self._moved[number] = position
        return [Batch(number, records) for number, records in found.items() if records]

    def moved(self) -> dict[int, int]:
        """The positions that have changed since the last call; markers alone also move them."""
        moved, self._moved = self._moved, {}
        return moved

    async def close(self) -> None:
        for task in self._fetches.values():
            task.cancel()
        await asyncio.gather(*self._fetches.values(), return_exceptions=True)

    def _expand(self, piece: _Piece) -> bool:
        before, fetched = piece.expanded_to, piece.fetched
        try:
            piece.records, piece.expanded_to = committed_records(
                piece.partition, fetched.data, fetched.aborted, before, EXPAND_RECORDS
            )
        except TooLarge:
            offsets = _rest_of_batch(fetched.data, before)[:EXPAND_RECORDS]
            why = f"the producer's batch expands beyond {MAX_EXPANDED_BYTES >> 20} MiB, so it was not read"
            piece.records, piece.expanded_to = [unread(offset, why) for offset in offsets], offsets.stop
        return piece.expanded_to > before

    async def _fetch(self, node: int, numbers: list[int]) -> None:
        waiting = set()
        try:
            waiting = await self._ask(node, numbers)
        except RetriableError:
            self._cluster.forget(self._topic)
            await asyncio.sleep(RETRY_PAUSE)
        except BrokerError:
            self._cluster.forget(self._topic)
            raise
        finally:
            self._busy -= set(numbers) - waiting

    async def _ask(self, node: int, numbers: list[int]) -> set[int]:
        """Returns the partitions that now have a piece waiting."""
        if node < 0:
            raise RetriableError("No leader.")
        # Only the first partition with records is sure to get a batch that is larger than its share.
        numbers = sorted(numbers, key=lambda number: (number not in self._starved, random.random()))
        partitions = [Partition(self._topic, number) for number in numbers]
        wanted = {each: FetchPosition(self._positions[each.number] or 0, self._share) for each in partitions}
        reply: FetchReply = await self._cluster.ask(node, FetchCall(wanted, LONG_POLL), "waiting", LONG_POLL)
        pieces, pause = [], reply.throttle_seconds
        for partition, fetched in reply.partitions.items():
            position = wanted[partition].position
            self._starved.discard(partition.number)
            if fetched.error:
                pause = max(pause, await self._mend(partition, fetched.error))
            elif fetched.data:
                pieces.append(_Piece(partition, fetched, position))
            elif fetched.stable_end > position:
                self._starved.add(partition.number)
        if not pieces:
            await asyncio.sleep(min(pause, self._cluster.settings.timeout))
        self._pieces += pieces
        return {piece.partition.number for piece in pieces}

    async def _mend(self, partition: Partition, code: int) -> float:
        """Returns how long to pause before asking again."""
        if code != OffsetOutOfRangeError.errno:
            failure = self._cluster.failure(code, "Read", topic=self._topic)
            if not isinstance(failure, RetriableError):
                raise failure
            return RETRY_PAUSE
        position = self._positions[partition.number]
        start = self._positions[partition.number] = await offset_at(self._cluster, partition, EARLIEST)
        if position is not None:
            message = "Offset %d of %s, partition %d, is not in the log; reading on from its start, at %d."
            log.warning(message, position, self._topic, partition.number, start)
        return 0


def _rest_of_batch(data: bytes, position: int) -> range:
    """The offsets from `position` to the end of the first batch that reaches past it."""
    at = 0
    while (header := BatchHeader._make(HEADER.unpack_from(data, at))).end <= position:
        at += _BEFORE_LENGTH_COUNTS + header.length
    return range(max(position, header.offset), header.end)


def _within(records: list[Record], room: int) -> tuple[list[Record], int]:
    """The first records, up to the one that fills the room; and their size."""
    size = _size(records)
    if size <= room:
        return records, size
    count = size = 0
    while size < room:
        size += _size(records[count : count + 1])
        count += 1
    return records[:count], size


def _size(records: list[Record]) -> int:
    size = sum([len(record.value or b"") + len(record.key or b"") for record in records])
    headers = [header for record in records if record.headers for header in record.headers]
    return size + sum([_HEADER_BYTES + len(name) + len(value or b"") for name, value in headers])
