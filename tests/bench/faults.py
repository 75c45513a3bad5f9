"""300 seeded faults against a running validator: `make bench BENCH=faults`.

A real exporter with one to three workers reads from a private Kafka broker. Before each fault, 2,000
numbered events are sent, and the fault comes as soon as the first of them are committed. The faults are the
twenty of the tests, in the same proportions: killed, ended and frozen workers, a killed daemon, a lost host,
workers that join and leave, and a killed broker.

At the end, a reader of committed records must find every event's outcome, in order for each key. With
`exactly_once`, it must find each only once.
"""

import argparse
import asyncio
import itertools
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.support.exporter import exporters
from tests.support.faults import TWENTY_FAULTS, FaultInjector, restartable_kafka
from tests.support.pipeline import Pipeline

EVENTS_PER_FAULT = 2000


async def run(directory, count, seed, **validator):
    kinds = list(Counter(TWENTY_FAULTS).elements())
    random.Random(seed).shuffle(kinds)
    faults = Counter(itertools.islice(itertools.cycle(kinds), count))
    numbers, started = itertools.count(1), time.monotonic()

    def show(fault):
        print(f"{time.monotonic() - started:5.0f} s  fault {next(numbers)} of {count}: {fault}", flush=True)

    with restartable_kafka(directory / "kafka") as kafka, exporters(directory) as start:
        async with kafka.settings.connect() as broker:
            pipeline = Pipeline(kafka, broker, "city").create(partitions=6)
            injector = FaultInjector(pipeline, start, seed, broker_keys="timeout = 5", **validator)
            await injector.run(faults, count * EVENTS_PER_FAULT, show)
            repeats = await pipeline.assert_nothing_lost()
    met = not (repeats and validator["exactly_once"])
    print(
        "met   " if met else "MISSED",
        f"{count} faults, {pipeline.sent:,} events: 0 lost, {repeats:,} repeated",
    )
    return met


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=300)
    parser.add_argument("--quick", action="store_const", const=4, dest="faults", help="only four faults")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--at-least-once", action="store_true", help="run without exactly_once")
    parser.add_argument("--rebalance", choices=["eager", "cooperative"], default="eager")
    options = parser.parse_args()
    validator = {"exactly_once": not options.at_least_once, "rebalance": options.rebalance}
    with tempfile.TemporaryDirectory() as directory:
        return asyncio.run(run(Path(directory), options.faults, options.seed, **validator))


if __name__ == "__main__":
    raise SystemExit(0 if main() else 1)
