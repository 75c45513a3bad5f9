"""A simulated week of 10,000 partitions in the history: its size on disk, and the time to load from it.

Polls come every 5 s, and every third is a point. Outside the last two hours and the incidents, only the
points that the thinning keeps are simulated. Each day has an incident of one hour on a tenth of the topics.
The cost of recording is the CPU time for each poll, beside that of the real monitor's poll of real
Kafka with the same topics.
"""

import argparse
import asyncio
import os
import tempfile
import time
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import numpy as np

from exporter.assembly import Assembly
from exporter.history import series
from exporter.history.database import Database
from exporter.history.recorder import Observation, Recorder
from exporter.history.service import read_report
from geowatch.api.cells import Cells
from geowatch.api.state import BrokerState, GroupState, State, TopicState
from geowatch.config.daemon import Config, HistorySettings
from geowatch.reports.render import render_html
from tests.bench.validator import start_kafka, verdict
from tests.support.commits import commit
from tests.support.history import START, cells_around

TOPICS, PARTITIONS, GROUPS, SAMPLED = 100, 100, 3, 10
WEEK = 7 * series.DAY


def observation(seconds, random):
    in_trouble = seconds % series.DAY < series.HOUR

    def group(topic, number):
        sick = in_trouble and topic < SAMPLED and number == 0
        lag = int(random.integers(100_000 if sick else 100))
        return GroupState(
            group=f"group-{topic}-{number}",
            verdict="skewed" if sick else "healthy",
            summary="",
            lag=lag,
            lag_seconds=lag / 77,
            partitions=[],
        )

    topics = [
        TopicState(
            topic=f"topic-{topic}",
            rate=random.random(),
            skew_cv=random.random(),
            partitions=[],
            groups=[group(topic, number) for number in range(GROUPS)],
        )
        for topic in range(TOPICS)
    ]
    broker = BrokerState(up=True, kind="kafka", address="")
    state = State(
        generated_at=datetime.fromtimestamp(START + seconds, UTC), interval=5, broker=broker, topics=topics
    )

    def cells(topic, limit):
        return (
            cells_around(topic, limit)
            if int(topic.partition("-")[2]) < SAMPLED
            else Cells(topic=topic, cells=[])
        )

    return Observation(state, {topic.topic: random.random(PARTITIONS) * 1000 for topic in topics}, cells)


async def simulate_week(path):
    database, random = Database(path), np.random.default_rng(1)
    recorder = Recorder(HistorySettings(max_megabytes=100_000), START)
    for seconds in range(0, WEEK, 15):
        detailed = seconds >= WEEK - series.DETAILED_SECONDS or seconds % series.DAY <= series.HOUR + 300
        if detailed or seconds % series.THINNED_SECONDS == 0:
            assert await database.write(
                partial(recorder.record, seen=observation(seconds, random), now=START + seconds)
            )
    megabytes = sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*")) / 1e6
    verdict("a week under 500 MB on disk, with the size limit off", f"{megabytes:.0f} MB", megabytes < 500)
    now = START + WEEK
    loads = {
        "a chart of the last hour": lambda db: series.read_points(db, "topic-0", now - series.HOUR, now),
        "a chart of the week": lambda db: series.read_points(db, "topic-0", START, now),
        "a report": lambda db: render_html(read_report(db, None, "bench", now), None),
    }
    for what, load in loads.items():
        began = time.perf_counter()
        await database.read(load)
        seconds = time.perf_counter() - began
        verdict(f"{what} loads in under a second", f"{seconds:.2f} s", seconds < 1)


async def cost_of_a_poll(kafka, path, polls):
    prefix = f"history{os.getpid()}"
    names = [f"{prefix}.{number}" for number in range(TOPICS)]
    for name in names:
        kafka.create_topic(name, PARTITIONS)
        for group in range(GROUPS):
            commit(kafka, f"{name}.{group}", name, dict.fromkeys(range(PARTITIONS), 0))
    config = Config(
        kafka=kafka.settings.kafka,
        streams=[{"topic_pattern": f"{prefix}.*", "sample": False}],
        history={"path": path},
    )
    async with kafka.settings.connect() as broker:
        assembly = Assembly(config, broker)
        polling = recording = 0
        for count in range(-3, polls):
            began = time.process_time()
            await assembly.monitor.poll()
            polled = time.process_time()
            await assembly.history.record()
            if count >= 0:
                polling, recording = polling + polled - began, recording + time.process_time() - polled
            await asyncio.sleep(config.monitor.interval)
    figure = (
        f"{recording / polling:.1%} ({1000 * recording / polls:.1f} ms on {1000 * polling / polls:.0f} ms)"
    )
    verdict("recording adds under 5% to a poll", figure, recording < 0.05 * polling)


async def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="only the simulated week")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "history.sqlite")
        await simulate_week(path)
        if not options.quick:
            with start_kafka(Path(directory)) as kafka:
                await cost_of_a_poll(kafka, Path(directory, "live.sqlite"), 9)


if __name__ == "__main__":
    asyncio.run(main())
