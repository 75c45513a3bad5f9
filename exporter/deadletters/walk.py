"""A topic's letters, newest first, at a cost that follows what is read and not what is stored."""

import asyncio
import heapq
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from exporter.deadletters.letter import DeadLetter, weight
from exporter.deadletters.spans import Span
from geowatch.brokers import Broker, Partition
from geowatch.errors import Unavailable

Kept = TypeVar("Kept")

_READS_AT_ONCE = 16
_MOST_RECORDS = 2000
_READ_BYTES = 4 << 20


class _Waiting(NamedTuple, Generic[Kept]):
    timestamp_ms: int
    position: int
    kept: Kept


@dataclass(slots=True)
class _Lane(Generic[Kept]):
    partition: Partition
    floor: int
    before: int
    count: int
    waiting: deque[_Waiting[Kept]] = field(default_factory=deque)


class Walk(Generic[Kept]):
    """Merges the partitions by time. Of each letter only what `keep` gives is held, not its payload."""

    def __init__(
        self,
        broker: Broker,
        spans: Mapping[Partition, Span],
        keep: Callable[[DeadLetter], Kept],
        expected: int,
    ) -> None:
        self._broker, self._keep = broker, keep
        spans = {partition: span for partition, span in spans.items() if span.start < span.end}
        count = min(expected, 2 * expected // max(len(spans), 1) + 2, 128)
        self._lanes = [_Lane[Kept](partition, *span, count) for partition, span in spans.items()]
        self._unread = list(range(len(self._lanes)))
        self._heads: list[tuple[int, int]] = []
        self.passed = 0
        self.bytes_read = 0

    def __aiter__(self) -> "Walk[Kept]":
        return self

    async def __anext__(self) -> Kept:
        while self._unread:
            some, self._unread = self._unread[:_READS_AT_ONCE], self._unread[_READS_AT_ONCE:]
            for failure in await asyncio.gather(*map(self._fill, some), return_exceptions=True):
                if failure is not None:
                    raise failure
        if not self._heads:
            raise StopAsyncIteration
        _, index = heapq.heappop(self._heads)
        lane = self._lanes[index]
        kept = lane.waiting.popleft().kept
        if lane.waiting:
            heapq.heappush(self._heads, (-lane.waiting[0].timestamp_ms, index))
        else:
            self._unread.append(index)
        self.passed += 1
        return kept

    def rest(self) -> dict[Partition, Span]:
        """What has not been handed out yet."""
        return {
            lane.partition: Span(lane.floor, end)
            for lane in self._lanes
            if (end := lane.waiting[0].position + 1 if lane.waiting else lane.before) > lane.floor
        }

    async def _fill(self, index: int) -> None:
        lane = self._lanes[index]
        while not lane.waiting and lane.before > lane.floor:
            run = await self._broker.read_back(lane.partition, lane.floor, lane.before, lane.count)
            if run.next_position >= lane.before:
                raise Unavailable(f"Partition {lane.partition.number} gave no records: try again shortly.")
            lane.before = run.next_position
            letters = [DeadLetter.of(lane.partition, record) for record in run.records]
            lane.waiting.extend(
                _Waiting(letter.timestamp_ms or 0, letter.record.position, self._keep(letter))
                for letter in letters
            )
            size = sum(map(weight, run.records))
            self.bytes_read += size
            fitting = _READ_BYTES * len(letters) // size if size else _MOST_RECORDS
            lane.count = max(1, min(2 * lane.count, _MOST_RECORDS, fitting))
        if lane.waiting:
            heapq.heappush(self._heads, (-lane.waiting[0].timestamp_ms, index))
