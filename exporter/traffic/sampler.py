"""Reads short runs at random offsets among the records written since the last poll."""

import asyncio
import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import NamedTuple

from exporter.traffic.budget import RUN, Budget
from exporter.traffic.settings import SamplerSettings
from exporter.traffic.window import Stretch, Window
from geowatch.analysis.attribution.sample import Fetch, Seen, fetch_of
from geowatch.brokers import Broker, BrokerError, Denied, Log, Partition, Record

log = logging.getLogger(__name__)

_AT_ONCE = 4
_PAUSE_WHEN_DENIED = 30
_WHOLE = 0.75
"""A reply with less than this part of the records asked for was cut short."""


@dataclass
class Source:
    """A topic that is being sampled."""

    window: Window
    read: Callable[[Record], Seen]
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
    stretch: Stretch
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
        self.sources: dict[str, Source] = {}
        self.usage = Usage()

    def drop(self, topic: str) -> None:
        del self.sources[topic]
        self.budget.forget(topic)

    async def turn(self, logs: Mapping[Partition, Log], now: float, seconds: float) -> None:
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

    def _advance(self, logs: Mapping[Partition, Log], now: float, seconds: float) -> dict[Partition, Stretch]:
        by_topic: dict[str, dict[int, Log]] = defaultdict(dict)
        for partition, extent in logs.items():
            by_topic[partition.topic][partition.number] = extent
        stretches: dict[Partition, Stretch] = {}
        for topic, source in self.sources.items():
            grown = source.window.advance(by_topic[topic], now, seconds, self.budget.settings.window)
            if self._clock() >= source.paused_until:
                stretches |= {Partition(topic, number): stretch for number, stretch in grown.items()}
        return stretches

    def _draws(self, partition: Partition, stretch: Stretch, affordable: int) -> Iterator[_Draw]:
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

    async def _fetch(self, source: Source, draw: _Draw) -> Sequence[Record]:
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

    def _failed(self, topic: str, source: Source, error: BrokerError) -> None:
        self.usage.errors += 1
        if source.problem is None:
            log.warning("cannot sample", extra={"topic": topic, "error": str(error)})
        source.problem = str(error)
        if isinstance(error, Denied):
            # Every refusal is a line in the broker's audit log.
            source.paused_until = self._clock() + min(_PAUSE_WHEN_DENIED, self.budget.settings.window)


def _digest(source: Source, draw: _Draw, records: Sequence[Record]) -> Fetch:
    seen = map(source.read, records)
    return fetch_of(draw.partition.number, draw.stretch.since, 1, seen, source.resolution)
