"""Counts by rule over time. Each letter is read once: a later call adds only what is new."""

import asyncio
import sys
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from exporter.deadletters.browse.browser import ReverseScan
from exporter.deadletters.letter import DeadLetter
from exporter.deadletters.ranges import PartitionRange, logs_of
from geowatch.api.deadletters import RuleSeries, Summary
from geowatch.brokers import Broker, Partition, Watermarks

BUCKETS = 60
MAX_RULES = 30
OTHER_RULES = "(other)"
_STEPS = (10, 30, 60, 300, 900, 3600, 6 * 3600, 86400, 7 * 86400)
_SECONDS_A_CALL = 3
_MOST_BYTES = 512 << 20


class CountedLetter(NamedTuple):
    partition: Partition
    position: int
    timestamp_ms: int | None
    rule: str


class RuleCounter:
    def __init__(self, broker: Broker, topic: str, most: int) -> None:
        self._broker, self._topic, self._most = broker, topic, most
        self._seen: list[CountedLetter] = []
        """Newest first, with no gap."""
        self._logs: Mapping[Partition, Watermarks] = {}
        self._older: dict[Partition, PartitionRange] = {}
        self._bytes = 0
        self._lock = asyncio.Lock()

    async def summary(self) -> Summary:
        async with self._lock:
            logs = await logs_of(self._broker, self._topic)
            records = sum(log.end - log.start for log in logs.values())
            deadline = time.monotonic() + _SECONDS_A_CALL
            await self._add_newer(logs, deadline)
            if len(self._seen) > records:
                self._forget()
                await self._add_newer(logs, deadline)
            if self._older and time.monotonic() < deadline:
                older, self._older = await self._walk(self._older, self._most - len(self._seen), deadline)
                self._seen = self._seen + older
            if len(self._seen) >= self._most or self._bytes > _MOST_BYTES:
                self._older = {}
            seen, counting = self._seen, bool(self._older)
        return await asyncio.to_thread(summarise, self._topic, records, seen, time.time(), counting)

    def _forget(self) -> None:
        self._seen, self._logs, self._older, self._bytes = [], {}, {}, 0

    async def _add_newer(self, logs: Mapping[Partition, Watermarks], deadline: float) -> None:
        if any(one not in logs or logs[one].end < log.end for one, log in self._logs.items()):
            self._forget()
        known = {partition: log.end_position for partition, log in self._logs.items()}
        fresh = {
            one: PartitionRange(max(known.get(one, 0), log.start_position), log.end_position)
            for one, log in logs.items()
        }
        newer, rest = await self._walk(fresh, self._most, deadline)
        if rest:
            # More came than one call can count. The count starts again, so that it has no gap.
            ends = {one: rest.get(one, PartitionRange(0, span.start)).end for one, span in fresh.items()}
            self._older = {one: PartitionRange(logs[one].start_position, end) for one, end in ends.items()}
            self._seen, self._bytes = [], 0
        elif any(logs[one].start != log.start for one, log in self._logs.items()):
            self._seen = [seen for seen in self._seen if seen.position >= logs[seen.partition].start_position]
        self._seen, self._logs = (newer + self._seen)[: self._most], logs

    async def _walk(
        self, spans: Mapping[Partition, PartitionRange], most: int, deadline: float
    ) -> tuple[list[CountedLetter], dict[Partition, PartitionRange]]:
        found: list[CountedLetter] = []
        walk = ReverseScan(self._broker, spans, _seen, max(most, 1))
        if most > 0:
            async for seen in walk:
                found.append(seen)
                if len(found) == most or time.monotonic() > deadline:
                    break
        self._bytes += walk.bytes_read
        return found, walk.rest()


def _seen(letter: DeadLetter) -> CountedLetter:
    return CountedLetter(
        letter.partition, letter.record.position, letter.timestamp_ms, sys.intern(letter.rule)
    )


def summarise(
    topic: str, records: int, seen: Sequence[CountedLetter], now: float, counting: bool = False
) -> Summary:
    """The buckets end now. A letter from the future is in the last; one without a time is in none."""
    oldest = min((one.timestamp_ms / 1000 for one in seen if one.timestamp_ms is not None), default=now)
    step = next((step for step in _STEPS if now - oldest < step * (BUCKETS - 1)), _STEPS[-1])
    first = int(now // step) - BUCKETS + 1
    totals = Counter(one.rule for one in seen)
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
