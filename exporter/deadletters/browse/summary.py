"""Counts letters by rule and time. Each letter is read once: a later call adds only the new ones."""

import asyncio
import sys
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from exporter.deadletters.browse.browser import ReverseScan
from exporter.deadletters.letter import DeadLetter
from exporter.deadletters.ranges import read_watermarks, record_count
from geowatch.api.deadletters import RuleSeries, Summary
from geowatch.brokers import Broker, Partition, Watermarks

BUCKETS = 60
MAX_RULES = 30
OTHER_RULES = "(other)"
_BUCKET_SECONDS = (10, 30, 60, 300, 900, 3600, 6 * 3600, 86400, 7 * 86400)
_SECONDS_PER_CALL = 3
_MAX_BYTES = 512 << 20


class CountedLetter(NamedTuple):
    partition: Partition
    position: int
    timestamp_ms: int | None
    rule: str


class RuleCounter:
    def __init__(self, broker: Broker, topic: str, limit: int) -> None:
        self._broker, self._topic, self._limit = broker, topic, limit
        self._seen: list[CountedLetter] = []
        """The counted letters, newest first, with no gap."""
        self._watermarks: Mapping[Partition, Watermarks] = {}
        self._older: dict[Partition, range] = {}
        self._bytes = 0
        self._lock = asyncio.Lock()

    async def summary(self) -> Summary:
        async with self._lock:
            watermarks = await read_watermarks(self._broker, self._topic)
            records = record_count(watermarks)
            deadline = time.monotonic() + _SECONDS_PER_CALL
            await self._add_newer(watermarks, deadline)
            if len(self._seen) > records:
                self._reset()
                await self._add_newer(watermarks, deadline)
            if self._older and time.monotonic() < deadline:
                older, self._older = await self._scan(self._older, self._limit - len(self._seen), deadline)
                self._seen = self._seen + older
            if len(self._seen) >= self._limit or self._bytes > _MAX_BYTES:
                self._older = {}
            seen, counting = self._seen, bool(self._older)
        return await asyncio.to_thread(summarise, self._topic, records, seen, time.time(), counting)

    def _reset(self) -> None:
        self._seen, self._watermarks, self._older, self._bytes = [], {}, {}, 0

    async def _add_newer(self, watermarks: Mapping[Partition, Watermarks], deadline: float) -> None:
        for partition, old in self._watermarks.items():
            if partition not in watermarks or watermarks[partition].end < old.end:
                self._reset()
                break
        starts = {partition: marks.start_position for partition, marks in watermarks.items()}
        known = {partition: marks.end_position for partition, marks in self._watermarks.items()}
        added = {
            partition: range(max(known.get(partition, 0), marks.start_position), marks.end_position)
            for partition, marks in watermarks.items()
        }
        newer, rest = await self._scan(added, self._limit, deadline)
        if rest:
            # More letters arrived than one call can count. The count starts again, so that it has no gap.
            self._seen, self._bytes = [], 0
            self._older = {
                partition: range(starts[partition], rest[partition].stop if partition in rest else new.start)
                for partition, new in added.items()
            }
        elif any(watermarks[partition].start != marks.start for partition, marks in self._watermarks.items()):
            self._seen = [letter for letter in self._seen if letter.position >= starts[letter.partition]]
        self._seen, self._watermarks = (newer + self._seen)[: self._limit], watermarks

    async def _scan(
        self, ranges: Mapping[Partition, range], limit: int, deadline: float
    ) -> tuple[list[CountedLetter], dict[Partition, range]]:
        found: list[CountedLetter] = []
        scan = ReverseScan(self._broker, ranges, _counted_letter, max(limit, 1))
        if limit > 0:
            async for letter in scan:
                found += [letter] if letter else []
                if len(found) == limit or time.monotonic() > deadline:
                    break
        self._bytes += scan.bytes_read
        return found, scan.remaining()


def _counted_letter(letter: DeadLetter) -> CountedLetter:
    return CountedLetter(
        letter.partition, letter.record.position, letter.timestamp_ms, sys.intern(letter.rule)
    )


def summarise(
    topic: str, records: int, seen: Sequence[CountedLetter], now: float, counting: bool = False
) -> Summary:
    """Count in buckets that end now. A future letter is in the last one; a letter with no time is in none."""
    times = (letter.timestamp_ms / 1000 for letter in seen if letter.timestamp_ms is not None)
    age = now - min(times, default=now)
    step = next((step for step in _BUCKET_SECONDS if age < step * (BUCKETS - 1)), _BUCKET_SECONDS[-1])
    first = int(now // step) - BUCKETS + 1
    totals = Counter(letter.rule for letter in seen)
    counts = {rule: [0] * BUCKETS for rule, _ in totals.most_common(MAX_RULES)}
    if rare := sum(total for rule, total in totals.items() if rule not in counts):
        counts[OTHER_RULES], totals[OTHER_RULES] = [0] * BUCKETS, rare
    for _, _, timestamp_ms, rule in seen:
        if timestamp_ms is not None:
            bucket = min(max(timestamp_ms // 1000 // step - first, 0), BUCKETS - 1)
            (counts.get(rule) or counts[OTHER_RULES])[bucket] += 1
    return Summary(
        topic=topic,
        records=records,
        counted=len(seen),
        times=[datetime.fromtimestamp((first + bucket) * step, UTC) for bucket in range(BUCKETS)],
        rules=[RuleSeries(rule=rule, total=totals[rule], counts=series) for rule, series in counts.items()],
        bucket_seconds=step,
        counting=counting,
    )
