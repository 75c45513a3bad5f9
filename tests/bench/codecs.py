"""The validator on Avro and Protobuf beside JSON: `python -m tests.bench.codecs [--quick] [--rules-only]`.

The events are the taxi pickups, with the same fields in each format and about 2% of them invalid. Avro and
Protobuf have Confluent's framing. A stub serves their two schemas, which are fetched once.

The first table times the rules alone, in batches of 20,000, and takes the best of five passes. The second
measures a real exporter with one worker on real Kafka, as `tests.bench.validator` does: CPU time is that of
the worker and its daemon, and the first half of the backlog is a warm-up. The formats take turns, and a
figure is the median of three runs.
"""

import argparse
import asyncio
import os
import statistics
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path
from unittest import mock

from geowatch.config.rules import RuleSettings
from geowatch.validation.checker import Checker
from geowatch.validation.layers import load_areas
from tests.bench.binary_taxis import AVRO, PROTO, AvroTaxis, ProtobufTaxis
from tests.bench.contest import Contest, Speed, geowatch
from tests.bench.datasets import AREA_ID
from tests.bench.rules import best_rate
from tests.bench.taxis import ZONES, Taxis
from tests.bench.validator import at_least, heading, row, start_kafka, verdict
from tests.support.registry import StubRegistry

BATCH = 20_000
TARGETS = {"Protobuf": 0.70, "Avro": 0.55}


def rules_alone(formats, registry):
    areas = load_areas(ZONES, AREA_ID)
    print(f"\n{'The rules alone':<36}{'per CPU-s':>11}{'rejected':>10}")
    for name, taxis in formats.items():
        checker = Checker(RuleSettings(), areas, registry=None if name == "JSON" else registry.settings())
        values = [taxis.event(number).value for number in range(BATCH)]
        rejected = sum(map(bool, checker.check(values).failures)) / BATCH
        print(f"{name:<36}{best_rate(checker.check, [values], 5):>11,.0f}{rejected:>10.1%}", flush=True)


async def whole_worker(contest, formats, registry, events, runs):
    speeds = {name: [] for name in formats}
    async with AsyncExitStack() as stack:
        backlogs = {
            name: await stack.enter_async_context(contest.backlog(taxis, events))
            for name, taxis in formats.items()
        }
        for _ in range(runs):
            for name, backlog in backlogs.items():
                with mock.patch.dict(
                    os.environ, {} if name == "JSON" else {"GEOWATCH_REGISTRY_URL": registry.url}
                ):
                    speeds[name].append(await contest.speed(geowatch(), backlog))
    heading(f"Kafka, {events:,} points")
    medians = {
        name: row(name, Speed(*map(statistics.median, zip(*measured, strict=True))))
        for name, measured in speeds.items()
    }
    print()
    for name, share in TARGETS.items():
        at_least(
            f"{name} against JSON, per CPU-second",
            medians[name].per_cpu_second,
            medians["JSON"].per_cpu_second,
            share,
        )
    peak = max(speed.megabytes for measured in speeds.values() for speed in measured)
    verdict("a worker under 300 MB", f"{peak:.0f} MB", peak < 300)


async def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="a smaller backlog, and one run")
    parser.add_argument("--rules-only", action="store_true", help="use no broker")
    options = parser.parse_args()
    with StubRegistry() as registry:
        taxis = Taxis()
        formats = {
            "JSON": taxis,
            "Protobuf": ProtobufTaxis(taxis, registry.add(PROTO.serialized, "PROTOBUF") + b"\0"),
            "Avro": AvroTaxis(taxis, registry.add(AVRO)),
        }
        rules_alone(formats, registry)
        if options.rules_only:
            return
        events, runs = (400_000, 1) if options.quick else (2_000_000, 3)
        with tempfile.TemporaryDirectory() as directory, start_kafka(Path(directory)) as backend:
            async with backend.settings.connect() as broker:
                await whole_worker(Contest(backend, broker, Path(directory)), formats, registry, events, runs)


if __name__ == "__main__":
    asyncio.run(main())
