"""The validator beside its rivals, on real Kafka and real Redis, with the taxi events and zones.

Each contender is a process that works off the same backlog on 12 partitions; for geowatch it is the one
worker of a real exporter. It is watched from outside: outcomes are the end offsets of its two
topics, CPU time is that of all its threads, memory is its peak resident size. Start-up, and the
first quarter of each run, are left out. The brokers' own CPU time is not counted.

Latency is taken in a second run at 10,000 events a second, from the producer's call to the broker's
append of the outcome, for the contenders that can keep up. The polygons are hexagons 20 m across;
the rivals reject those that span two zones, and geowatch does the extra work to accept them.

The rivals (a) to (c) run in `.venv-bench`, which `make bench BENCH=validator` sets up.
"""

import argparse
import asyncio
import contextlib
import os
import tempfile
from pathlib import Path

from tests.bench.contest import BENCH_PYTHON, LIVE_RATE, PARTITIONS, Contest, geowatch, rival
from tests.bench.taxis import Taxis, hexagon
from tests.support.kafka import Kafka, KafkaCluster
from tests.support.redis import RedisServer

REKEYED_SHARE = 0.6
KAFKA = {
    "(a) textbook, flush each": rival("textbook", apart=True, flush_every=1),
    "(b) textbook, flush per 1,000": rival("textbook", apart=True, flush_every=1000),
    "(c) Quix Streams": rival("quix", apart=True),
    "(d) plain copy": rival("kafka_copy"),
    "(e) geowatch": geowatch(),
}
REDIS = {
    "entry by entry": rival("redis_loops", shards=PARTITIONS, copy=False),
    "plain copy": rival("redis_loops", shards=PARTITIONS, copy=True),
    "geowatch": geowatch(),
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


async def on_kafka(contest, taxis, events):
    backlog, speeds, p99 = await contest.backlog(taxis, events), [], None
    heading(f"Kafka, {events:,} points")
    for name, contender in KAFKA.items():
        speed = await contest.speed(contender, backlog)
        p99 = await contest.p99(contender, taxis) if speed.per_second > LIVE_RATE else None
        speeds.append(row(name, speed, p99))
    _, textbook, quix, copy, ours = (speed.per_cpu_second for speed in speeds)
    # Two fast contenders differ too little for a run of seconds to tell, so these use the long backlog.
    backlog = await contest.backlog(taxis, 10 * events)
    tenfold = row("(e) on ten times the backlog", await contest.speed(geowatch(), backlog, whole=True))
    rekeying = geowatch(lambda topic: taxis.hot_entries(topic, REKEYED_SHARE))
    rekeyed = await contest.speed(rekeying, backlog, whole=True)
    row(f"(e) the same, rekeying {REKEYED_SHARE:.0%}", rekeyed)

    polygons = await contest.backlog(Taxis(hexagon), events // 5)
    heading(f"Kafka, {events // 5:,} polygons")
    for name in (name for name in KAFKA if name[1] in "bce"):
        row(name, await contest.speed(KAFKA[name], polygons))

    print()
    at_least("per CPU-second against (b)", ours, textbook, 20)
    at_least("per CPU-second against (c)", ours, quix, 3)
    at_least("per CPU-second against (d)", ours, copy, 0.45)
    at_least(
        "per CPU-second with rekey against without", rekeyed.per_cpu_second, tenfold.per_cpu_second, 0.75
    )
    verdict("p99 under 250 ms", "cannot keep up" if p99 is None else f"{p99:.0f} ms", p99 and p99 < 250)
    peak = max(speeds[-1].megabytes, tenfold.megabytes, rekeyed.megabytes)
    verdict("a worker under 300 MB", f"{peak:.0f} MB", peak < 300)


async def on_redis(contest, taxis, events):
    backlog = await contest.backlog(taxis, events // 2)
    heading(f"Redis, {events // 2:,} points")
    loop, _, ours = [row(name, await contest.speed(each, backlog)) for name, each in REDIS.items()]
    print()
    at_least("events a second against the entry-by-entry loop", ours.per_second, loop.per_second, 10)
    at_least("per CPU-second against it", ours.per_cpu_second, loop.per_cpu_second, 10)


def start_kafka(directory):
    if bootstrap := os.environ.get("GEOWATCH_TEST_KAFKA"):
        return contextlib.nullcontext(Kafka(bootstrap))
    return KafkaCluster(directory, heap="1g", flags=[])


async def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="a smaller backlog, and shorter runs")
    parser.add_argument("--only", choices=["kafka", "redis"])
    options = parser.parse_args()
    if options.only != "redis" and not BENCH_PYTHON.exists():
        raise SystemExit("The rivals are not installed: run `make bench BENCH=validator`.")
    events, seconds = (150_000, 2) if options.quick else (500_000, 5)
    taxis = Taxis()
    for kind, start, measure in [
        ("kafka", start_kafka, on_kafka),
        ("redis", lambda directory: RedisServer(directory, durable=False), on_redis),
    ]:
        if options.only in (None, kind):
            with tempfile.TemporaryDirectory() as directory, start(Path(directory)) as backend:
                async with backend.settings.connect() as broker:
                    await measure(Contest(backend, broker, Path(directory), seconds), taxis, events)


if __name__ == "__main__":
    asyncio.run(main())
