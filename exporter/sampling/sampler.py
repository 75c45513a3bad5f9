"""Reads short runs at random offsets among the records written since the last poll, within a budget."""

import asyncio
import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import NamedTuple

from exporter.monitor.snapshot import WatchedTopic
from exporter.sampling.reader import ReadSettings, RecordReader
from exporter.sampling.window import PollInterval, Window
from geowatch.analysis.attribution.sample import Fetch, SampledRecord, fetch_of
from geowatch.brokers import Broker, BrokerError, Denied, Partition, Record, TooLarge, Watermarks
from geowatch.brokers.interface import MAX_EXPANDED_BYTES
from geowatch.config.daemon import Config
from geowatch.config.salting import SamplerSettings

log = logging.getLogger(__name__)

RUN = 64
"""The number of records that one fetch asks for."""
MAX_RECORDS = 160_000
"""The limit for one window, over all topics. It bounds memory, whatever the number of distinct keys."""

_EVEN_PART = 0.2
"""This part of the budget is shared evenly, not by rate, so that small topics are sampled too."""
_SECONDS_SAVED = 2
"""Seconds of unspent budget that are kept, unless one poll adds more. It prevents a burst after idle time."""
_EXPANDED_PER_BYTE = 4
"""Decompression costs processor time, so this many expanded bytes use one byte of the budget."""
_CONCURRENT_FETCHES = 4
_PAUSE_WHEN_DENIED = 30
_WHOLE = 0.75
"""A reply with less than this part of the records asked for was cut short."""


class Budget:
    """Limits the bytes that are fetched. Each partition saves its share until that is enough for a fetch.

    A fetch also costs processor time and memory, so none is charged less than the budget over the
    allowed fetches a second.
    """

    def __init__(self, settings: SamplerSettings, random: Random) -> None:
        self.settings = settings
        self._random = random
        self._balance = 0.0
        self._savings: dict[Partition, float] = {}
        """The fraction of a fetch that each partition has saved."""
        self._costs: dict[str, float] = {}
        """What a fetch has lately cost on each topic."""

    def grant(self, written: Mapping[Partition, int], seconds: float) -> dict[Partition, int]:
        """Return how many fetches each partition may make, given its records of the last `seconds`."""
        rate = self.settings.bytes_per_second
        most = rate * max(min(seconds, self.settings.window), _SECONDS_SAVED)
        self._balance = min(self._balance + rate * seconds, most)
        total, least = sum(written.values()), self._min_cost
        granted = {}
        for partition, count in written.items():
            share = (1 - _EVEN_PART) * count / total + _EVEN_PART / len(written)
            earned = max(self._balance, 0) * share / max(self._costs.get(partition.topic, 0), least)
            saved = self._savings.get(partition)
            # Starting at random keeps partitions of equal rate from all fetching at once.
            saved = (self._random.random() if saved is None else saved) + earned
            self._savings[partition] = saved % 1
            if fetches := int(saved):
                granted[partition] = fetches
        return granted

    @property
    def _min_cost(self) -> float:
        fetches = min(self.settings.fetches_per_second, MAX_RECORDS / RUN / self.settings.window)
        return self.settings.bytes_per_second / fetches

    def knows_cost(self, topic: str) -> bool:
        return topic in self._costs

    def reserve(self, topic: str) -> float | None:
        """Set aside what a fetch is expected to cost; None when the budget is spent."""
        if self._balance <= 0:
            return None
        expected = max(self._costs.get(topic, 0), self._min_cost)
        self._balance -= expected
        return expected

    def charge(self, topic: str, reserved: float, fetched_bytes: int) -> None:
        self._balance += reserved - max(fetched_bytes, self._min_cost)
        if fetched_bytes:
            self._costs[topic] = 0.8 * self._costs.get(topic, fetched_bytes) + 0.2 * fetched_bytes

    def forget(self, topic: str) -> None:
        self._costs.pop(topic, None)
        self._savings = {partition: n for partition, n in self._savings.items() if partition.topic != topic}


@dataclass
class SampledTopic:
    """A topic that is being sampled."""

    window: Window
    read: Callable[[Sequence[Record]], list[SampledRecord]]
    resolution: int
    problem: str | None = None
    """Why the last fetch failed."""
    paused_until: float = 0
    run_length: float = RUN
    """How many records a fetch has lately brought. Large records, or a broker's limits, make it fewer."""

    def learn_run_length(self, asked: int, got: int) -> None:
        short = got < _WHOLE * asked
        self.run_length = (
            max(0.8 * self.run_length + 0.2 * got, 1) if short else min(1.02 * self.run_length, RUN)
        )


@dataclass
class Usage:
    bytes: int = 0
    fetches: int = 0
    records: int = 0
    errors: int = 0


class _PlannedFetch(NamedTuple):
    partition: Partition
    interval: PollInterval
    at: float
    length: int


class Sampler:
    def __init__(
        self,
        broker: Broker,
        settings: SamplerSettings,
        random: Random | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._clock = clock
        self._broker = broker
        self._random = random or Random()
        self.budget = Budget(settings, self._random)
        self.sources: dict[str, SampledTopic] = {}
        self.usage = Usage()
        self.readers: dict[str, RecordReader] = {}

    def watch(self, topics: Mapping[str, WatchedTopic], config: Config, *, reset: bool) -> None:
        """Sample the topics that have `sample` on. A topic whose settings changed gets a new window."""
        wanted = {
            name: ReadSettings.of(config, name, watched.stream, watched.epoch)
            for name, watched in topics.items()
            if watched.stream.sample
        }
        for name, reader in list(self.readers.items()):
            if reset or wanted.get(name) != reader.settings:
                del self.sources[name], self.readers[name]
                self.budget.forget(name)
        for name in wanted.keys() - self.sources.keys():
            reader = self.readers[name] = RecordReader(wanted[name])
            window = Window(partition_count(topics[name]))
            self.sources[name] = SampledTopic(window, reader, reader.settings.resolution)

    async def sample(self, logs: Mapping[Partition, Watermarks], now: float, seconds: float) -> None:
        """Sample what was written in the `seconds` before a poll at the wall time `now`."""
        intervals = self._advance(logs, now, seconds)
        granted = self.budget.grant(
            {partition: interval.written for partition, interval in intervals.items()}, seconds
        )
        fetch_plan = [
            planned
            for partition, fetches in granted.items()
            for planned in self._plan_fetches(partition, intervals[partition], fetches)
        ]
        # Whatever the budget or the time cuts off is then a random part.
        self._random.shuffle(fetch_plan)
        queue, deadline = iter(fetch_plan), self._clock() + max(seconds, 1)
        found: dict[Partition, list[Fetch]] = defaultdict(list)
        # A first fetch may cost any amount, so only one at a time may overdraw the budget.
        concurrency = (
            _CONCURRENT_FETCHES
            if all(self.budget.knows_cost(partition.topic) for partition in granted)
            else 1
        )
        async with asyncio.TaskGroup() as group:
            for _ in range(min(concurrency, len(fetch_plan))):
                group.create_task(self._work(queue, deadline, found))
        for partition, fetches in found.items():
            window = self.sources[partition.topic].window
            each = window.unsampled(partition.number) / len(fetches)
            window.add(partition.number, [replace(fetch, stands_for=each) for fetch in fetches])

    def _advance(
        self, logs: Mapping[Partition, Watermarks], now: float, seconds: float
    ) -> dict[Partition, PollInterval]:
        by_topic: dict[str, dict[int, Watermarks]] = defaultdict(dict)
        for partition, watermarks in logs.items():
            by_topic[partition.topic][partition.number] = watermarks
        intervals: dict[Partition, PollInterval] = {}
        for topic, source in self.sources.items():
            grown = source.window.advance(by_topic[topic], now, seconds, self.budget.settings.window)
            if self._clock() >= source.paused_until:
                intervals |= {Partition(topic, number): interval for number, interval in grown.items()}
        return intervals

    def _plan_fetches(
        self, partition: Partition, interval: PollInterval, affordable: int
    ) -> Iterator[_PlannedFetch]:
        """Cut the interval into runs and pick some, each with the same probability.

        Runs that began at any offset would seldom hold the interval's first records. But where replies come
        back cut short, fixed beginnings would favour whichever producer writes just after each poll.
        """
        written, run_length = interval.written, self.sources[partition.topic].run_length
        if run_length < _WHOLE * RUN:
            fetches = min(affordable, math.ceil(written / run_length))
            for part in range(fetches):
                yield _PlannedFetch(partition, interval, (part + self._random.random()) / fetches, RUN)
            return
        runs = math.ceil(written / RUN)
        fetches, phase = min(affordable, runs), self._random.randrange(runs)
        for part in range(fetches):
            run = (part * runs + phase) // fetches
            first, last = (math.ceil(n * written / runs) for n in (run, run + 1))
            yield _PlannedFetch(partition, interval, (first + 0.5) / written if first else 0, last - first)

    async def _work(
        self, queue: Iterator[_PlannedFetch], deadline: float, found: dict[Partition, list[Fetch]]
    ) -> None:
        for planned in queue:
            source = self.sources[planned.partition.topic]
            if self._clock() > deadline:
                return
            if self._clock() >= source.paused_until and (records := await self._fetch(source, planned)):
                found[planned.partition].append(await asyncio.to_thread(_pack, source, planned, records))

    async def _fetch(self, source: SampledTopic, planned: _PlannedFetch) -> Sequence[Record]:
        topic, interval = planned.partition.topic, planned.interval
        reserved = self.budget.reserve(topic)
        if reserved is None:
            return ()
        try:
            run = await self._broker.sample(
                planned.partition, interval.earlier, interval.later, planned.at, planned.length
            )
        except BrokerError as error:
            expanded = MAX_EXPANDED_BYTES if isinstance(error, TooLarge) else 0
            self.budget.charge(topic, reserved, expanded // _EXPANDED_PER_BYTE)
            self._failed(topic, source, error)
            return ()
        self.budget.charge(topic, reserved, max(run.fetched_bytes, run.expanded_bytes // _EXPANDED_PER_BYTE))
        self.usage.bytes += run.fetched_bytes
        self.usage.fetches += 1
        self.usage.records += len(run.records)
        source.problem = None
        source.learn_run_length(
            min(planned.length, int((1 - planned.at) * interval.written)), len(run.records)
        )
        return run.records

    def _failed(self, topic: str, source: SampledTopic, error: BrokerError) -> None:
        self.usage.errors += 1
        if source.problem is None:
            log.warning("cannot sample", extra={"topic": topic, "error": str(error)})
        source.problem = str(error)
        if isinstance(error, Denied):
            # Every refusal is a line in the broker's audit log.
            source.paused_until = self._clock() + min(_PAUSE_WHEN_DENIED, self.budget.settings.window)


def _pack(source: SampledTopic, planned: _PlannedFetch, records: Sequence[Record]) -> Fetch:
    seen = source.read(records)
    return fetch_of(planned.partition.number, planned.interval.since, 1, seen, source.resolution)


def partition_count(watched: WatchedTopic) -> int:
    return max(watched.topic.partitions, default=0) + 1
