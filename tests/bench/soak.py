"""A long run through faults: `make soak`, or `make soak ARGS="--minutes 5"`.

A real exporter with two workers watches a private Kafka broker. One producer writes 500 numbered
events a second, one in fifty of them bad, while four threads scrape `/metrics` and the API. Every 40 s
comes the next fault: a controlled restart, a SIGKILL, a 20 s freeze, or a topic and a group that
appear and are deleted.

- Recovery: from the broker serving again until `geowatch_up` is 1 and the validator has passed the
  events that were acknowledged by then.
- Stale series: any series that names a deleted topic or group 30 s after the deletion.
- Lost events: acknowledged inputs that are in neither the output nor the dead-letter topic at the end.
- Memory and descriptors: of the daemon and its workers together, the median of the last quarter of
  the run over that of the second (the first holds the warm-up).
"""

import argparse
import asyncio
import itertools
import json
import random
import statistics
import tempfile
import threading
import time
from collections import defaultdict
from pathlib import Path

import psutil
from confluent_kafka import Consumer, Producer, TopicPartition

from geowatch.routing import Router
from tests.support.exporter import exporters
from tests.support.kafka import KafkaCluster
from tests.support.waiting import until

RATE = 500
CONFIG = """
[monitor]
interval = 2
[[streams]]
topic_pattern = "soak\\\\..*"
[validator]
input_topic = "soak.raw"
output_topic = "soak.valid"
dlq_topic = "soak.dlq"
workers = 2
"""
SCRAPED = ["/metrics", "/api/v1/state", "/api/v1/topics/soak.valid/cells", "/api/v1/dlq/soak.dlq/records"]


class Soak:
    def __init__(self, cluster, exporter):
        self.cluster, self.exporter = cluster, exporter
        self.ended = threading.Event()
        self.acknowledged = set()
        self.usage = []
        self.statuses = defaultdict(int)
        self.recoveries = defaultdict(list)
        self.stale = []

    def produce(self):
        settings = {"enable.idempotence": True, "reconnect.backoff.max.ms": 500, "log_level": 0}
        producer = Producer({"bootstrap.servers": self.cluster.bootstrap, **settings})
        rng, router, numbers = random.Random(1), Router(7), itertools.count()
        while not self.ended.wait(0.1):
            for number in itertools.islice(numbers, RATE // 10):
                lat, lon = rng.gauss(40.75, 0.03), rng.gauss(-73.98, 0.03)
                point = {"type": "Point", "coordinates": [lon, lat if number % 50 else 95]}
                event = {"event_id": str(number), "ts": time.time(), "crs": 4326, "geometry": point}

                def delivered(error, _, number=number):
                    if error is None:
                        self.acknowledged.add(number)

                producer.produce("soak.raw", json.dumps(event), router.key(lat, lon), on_delivery=delivered)
            producer.poll(0)
        producer.flush(60)

    def scrape(self, path):
        while not self.ended.wait(0.25):
            try:
                self.statuses[path, self.exporter.request("GET", path)[0]] += 1
            except OSError:
                self.statuses[path, 599] += 1

    def measure(self):
        daemon = psutil.Process(self.exporter.process.pid)
        while not self.ended.wait(2):
            processes = [daemon, *daemon.children(recursive=True)]
            self.usage.append(
                (sum(p.memory_info().rss for p in processes), sum(p.num_fds() for p in processes))
            )

    def recovered(self, fault):
        since, goal = time.monotonic(), self.ends()

        def caught_up():
            state = self.exporter.get("/state")
            topics = [topic for topic in state["topics"] if topic["topic"] == "soak.raw"]
            lags = [lag for topic in topics for group in topic["groups"] for lag in group["partitions"]]
            done = {lag["partition"] for lag in lags if (lag["committed"] or 0) > goal[lag["partition"]]}
            return done == set(goal) and self.exporter.metric("geowatch_up") == 1

        until(caught_up, f"recovery from {fault}", timeout=300, every=0.25)
        self.recoveries[fault].append(time.monotonic() - since)

    def ends(self):
        async def read():
            async with self.cluster.settings.connect() as broker:
                return {
                    partition.number: log.end
                    for partition, log in (await broker.watermarks(["soak.raw"])).items()
                }

        return until(lambda: len(ends := asyncio.run(read())) == 6 and ends)

    def restart(self):
        self.cluster.stop()
        self.cluster.start()
        self.recovered("restart")

    def kill(self):
        self.cluster.kill()
        self.cluster.start()
        self.recovered("SIGKILL")

    def freeze(self):
        self.cluster.freeze()
        self.ended.wait(20)
        self.cluster.thaw()
        self.recovered("freeze")

    def churn(self):
        name = f"passing-{time.monotonic_ns()}"
        self.cluster.create_topic(f"soak.{name}", 24)
        consumer = Consumer({"bootstrap.servers": self.cluster.bootstrap, "group.id": f"{name}-group"})
        offsets = [TopicPartition(topic, 0, 0) for topic in (f"soak.{name}", "soak.valid")]
        consumer.commit(offsets=offsets, asynchronous=False)
        consumer.close()
        until(lambda: len(self.exporter.samples("spatial_consumer_verdict", group=f"{name}-group")) >= 2)
        admin = self.cluster.admin()
        admin.delete_consumer_groups([f"{name}-group"])[f"{name}-group"].result()
        self.cluster.delete_topic(f"soak.{name}")
        since = time.monotonic()

        def series():
            page = self.exporter.request("GET", "/metrics")[1].decode()
            return [line for line in page.splitlines() if name in line]

        until(lambda: not series() or time.monotonic() > since + 30, every=0.25)
        self.stale += series()
        self.recoveries["churn"].append(time.monotonic() - since)

    async def outcomes(self):
        async with self.cluster.settings.connect() as broker:
            logs = await broker.watermarks(["soak.valid", "soak.dlq"])
            return [
                int(json.loads(record.value)["event_id"])
                for partition, log in logs.items()
                async for record in broker.scan(partition, log.start_position, log.end_position)
            ]

    def run(self, minutes):
        jobs = [(self.produce, ()), (self.measure, ()), *((self.scrape, (path,)) for path in SCRAPED)]
        threads = [threading.Thread(target=job, args=args, daemon=True) for job, args in jobs]
        for thread in threads:
            thread.start()
        faults = itertools.cycle([self.restart, self.churn, self.freeze, self.churn, self.kill])
        began = time.monotonic()
        for turn in range(1, int(minutes * 60 / 40)):
            self.ended.wait(began + 40 * turn - time.monotonic())
            next(faults)()
        self.ended.wait(began + 60 * minutes - time.monotonic())
        self.ended.set()
        for thread in threads:
            thread.join()
        total = sum(self.ends().values())

        def committed():
            [raw] = [topic for topic in self.exporter.get("/state")["topics"] if topic["topic"] == "soak.raw"]
            return sum(lag["committed"] or 0 for lag in raw["groups"][0]["partitions"])

        until(lambda: committed() == total)

    def report(self):
        outcomes = asyncio.run(self.outcomes())
        lost = self.acknowledged - set(outcomes)
        repeats = len(outcomes) - len(set(outcomes))
        log = self.exporter.log.splitlines()
        tracebacks = [line for line in log if "Traceback" in line]
        quarter = len(self.usage) // 4
        # A route that reads the broker rightly answers 503 while the broker is down.
        failed = sum(
            n
            for (path, status), n in self.statuses.items()
            if status != 200 and (status, path) != (503, SCRAPED[-1])
        )
        results = [
            (not lost, f"lost {len(lost)} of {len(self.acknowledged):,} events; {repeats:,} came twice"),
            (not self.stale, f"stale series: {len(self.stale)} {self.stale[:3] or ''}"),
            (not failed, f"failed requests: {failed} of {sum(self.statuses.values()):,}"),
            (not tracebacks, f"log: {len(log)} lines, {len(tracebacks)} tracebacks {tracebacks[:1] or ''}"),
        ]
        for column, (what, unit) in enumerate([("memory (MB)", 1e6), ("descriptors", 1)]):
            values = [usage[column] / unit for usage in self.usage]
            early, late = (
                statistics.median(values[quarter : 2 * quarter]),
                statistics.median(values[-quarter:]),
            )
            results.append((late <= 1.1 * early, f"{what}: {early:.0f} then {late:.0f}, {late / early:.2f}×"))
        for fault, seconds in self.recoveries.items():
            results.append(
                (max(seconds) <= 30, f"{fault}: {len(seconds)} times, at most {max(seconds):.1f} s")
            )
        for met, line in results:
            print(f"{'met' if met else 'MISSED':7}{line}")
        return all(met for met, _ in results)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=float, default=20)
    minutes = parser.parse_args().minutes
    with tempfile.TemporaryDirectory() as folder, KafkaCluster(Path(folder)) as cluster:
        for topic in ("raw", "valid", "dlq"):
            cluster.create_topic(f"soak.{topic}", 6)
        with exporters(Path(folder)) as start:
            soak = Soak(cluster, start(cluster.config + CONFIG).ready())
            soak.run(minutes)
            return soak.report()


if __name__ == "__main__":
    raise SystemExit(0 if main() else 1)
