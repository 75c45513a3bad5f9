"""Runs one contender and measures it from outside, in the same way for all."""

import asyncio
import contextlib
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
from confluent_kafka import OFFSET_BEGINNING, TopicPartition

from tests.bench.taxis import ZONES
from tests.support import jvm
from tests.support.exporter import Exporter
from tests.support.kafka import Kafka, KafkaCluster
from tests.support.machine import ROOT
from tests.support.pipeline import Pipeline, store_salted
from tests.support.release import released_exporter
from tests.support.stage import consumer, producer
from tests.support.waiting import eventually

PARTITIONS = 12
LIVE_RATE = 10_000
STREAMS_SOURCE = Path(__file__).with_name("rivals") / "StreamsValidator.java"
THROUGHPUT_JVM = ["-server", "-XX:+UseParallelGC", "-Xms1g"]
_SENT = re.compile(rb'"sent": ?(\d+)')


class Speed(NamedTuple):
    per_second: float
    per_cpu_second: float
    megabytes: float
    rejected_share: float


class Running(NamedTuple):
    """A contender at work."""

    worker: psutil.Process
    daemon: psutil.Process | None = None

    def cpu_seconds(self):
        return sum(sum(process.cpu_times()[:2]) for process in self if process)


def start_kafka(directory):
    """A broker on a JVM with its full compiler, or the one that GEOWATCH_TEST_KAFKA names."""
    if bootstrap := os.environ.get("GEOWATCH_TEST_KAFKA"):
        return contextlib.nullcontext(Kafka(bootstrap))
    return KafkaCluster(directory, heap="2g", flags=[])


def peak_megabytes(pid):
    """The largest resident size that a process has had."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024 / 1e6


def _rival(command, **options):
    @contextlib.asynccontextmanager
    async def run(pipeline, directory):
        backend = pipeline.backend
        job = {"bootstrap": getattr(backend, "bootstrap", None), "url": getattr(backend, "url", None)}
        job |= {"source": pipeline.input, "output": pipeline.output, "dlq": pipeline.dlq}
        job |= {"zones": str(ZONES), "directory": str(directory)}
        with subprocess.Popen([*command(), json.dumps(job | options)], cwd=ROOT) as process:
            try:
                yield Running(psutil.Process(process.pid))
            finally:
                process.kill()

    return run


def python_rival(module, **options):
    return _rival(lambda: [sys.executable, "-m", f"tests.bench.rivals.{module}"], **options)


def kafka_streams(exactly_once=False):
    def command():
        path = jvm.compiled(STREAMS_SOURCE)
        return jvm.java(STREAMS_SOURCE.stem, flags=THROUGHPUT_JVM, heap="1g", log_level="error", path=path)

    return _rival(command, guarantee="exactly_once_v2" if exactly_once else "at_least_once")


def geowatch(entries=None, *, released=False, **settings):
    """A real exporter with one worker. `entries(topic)` gives a salted set to rekey by."""

    @contextlib.asynccontextmanager
    async def run(pipeline, directory):
        if entries:
            await store_salted(pipeline, tuple(entries(pipeline.output)))
        config = pipeline.config(areas=ZONES, area_id="OBJECTID", rekey=bool(entries), **settings)
        config = config.replace("interval = 0.5", "interval = 5").replace("sample = false", "")
        exporter = (released_exporter if released else Exporter)(directory / pipeline.output, config).start()
        try:
            daemon = psutil.Process(exporter.process.pid)

            def worker_pid():
                return next(
                    (own["pid"] for own in (exporter.get("/validator") or {}).get("workers", ())), None
                )

            yield Running(psutil.Process(await eventually(worker_pid, lambda: exporter.log)), daemon)
        except psutil.NoSuchProcess:
            raise AssertionError(f"the worker ended:\n{exporter.log}") from None
        finally:
            exporter.discard()

    return run


class Contest:
    def __init__(self, backend, broker, directory):
        self._backend, self._broker, self._directory = backend, broker, directory
        self._prefix, self._made = f"bench{time.time_ns()}", 0

    @contextlib.asynccontextmanager
    async def backlog(self, taxis, count):
        """A topic that holds `count` events. Yields its name and that count."""
        topic = self._name()
        await self._broker.create_topic(topic, PARTITIONS)
        if isinstance(self._backend, Kafka):
            self._fill(topic, taxis, count)
        else:
            await self._broker.write(topic, list(map(taxis.event, range(count))))
        yield topic, count
        await self._broker.delete_topic(topic)

    def _fill(self, topic, taxis, count):
        client = producer(self._backend, **{"compression.type": "zstd", "partitioner": "murmur2_random"})
        for start in range(0, count, 50_000):
            for event in map(taxis.event, range(start, min(count, start + 50_000))):
                client.produce(topic, event.value, event.key)
            assert client.flush(90) == 0

    async def speed(self, contender, backlog):
        """Work off a backlog. The first half is a warm-up."""
        source, count = backlog
        marks = [(0, 0, 0)]
        async with self._running(contender, source) as (pipeline, running):
            while marks[-1][0] < count:
                await asyncio.sleep(0.04)
                passed, rejected = await self._outcomes(pipeline, running)
                if passed + rejected > marks[-1][0]:
                    marks.append((passed + rejected, time.monotonic(), running.cpu_seconds()))
                assert len(marks) == 1 or time.monotonic() < marks[-1][1] + 120, "the contender has stopped"
            peak = peak_megabytes(running.worker.pid)
        warm = min(marks[1:-1], key=lambda mark: abs(mark[0] - count / 2))
        events, seconds, cpu = np.subtract(marks[-1], warm)
        return Speed(events / seconds, events / cpu, peak, rejected / (passed + rejected))

    async def p99(self, contender, taxis, seconds):
        """Milliseconds from the producer's call until a reader of committed records has the outcome."""
        source = self._name()
        await self._broker.create_topic(source, PARTITIONS)
        async with self._running(contender, source) as (pipeline, running):

            async def warm():
                return sum(await self._outcomes(pipeline, running)) >= 10 * LIVE_RATE

            self._fill(source, taxis, 10 * LIVE_RATE)
            await eventually(warm, timeout=300)
            delays = self._live_delays(source, pipeline.output, taxis, seconds)
        await self._broker.delete_topic(source)
        return np.percentile(delays, 99)

    def _live_delays(self, source, output, taxis, seconds):
        """Send events at a steady rate, and return the delay of each valid one after the first second."""
        writer = producer(self._backend, **{"linger.ms": 5})
        reader = consumer(self._backend, f"{output}.reader", **{"fetch.wait.max.ms": 20})
        with contextlib.closing(reader):
            reader.assign([TopicPartition(output, number, OFFSET_BEGINNING) for number in range(PARTITIONS)])
            while reader.consume(10_000, 1):
                pass
            since, sent, delays = time.time() + 1, 0, []
            until, last_received = since + seconds, since
            while (now := time.time()) < max(until, last_received) + 2:
                extra = b'"sent":%d,' % (now * 1000)
                while sent < (min(now, until) - since + 1) * LIVE_RATE:
                    event = taxis.event(sent, extra)
                    writer.produce(source, event.value, event.key)
                    sent += 1
                writer.poll(0)
                if received := reader.consume(2000, 0.002):
                    last_received = time.time()
                    stamps = (int(found[1]) for each in received if (found := _SENT.search(each.value())))
                    delays += [last_received * 1000 - stamp for stamp in stamps if stamp >= since * 1000]
        assert len(delays) > 0.9 * seconds * LIVE_RATE, f"only {len(delays)} outcomes arrived"
        return delays

    @contextlib.asynccontextmanager
    async def _running(self, contender, source):
        pipeline = Pipeline(self._backend, self._broker, self._name())
        pipeline.input = source
        self._backend.create_topic(pipeline.output, PARTITIONS)
        self._backend.create_topic(pipeline.dlq, 1)
        async with contender(pipeline, self._directory) as running:
            yield pipeline, running
        for topic in (pipeline.output, pipeline.dlq):
            await self._broker.delete_topic(topic)

    async def _outcomes(self, pipeline, running):
        """The end offsets of the two topics. Transaction markers add about 0.1% to them."""
        assert running.worker.status() != psutil.STATUS_ZOMBIE, "the contender ended"
        topics = pipeline.output, pipeline.dlq
        watermarks = (await self._broker.watermarks(topics)).items()
        return [sum(marks.end for each, marks in watermarks if each.topic == topic) for topic in topics]

    def _name(self):
        self._made += 1
        return f"{self._prefix}-{self._made}"
