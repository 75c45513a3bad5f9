"""The monitor at cluster scale: `python -m tests.bench.monitor [--quick] [--groups N]`.

On a real Kafka of its own, 100 and then 1,000 groups each read one of ten topics of 100 partitions. Each
group has one member. Before every cycle each partition gets records and each commit moves. All partitions
have lag, and a tenth of the groups fall behind.

- A *cycle* is the real `Monitor`'s requests, its verdicts, and the rendering of /metrics. The figures are
  medians over warm cycles. CPU time is that of all the process's threads.
- The rival is rivals/admin_script.py, warm and in a process of its own. It lists the groups, asks for all
  commits, members and end offsets together, and writes one line for each lag. It judges nothing.
  The two take turns, cycle by cycle.
- Memory and response times are of a real daemon. It polls without pause until its history is full, while
  commits move and clients read /metrics and the dashboard's state. Its sampler is off, as the rival has none.
- The embedded broker gives the other shape of cluster: 50 groups on 1,000 and on 10,000 partitions.
- The crowd and the error of lag in seconds are staged on real Kafka, at the default settings. To save
  time, that is done while the history fills.
"""

import argparse
import asyncio
import contextlib
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

import uvloop

from exporter.monitor.history import MAX_POINTS
from exporter.monitor.service import Monitor
from exporter.runtime.exposition import Exposition
from exporter.runtime.memory import use_one_heap
from geowatch.brokers import BrokerSettings
from geowatch.config.daemon import Config
from tests.bench.contest import peak_megabytes, start_kafka
from tests.bench.fleet import Fleet
from tests.support.embedded import Embedded
from tests.support.exporter import Exporter
from tests.support.machine import ROOT
from tests.support.stage import HOT_CELL, Scenario, ScenarioRunner
from tests.support.waiting import until
from tests.support.watching import await_group

TOPICS, PARTITIONS = 10, 100
WARM_UP = 3
DASHBOARD_STATE = "/api/v1/state?max_partitions=2000"


class Cycle(NamedTuple):
    seconds: float
    cpu_seconds: float
    requests: float | None = None


async def measure_cycles(fleet, count, rival=None):
    """Return the median cycle. A `rival` runs after each cycle, so host noise affects both equally."""
    config = Config(kafka={"bootstrap": fleet.backend.bootstrap}, streams=fleet.streams())
    async with BrokerSettings.of(config).connect() as broker:
        monitor, connections, cycles = Monitor(config, broker), broker.cluster.connections, []
        exposition = Exposition([monitor])
        await monitor.start()
        for _ in range(WARM_UP + count):
            await fleet.step()
            before = time.perf_counter(), time.process_time(), connections.requests
            await monitor.poll()
            await exposition.render()
            for _piece in exposition.packed_page():  # A scrape expands and sends one piece at a time.
                pass
            after = time.perf_counter(), time.process_time(), connections.requests
            cycles.append([end - start for start, end in zip(before, after, strict=True)])
            if rival:
                rival.cycle()
        assert b"".join(exposition.packed_page()).count(b"\nspatial_consumer_lag{") == fleet.size
        await monitor.stop()
    return warm_median(cycles)


def warm_median(cycles):
    return Cycle(*map(median, zip(*cycles[WARM_UP:], strict=True)))


class AdminScript(subprocess.Popen):
    """The rival, in a process of its own."""

    def __init__(self, fleet):
        job = json.dumps({"bootstrap": fleet.backend.bootstrap, "prefix": f"{fleet.prefix}-"})
        command = [sys.executable, "-m", "tests.bench.rivals.admin_script", job]
        super().__init__(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        self.cycles, self._size = [], fleet.size

    def cycle(self):
        self.stdin.write(b"\n")
        *cycle, lags = json.loads(self.stdout.readline())
        assert lags == self._size
        self.cycles.append(cycle)


async def measure_daemon(fleet, directory, polls):
    """Return the daemon's peak memory in MB, and the seconds that each request took, by path."""
    lines = [fleet.backend.config, "[monitor]", "interval = 0.1", "[[streams]]"]
    lines += [f"{key} = {json.dumps(value)}" for key, value in fleet.streams()[0].items()]
    exporter, times = Exporter(directory, "\n".join(lines)).start(), {DASHBOARD_STATE: [], "/metrics": []}

    def read_until_full():
        made = 0
        while made < polls:
            for path, seconds in times.items():
                began = time.perf_counter()
                status, page = exporter.request("GET", path)
                seconds.append(time.perf_counter() - began)
                assert status == 200, page
            made = float(re.search(rb'polls_total{outcome="ok"} (\S+)', page)[1])
            time.sleep(1)

    try:
        exporter.ready()
        reading = asyncio.create_task(asyncio.to_thread(read_until_full))
        while not (await asyncio.wait([reading], timeout=5))[0]:
            await fleet.step()
        reading.result()
        return peak_megabytes(exporter.process.pid), times
    finally:
        exporter.discard()


def report(target, measured, met):
    print(f"  {'met   ' if met else 'MISSED'}  {target}: {measured}", flush=True)


def heading(title):
    print(f"\n{title:<44}{'seconds':>9}{'CPU-s':>9}{'requests':>10}")


def row(name, cycle):
    requests = "-" if cycle.requests is None else round(cycle.requests)
    print(f"  {name:<42}{cycle.seconds:9.3f}{cycle.cpu_seconds:9.3f}{requests:>10}", flush=True)
    return cycle


def report_growth(what, small, large):
    ratio = large.cpu_seconds / small.cpu_seconds
    report(f"10× the {what} for at most 12× the CPU", f"{ratio:.1f}×", ratio <= 12)


async def on_kafka(kafka, directory, groups, quick):
    heading(f"Real Kafka, groups of {PARTITIONS} partitions")
    prefix, cycles, count = f"bench{time.time_ns()}", [], 2 if quick else 15
    async with kafka.settings.connect() as broker, contextlib.AsyncExitStack() as cleanup:
        for size in (groups // 10, groups):
            shape = {"topics": TOPICS, "partitions": PARTITIONS, "groups": size}
            fleet = await Fleet(kafka, broker.cluster, f"{prefix}-of{size}", **shape).start()
            for topic in fleet.topics:
                cleanup.push_async_callback(broker.delete_topic, topic)
            with AdminScript(fleet) as rival:
                cycles.append(row(f"geowatch, {size:,} groups", await measure_cycles(fleet, count, rival)))
                script = row(f"the AdminClient script, {size:,} groups", warm_median(rival.cycles))
                script_megabytes = peak_megabytes(rival.pid)
        ratio = cycles[1].cpu_seconds / script.cpu_seconds
        report("a cycle costs no more CPU than the script", f"{ratio:.2f}×", ratio <= 1)
        report_growth("groups", *cycles)

        polls = 10 if quick else MAX_POINTS + 5
        incidents = [] if quick else [asyncio.to_thread(stage_incidents, kafka, directory)]
        (megabytes, times), *_ = await asyncio.gather(measure_daemon(fleet, directory, polls), *incidents)
    words = f"{megabytes:.0f} MB at its peak, after {polls} polls (the script: {script_megabytes:.0f} MB)"
    report("the daemon under 300 MB", words, megabytes < 300)
    for path, seconds in times.items():
        words = f"median {median(seconds) * 1000:.0f} ms, slowest {max(seconds) * 1000:.0f} ms"
        report(f"{path} within a second, while it polls without pause", words, median(seconds) < 1)


async def on_embedded(embedded, partitions):
    heading("The embedded broker, 50 groups")
    cycles = []
    async with embedded.settings.connect() as broker:
        for size in (partitions // 10, partitions):
            fleet = Fleet(embedded, broker.cluster, f"of{size}", topics=50, partitions=size // 50, groups=50)
            cycles.append(row(f"geowatch, {size:,} partitions", await measure_cycles(await fleet.start(), 3)))
    report_growth("partitions", *cycles)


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
    use_one_heap()  # As the daemon does.
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="fewer groups and polls, and no incidents")
    parser.add_argument("--groups", type=int, help="a multiple of 100 (default 1,000)")
    options = parser.parse_args()
    groups = options.groups or (200 if options.quick else 1000)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        with start_kafka(directory / "kafka") as kafka:
            uvloop.run(on_kafka(kafka, directory, groups, options.quick))
    with Embedded() as embedded:
        uvloop.run(on_embedded(embedded, 1000 if options.quick else 10_000))


if __name__ == "__main__":
    main()
