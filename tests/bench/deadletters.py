"""Measures the time for the newest page of a million dead letters, and of a thousand.

Both topics have 12 partitions and hold the validator's letters, the same thousand over and over. One exporter
process serves both, and the two are asked in turn over HTTP for their newest 100, so that any load on
the machine falls on both alike. The figure is the median; the target is that the large topic takes at
most 1.5 times as long. Beside it: a page 50 pages back, and a search that finds nothing and so ends at
its budget.

Set GEOWATCH_TEST_KAFKA to use a running broker.
"""

import argparse
import asyncio
import contextlib
import os
import statistics
import tempfile
import time
import uuid
from pathlib import Path

from geowatch.api.deadletters import PageQuery
from geowatch.brokers import ProducerRecord
from tests.support.exporter import Exporter
from tests.support.kafka import Kafka, KafkaCluster
from tests.support.letters import DlqTopics
from tests.support.redis import RedisServer

PARTITIONS = 12
SMALL = 1000
TARGET = 1.5
ROUNDS = 41
WRITE = 1000


async def fill(broker, scene, topic, count):
    await broker.create_topic(topic, PARTITIONS)
    letters = enumerate(map(scene.letter, range(WRITE)))
    batch = [
        ProducerRecord(letter.key, letter.value, letter.headers, None, n % PARTITIONS)
        for n, letter in letters
    ]
    for _ in range(count // WRITE):
        await broker.write(topic, batch)


async def timed(client, topic, query):
    began = time.perf_counter()
    page = await client.dead_letters(topic, query)
    return 1000 * (time.perf_counter() - began), page


async def measure(client, small, large):
    newest, times = PageQuery(limit=100), {small: [], large: []}
    for _ in range(ROUNDS):
        for topic, samples in times.items():
            milliseconds, page = await timed(client, topic, newest)
            assert len(page.records) == 100
            samples.append(milliseconds)
    deep = []
    for _ in range(50):
        milliseconds, page = await timed(client, large, PageQuery(limit=100, cursor=page.next))
        deep.append(milliseconds)
    search, page = await timed(client, large, PageQuery(text="in no letter"))
    assert page.next and not page.records
    return *map(statistics.median, (times[small], times[large], deep[-10:])), search, page.scanned


async def run(backend, directory, count):
    scene = DlqTopics(backend, f"bench{uuid.uuid4().hex[:8]}", directory)
    small, large = scene.dlq, scene.other
    listed = f'topics = [{{topic = "{small}"}}, {{topic = "{large}"}}]'
    exporter = Exporter(directory, f"{backend.config}\n[dead_letters]\n{listed}\n")
    async with backend.settings.connect() as broker:
        try:
            await fill(broker, scene, small, SMALL)
            await fill(broker, scene, large, count)
            async with exporter.start().client() as client:
                return await measure(client, small, large)
        finally:
            exporter.discard()
            for topic in (small, large):
                await broker.delete_topic(topic)


def kafka(directory):
    running = os.environ.get("GEOWATCH_TEST_KAFKA")
    return contextlib.nullcontext(Kafka(running)) if running else KafkaCluster(directory)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a large topic of 50,000")
    count = 50_000 if parser.parse_args().quick else 1_000_000
    sizes = f"{f'of {SMALL:,}':>10}{f'of {count:,}':>14}"
    print(f"{'ms':6}{sizes}{'ratio':>7}{'page 50':>9}{'search':>8}{'scanned':>9}")
    for name, server in (("kafka", kafka), ("redis", lambda path: RedisServer(path, durable=False))):
        with tempfile.TemporaryDirectory() as directory, server(Path(directory) / name) as backend:
            small, large, deep, search, scanned = asyncio.run(run(backend, Path(directory), count))
        verdict = "met" if large / small <= TARGET else "missed"
        figures = f"{small:10.1f}{large:14.1f}{large / small:7.2f}{deep:9.1f}{search:8.0f}{scanned:9,}"
        print(f"{name:6}{figures}  at most {TARGET}: {verdict}", flush=True)


if __name__ == "__main__":
    main()
