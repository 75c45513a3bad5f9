"""The time to clear a backlog after a plan, on real Kafka, beside the plan's prediction.

The Austin buses are played again and again, in a seeded random order, through a validator with `rekey` onto
12 partitions. The consumer can read 1.5 fair shares from each partition. When 15,000 events wait, a plan is
applied. It has recovered when less than a second of one partition's capacity waits beyond what is normally
in flight. The three plans run at the same time, each with its own topics and exporter:

- even: `spare_late = false` and an immediate handover, which is the plan that ignores the backlog;
- immediate and ordered: the plans for those handovers.
"""

import argparse
import random
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from geowatch.analysis.planning.advice import VALIDATOR_LATE
from geowatch.cli.output import print_table
from tests.bench.datasets import GENERATED, has_public_data
from tests.support.exporter import Exporter
from tests.support.fleet import PARTITIONS, Fleet, exporter_config
from tests.support.kafka import Kafka, KafkaCluster
from tests.support.traffic import halves
from tests.support.waiting import until

HEADROOM = 1.5
RATE = 3000
WINDOW = 10
IN_FLIGHT_SECONDS = 0.5
TOLERANCE = 0.25
METHODS = {"even": "immediate", "immediate": "immediate", "ordered": "ordered"}


class Run(NamedTuple):
    plan: dict
    backlog: int
    seconds: float
    out_of_order: int
    reported: dict
    """What the exporter measured."""


def run(kafka, directory, events, method, backlog):
    name = f"recovery-{method}-{uuid.uuid4().hex[:6]}"
    planner = f"spare_late = {str(method != 'even').lower()}"
    exporter = Exporter(
        directory / name, exporter_config(kafka, name, rekey=True, window=WINDOW, planner=planner)
    )
    fleet = Fleet(kafka, f"{name}.raw", name, f"{name}.dispatch", events, rate=RATE, headroom=HEADROOM)

    def get(route):
        return exporter.get(f"/topics/{name}/{route}")

    def reliable_plan():
        """Wait until the sample no longer holds the uneven start of the traffic."""
        plan = get(f"plan?handover={METHODS[method]}")
        settled = fleet.sent > 1.5 * WINDOW * RATE and VALIDATOR_LATE not in plan["advice"]
        return settled and plan["recovery_seconds"] and plan

    try:
        exporter.start().ready()
        until(lambda: [worker["state"] for worker in exporter.get("/validator")["workers"]] == ["running"])
        with fleet:
            until(lambda: fleet.waiting >= backlog, timeout=300)
            plan = until(reliable_plan, every=0.5)
            status, body = exporter.request("POST", f"/api/v1/topics/{name}/plan", plan)
            assert status == 200, body
            began, waiting = time.monotonic(), fleet.waiting
            until(lambda: fleet.waiting < RATE * (IN_FLIGHT_SECONDS + HEADROOM / PARTITIONS), timeout=300)
            seconds = time.monotonic() - began
            reported = until(lambda: (result := get("adoption")["result"])["recovered"] and result, every=0.5)
            fleet.producing = False
            until(lambda: fleet.waiting == 0)
        return Run(plan, waiting, seconds, fleet.out_of_order, reported)
    finally:
        exporter.discard()
        for topic in (name, f"{name}.raw", f"{name}.dlq", f"{name}.sets"):
            kafka.delete_topic(topic)


def report(runs):
    rows = [
        (
            method,
            f"{run.backlog:,}",
            len(run.plan["changes"]),
            *(
                f"{seconds:.0f}"
                for seconds in (run.plan["recovery_seconds"], run.seconds, run.reported["recovery_seconds"])
            ),
            run.plan["overtaking_events"],
            run.out_of_order,
            run.reported["overtaking_events"],
        )
        for method, run in runs.items()
    ]
    seconds, events = (
        [">PREDICTED S", ">TRUE S", ">REPORTED S"],
        [">PREDICTED OUT OF ORDER", ">TRUE", ">REPORTED"],
    )
    print_table(["PLAN", ">BACKLOG", ">CHANGES", *seconds, *events], rows)
    even, immediate, ordered = runs.values()
    targets = {
        "immediate: at least twice as fast as even": 2 * immediate.seconds <= even.seconds,
        "ordered: no slower than even": ordered.seconds <= even.seconds,
        "ordered: nothing out of order": ordered.out_of_order == 0,
        "immediate: events out of order within 25% of the prediction": near(
            immediate.out_of_order, immediate.plan["overtaking_events"]
        ),
    }
    for method in ("immediate", "ordered"):
        met = near(runs[method].seconds, runs[method].plan["recovery_seconds"])
        targets[f"{method}: within 25% of the predicted time"] = met
    print()
    for target, met in targets.items():
        print("met   " if met else "MISSED", target)


def near(measured, predicted):
    return abs(measured - predicted) <= TOLERANCE * predicted


def measure(kafka, directory, backlog):
    first, second = halves("austin_bus_positions" if has_public_data() else GENERATED)
    events = [event for event in first + second if event.lat]
    random.Random(1).shuffle(events)
    with ThreadPoolExecutor(len(METHODS)) as pool:
        runs = pool.map(lambda method: run(kafka, directory, events, method, backlog), METHODS)
        report(dict(zip(METHODS, runs, strict=True)))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--quick", action="store_true", help="a backlog of about 10,000")
    parser.add_argument("--bootstrap", help="use this Kafka, and do not start one")
    arguments = parser.parse_args()
    backlog = 10_000 if arguments.quick else 15_000
    with tempfile.TemporaryDirectory() as directory:
        if arguments.bootstrap:
            measure(Kafka(arguments.bootstrap), Path(directory), backlog)
        else:
            with KafkaCluster(Path(directory) / "kafka") as kafka:
                measure(kafka, Path(directory), backlog)


if __name__ == "__main__":
    main()
