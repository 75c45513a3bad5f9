"""Reads short runs at random offsets among the records written since the last poll."""

import asyncio
import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from random import Random
from typing import NamedTuple

from exporter.monitor.snapshot import WatchedTopic
from exporter.sampling.window import PollInterval, Window
from geowatch.analysis.attribution.sample import Fetch, SampledRecord, fetch_of
from geowatch.brokers import Broker, BrokerError, Denied, Partition, Record, Watermarks
from geowatch.config.rules import RuleSettings
from geowatch.config.salting import SamplerSettings
from geowatch.validation.codecs.json import parse
from geowatch.validation.fields import find, id_text
from geowatch.validation.position import position_of
from geowatch.validation.rules import InvalidEvent

RUN = 64
"""Records a fetch."""
MOST_RECORDS = 160_000
"""In one window, over all topics. It bounds memory, whatever the number of distinct keys."""

_EVEN_PART = 0.2
"""Shared evenly rather than by rate, so that a small topic is still seen beside a huge one."""
_SECONDS_SAVED = 2
"""How much unspent budget is kept, unless one poll earns more. A quiet hour buys no burst."""


class Budget:
    """One balance of bytes. Each partition saves up its share of it until it can afford a fetch.

    A fetch also costs processor time and memory, so none is charged less than the budget over the
    allowed fetches a second.
    """

    def __init__(self, settings: SamplerSettings, random: Random) -> None:
        self.settings = settings
        self._random = random
        self._balance = 0.0
        self._savings: dict[Partition, float] = {}
        """In fetches."""
        self._costs: dict[str, float] = {}
        """What a fetch has lately cost on each topic."""

    def grant(self, written: Mapping[Partition, int], seconds: float) -> dict[Partition, int]:
        """The fetches that each partition can afford, given its records of the last `seconds`."""
        rate = self.settings.bytes_per_second
        most = rate * max(min(seconds, self.settings.window), _SECONDS_SAVED)
        self._balance = min(self._balance + rate * seconds, most)
        total, least = sum(written.values()), self._least_cost
        granted = {}
        for partition, count in written.items():
            share = (1 - _EVEN_PART) * count / total + _EVEN_PART / len(written)
            earned = max(self._balance, 0) * share / max(self._costs.get(partition.topic, 0), least)
            saved = self._savings.get(partition)
            # Starting at random keeps partitions of equal rate from all coming due at once.
            saved = (self._random.random() if saved is None else saved) + earned
            self._savings[partition] = saved % 1
            if fetches := int(saved):
                granted[partition] = fetches
        return granted

    @property
    def _least_cost(self) -> float:
        fetches = min(self.settings.fetches_per_second, MOST_RECORDS / RUN / self.settings.window)
        return self.settings.bytes_per_second / fetches

    def knows_cost(self, topic: str) -> bool:
        return topic in self._costs

    def reserve(self, topic: str) -> float | None:
        """Set aside what a fetch is expected to cost; None when the budget is spent."""
        if self._balance <= 0:
            return None
        expected = max(self._costs.get(topic, 0), self._least_cost)
        self._balance -= expected
        return expected

    def charge(self, topic: str, reserved: float, fetched_bytes: int) -> None:
        self._balance += reserved - max(fetched_bytes, self._least_cost)
        if fetched_bytes:
            self._costs[topic] = 0.8 * self._costs.get(topic, fetched_bytes) + 0.2 * fetched_bytes

    def forget(self, topic: str) -> None:
        self._costs.pop(topic, None)
        self._savings = {partition: n for partition, n in self._savings.items() if partition.topic != topic}


log = logging.getLogger(__name__)

_AT_ONCE = 4
_PAUSE_WHEN_DENIED = 30
_WHOLE = 0.75
"""A reply with less than this part of the records asked for was cut short."""


@dataclass
class SampledTopic:
    """A topic that is being sampled."""

    window: Window
    read: Callable[[Record], SampledRecord]
    resolution: int
    problem: str | None = None
    """Why the last fetch failed."""
    paused_until: float = 0
    reach: float = RUN
    """How many records a fetch has lately brought. Large records, or a broker's limits, make it fewer."""

    def learn_reach(self, asked: int, got: int) -> None:
        short = got < _WHOLE * asked
        self.reach = max(0.8 * self.reach + 0.2 * got, 1) if short else min(1.02 * self.reach, RUN)


@dataclass
class Usage:
    bytes: int = 0
    fetches: int = 0
    records: int = 0
    errors: int = 0


class _Draw(NamedTuple):
    partition: Partition
    stretch: PollInterval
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

    def drop(self, topic: str) -> None:
        del self.sources[topic]
        self.budget.forget(topic)

    async def turn(self, logs: Mapping[Partition, Watermarks], now: float, seconds: float) -> None:
        """Sample what was written in the `seconds` before a poll at the wall time `now`."""
        stretches = self._advance(logs, now, seconds)
        granted = self.budget.grant({partition: one.written for partition, one in stretches.items()}, seconds)
        draws = [
            draw for one, fetches in granted.items() for draw in self._draws(one, stretches[one], fetches)
        ]
        # Whatever the budget or the time cuts off is then a random part.
        self._random.shuffle(draws)
        queue, deadline = iter(draws), self._clock() + max(seconds, 1)
        found: dict[Partition, list[Fetch]] = defaultdict(list)
        # A first fetch may cost any amount, so only one at a time may overdraw the budget.
        at_once = _AT_ONCE if all(self.budget.knows_cost(one.topic) for one in granted) else 1
        async with asyncio.TaskGroup() as group:
            for _ in range(min(at_once, len(draws))):
                group.create_task(self._work(queue, deadline, found))
        for partition, fetches in found.items():
            window = self.sources[partition.topic].window
            each = window.unsampled(partition.number) / len(fetches)
            window.add(partition.number, [replace(fetch, stands_for=each) for fetch in fetches])

    def _advance(
        self, logs: Mapping[Partition, Watermarks], now: float, seconds: float
    ) -> dict[Partition, PollInterval]:
        by_topic: dict[str, dict[int, Watermarks]] = defaultdict(dict)
        for partition, extent in logs.items():
            by_topic[partition.topic][partition.number] = extent
        stretches: dict[Partition, PollInterval] = {}
        for topic, source in self.sources.items():
            grown = source.window.advance(by_topic[topic], now, seconds, self.budget.settings.window)
            if self._clock() >= source.paused_until:
                stretches |= {Partition(topic, number): stretch for number, stretch in grown.items()}
        return stretches

    def _draws(self, partition: Partition, stretch: PollInterval, affordable: int) -> Iterator[_Draw]:
        """The stretch is cut into runs, and each is as likely to be read as any other.

        Runs that began at any offset would seldom hold the stretch's first records. But where replies come
        back cut short, fixed beginnings would favour whichever producer writes just after each poll.
        """
        written, reach = stretch.written, self.sources[partition.topic].reach
        if reach < _WHOLE * RUN:
            fetches = min(affordable, math.ceil(written / reach))
            for part in range(fetches):
                yield _Draw(partition, stretch, (part + self._random.random()) / fetches, RUN)
            return
        runs = math.ceil(written / RUN)
        fetches, phase = min(affordable, runs), self._random.randrange(runs)
        for part in range(fetches):
            run = (part * runs + phase) // fetches
            first, last = (math.ceil(n * written / runs) for n in (run, run + 1))
            yield _Draw(partition, stretch, (first + 0.5) / written if first else 0, last - first)

    async def _work(
        self, queue: Iterator[_Draw], deadline: float, found: dict[Partition, list[Fetch]]
    ) -> None:
        for draw in queue:
            source = self.sources[draw.partition.topic]
            if self._clock() > deadline:
                return
            if self._clock() >= source.paused_until and (records := await self._fetch(source, draw)):
                found[draw.partition].append(await asyncio.to_thread(_digest, source, draw, records))

    async def _fetch(self, source: SampledTopic, draw: _Draw) -> Sequence[Record]:
        topic, stretch = draw.partition.topic, draw.stretch
        reserved = self.budget.reserve(topic)
        if reserved is None:
            return ()
        try:
            run = await self._broker.sample(
                draw.partition, stretch.earlier, stretch.later, draw.at, draw.length
            )
        except BrokerError as error:
            self.budget.charge(topic, reserved, 0)
            self._failed(topic, source, error)
            return ()
        self.budget.charge(topic, reserved, run.fetched_bytes)
        self.usage.bytes += run.fetched_bytes
        self.usage.fetches += 1
        self.usage.records += len(run.records)
        source.problem = None
        source.learn_reach(min(draw.length, int((1 - draw.at) * stretch.written)), len(run.records))
        return run.records

    def _failed(self, topic: str, source: SampledTopic, error: BrokerError) -> None:
        self.usage.errors += 1
        if source.problem is None:
            log.warning("cannot sample", extra={"topic": topic, "error": str(error)})
        source.problem = str(error)
        if isinstance(error, Denied):
            # Every refusal is a line in the broker's audit log.
            source.paused_until = self._clock() + min(_PAUSE_WHEN_DENIED, self.budget.settings.window)


def _digest(source: SampledTopic, draw: _Draw, records: Sequence[Record]) -> Fetch:
    seen = map(source.read, records)
    return fetch_of(draw.partition.number, draw.stretch.since, 1, seen, source.resolution)


USUAL_RESOLUTION = 7


class _Recipe(NamedTuple):
    """Samples taken under one recipe cannot be pooled with those of another."""

    epoch: int
    rules: RuleSettings
    entity_field: str | None
    resolution: int


def partition_count(watched: WatchedTopic) -> int:
    return max(watched.topic.partitions, default=0) + 1


class SampledTopics:
    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._recipes: dict[str, _Recipe] = {}

    def update(self, topics: Mapping[str, WatchedTopic], rules: RuleSettings, *, afresh: bool) -> None:
        wanted = {name: _recipe(watched, rules) for name, watched in topics.items() if watched.stream.sample}
        for name, recipe in self._recipes.items():
            if afresh or wanted.get(name) != recipe:
                self._sampler.drop(name)
        for name in wanted.keys() - self._sampler.sources.keys():
            window, recipe = Window(partition_count(topics[name])), wanted[name]
            self._sampler.sources[name] = SampledTopic(window, partial(_read, recipe), recipe.resolution)
        self._recipes = wanted


def _recipe(watched: WatchedTopic, rules: RuleSettings) -> _Recipe:
    stream = watched.stream
    resolution = USUAL_RESOLUTION if stream.resolution is None else stream.resolution
    return _Recipe(watched.epoch, rules, stream.entity_field, resolution)


def _read(recipe: _Recipe, record: Record) -> SampledRecord:
    """A value that is not JSON leaves only the key. Event ids are not read: they spread evenly."""
    try:
        event = parse(record.value, recipe.rules)
    except InvalidEvent:
        return SampledRecord(record.key)
    position = position_of(event, recipe.rules)
    entity = id_text(find(event, recipe.entity_field)) if recipe.entity_field else None
    return SampledRecord(record.key, (position[1], position[0]) if position else None, entity)
