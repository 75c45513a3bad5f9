"""A seeded cluster of groups with mixed habits, half of them with a fault, under the real monitor.

The model knows nothing of the monitor: producers write, members share their capacity among their partitions,
and commits follow a timer. The monitor runs at its default settings, on a simulated clock.
"""

import contextlib
import itertools
import json
import random
import re
import subprocess
from dataclasses import dataclass, field
from unittest import mock

import numpy as np

from exporter.monitor.facts import Facts, HotCell, HotKey, PartitionSample
from exporter.monitor.service import Monitor
from exporter.runtime.exposition import Exposition
from geowatch.brokers import HeadRecord, Membership, Partition, Topic, TopicLimits, Watermarks
from geowatch.brokers.arrays import CommitArrays
from geowatch.brokers.types import OpenTransaction, PartitionOwners
from geowatch.config.daemon import Config
from tests.support.machine import ROOT

RULES = ROOT / "assets" / "prometheus" / "rules.yml"
EPOCH = 1.7e9
PARTITIONS = 12
HISTORY = 900
"""Seconds of records that a topic holds when the monitor starts."""
DURATION = 3900
SCRAPE_SECONDS = 60
START_OFFSET = 100_000
HOT = 3
"""The partition on which faults of one partition happen. It is never a quiet one."""

COMMIT_INTERVALS = (1, 5, 30, 60, 120, 300)
TOPIC_FAULTS = ("hot_cell", "hot_key", "bytes", "open_transaction")
GROUP_FAULTS = (
    "no_members",
    "no_commits",
    "stuck_partition",
    "rewinding",
    "commit_past_end",
    "never_committed",
    "topic_abandoned",
    "slow_member",
    "too_few_consumers",
    "partition_limit",
    "records_lost",
)
WARNING_FAULTS = ("slow_member", "records_lost")
"""These should raise a warning. All others should page."""


@dataclass
class FleetTopic:
    name: str
    rates: np.ndarray
    transaction_seconds: int
    burst_every: int
    burst_seconds: int
    burst_factor: float
    phase: int
    fault: str | None
    onset: int

    @classmethod
    def draw(cls, rng, name, fault):
        rates = rng.choice([5, 20, 100]) * np.array([rng.lognormvariate(0, 0.1) for _ in range(PARTITIONS)])
        for number in range(PARTITIONS - rng.choice([0, 0, 1, 3]), PARTITIONS):
            rates[number] = rng.choice([0, 0.002, 0.02])
        bursts = rng.randint(240, 600), rng.randint(10, 30), rng.choice([1, 3, 5])
        transactions = rng.choice([0, 0, 1, 30, 120][2 * (fault == "open_transaction") :])
        return cls(name, rates, transactions, *bursts, rng.randrange(600), fault, rng.randint(600, 1000))

    def rates_at(self, now):
        bursting = (now + self.phase) % self.burst_every < self.burst_seconds
        return self.steady_rates(now) * (self.burst_factor if bursting else 1)

    def steady_rates(self, now):
        rates = self.rates.copy()
        if self.fault in ("hot_cell", "hot_key") and now >= self.onset:
            rates[HOT] *= 24
        return rates

    def sizes(self, now):
        """The work that one record of each partition costs a consumer."""
        sizes = np.ones(PARTITIONS)
        sizes[HOT] = 24 if self.fault == "bytes" and now >= self.onset else 1
        return sizes

    def work(self, now):
        """The mean work that arrives on each partition in a second, bursts included."""
        bursts = 1 + (self.burst_factor - 1) * self.burst_seconds / self.burst_every
        return self.steady_rates(now) * self.sizes(now) * bursts

    def samples(self, now):
        byte_rates = 200 * self.rates_at(now) * self.sizes(now)
        usual = HotCell("872a100d2ffffff", "Harlem", 0.05)
        samples = {number: PartitionSample(rate, usual, usual) for number, rate in enumerate(byte_rates)}
        if now >= self.onset:
            crowd = HotCell("872a100d6ffffff", "Midtown", 0.9)
            found = {"hot_cell": {"cell": crowd}, "bytes": {"byte_cell": crowd}}
            found["hot_key"] = {"key": HotKey("driver-7", 0.9)}
            samples[HOT] = samples[HOT]._replace(**found.get(self.fault, {}))
        return samples


@dataclass
class FleetGroup:
    name: str
    topic: int
    commit_interval: int
    phase: int
    members: int
    joins: bool
    """False if it uses assign(), so that the broker knows no members."""
    read_committed: bool
    headroom: float
    start: str
    """`running` before the monitor starts, or new at `starts_at`, from the `earliest` or `latest` offset."""
    starts_at: int
    restart_every: int
    restart_seconds: int
    commits_at_exit: bool
    fault: str | None
    onset: int
    slowdown: float
    loop_seconds: int
    states: list = field(default_factory=list, repr=False)
    """The time, verdict, cause and level at each change."""

    @classmethod
    def draw(cls, rng, name, index, topic, fault):
        members = {"partition_limit": [12], "too_few_consumers": [2, 3, 6]}.get(fault, [2, 3, 6, 12])
        needs_members = fault in ("no_members", "topic_abandoned", "partition_limit", "never_committed")
        onset = topic.onset if fault in TOPIC_FAULTS else rng.randint(600, 1000)
        start = rng.choice(["running", "running", "latest", "earliest"])
        starts_at = onset if fault == "never_committed" else 0 if start == "running" else rng.randint(30, 240)
        return cls(
            name,
            index,
            rng.choice(COMMIT_INTERVALS),
            rng.randrange(3600),
            rng.choice(members),
            needs_members or rng.random() < 0.8,
            fault == "open_transaction" or (topic.fault != "open_transaction" and rng.random() < 0.7),
            rng.uniform(1.5, 2.5 if fault in TOPIC_FAULTS else 5),
            "latest" if fault == "never_committed" else start,
            starts_at,
            rng.choice([0, 900, 1500]),
            rng.randint(5, 45),
            rng.random() < 0.5,
            fault,
            onset,
            rng.uniform(0.3, 0.7),
            rng.randint(10, 90),
        )

    @property
    def ever_critical(self):
        return any(level == "critical" for *_, level in self.states)

    @property
    def final_cause(self):
        return self.states[-1][2]

    @property
    def detection_seconds(self):
        """From the fault's start to the first poll that gives its cause as a problem."""
        found = (at for at, _, cause, level in self.states if cause == self.fault and level != "unknown")
        return next((at - self.onset for at in found if at >= self.onset), None)


def draw_fleet(seed, groups, groups_per_topic):
    """Every second group has a fault. On a topic with a fault of its own, two groups suffer from it."""
    rng = random.Random(seed)
    faults = itertools.cycle(rng.sample(GROUP_FAULTS, len(GROUP_FAULTS)))
    topic_faults = itertools.cycle([*TOPIC_FAULTS, None])
    topics, drawn = [], []
    for number in range(groups):
        index, place = divmod(number, groups_per_topic)
        if not place:
            topics.append(FleetTopic.draw(rng, f"t{seed}-{index:03}", next(topic_faults)))
        topic, fault = topics[index], None
        if place % 2:
            fault = topic.fault if topic.fault and place < 4 else next(faults)
        drawn.append(FleetGroup.draw(rng, f"g{seed}-{number:04}", index, topic, fault))
    return topics, drawn


class Fleet:
    """Stands in for the broker, and for the `time` module."""

    kind = address = "simulated"

    def __init__(self, seed, groups, groups_per_topic=10):
        self.drawn_topics, self.drawn_groups = draw_fleet(seed, groups, groups_per_topic)
        self.now, self.monitor = 0, None
        self.series = {}
        """Each series that the alerts use, with its value at each scrape."""
        self._random = np.random.default_rng(seed)
        self._topic_rows = {topic.name: row for row, topic in enumerate(self.drawn_topics)}
        self._group_rows = {group.name: row for row, group in enumerate(self.drawn_groups)}
        rates = np.array([topic.rates for topic in self.drawn_topics])
        # The 500 oldest records are the only ones on a partition without traffic.
        past = START_OFFSET + 500 + np.floor(np.arange(HISTORY + 1)[:, None, None] * rates)
        self._ends = np.concatenate([past, np.zeros((DURATION, *rates.shape))])
        self._end, self._stable = past[-1].copy(), past[-1].copy()
        self._marker = np.zeros(rates.shape, bool)
        """Whether the last offset before the stable end is a transaction marker."""
        self._topic = self._each("topic")[:, 0]
        self._position = self._end[self._topic].copy()
        self._committed = np.where(self._each("start") == "running", self._position, np.nan)
        self._position[self._each("start")[:, 0] == "earliest"] = START_OFFSET
        self._started_from = self._position.copy()
        self._owner = np.arange(PARTITIONS) % self._each("members") + PARTITIONS * np.arange(groups)[:, None]
        self._capacity, self._faulty_capacity = np.array(
            [*map(self._capacities, self.drawn_groups)]
        ).swapaxes(0, 1)
        self._up = np.ones((groups, 1), bool)
        self._habits = {name: self._each(name) for name in vars(self.drawn_groups[0]) if name != "states"}

    def _each(self, name):
        return np.array([[getattr(group, name)] for group in self.drawn_groups])

    def _capacities(self, group):
        """The capacity of each partition's member, before and after the group's fault starts."""
        topic, owner = self.drawn_topics[group.topic], np.arange(PARTITIONS) % group.members
        planned_for = 0 if group.fault in TOPIC_FAULTS else DURATION
        normal = np.full(PARTITIONS, group.headroom * np.bincount(owner, topic.work(planned_for)).max())
        too_slow = group.slowdown * np.bincount(owner, topic.steady_rates(DURATION) * topic.sizes(DURATION))
        if group.fault == "slow_member":
            # The member of a hot partition would have two faults at once, and either cause would be right.
            return normal, np.where(owner == owner[HOT + 1], too_slow[owner], normal)
        if group.fault in ("too_few_consumers", "partition_limit"):
            active = np.bincount(owner, topic.rates * (topic.rates > 1))
            return normal, np.full(PARTITIONS, group.slowdown * active[active > 0].min())
        return normal, normal

    async def run(self):
        facts = Facts()
        monitor = Monitor(
            Config(kafka={"bootstrap": "unused:1"}, streams=[{"topic_pattern": ".*"}]), self, facts
        )
        self.monitor, exposition = monitor, Exposition([monitor])
        modules = ("monitor.poller", "monitor.service", "runtime.exposition")
        with contextlib.ExitStack() as stack:
            for module in modules:
                stack.enter_context(mock.patch(f"exporter.{module}.time", self))
            for self.now in range(1, DURATION + 1):
                self._produce()
                self._consume()
                if self.now % monitor.config.monitor.interval == 0:
                    facts.samples = dict(enumerate(topic.samples(self.now) for topic in self.drawn_topics))
                    await monitor.poll()
                    self._note_states(monitor.snapshot.outline)
                if self.now % SCRAPE_SECONDS == 0:
                    await exposition.render()
                    self._note_series(b"".join(exposition.packed_page()).decode())
        return self

    def _produce(self):
        now = self.now
        self._end += self._random.poisson([topic.rates_at(now) for topic in self.drawn_topics])
        for row, topic in enumerate(self.drawn_topics):
            if not topic.transaction_seconds:
                self._stable[row] = self._end[row]
            elif (now + topic.phase) % topic.transaction_seconds == 0:
                closing = self._end[row] > self._stable[row]
                closing[HOT] &= not (topic.fault == "open_transaction" and now >= topic.onset)
                self._end[row] += closing
                self._stable[row, closing], self._marker[row, closing] = self._end[row, closing], True
        self._ends[HISTORY + now] = self._end

    def _consume(self):
        now, habits = self.now, self._habits
        since = now - habits["onset"]
        fault = np.where(since >= 0, habits["fault"], None)
        clock, every = now + habits["phase"], habits["restart_every"]
        restarting = (every > 0) & (clock % np.maximum(every, 1) < habits["restart_seconds"])
        started = now >= habits["starts_at"]
        gone = (fault == "no_members") | (fault == "topic_abandoned")
        exiting, self._up = self._up & restarting & started, started & ~restarting & ~gone
        readable = np.where(
            habits["read_committed"], (self._stable - self._marker)[self._topic], self._end[self._topic]
        )
        waiting_to_start = ~started & (habits["start"] == "latest")
        self._position = np.where(waiting_to_start, self._end[self._topic], self._position)
        self._started_from = np.where(started, self._started_from, self._position)

        hung = gone | (fault == "no_commits") | (fault == "never_committed") | (fault == "commit_past_end")
        hung = hung | ((fault == "records_lost") & (since < 30))
        hung = hung | (
            ((fault == "stuck_partition") | (fault == "rewinding")) & (np.arange(PARTITIONS) == HOT)
        )
        sizes = np.array([topic.sizes(now) for topic in self.drawn_topics])[self._topic]
        wanted = np.maximum(readable - self._position, 0) * sizes * (self._up & ~hung)
        capacity = np.where(since >= 0, self._faulty_capacity, self._capacity)
        self._position += (
            self._share_out(wanted, capacity * self._random.uniform(0.7, 1.3, since.shape)) / sizes
        )

        due = (self._up & (clock % habits["commit_interval"] == 0)) | (exiting & habits["commits_at_exit"])
        done = np.floor(self._position + 1e-6)
        # A client commits only the partitions on which it has read something.
        self._committed = np.where(due & ~hung & (done > self._started_from), done, self._committed)
        self._position = np.where(
            exiting & ~hung, np.fmax(self._committed, self._started_from), self._position
        )
        self._move_commits(fault[:, 0], since[:, 0])

    def _share_out(self, wanted, capacity):
        """Each member divides its capacity equally among its partitions that have work."""
        given, owner = np.zeros_like(wanted), self._owner
        for _ in range(3):
            hungry = wanted > given
            used = np.bincount(owner.ravel(), given.ravel())[owner]
            sharing = np.bincount(owner.ravel(), hungry.ravel())[owner]
            given = np.minimum(
                wanted, given + hungry * np.maximum(capacity - used, 0) / np.maximum(sharing, 1)
            )
        return given

    def _move_commits(self, faults, since):
        for row in np.flatnonzero(faults == "rewinding"):
            forward = since[row] // self.drawn_groups[row].loop_seconds % 2
            self._committed[row, HOT] = np.floor(self._position[row, HOT]) - 5 + 5 * forward
        for row in np.flatnonzero(since == 0):
            end = self._end[self._topic[row]]
            if faults[row] == "commit_past_end":
                self._committed[row] = end + 10_000_000
            elif faults[row] == "records_lost":
                self._committed[row], self._position[row], self._started_from[row] = (
                    START_OFFSET - 1000,
                    end,
                    0,
                )

    def _note_states(self, state):
        for topic in state.topics:
            for group in topic.groups:
                states = self.drawn_groups[self._group_rows[group.group]].states
                if not states or states[-1][1:3] != (group.verdict, group.cause):
                    states.append((self.now, group.verdict, group.cause, group.level))

    def _note_series(self, page):
        used = set(re.findall(r"\b(?:spatial|geowatch)_\w+", RULES.read_text()))
        for name, labels, value in re.findall(r"^(\w+)\{(.*)\} (\S+)$", page, re.MULTILINE):
            if name in used:
                series = self.series.setdefault(f'{name}{{job="geowatch",{labels}}}', {})
                series[self.now // SCRAPE_SECONDS] = value

    def monotonic(self):
        return self.now

    def time(self):
        return EPOCH + self.now

    async def topics(self, names):
        return {name: Topic(name, tuple(range(PARTITIONS))) for name in self._topic_rows}

    async def limits(self, topics):
        return dict.fromkeys(topics, TopicLimits(False, True, 7 * 86_400))

    def _by_partition(self, table):
        rows = zip(self._topic_rows, table.astype(int).tolist(), strict=True)
        return {Partition(name, number): value for name, row in rows for number, value in enumerate(row)}

    async def watermarks(self, topics):
        ends = self._by_partition(self._end)
        return {
            partition: Watermarks(START_OFFSET, end, START_OFFSET, end) for partition, end in ends.items()
        }

    async def stable_ends(self, watermarks):
        return self._by_partition(self._stable)

    async def open_transactions(self, partitions):
        stable = self._by_partition(self._stable)
        return {partition: OpenTransaction(7, stable[partition], 0, "writer", 1) for partition in partitions}

    async def groups(self, topics):
        return [group.name for group in self.drawn_groups if self.now >= group.starts_at]

    async def group_commits(self, wanted):
        answers = {}
        for name in wanted:
            row = self._group_rows[name]
            numbers = np.flatnonzero(~np.isnan(self._committed[row]))
            offsets, topic = (
                self._committed[row, numbers].astype(np.int64),
                self.drawn_topics[self._topic[row]],
            )
            answers[name] = {topic.name: CommitArrays(numbers, offsets, offsets)} if len(numbers) else {}
        return answers

    async def group_members(self, groups):
        return {name: self._membership(self._group_rows[name]) for name in groups}

    def _membership(self, row):
        group = self.drawn_groups[row]
        if not group.joins:
            return None
        owners, subscribers = {}, {}
        if self._up[row, 0]:
            topic = self.drawn_topics[group.topic].name
            owners[topic] = {number: f"worker-{number % group.members}" for number in range(PARTITIONS)}
            subscribers[topic] = group.members
        if group.fault == "topic_abandoned":
            owners["unwatched"], subscribers["unwatched"] = {0: "other-service"}, 1
        return Membership(sum(subscribers.values()), PartitionOwners(owners), subscribers=subscribers)

    async def head_records(self, positions, max_bytes):
        heads = {}
        for partition, position in positions.items():
            where = self._topic_rows[partition.topic], partition.number
            second = np.searchsorted(self._ends[: HISTORY + self.now + 1, *where], position, side="right")
            exists = position < self._stable[where] - self._marker[where]
            heads[partition] = HeadRecord(exists, int((EPOCH + second - HISTORY) * 1000) if exists else None)
        return heads


def wrong_alerts(groups, scraped, directory):
    """Run the shipped rules on a fleet's series.

    Return the healthy groups that were paged, and the faulty groups that got no alert of their severity.
    """
    scrapes = DURATION // SCRAPE_SECONDS
    series = {name: _notation(values, scrapes) for name, values in scraped.items()}
    for group in groups:
        severity = "warning" if group.fault in WARNING_FAULTS else "critical"
        name = "fault" if group.fault else "healthy"
        series[f'{name}{{group="{group.name}",severity="{severity}"}}'] = f"1x{scrapes}"
    fired = f'max_over_time(ALERTS{{alertstate="firing"}}[{scrapes}m])'
    queries = f"healthy and on (group, severity) {fired}", f"fault unless on (group, severity) {fired}"
    test = {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "promql_expr_test": [
            {"expr": query, "eval_time": f"{scrapes}m", "exp_samples": []} for query in queries
        ],
    }
    file = directory / "fleet_test.yml"
    file.write_text(json.dumps({"rule_files": [str(RULES)], "evaluation_interval": "1m", "tests": [test]}))
    result = subprocess.run(["promtool", "test", "rules", file], capture_output=True, text=True)
    output = result.stdout + result.stderr
    found = [set(re.findall(rf'__name__="{name}", group="([^"]+)"', output)) for name in ("healthy", "fault")]
    assert (result.returncode == 0) != any(found), output
    return found


def _notation(values, scrapes):
    """A series in promtool's notation. One that disappears is marked stale, as Prometheus does."""
    return " ".join(values.get(at, "stale" if at - 1 in values else "_") for at in range(scrapes + 1))
