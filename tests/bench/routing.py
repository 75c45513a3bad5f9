"""Measures what a key costs a producer, and how soon a running producer follows a change.

Speed: the best of five passes, in CPU time, over points around one cell with 1,000 entities, beside
a bare `h3.latlng_to_cell`, which any producer of H3 keys pays anyway.

Following: a real exporter on a real broker. The clock starts before the request that changes the
set is sent, and stops when the router gives the new key. The first change also creates the set's
topic, so it is shown apart. The target for every change is 2 s.
"""

import argparse
import contextlib
import os
import random
import statistics
import tempfile
import time
import uuid
from pathlib import Path

import h3

from geowatch.routing import Entry, Follower, Router, SaltedSet
from tests.support.exporter import Exporter
from tests.support.kafka import Kafka, KafkaCluster
from tests.support.redis import RedisServer
from tests.support.salting import CELL, POINT
from tests.support.waiting import until

FOLLOW_SECONDS = 2
KEY_MICROSECONDS = 5


def microseconds(make_key, events):
    def one_pass():
        started = time.process_time()
        for event in events:
            make_key(*event)
        return time.process_time() - started

    return min(one_pass() for _ in range(5)) / len(events) * 1e6


def speed(count):
    rng = random.Random(1)
    points = [[axis + rng.uniform(-0.005, 0.005) for axis in POINT] for _ in range(count)]
    fleet = [(*point, f"bus-{number % 1000}") for number, point in enumerate(points)]
    one_off = [(*point, str(uuid.UUID(int=rng.getrandbits(128)))) for point in points * 5]

    def salted(by):
        return Router(7, SaltedSet(topic="t", entries=[Entry(topic="t", cell=CELL, by=by, salts=range(7))]))

    bare = microseconds(lambda lat, lon, _: h3.latlng_to_cell(lat, lon, 7), fleet)
    print(f"{'key':<34}{'µs':>6}{'× h3':>7}  at most {KEY_MICROSECONDS} µs\n{'h3 alone':<34}{bare:6.1f}")
    for name, router, events in (
        ("H3, not salted", Router(7), fleet),
        ("H3, salted by entity", salted("entity"), fleet),
        ("H3, split", salted("child"), fleet),
        ("H3, salted by one-off UUIDs", salted("entity"), one_off),
        ("geohash 5", Router(5, grid="geohash"), fleet),
        ("S2 12", Router(12, grid="s2"), fleet),
        ("quadkey 14", Router(14, grid="quadkey"), fleet),
    ):
        cost = microseconds(router.key, events)
        print(f"{name:<34}{cost:6.1f}{cost / bare:7.1f}  {'met' if cost <= KEY_MICROSECONDS else 'missed'}")


def delays(exporter, topic, router, changes):
    rng = random.Random(2)
    for salt in range(changes):
        time.sleep(rng.random())
        wanted, started = f"{CELL}:{salt}".encode(), time.monotonic()
        status, body = exporter.request("PUT", f"/api/v1/topics/{topic}/salted/{CELL}", {"salts": [salt]})
        assert status == 200, body
        until(lambda wanted=wanted: router.key(*POINT) == wanted, every=0.002)
        yield time.monotonic() - started


def following(name, backend, directory, changes, over_http=False):
    topic = f"bench{uuid.uuid4().hex[:8]}"
    backend.create_topic(topic, 12)
    config = f'{backend.config}[[streams]]\ntopic = "{topic}"\n[salting]\ntopic = "{topic}.sets"\n'
    exporter = Exporter(directory / topic, config)
    if over_http:
        follower = Follower.http(Router(7), topic, exporter.url, token=exporter.token)
    else:
        follower = Follower.broker(Router(7), topic, backend.settings, salted_topic=f"{topic}.sets")
    try:
        exporter.start()
        until(lambda: exporter.get(f"/topics/{topic}/salted"))
        with follower:
            first, *rest = delays(exporter, topic, follower.router, changes)
    finally:
        exporter.discard()
    verdict = "met" if max(first, *rest) <= FOLLOW_SECONDS else "missed"
    print(f"{name:<20}{first:8.3f}{statistics.median(rest):8.3f}{max(rest):8.3f}  {verdict}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    changes = 5 if parser.parse_args().quick else 20
    speed(20_000)
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        running = os.environ.get("GEOWATCH_TEST_KAFKA")
        kafka = Kafka(running) if running else stack.enter_context(KafkaCluster(directory / "kafka"))
        redis = stack.enter_context(RedisServer(directory / "redis"))
        print(f"\n{'seconds to follow':<20}{'first':>8}{'median':>8}{'worst':>8}  within {FOLLOW_SECONDS} s")
        following("Kafka", kafka, directory, changes)
        following("Kafka, over HTTP", kafka, directory, changes, over_http=True)
        following("Redis", redis, directory, changes)


if __name__ == "__main__":
    main()
