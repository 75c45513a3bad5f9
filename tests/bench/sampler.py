"""The sampler and the planner inside the real exporter, on real Kafka, with default settings.

Traffic is written by librdkafka at a steady pace, and the truth is what was written in the window.

1. Mixed: the taxi pickups at resolution 7. The top ten cells' shares against the truth.
2. Regional: 20 producers, each with cells of its own, send large zstd batches. How many of the margins
   cover the true rate. Then ten times the traffic: bytes fetched against the exported budget.
3. Wide: 256 partitions and as many cells as the window holds. A crowd starts in one cell: the time until
   it is listed first. Then the time of a plan, and of scrapes with and without plans running.

`--quick` shortens the window from 60 s to 15 s, so its samples are a quarter of the size.
"""

import argparse
import itertools
import json
import os
import random
import statistics
import tempfile
import threading
import time
import uuid
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from pathlib import Path

import h3
import psutil
from confluent_kafka import Producer

from geowatch.cli.output import print_table
from tests.bench.datasets import GENERATED, has_public_data
from tests.support.exporter import Exporter
from tests.support.kafka import Kafka, KafkaCluster
from tests.support.traffic import MIDTOWN, city_cells, halves
from tests.support.waiting import until


class Feeder(threading.Thread):
    """Every `period` seconds, writes what `draw` gives, and remembers it."""

    def __init__(self, kafka, topic, draw, period, **config):
        super().__init__(daemon=True)
        self.draw, self._topic, self._period = draw, topic, period
        self._producer = Producer({"bootstrap.servers": kafka.bootstrap, **config})
        self._written = deque()
        self._stopping = threading.Event()

    def run(self):
        due, noise = time.monotonic(), random.Random(5)
        while not self._stopping.wait(max(0, (due := due + self._period) - time.monotonic())):
            cells = self.draw()
            for cell in cells:
                self._producer.produce(self._topic, b'{"event_id":"%x"}' % noise.getrandbits(128), cell)
            self._producer.flush(30)
            self._written.append((time.monotonic(), Counter(cells)))

    def truth(self, seconds, end):
        return sum((counts for at, counts in list(self._written) if end - seconds < at <= end), Counter())

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self._stopping.set()
        self.join()


@contextmanager
def watched(kafka, partitions, window):
    topic = f"bench-{uuid.uuid4().hex[:8]}"
    kafka.create_topic(topic, partitions)
    config = f'{kafka.config}\n[sampler]\nwindow = {window}\n[[streams]]\ntopic = "{topic}"\n'
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        exporter = Exporter(Path(directory), config)
        stack.callback(exporter.discard)
        yield exporter.start().ready(), topic
    kafka.delete_topic(topic)


def full_window(exporter, topic, window, feeder):
    """The first reply that covers a whole window, and the true rates over that window."""

    def whole():
        reply = exporter.get(f"/topics/{topic}/cells?limit=100")
        return reply["window_seconds"] >= window - 1 and reply

    reply = until(whole, timeout=3 * window, every=0.5)
    end = time.monotonic() - exporter.get("/state")["age_seconds"]
    truth = feeder.truth(reply["window_seconds"], end)
    return reply, {cell: count / reply["window_seconds"] for cell, count in truth.most_common()}


def mixed(kafka, window):
    cells = [
        h3.latlng_to_cell(*event[:2], 7)
        for half in halves("nyc_taxi_pickups" if has_public_data() else GENERATED)
        for event in half
    ]
    chance = random.Random(1)
    with (
        watched(kafka, 12, window) as (exporter, topic),
        Feeder(kafka, topic, lambda: chance.choices(cells, k=1000), 0.1) as feeder,
    ):
        reply, truth = full_window(exporter, topic, window, feeder)
    shares, total = {entry["cell"]: entry["share"] for entry in reply["cells"]}, sum(truth.values())
    worst = max(abs(shares.get(cell, 0) - truth[cell] / total) for cell in list(truth)[:10])
    read = reply["sampled_records"] / total / reply["window_seconds"]
    return [
        (
            "mixed: worst error of the top ten shares",
            f"{100 * worst:.2f} points, reading {read:.0%}",
            "2 points",
            worst <= 0.02,
        )
    ]


def regional(kafka, window):
    chance, cells = random.Random(2), city_cells()
    weights = [1 / (2 + region) for region in range(20)]

    def batch():
        region = chance.choices(range(20), weights)[0]
        return chance.choices(cells[2 * region : 2 * region + 2], [4, 1], k=2000)

    batching = {"compression.type": "zstd", "linger.ms": 1000, "batch.num.messages": 100_000}
    with watched(kafka, 12, window) as (exporter, topic):
        with Feeder(kafka, topic, batch, 0.25, **batching) as feeder:
            reply, truth = full_window(exporter, topic, window, feeder)
        with Feeder(kafka, topic, lambda: batch() * 10, 0.25, **batching):
            used, rate = spending(exporter, topic, window / 2)
    covered = [
        abs(entry["rate"] - truth.get(entry["cell"], 0)) <= entry["margin"] for entry in reply["cells"]
    ]
    times = rate / sum(truth.values())
    return [
        (
            "regional: 95% margins that cover the truth",
            f"{sum(covered)} of {len(covered)}",
            "90%",
            statistics.mean(covered) >= 0.9,
        ),
        (
            "ten times the traffic: budget used",
            f"{used:.0%} at {times:.1f} times the traffic",
            "100%, and 5% for timing",
            used <= 1.05 if times >= 9 else None,
        ),
    ]


def spending(exporter, topic, seconds):
    """The part of the budget used and the topic's rate, from one poll to a later one."""

    def at_next_poll():
        last = exporter.get("/state")["generated_at"]
        until(lambda: exporter.get("/state")["generated_at"] != last)
        now, ends = (
            time.monotonic(),
            sum(partition["end_offset"] for partition in exporter.get("/state")["topics"][0]["partitions"]),
        )
        time.sleep(1)
        return now, exporter.metric("geowatch_sampler_bytes_total"), ends

    at_next_poll()
    first = at_next_poll()
    time.sleep(seconds - 3)
    elapsed, spent, written = (after - before for before, after in zip(first, at_next_poll(), strict=True))
    return spent / elapsed / exporter.metric("geowatch_sampler_budget_bytes_per_second"), written / elapsed


def wide(kafka, window, others):
    chance = random.Random(3)
    crowd, *cells = h3.grid_disk(h3.latlng_to_cell(*MIDTOWN, 9), 200)
    weights = list(itertools.accumulate(1 / rank**0.4 for rank in range(1, len(cells) + 1)))

    def usual():
        return chance.choices(cells, cum_weights=weights, k=1920) + cells[:4] * 20

    with watched(kafka, 256, window) as (exporter, topic), Feeder(kafka, topic, usual, 0.25) as feeder:
        full_window(exporter, topic, window, feeder)
        feeder.draw, began = lambda: usual() + [crowd] * 100, time.monotonic()
        until(lambda: exporter.get(f"/topics/{topic}/cells?limit=1")["cells"][0]["cell"] == crowd, every=0.5)
        named = time.monotonic() - began
        wait(others)
        calm, (plans, busy) = scrapes(exporter), planning(exporter, topic)
        count = exporter.get(f"/topics/{topic}/cells?limit=1")["total_cells"]
        memory = psutil.Process(exporter.process.pid).memory_info().rss / 1e6
    enough = count >= 50_000
    return [
        ("a crowd of 5% on 1 of 256 partitions: listed first", f"after {named:.0f} s", "60 s", named <= 60),
        (
            f"slowest plan for {count:,} sampled cells",
            f"{max(plans):.2f} s",
            "2 s for 50,000",
            max(plans) < 2 if enough else None,
        ),
        (
            "slowest scrape, planning / not",
            f"{1000 * max(busy):.0f} / {1000 * max(calm):.0f} ms",
            "100 ms more",
            max(busy) < max(calm) + 0.1,
        ),
        ("the exporter's memory", f"{memory:.0f} MB", "250 MB", memory < 250),
    ]


def timed(exporter, path):
    began = time.perf_counter()
    status, body = exporter.request("GET", path)
    assert status == 200, body
    return time.perf_counter() - began, body


def scrapes(exporter, seconds=5):
    times, end = [], time.monotonic() + seconds
    while time.monotonic() < end:
        times.append(timed(exporter, "/metrics")[0])
        time.sleep(0.02)
    return times


def planning(exporter, topic):
    with ThreadPoolExecutor(1) as pool:
        scraping, plans = pool.submit(scrapes, exporter), []
        while not scraping.done():
            seconds, body = timed(exporter, f"/api/v1/topics/{topic}/plan")
            assert json.loads(body)["changes"], body
            plans.append(seconds)
        return plans, scraping.result()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--quick", action="store_true")
    window = 15 if parser.parse_args().quick else 60
    with ExitStack() as stack:
        if bootstrap := os.environ.get("GEOWATCH_TEST_KAFKA"):
            kafka = Kafka(bootstrap)
        else:
            kafka = stack.enter_context(
                KafkaCluster(Path(stack.enter_context(tempfile.TemporaryDirectory())))
            )
        # All three mostly wait, so they share the time. Plans and scrapes are timed once the others end.
        with ThreadPoolExecutor() as pool:
            parts = [pool.submit(part, kafka, window) for part in (mixed, regional)]
            last = wide(kafka, window, parts)
        rows = [*parts[0].result(), *parts[1].result(), *last]
    verdicts = {True: "met", False: "MISSED", None: "not judged: too little load"}
    print_table(["MEASURE", "RESULT", "TARGET", ""], [(*figures, verdicts[met]) for *figures, met in rows])


if __name__ == "__main__":
    main()
