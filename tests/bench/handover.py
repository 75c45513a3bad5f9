"""The order of events through four ordered changes and twenty faults, on real Kafka and real Redis.

The Austin buses go through an exporter with one to three workers, onto 6 partitions. Before each change, a
plain consumer is stopped until it is 15,000 events behind on one partition. The three busiest cells there are
moved, salted by entity, restored and split. Five seeded faults fall in each change: one as it is stored,
three during the hold, and one after it. The faults kill workers or the daemon, or add or remove a worker.

An event is out of order if its first delivery follows that of a later event of the same cell (move), the same
bus and cell (entity, undo), or the same bus and child cell (split). A lost event fails the run.
"""

import argparse
import asyncio
import contextlib
import sys
import tempfile
import uuid
from pathlib import Path

from tests.bench.validator import start_kafka
from tests.support.exporter import exporters
from tests.support.handover import EIGHT_FAULTS, PARTITIONS, TWENTY_FAULTS, changes_through_faults
from tests.support.pipeline import Pipeline
from tests.support.redis import RedisServer

RUNS = {
    "kafka": (start_kafka, {}),
    "exactly-once": (start_kafka, {"exactly_once": True}),
    "redis": (RedisServer, {"broker_keys": "lease = 2"}),
}


async def out_of_order(name, options):
    start, config = RUNS[name]
    faults, backlog = (EIGHT_FAULTS, 1000) if options.quick else (TWENTY_FAULTS, 15_000)
    with tempfile.TemporaryDirectory() as directory, start(Path(directory)) as backend:
        async with backend.settings.connect() as broker:
            pipeline = Pipeline(backend, broker, f"handover-{uuid.uuid4().hex[:6]}").create(PARTITIONS)
            # The exporters' logs are printed at the end, and would hide the result.
            with contextlib.redirect_stdout(None), exporters(Path(directory)) as start_exporter:
                counts, repeats = await changes_through_faults(
                    pipeline, start_exporter, faults, backlog, options.seed, **config
                )
            for topic in (pipeline.input, pipeline.output, pipeline.dlq, pipeline.salted):
                await broker.delete_topic(topic)
    by_change = ", ".join(f"{kind} {count}" for kind, count in counts.items())
    print(f"{name}: {pipeline.sent:,} events, none lost, {repeats:,} repeated. Out of order: {by_change}.")
    return sum(counts.values())


async def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="eight faults and a backlog of 1,000, on Redis")
    parser.add_argument("--only", choices=RUNS)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    names = [options.only] if options.only else ["redis"] if options.quick else RUNS
    return any([await out_of_order(name, options) for name in names])


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
