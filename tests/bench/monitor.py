"""The monitor at cluster scale: `python -m tests.bench.monitor [--quick] [--partitions N]`.

Fifty topics, each with one group, on a real Kafka of its own and on the embedded broker, at two sizes
that are ten times apart. Every partition lags. Before each timed poll every commit moves, and a tenth of
the partitions get records.

- A *poll* is the real `Monitor`'s requests and all its analysis; *page* is the rendering of /metrics.
  Both are medians over warm polls, and the rivals are compared with their sum.
- The rivals only fetch offsets. `kafka-consumer-groups` is timed as users run it, JVM start included.
  The other is a warm librdkafka client that asks for each partition's offsets and commit in turn.
- Memory and scrapes are of a real daemon, with its sampler on and traffic flowing. It polls without
  pause until its trends are full, and at 10,000 partitions its history too. It then polls at the
  default interval while it is scraped.
- The crowd and the error of lag in seconds are staged on real Kafka, at the default settings. To save
  time, that is done while the history fills.
"""

import argparse
import asyncio
import itertools
import re
import resource
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

from confluent_kafka import TopicPartition

from exporter.monitor.history import MAX_POINTS
from exporter.monitor.service import Monitor
from exporter.runtime.exposition import Exposition
from geowatch.analysis.lag.timeline import RECENT_POLLS
from geowatch.brokers import BrokerSettings
from geowatch.config.daemon import Config
from tests.support import jvm
from tests.support.embedded import Embedded
from tests.support.exporter import Exporter
from tests.support.kafka import KafkaCluster
from tests.support.stage import CELLS, HOT_CELL, Scenario, ScenarioRunner, commit, consumer, producer
from tests.support.waiting import until
from tests.support.watching import await_group

GROUPS = 50
BACKLOG = 40
TOOL = "org.apache.kafka.tools.consumer.group.ConsumerGroupCommand"
STOCK_JVM = ["-server", "-XX:+UseG1GC"]
"""The compiler and collector that Kafka's own scripts choose."""


class Fleet:
    """Topics and groups that share their names."""

    def __init__(self, backend, prefix, partitions):
        self.backend, self.prefix, self.partitions = backend, prefix, partitions
        self.numbers = range(partitions // GROUPS)
        self.names = [f"{prefix}-{index}" for index in range(GROUPS)]
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda name: backend.create_topic(name, len(self.numbers)), self.names))
        self.clients = {name: consumer(backend, name) for name in self.names}
        self._steps = itertools.count(1)
        self._write(self.names, BACKLOG)
        self.step()

    def _write(self, names, count):
        """A producer for each topic: librdkafka slows down with the partitions that it knows."""
        for name in names:
            client = producer(self.backend, **{"enable.idempotence": False, "acks": 1})
            for number, _ in itertools.product(self.numbers, range(count)):
                client.produce(name, b"{}", CELLS[number % len(CELLS)], partition=number)
            client.flush()

    def step(self):
        offset = min(next(self._steps), BACKLOG - 1)
        self._write(self.names[offset % 10 :: 10], 5)
        for name, client in self.clients.items():
            commit(client, name, dict.fromkeys(self.numbers, offset))

    def streams(self):
        if isinstance(self.backend, Embedded):
            return [{"topic": name, "groups": [name]} for name in self.names]
        return [{"topic_pattern": f"{self.prefix}-.*"}]

    def close(self):
        for client in self.clients.values():
            client.close()


class Polls(NamedTuple):
    poll: float
    page: float
    requests: float

    @property
    def whole(self):
        return self.poll + self.page


async def time_polls(fleet, count):
    config = Config(kafka={"bootstrap": fleet.backend.bootstrap}, streams=fleet.streams())
    async with BrokerSettings.of(config).connect() as broker:
        monitor, runs = Monitor(config, broker), []
        exposition = Exposition([monitor])
        await monitor.start()
        for _ in range(count + 2):
            fleet.step()
            requests, began = broker.cluster.connections.requests, time.perf_counter()
            await monitor.poll()
            polled = time.perf_counter()
            await exposition.render()
            runs.append(
                (polled - began, time.perf_counter() - polled, broker.cluster.connections.requests - requests)
            )
        assert exposition.page().count(b"\nspatial_consumer_lag{") == fleet.partitions
        await monitor.stop()
    return Polls(*map(median, zip(*runs[2:], strict=True)))


def time_tool(kafka, partitions, flags):
    arguments = "--bootstrap-server", kafka.bootstrap, "--timeout", "120000", "--describe", "--all-groups"
    began = time.perf_counter()
    printed = jvm.run(*jvm.java(TOOL, *arguments, flags=flags))
    assert printed.count("\n") > partitions
    return time.perf_counter() - began


def time_one_by_one(fleet):
    began = time.perf_counter()
    for (name, client), number in itertools.product(fleet.clients.items(), fleet.numbers):
        client.committed([TopicPartition(name, number)], timeout=60)
        client.get_watermark_offsets(TopicPartition(name, number), timeout=60)
    return time.perf_counter() - began


def polls_made(exporter):
    """It also reads the state, as a dashboard would."""
    exporter.request("GET", "/api/v1/state")
    return float(re.search(rb'polls_total{outcome="ok"} (\S+)', exporter.request("GET", "/metrics")[1])[1])


def time_scrape(exporter, pause):
    time.sleep(pause)
    began = time.perf_counter()
    exporter.request("GET", "/metrics")
    return time.perf_counter() - began


def watch_daemon(fleet, directory, polls, meanwhile):
    """The daemon's peak memory in MB, and the seconds that each scrape took."""
    tables = (
        ["[[streams]]", *(f"{key} = {value!r}" for key, value in stream.items())]
        for stream in fleet.streams()
    )
    streams = "\n".join(itertools.chain(*tables))
    config = f"{fleet.backend.config}[monitor]\ninterval = 0.1\nstall_after = 1\n{streams}"
    exporter, over = Exporter(directory, config).start(), threading.Event()

    def keep_moving():
        while not over.wait(5):
            fleet.step()

    traffic = threading.Thread(target=keep_moving)
    traffic.start()
    try:
        if meanwhile:
            meanwhile()
        until(lambda: polls_made(exporter.ready()) >= polls, timeout=900, every=2)
        exporter.write_config(config.replace("interval = 0.1", "interval = 5"))
        exporter.reload()
        scrapes = [time_scrape(exporter, pause=0.11) for _ in range(100)]
        status = Path(f"/proc/{exporter.process.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6, sorted(scrapes)
    finally:
        over.set()
        traffic.join()
        exporter.discard()


def report(target, measured, met):
    print(f"  {'met   ' if met else 'MISSED'}  {target}: {measured}", flush=True)


def measure(title, backend, partitions, directory, polls, meanwhile=None):
    print(f"\n{title}\n  partitions  poll ms  page ms  requests")
    fleets, timed = [], []
    for size in (partitions // 10, partitions):
        fleets.append(Fleet(backend, f"of{size}", size))
        timed.append(last := asyncio.run(time_polls(fleets[-1], 7)))
        print(
            f"  {size:10,}  {last.poll * 1000:7.0f}  {last.page * 1000:7.0f}  {last.requests:8.0f}",
            flush=True,
        )
        if size < partitions:
            retire(fleets[0])
    small, large = timed
    if not isinstance(backend, Embedded):
        rivals = {
            "kafka-consumer-groups": median(time_tool(backend, partitions, STOCK_JVM) for _ in range(3)),
            "partition by partition": time_one_by_one(fleets[1]),
        }
        for name, seconds in rivals.items():
            report(
                f"5× faster than {name}",
                f"{seconds:.1f} s, {seconds / large.whole:.1f}×",
                seconds >= 5 * large.whole,
            )
        seconds = time_tool(backend, partitions, jvm.QUICK_START)
        print(
            f"          the tool on a JVM tuned for start-up: {seconds:.1f} s, {seconds / large.whole:.1f}×"
        )
    growth = f"{small.requests:.0f} to {large.requests:.0f}"
    report("requests do not grow with partitions", growth, large.requests <= 1.1 * small.requests)
    ratio = large.whole / small.whole
    report("10× the partitions in at most 12× the time", f"{ratio:.1f}×", ratio <= 12)
    megabytes, scrapes = watch_daemon(fleets[1], directory / title, polls, meanwhile)
    typical, slow = median(scrapes), scrapes[len(scrapes) * 95 // 100]
    words = f"{typical / large.poll:.3f} ({typical * 1000:.1f} ms; 95th percentile {slow * 1000:.0f} ms)"
    report("a scrape under a tenth of a poll", words, typical < large.poll / 10)
    report("the daemon under 250 MB", f"{megabytes:.0f} MB at its peak, after {polls} polls", megabytes < 250)
    fleets[1].close()


def retire(fleet):
    """So that the next size's groups are the only ones listed."""
    fleet.close()
    if not isinstance(fleet.backend, Embedded):
        admin = fleet.backend.admin()
        for deletion in admin.delete_consumer_groups(fleet.names, request_timeout=90).values():
            deletion.result()


def stage_incidents(kafka, directory):
    crowd, slow = Scenario(kafka, "play-crowd", [0.2] * 256, 10), Scenario(kafka, "play-slow", [10] * 4, 3)
    exporter, errors = (
        Exporter(directory / "plays", f'{kafka.config}[[streams]]\ntopic_pattern = "play-.*"\n'),
        [],
    )

    def named():
        state = exporter.get("/state")
        errors.append(slow.seconds_error(state))
        return any(HOT_CELL in group["summary"] for topic in state["topics"] for group in topic["groups"])

    with ScenarioRunner(kafka, [crowd, slow]):
        try:
            until(lambda: len(slow.written_at[0]) > 400)
            cold = slow.seconds_error(exporter.start().ready().get("/state"))
            await_group(exporter, crowd.name, crowd.name, lambda group: group["verdict"] == "healthy")
            crowd.crowds[200], began = 40, time.monotonic()
            until(named, timeout=120, every=0.25)
            seconds = time.monotonic() - began
        finally:
            exporter.discard()
    report(
        "on real Kafka, a crowd on one of 256 partitions is named within 60 s",
        f"{seconds:.0f} s",
        seconds <= 60,
    )
    words = f"off by {cold:.2f} s at the first poll, and at most {max(errors):.2f} s later"
    report("on real Kafka, lag in seconds is within the interval of 5 s", words, max(cold, *errors) <= 5)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="fewer partitions and polls, and no incidents")
    parser.add_argument("--partitions", type=int, help="on real Kafka: a multiple of 500 (default 5,000)")
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        with KafkaCluster(directory / "kafka", heap="2g", flags=()) as kafka:
            with Embedded() as embedded:
                incidents = partial(stage_incidents, kafka, directory)
                polls, meanwhile = (10, None) if options.quick else (MAX_POINTS + 5, incidents)
                measure("The embedded broker", embedded, 10_000, directory, polls, meanwhile)
            partitions = options.partitions or (2000 if options.quick else 5000)
            measure("Real Kafka", kafka, partitions, directory, 10 if options.quick else RECENT_POLLS + 5)


if __name__ == "__main__":
    main()
