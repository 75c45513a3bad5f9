"""The real monitor on a simulated broker and clock, for hours of polls and exact truths."""

import bisect
import random
from dataclasses import dataclass, field
from itertools import groupby

from exporter.monitor.facts import Facts
from exporter.monitor.service import Monitor
from geowatch.brokers import (
    Broker,
    Commit,
    Denied,
    HeadRecord,
    Membership,
    Partition,
    Topic,
    TopicLimits,
    Watermarks,
)
from geowatch.config.daemon import Config

EPOCH = 1.7e9
STEP = 0.5


@dataclass
class SimulatedPartition:
    """A partition and its consumer. Rates are records a second."""

    rate: float = 100
    capacity: float = 1000
    owner: str | None = None
    commit_every: float = 1
    batch_every: float = STEP
    keeps: int | None = None
    start: int = 0
    end: int = 0
    position: float = 0
    committed: int | None = 0
    open_from: int | None = None
    """Where an open transaction starts. The consumer does not read past it."""
    unsent: float = 0
    batch_ends: list = field(default_factory=list)
    batch_times: list = field(default_factory=list)

    def write(self, count, now):
        self.end += count
        self.batch_ends.append(self.end)
        self.batch_times.append(now)

    def written_at(self, offset):
        return self.batch_times[bisect.bisect_right(self.batch_ends, offset)]


def story(groups):
    """The verdicts of these polls in order, without repeats and without the first `unknown`."""
    verdicts = [verdict for verdict, _ in groupby(group.verdict for group in groups)]
    return verdicts[1:] if verdicts[0] == "unknown" else verdicts


def lanes(count=6, members=6, **options):
    return [
        SimulatedPartition(owner=f"worker-{n % members}", **{"capacity": 200, **options})
        for n in range(count)
    ]


class Simulation:
    """Stands in for the broker, and for the `time` module. One topic `t`, read by one group `g`."""

    kind = address = "simulated"
    group_commits, group_members = Broker.group_commits, Broker.group_members
    open_transactions = Broker.open_transactions

    def __init__(self, monkeypatch, lanes, *, seed=0, noise=0.3, stream=None, validator=None, **settings):
        self.lanes, self.now, self.noise = lanes, 0.0, noise
        self.limit = TopicLimits(compacted=False, deletes=True)
        self.membership = None
        self.readable = True
        self.stamp_error = 0
        self.looked_at = []
        self._random = random.Random(seed)
        self._phases = [self._random.randrange(1000) * STEP for _ in lanes]
        for module in ("poller", "service"):
            monkeypatch.setattr(f"exporter.monitor.{module}.time", self)
        streams = [{"topic": "t", **(stream or {})}]
        self.facts = Facts()
        config = Config(
            kafka={"bootstrap": "unused:1"}, monitor=settings, streams=streams, validator=validator
        )
        self.monitor = Monitor(config, self, self.facts)

    def monotonic(self):
        return self.now

    def time(self):
        return EPOCH + self.now

    def elapse(self, seconds):
        """Time passes without a poll."""
        for _ in range(round(seconds / STEP)):
            self.now += STEP
            for lane, phase in zip(self.lanes, self._phases, strict=True):
                self._step(lane, self.now + phase)

    def _step(self, lane, clock):
        lane.unsent += lane.rate * STEP * self._jitter()
        if clock % lane.batch_every == 0 and lane.unsent >= 1:
            lane.write(int(lane.unsent), self.now)
            lane.unsent %= 1
        if lane.keeps:
            lane.start = max(lane.end - lane.keeps, 0)
        if lane.capacity:
            end = lane.end if lane.open_from is None else lane.open_from
            lane.position = min(max(lane.position, lane.start) + lane.capacity * STEP * self._jitter(), end)
            if clock % lane.commit_every == 0:
                lane.committed = int(lane.position)

    def _jitter(self):
        return self._random.uniform(1 - self.noise, 1 + self.noise)

    async def run(self, seconds):
        """The group's state at each poll."""
        interval, groups = self.monitor.config.monitor.interval, []
        for _ in range(round(seconds / interval)):
            self.elapse(interval)
            await self.monitor.poll()
            groups.append(self.topic.groups[0])
        return groups

    @property
    def topic(self):
        return self.monitor.snapshot.state.topics[0]

    def true_age(self, number):
        lane = self.lanes[number]
        offset = max(lane.committed, lane.start)
        return self.now - lane.written_at(offset) if offset < lane.end else 0

    async def topics(self, names):
        return {"t": Topic("t", tuple(range(len(self.lanes))))}

    async def limits(self, topics):
        return {"t": self.limit}

    async def watermarks(self, topics):
        return {
            Partition("t", n): Watermarks(lane.start, lane.end, lane.start, lane.end)
            for n, lane in enumerate(self.lanes)
        }

    async def stable_ends(self, watermarks):
        return {
            Partition("t", n): lane.end if lane.open_from is None else lane.open_from
            for n, lane in enumerate(self.lanes)
        }

    async def groups(self, topics):
        return ["g"]

    async def commits(self, group, topics):
        return {
            Partition("t", n): Commit(lane.committed, lane.committed)
            for n, lane in enumerate(self.lanes)
            if lane.committed is not None
        }

    async def members(self, group):
        owners = {Partition("t", n): lane.owner for n, lane in enumerate(self.lanes) if lane.owner}
        return self.membership or (Membership(len(set(owners.values())), owners) if owners else None)

    async def head_records(self, positions, max_bytes):
        """Each record costs 1,000 bytes."""
        if not self.readable:
            raise Denied("Grant Read on t.")
        found = {}
        for partition, position in list(positions.items())[: max_bytes // 1000]:
            self.looked_at.append(partition.number)
            written = EPOCH + self.lanes[partition.number].written_at(position)
            stamp = None if self.stamp_error is None else int((written + self.stamp_error) * 1000)
            found[partition] = HeadRecord(True, stamp)
        return found
