"""Running one contender and watching it from outside, the same way for all."""

import asyncio
import contextlib
import json
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
from confluent_kafka import Producer

from tests.bench.taxis import ZONES
from tests.support.exporter import Exporter
from tests.support.machine import ROOT
from tests.support.pipeline import Pipeline, store_salted
from tests.support.waiting import eventually

PARTITIONS = 12
LIVE_RATE = 10_000
BENCH_PYTHON = ROOT / ".venv-bench" / "bin" / "python"
_SENT = re.compile(rb'"sent": ?(\d+)')


class Speed(NamedTuple):
    per_second: float
    per_cpu_second: float
    megabytes: float
    rejected_share: float


def rival(module, apart=False, **options):
    """`apart`: it needs the libraries of rivals/requirements.txt, in their own environment."""

    @contextlib.asynccontextmanager
    async def run(pipeline, _):
        backend = pipeline.backend
        job = {"bootstrap": getattr(backend, "bootstrap", None), "url": getattr(backend, "url", None)}
        job |= {"source": pipeline.input, "output": pipeline.output, "dlq": pipeline.dlq, "zones": str(ZONES)}
        python = BENCH_PYTHON if apart else sys.executable
        command = [python, "-m", f"tests.bench.rivals.{module}", json.dumps(job | options)]
        with subprocess.Popen(command, cwd=ROOT) as process:
            try:
                yield psutil.Process(process.pid)
            finally:
                process.kill()

    return run


def geowatch(entries=None):
    """The one worker of a real exporter. `entries(topic)` gives a salted set to rekey by."""

    @contextlib.asynccontextmanager
    async def run(pipeline, directory):
        if entries:
            await store_salted(pipeline, tuple(entries(pipeline.output)))
        config = pipeline.config(areas=ZONES, area_id="OBJECTID", rekey=bool(entries))
        config = config.replace("interval = 0.5", "interval = 5")
        exporter = Exporter(directory / pipeline.output, config).start()
        try:
            [worker] = await eventually(psutil.Process(exporter.process.pid).children, lambda: exporter.log)
            yield worker
        finally:
            exporter.discard()

    return run


class Contest:
    def __init__(self, backend, broker, directory, seconds):
        self._backend, self._broker, self._directory, self._seconds = backend, broker, directory, seconds
        self._prefix, self._made = f"bench{time.time_ns()}", 0

    async def backlog(self, taxis, count):
        topic = self._name()
        await self._broker.create_topic(topic, PARTITIONS)
        for start in range(0, count, 5000):
            await self._broker.write(topic, [taxis.event(n) for n in range(start, min(count, start + 5000))])
        return topic, count

    async def speed(self, contender, backlog, whole=False):
        """Until the backlog is done or, unless `whole`, the time is up. The first quarter is a warm-up."""
        source, count = backlog
        marks = []
        async with self._running(contender, source) as (pipeline, process):
            while not marks or (marks[-1][0] < count and (whole or not self._time_is_up(marks))):
                await asyncio.sleep(0.04)
                passed, rejected = await self._outcomes(pipeline, process)
                if passed + rejected > (marks[-1][0] if marks else 0):
                    marks.append((passed + rejected, time.monotonic(), sum(process.cpu_times()[:2])))
            peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
        events, seconds, cpu = np.subtract(marks[-1], marks[len(marks) // 4])
        return Speed(events / seconds, events / cpu, int(peak[1]) / 1024, rejected / (passed + rejected))

    def _time_is_up(self, marks):
        """A contender that mostly waits, for the broker or for a core, gets up to twice as long."""
        _, seconds, cpu = np.subtract(marks[-1], marks[0])
        return cpu >= self._seconds or seconds >= 2 * self._seconds

    async def p99(self, contender, taxis):
        """Milliseconds from the producer's call to the broker's append of the outcome."""
        source = self._name()
        await self._broker.create_topic(source, PARTITIONS)
        async with self._running(contender, source, message_timestamp_type="LogAppendTime") as running:
            pipeline, process = running

            async def caught_up(count):
                return sum(await self._outcomes(pipeline, process)) >= count

            warm_up = await asyncio.to_thread(self._produce, source, taxis, 1)
            await eventually(lambda: caught_up(warm_up))
            since = time.time() * 1000
            measured = await asyncio.to_thread(self._produce, source, taxis, self._seconds)
            await eventually(lambda: caught_up(warm_up + measured))
            records = await pipeline.records(pipeline.output)
        stamps = np.array([(int(_SENT.search(each.value)[1]), each.timestamp_ms) for each in records])
        return np.percentile(np.diff(stamps[stamps[:, 0] >= since]), 99)

    def _produce(self, topic, taxis, seconds):
        producer = Producer({"bootstrap.servers": self._backend.bootstrap, "linger.ms": 5})
        producer.list_topics(topic)
        start, sent = time.monotonic(), 0
        while (elapsed := time.monotonic() - start) < seconds:
            extra = b'"sent":%d,' % (time.time() * 1000)
            while sent < elapsed * LIVE_RATE:
                event = taxis.event(sent, extra)
                producer.produce(topic, event.value, event.key)
                sent += 1
            producer.poll(0)
            time.sleep(0.002)
        assert producer.flush(60) == 0
        return sent

    @contextlib.asynccontextmanager
    async def _running(self, contender, source, **output_config):
        pipeline = Pipeline(self._backend, self._broker, self._name())
        pipeline.input = source
        self._backend.create_topic(pipeline.output, PARTITIONS, **output_config)
        self._backend.create_topic(pipeline.dlq, 1)
        async with contender(pipeline, self._directory) as process:
            yield pipeline, process
        await self._broker.delete_topic(pipeline.output)

    async def _outcomes(self, pipeline, process):
        assert process.status() != psutil.STATUS_ZOMBIE, "the contender ended"
        logs = await self._broker.watermarks([pipeline.output, pipeline.dlq])
        topics = pipeline.output, pipeline.dlq
        return [sum(log.end for each, log in logs.items() if each.topic == topic) for topic in topics]

    def _name(self):
        self._made += 1
        return f"{self._prefix}-{self._made}"
