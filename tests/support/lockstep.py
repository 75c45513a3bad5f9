"""Runs the real monitor on a real broker with real clients, on a clock that moves in steps.

Each case is a generator that does one step's writes and commits, then yields. After every step the monitor
polls, and its clock moves on by `STEP`. So the default thresholds apply, a quarter of an hour takes seconds,
and a machine that stalls makes a run slower without changing what the monitor sees.
"""

import asyncio
import contextlib
import itertools
import time
import uuid
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
from confluent_kafka import KafkaError, TopicPartition

from exporter.monitor.service import Monitor
from geowatch.api.state import GroupState, TopicState
from geowatch.brokers import BrokerSettings
from geowatch.config.daemon import Config
from tests.support.stage import consumer, producer
from tests.support.waiting import PATIENCE, until

STEP = 10
_MEMBER = {
    "auto.offset.reset": "earliest",
    "enable.partition.eof": True,
    "heartbeat.interval.ms": 500,
    "session.timeout.ms": 600_000,
    "max.poll.interval.ms": 3_600_000,
}


class Clock:
    """Stands in for the `time` module of the monitor."""

    def __init__(self):
        self.seconds = 0
        self._started = time.time()

    def monotonic(self):
        return self.seconds

    def time(self):
        return self._started + self.seconds


class Case:
    """What one case works with. Its topics and groups start with `name`."""

    def __init__(self, backend, clock, name, cleanup):
        self.backend, self.clock, self.name, self.cleanup = backend, clock, name, cleanup
        self.settings = {}
        """Keys for the `[[streams]]` table of its topics. Set them before the first step ends."""

    def steps(self):
        """The time of each step, in seconds."""
        return itertools.count(self.clock.seconds, STEP)

    def topic(self, partitions, suffix="", **configs):
        self.backend.create_topic(self.name + suffix, partitions, **configs)
        self.cleanup.callback(self.backend.delete_topic, self.name + suffix)
        return Writer(self, self.name + suffix, partitions)

    def group(self, role):
        return f"{self.name}.{role}"

    def reader(self, role, *topics, assign=None, **options):
        """A consumer in the group `role`, with its partitions assigned and its start positions known."""
        client = consumer(self.backend, self.group(role), **_MEMBER | options)
        reader = Reader(client, topics)
        self.cleanup.callback(reader.close)
        if assign is None:
            reader.subscribe(*topics)
        else:
            client.assign([TopicPartition(topics[0].name, number) for number in assign])
        return reader


class Writer:
    """Writes a topic, and counts the records that a reader of committed records can get."""

    def __init__(self, case, name, partitions):
        self._case, self.name, self.partitions = case, name, partitions
        self.readable = [0] * partitions
        self._pending = None
        self._client = None

    def use_transactions(self):
        options = {"transactional.id": self.name, "transaction.timeout.ms": 900_000}
        self._client = producer(self._case.backend, **options)
        self._client.init_transactions(PATIENCE)
        self._begin()
        self._case.cleanup.callback(self._client.abort_transaction, PATIENCE)

    def commit_transaction(self):
        self._client.commit_transaction(PATIENCE)
        self.readable = [before + count for before, count in zip(self.readable, self._pending, strict=True)]
        self._begin()

    def _begin(self):
        self._client.begin_transaction()
        self._pending = [0] * self.partitions

    def write(self, count, partitions=None, age=0):
        """Write `count` records to each partition, with timestamps `age` seconds before now."""
        if self._client is None:
            self._client = producer(self._case.backend)
        stamp = int((self._case.clock.time() - age) * 1000)
        for number in range(self.partitions) if partitions is None else partitions:
            for _ in range(count):
                self._client.produce(self.name, b"{}", b"key", partition=number, timestamp=stamp)
            (self.readable if self._pending is None else self._pending)[number] += count
        assert self._client.flush(PATIENCE) == 0

    def delete_before(self, offset, partition=0):
        admin = self._case.backend.admin()
        wanted = [TopicPartition(self.name, partition, offset)]
        [deletion] = admin.delete_records(wanted, request_timeout=PATIENCE).values()
        deletion.result()


class Reader:
    """A real consumer that processes records at the pace that its case sets."""

    def __init__(self, client, topics):
        self.client, self.topics = client, topics
        self._fetched = defaultdict(list)
        """The offsets that each partition has delivered."""
        self._skipped = defaultdict(int)
        self._done = defaultdict(int)
        self._at_end = set()
        self._closed = False

    def subscribe(self, *topics):
        self.topics = topics
        self.client.subscribe([topic.name for topic in topics])
        wanted = {(topic.name, number) for topic in topics for number in range(topic.partitions)}
        self.wait_until(lambda: set(self.assignment()) == wanted)

    def skip_to_end(self):
        """For a consumer that starts at `latest`: wait until it stands at the end of each partition."""
        self.wait_until(lambda: self._at_end >= set(self.assignment()))
        for topic in self.topics:
            self._skipped |= {(topic.name, number): count for number, count in enumerate(topic.readable)}

    def assignment(self):
        return [(each.topic, each.partition) for each in self.client.assignment()]

    def wait_until(self, condition):
        def reached():
            for message in self.client.consume(1000, 0 if condition() else 0.005):
                place = message.topic(), message.partition()
                if message.error() is None:
                    if not self._fetched[place] or message.offset() > self._fetched[place][-1]:
                        self._fetched[place].append(message.offset())
                elif message.error().code() == KafkaError._PARTITION_EOF:
                    self._at_end.add(place)
            return condition()

        until(reached, every=0)

    def work(self, capacity=10**9, partitions=None):
        """Process up to `capacity` records of each partition, and commit them."""
        targets = {}
        for topic, number in itertools.product(self.topics, partitions or range(100)):
            if (place := (topic.name, number)) in self.assignment():
                available = topic.readable[number] - self._skipped[place]
                if (target := min(available, self._done[place] + capacity)) > self._done[place]:
                    targets[place] = target
        self.wait_until(lambda: all(len(self._fetched[place]) >= n for place, n in targets.items()))
        if targets:
            offsets = [
                TopicPartition(*place, self._fetched[place][n - 1] + 1) for place, n in targets.items()
            ]
            self.client.commit(offsets=offsets, asynchronous=False)
            self._done |= targets

    def close(self):
        if not self._closed:
            self._closed = True
            self.client.close()


class Sighting(NamedTuple):
    """What one poll said of a group on a topic."""

    seconds: int
    group: GroupState
    topic: TopicState

    def __repr__(self):
        group = self.group
        return f"at {self.seconds} s: {group.verdict} ({group.cause}), lag {group.lag}. {group.summary}"


class Recording:
    """Everything that the monitor said during a run."""

    def __init__(self, prefix):
        self._prefix = prefix
        self.sightings = defaultdict(list)

    def name(self, case):
        return f"{self._prefix}-{case.__name__}"

    def of(self, case, role, suffix=""):
        """Return each poll's view of the group `role` of a case."""
        found = self.sightings[self.name(case) + suffix, f"{self.name(case)}.{role}"]
        assert found, f"the group {role} was never listed"
        return found


def run(backend, scripts, seconds):
    """Run the cases for `seconds` on the monitor's clock, and return the recording."""
    clock, recording = Clock(), Recording(f"t{uuid.uuid4().hex[:10]}")
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(len(scripts)) as pool:
        for module in ("service", "poller"):
            patch.setattr(f"exporter.monitor.{module}.time", clock)
        for timeout in ("CALL_TIMEOUT", "FIRST_CALL_TIMEOUT"):
            patch.setattr(f"exporter.monitor.service.{timeout}", PATIENCE)
        cases = [Case(backend, clock, recording.name(script), contextlib.ExitStack()) for script in scripts]
        running = [script(case) for script, case in zip(scripts, cases, strict=True)]

        def step():
            list(pool.map(next, running))

        try:
            step()
            asyncio.run(_watch(_config(backend, cases), clock, seconds, step, recording))
        finally:
            list(pool.map(lambda case: case.cleanup.close(), cases))
    return recording


def _config(backend, cases):
    [(kind, section)] = backend.settings.model_dump(exclude_unset=True).items()
    patient = {"timeout": PATIENCE} | ({"straggler_wait": PATIENCE} if kind == "kafka" else {})
    streams = [
        {"topic_pattern": rf"{case.name}(\..*)?", "group_pattern": rf"{case.name}\..*"} | case.settings
        for case in cases
    ]
    streams = [{key: value for key, value in stream.items() if value is not None} for stream in streams]
    return Config(**{kind: section | patient}, monitor={"interval": STEP}, streams=streams)


async def _watch(config, clock, seconds, step, recording):
    async with BrokerSettings.of(config).connect() as broker:
        monitor = Monitor(config, broker)
        while True:
            await monitor.poll()
            state = monitor.snapshot.state
            assert state.broker.up, state.broker.error
            for topic in state.topics:
                for group in topic.groups:
                    recording.sightings[topic.topic, group.group].append(
                        Sighting(clock.seconds, group, topic)
                    )
            if clock.seconds >= seconds:
                return await monitor.stop()
            clock.seconds += STEP
            await asyncio.to_thread(step)


def assert_healthy(sightings):
    """The group never raises an alarm, and ends as healthy."""
    assert [seen for seen in sightings if seen.group.level in ("critical", "warning")] == []
    assert sightings[-1].group.verdict == "healthy", sightings[-1]


def assert_caught(sightings, verdict, cause, *, fault_at, within):
    """The group is not critical before its fault, and has this finding from `within` seconds after it on."""
    assert [seen for seen in sightings if seen.seconds < fault_at and seen.group.level == "critical"] == []
    later = [seen for seen in sightings if seen.seconds >= fault_at + within]
    assert later, "the run is too short"
    assert [seen for seen in later if (seen.group.verdict, seen.group.cause) != (verdict, cause)] == []
    return later[-1].group
