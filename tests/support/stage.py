"""Incidents staged on real Kafka, with real group members.

Traffic and commits advance together in ticks, so a machine that stalls slows a scenario without changing it.
"""

import threading
import time
from datetime import datetime

import h3
from confluent_kafka import Consumer, Producer, ShareConsumer, TopicPartition
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource

from tests.support.waiting import until

TICK = 0.2
HOT_CELL = "872a100d6ffffff"
CELLS = sorted(set(h3.grid_disk(HOT_CELL, 10)) - {HOT_CELL})


def consumer(kafka, group, **options):
    settings = {"bootstrap.servers": kafka.bootstrap, "group.id": group, "enable.auto.commit": False}
    return Consumer({**settings, "log_level": 0, **options})


def share_consumer(kafka, group, topic):
    """A member of a share group that starts at the earliest record. Each poll accepts the one before."""
    start = ConfigEntry("share.auto.offset.reset", "earliest", incremental_operation=AlterConfigOpType.SET)
    admin, resource = kafka.admin(), ConfigResource("group", group, incremental_configs=[start])
    admin.incremental_alter_configs([resource], request_timeout=90)[resource].result()
    until(lambda: admin.describe_configs([resource])[resource].result()[start.name].value == start.value)
    member = ShareConsumer({"bootstrap.servers": kafka.bootstrap, "group.id": group, "log_level": 0})
    member.subscribe([topic])
    return member


def producer(kafka, **options):
    return Producer(
        {"bootstrap.servers": kafka.bootstrap, "log_level": 0, "enable.idempotence": True, **options}
    )


def commit(client, topic, offsets):
    client.commit(
        offsets=[TopicPartition(topic, n, offset) for n, offset in offsets.items()], asynchronous=False
    )


def join(members, topic, partitions):
    """Subscribe, and wait until the members have shared out the topic. Nothing is fetched."""
    for member in members:
        member.subscribe([topic], on_assign=lambda client, given: (client.assign(given), client.pause(given)))

    def settled():
        for member in members:
            member.poll(0.01)
        shares = [
            [partition for partition in member.assignment() if partition.topic == topic] for member in members
        ]
        return all(shares) and sum(map(len, shares)) == partitions

    until(settled, f"the members share {topic}")


class Scenario:
    """One topic and a group of the same name. `arrivals` and `capacity` are records a tick, by partition."""

    def __init__(self, kafka, name, arrivals, capacity, members=1):
        self.name = name
        self.arrivals = list(arrivals)
        self.capacity = [capacity] * len(arrivals)
        self.crowds = {}
        """Further records a tick, from the hot cell."""
        self.backlog = 0
        """Written to each partition at the next tick."""
        self.written_at = [[] for _ in arrivals]
        self.committed = [0] * len(arrivals)
        self._due = [0.0] * len(arrivals)
        kafka.create_topic(name, len(arrivals))
        options = {"heartbeat.interval.ms": 500, "session.timeout.ms": 120_000}
        self.members = [
            consumer(kafka, name, **{"client.id": f"worker-{n}"}, **options) for n in range(members)
        ]
        join(self.members, name, len(arrivals))
        self.shares = [[partition.partition for partition in member.assignment()] for member in self.members]
        for member, share in zip(self.members, self.shares, strict=True):
            commit(member, name, dict.fromkeys(share, 0))

    def produce(self, client):
        backlog, self.backlog, now = self.backlog, 0, time.time()
        for number, times in enumerate(self.written_at):
            count, self._due[number] = divmod(self._due[number] + self.arrivals[number] + backlog, 1)
            for key in [CELLS[number]] * int(count) + [HOT_CELL] * self.crowds.get(number, 0):
                client.produce(self.name, *self.record(number, key), number, timestamp=int(now * 1000))
                times.append(now)

    def record(self, partition, key):
        """The value and key to write. `key` is the partition's own cell, or the hot cell."""
        return b"{}", key

    def consume(self):
        for member, share in zip(self.members, self.shares, strict=False):
            reached = {n: min(self.committed[n] + self.capacity[n], len(self.written_at[n])) for n in share}
            if moved := {n: offset for n, offset in reached.items() if offset > self.committed[n]}:
                commit(member, self.name, moved)
                for number, offset in moved.items():
                    self.committed[number] = offset

    def seconds_error(self, state):
        """The largest gap between a lag in seconds in an exporter's state and the truth."""
        at = datetime.fromisoformat(state["generated_at"]).timestamp()
        groups = [
            group for topic in state["topics"] for group in topic["groups"] if group["group"] == self.name
        ]
        errors = [
            abs(
                at
                - self.written_at[partition["partition"]][partition["committed"]]
                - (partition["lag_seconds"] or 0)
            )
            for group in groups
            for partition in group["partitions"]
            if partition["lag"]
        ]
        return max(errors, default=float("inf"))

    def close(self):
        while self.members:
            self.members.pop().close()


class ScenarioRunner:
    """Runs scenarios in a thread for the length of a `with` block."""

    def __init__(self, kafka, scenarios):
        self.scenarios = scenarios
        self._producer = producer(kafka)
        self._over = threading.Event()
        self._thread = threading.Thread(target=self._run)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._over.set()
        self._thread.join()
        for scenario in self.scenarios:
            scenario.close()

    def _run(self):
        began = time.monotonic()
        while not self._over.wait(max(began + TICK - time.monotonic(), 0)):
            began = time.monotonic()
            for scenario in self.scenarios:
                scenario.produce(self._producer)
            self._producer.flush()
            for scenario in self.scenarios:
                scenario.consume()


def fill(kafka, topic, partitions, groups):
    """Ten records on each partition, of which each group has committed four."""
    client = producer(kafka)
    for number in range(partitions):
        for _ in range(10):
            client.produce(topic, b"{}", partition=number)
    assert client.flush(90) == 0
    for group in groups:
        member = consumer(kafka, group)
        commit(member, topic, dict.fromkeys(range(partitions), 4))
        member.close()
