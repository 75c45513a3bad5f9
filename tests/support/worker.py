"""A validator's worker in the test's own process."""

import asyncio
import contextlib
import pickle

from exporter.validator.messages import WorkerConfig, WorkerCounts
from exporter.validator.worker.loop import WorkerLoop
from geowatch.config.validator import ValidatorSettings


def worker_config(pipeline, **keys):
    topics = {"input_topic": pipeline.input, "output_topic": pipeline.output, "dlq_topic": pipeline.dlq}
    settings = ValidatorSettings(group=pipeline.group, **topics, **keys)
    return WorkerConfig(pipeline.backend.settings, settings, pipeline.salted, "vehicle", pickle.dumps(None))


class WorkerProbe:
    """Gives the fields of a worker's latest report, with the counts summed over all reports."""

    def __init__(self, worker, running):
        self.apply_config = worker.apply_config
        self._worker, self._running, self._sum = worker, running, WorkerCounts()

    def __getattr__(self, field):
        if self._running.done():
            self._running.result()
        report = self._worker.report()
        self._sum += report.counts
        return getattr(report._replace(counts=self._sum), field)


@contextlib.asynccontextmanager
async def working(pipeline, broker_settings=None, member="worker", **keys):
    async with (broker_settings or pipeline.backend.settings).connect() as broker:
        worker = WorkerLoop(broker, worker_config(pipeline, **keys), member)
        running = asyncio.create_task(worker.run())
        try:
            yield WorkerProbe(worker, running)
        finally:
            worker.stop()
            await running
