"""The validator beside Kafka Streams on real Kafka, and beside plain loops on real Redis.

Each contender works off the same backlog of taxi events on 12 partitions, and checks them against the taxi
zones. It is measured from outside, over the second half of the backlog, so that the JVM is warm. Outcomes are
the end offsets of its two topics. CPU time is that of all its threads; for geowatch it is that of one worker
and its daemon, which monitors and samples the output. Memory is the worker's peak resident size. The brokers'
own CPU time is not counted. On Kafka the contenders take turns, and a figure is the median of three runs.
Rekeying salts 60% of the events, with the ordered handover on and no change pending.

The rival on Kafka is rivals/StreamsValidator.java: Jackson, JTS with indexed polygons, zstd, batches of
512 KiB, one stream thread, the parallel collector and a commit every second. The two bare loops of
rivals/librdkafka_loop.py are no validators. They show how fast any Python program on confluent-kafka can be.

Latency is taken in a second run at 10,000 events a second, from the producer's call until a reader of
committed records has the outcome. The polygons are hexagons 20 m across. Kafka Streams rejects those that
span two zones, and geowatch does the extra work to accept them.
"""

import argparse
import asyncio
import statistics
import tempfile
from functools import partial
from pathlib import Path

from tests.bench.contest import PARTITIONS, Contest, Speed, geowatch, kafka_streams, python_rival, start_kafka
from tests.bench.taxis import Taxis, hexagon
from tests.support.redis import RedisServer

REKEYED_SHARE = 0.6
KAFKA = {
    "Kafka Streams": kafka_streams(),
    "geowatch": geowatch(),
    "Kafka Streams, exactly once": kafka_streams(exactly_once=True),
    "geowatch, exactly once": geowatch(exactly_once=True),
}


def heading(title):
    print(f"\n{title:<36}{'events/s':>10}{'per CPU-s':>11}{'peak MB':>9}{'rejected':>10}{'p99 ms':>8}")


def row(name, speed, p99=None):
    figures = f"{speed.per_second:>10,.0f}{speed.per_cpu_second:>11,.0f}{speed.megabytes:>9.0f}"
    print(
        f"{name:<36}{figures}{speed.rejected_share:>10.1%}{'-' if p99 is None else round(p99):>8}", flush=True
    )
    return speed


def verdict(what, figure, met):
    print(f"{'met   ' if met else 'MISSED'} {what}: {figure}")


def at_least(what, ours, theirs, ratio):
    verdict(f"{what}, at least {ratio:g}×", f"{ours / theirs:.2f}×", ours >= ratio * theirs)


async def take_turns(contest, contenders, backlog, runs):
    """Return each contender's medians."""
    speeds = {name: [] for name in contenders}
    for _ in range(runs):
        for name, contender in contenders.items():
            speeds[name].append(await contest.speed(contender, backlog))
    return {name: Speed(*map(statistics.median, zip(*own, strict=True))) for name, own in speeds.items()}


async def on_kafka(contest, quick):
    events, seconds, runs = (300_000, 1, 1) if quick else (4_000_000, 4, 3)
    taxis = Taxis()
    hot = partial(taxis.hot_entries, share=REKEYED_SHARE)
    others = {
        "geowatch, rekeying": geowatch(hot),
        "the last release": geowatch(released=True),
        "the last release, rekeying": geowatch(hot, released=True),
        "a bare loop with geowatch's rules": python_rival("librdkafka_loop", copy=False),
        "a bare loop that only copies": python_rival("librdkafka_loop", copy=True),
    }
    async with contest.backlog(taxis, events) as backlog:
        speeds = await take_turns(contest, KAFKA | others, backlog, runs)
    modes = [name for name in KAFKA if name.startswith("geowatch")]
    p99 = {name: await contest.p99(KAFKA[name], taxis, seconds) for name in (modes if quick else KAFKA)}
    heading(f"Kafka, {events:,} points")
    for name, speed in speeds.items():
        row(name, speed, p99.get(name))
    if not quick:
        async with contest.backlog(taxis, events // 10) as backlog:
            row("geowatch, a tenth of the backlog", await contest.speed(KAFKA["geowatch"], backlog))
        heading(f"Kafka, {events // 10:,} polygons")
        async with contest.backlog(Taxis(hexagon), events // 10) as backlog:
            for name in ("Kafka Streams", "geowatch"):
                row(name, await contest.speed(KAFKA[name], backlog))

    print("\nThe JVM is not warm in a quick run, so these ratios are too high." if quick else "")
    for ours, theirs, ratio in [
        ("geowatch", "Kafka Streams", 1.75),
        ("geowatch, exactly once", "Kafka Streams, exactly once", 1.5),
        ("geowatch, rekeying", "geowatch", 0.75),
        ("geowatch", "the last release", 1),
        ("geowatch, rekeying", "the last release, rekeying", 0.95),
    ]:
        at_least(
            f"{ours} against {theirs}", speeds[ours].per_cpu_second, speeds[theirs].per_cpu_second, ratio
        )
    for name in modes:
        verdict(f"{name}: p99 under 250 ms", f"{p99[name]:.0f} ms", p99[name] < 250)
    peak = max(speed.megabytes for name, speed in speeds.items() if name.startswith("geowatch"))
    verdict(f"a worker under 300 MB on {events:,} events", f"{peak:.0f} MB", peak < 300)


async def on_redis(contest, quick):
    events, taxis = 50_000 if quick else 250_000, Taxis()
    heading(f"Redis, {events:,} points")
    async with contest.backlog(taxis, events // 10) as backlog:
        by_entry = python_rival("redis_loops", shards=PARTITIONS, copy=False)
        loop = row("entry by entry, a tenth of them", await contest.speed(by_entry, backlog))
    async with contest.backlog(taxis, events) as backlog:
        copy = python_rival("redis_loops", shards=PARTITIONS, copy=True)
        row("plain copy", await contest.speed(copy, backlog))
        ours = row("geowatch", await contest.speed(geowatch(), backlog))
    print()
    at_least("events a second against the entry-by-entry loop", ours.per_second, loop.per_second, 10)
    at_least("per CPU-second against it", ours.per_cpu_second, loop.per_cpu_second, 10)


async def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="a small backlog, and no polygons")
    parser.add_argument("--only", choices=["kafka", "redis"])
    options = parser.parse_args()
    for kind, start, measure in [
        ("kafka", start_kafka, on_kafka),
        ("redis", lambda directory: RedisServer(directory, durable=False), on_redis),
    ]:
        if options.only in (None, kind):
            with tempfile.TemporaryDirectory() as directory, start(Path(directory)) as backend:
                async with backend.settings.connect() as broker:
                    await measure(Contest(backend, broker, Path(directory)), options.quick)


if __name__ == "__main__":
    asyncio.run(main())
