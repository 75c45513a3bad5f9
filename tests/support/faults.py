"""Injects faults into a running validator, each just after a commit shows that it is busy."""

import contextlib
import random
import signal

import psutil

from geowatch.brokers import BrokerError
from tests.support.kafka import KafkaCluster
from tests.support.waiting import eventually

PROCESS_FAULTS = {"kill_workers": 6, "kill_one": 3, "end_one": 1, "kill_daemon": 2, "join": 3, "leave": 3}
TWENTY_FAULTS = PROCESS_FAULTS | {
    "kill_workers": 5,
    "kill_one": 2,
    "freeze_one": 2,
    "kill_host": 1,
    "restart_broker": 1,
}


def restartable_kafka(directory):
    """One broker for `restart_broker`, with a controller that notices its death within seconds."""
    properties = {"broker.session.timeout.ms": 6000, "broker.heartbeat.interval.ms": 500}
    return KafkaCluster(directory, properties=properties, separate_controller=True)


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class FaultInjector:
    def __init__(self, pipeline, start_exporter, seed, **config):
        self.pipeline = pipeline
        self._config = config
        self._random = random.Random(seed)
        self._workers = 2
        self._orphans = []
        self.exporter = start_exporter(pipeline.config(workers=self._workers, **config))

    async def run(self, faults, events, on_fault=lambda fault: None):
        """Send `events` events. `faults` maps the name of each fault to how often it is injected."""
        plan = [fault for fault, times in faults.items() for _ in range(times)]
        self._random.shuffle(plan)
        for fault in plan:
            await self._make_busy(events // len(plan))
            on_fault(fault)
            await getattr(self, fault)()
        await self.pipeline.drained()
        await eventually(lambda: all(map(is_gone, self._orphans)), "the workers died with their daemon")

    async def _make_busy(self, count):
        pipeline = self.pipeline
        await pipeline.drained()
        await eventually(self._all_running, lambda: self.exporter.log)
        before = pipeline.sent
        await pipeline.send(count)

        async def moved():
            return (await pipeline.committed() or 0) > before

        await eventually(moved, lambda: self.exporter.log, every=0)

    def _all_running(self):
        self._processes = psutil.Process(self.exporter.process.pid).children()
        workers = self.exporter.get("/validator")["workers"]
        running = {worker["pid"] for worker in workers if worker["state"] == "running"}
        alive = {process.pid for process in self._processes if not is_gone(process)}
        return len(workers) == self._workers == len(running & alive) == len(self._processes)

    async def _end(self, processes, number):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        await eventually(lambda: all(map(is_gone, processes)))

    async def kill_workers(self):
        await self._end(self._processes, signal.SIGKILL)

    async def kill_one(self):
        await self._end([self._random.choice(self._processes)], signal.SIGKILL)

    async def end_one(self):
        await self._end([self._random.choice(self._processes)], signal.SIGTERM)

    async def freeze_one(self):
        """Freeze a worker until the group has dropped it and the others have done its work. Then wake it."""
        process, pipeline = self._random.choice(self._processes), self.pipeline
        member = process.cmdline()[-2]

        async def dropped():
            with contextlib.suppress(BrokerError):
                group = await pipeline.broker.members(pipeline.group)
                owners = group.owners.values()
                return bool(owners) == (self._workers > 1) and not any(member in owner for owner in owners)

        process.suspend()
        try:
            await eventually(dropped, every=0.25)
            if self._workers > 1:
                await pipeline.drained()
        finally:
            process.resume()

    async def kill_daemon(self):
        self._orphans += self._processes
        self.exporter.stop(signal.SIGKILL)
        self.exporter.start()

    async def kill_host(self):
        self.exporter.discard()
        self.exporter.start()

    async def join(self):
        self._scale(+1 if self._workers < 3 else -1)

    async def leave(self):
        self._scale(-1 if self._workers > 1 else +1)

    def _scale(self, change):
        self._workers += change
        self.exporter.write_config(self.pipeline.config(workers=self._workers, **self._config))
        self.exporter.reload()

    async def restart_broker(self):
        """Kill the broker, and start it once it is fenced.

        A broker that returns sooner coordinates transactions while its partitions lose their leader, and
        Kafka then ends transactions without their markers (docs/failures.md). No client can fix that.
        """
        self.pipeline.backend.kill_and_wait_until_fenced()
        self.pipeline.backend.start()

        async def serves():
            return await self.pipeline.committed() is not None

        await eventually(serves)
