"""Input that kills a worker must not kill its successors for ever."""

import contextlib
import tempfile
import textwrap

import pytest

from exporter.validator.supervisor.pool import WorkerProcess
from exporter.validator.worker.journal import CrashJournal
from geowatch.brokers import Batch, Record
from geowatch.brokers.columns import PolledColumns
from geowatch.errors import Unavailable
from tests.exporter.validator.test_kafka_input import produce, producer_for
from tests.support.pipeline import event, headers_of, number_of
from tests.support.worker import worker_config

on_kafka = pytest.mark.parametrize("backend", ["kafka"], indirect=True)

POLL = PolledColumns.of(
    [Batch(number, [Record(position, None, None, b"v") for position in (7, 8)]) for number in (0, 1)]
)


@contextlib.asynccontextmanager
async def supervised(pipeline, tmp_path, monkeypatch, at_start):
    """A supervised worker process that runs the code `at_start` first."""
    (tmp_path / "sitecustomize.py").write_text(textwrap.dedent(at_start))
    monkeypatch.syspath_prepend(tmp_path)
    worker = WorkerProcess(0, "worker", worker_config(pipeline))
    try:
        yield worker
    finally:
        await worker.stop()


@on_kafka
async def test_an_event_that_kills_two_workers_becomes_a_letter(pipeline, tmp_path, monkeypatch):
    crash = """
        import os, signal
        from geowatch.validation.checker import Checker

        def in_steps(self, values, *more, check=Checker.in_steps):
            if any(b"deadly" in value for value in values if value):
                os.kill(os.getpid(), signal.SIGKILL)
            return check(self, values, *more)

        Checker.in_steps = in_steps
    """
    await pipeline.create(1).write([event(number, note="deadly" * (number == 20)) for number in range(40)])
    async with supervised(pipeline, tmp_path, monkeypatch, crash) as worker:
        await pipeline.drained()
    assert list(map(number_of, await pipeline.records(pipeline.output))) == [*range(20), *range(21, 40)]
    [letter] = await pipeline.records(pipeline.dlq)
    assert (letter.value, headers_of(letter)["rule"]) == (event(20, note="deadly").value, "STR_WORKER_001")
    assert (worker.restarts, worker.counts.rejections) == (2, {"STR_WORKER_001": 1})


@on_kafka
async def test_after_running_out_of_memory_the_backlog_is_read_in_bounded_pieces(
    pipeline, tmp_path, monkeypatch
):
    """Here the first worker's librdkafka stands for one that expands a fetch without end."""
    expand = """
        from exporter.validator.worker import journal
        from geowatch.brokers.kafka.rdkafka import member

        journal.MEMORY_GROWTH_BYTES, kept = 60 << 20, []

        def add_messages(*_):
            kept.append(b"x" * (32 << 20))
            raise member.PositionLost

        member._add_messages = add_messages
    """
    pipeline.create(2)
    produce(pipeline, producer_for(pipeline, compression_type="gzip"), range(500))
    pipeline.sent = 500
    async with supervised(pipeline, tmp_path, monkeypatch, expand) as worker:
        await pipeline.drained()
    assert worker.restarts == 1
    assert await pipeline.assert_nothing_lost() == 0


@pytest.mark.parametrize(("error", "suspects"), [(None, 0), (Unavailable("Later."), 0), (MemoryError(), 4)])
def test_only_an_unfinished_check_makes_suspects(error, suspects):
    with tempfile.TemporaryFile() as file:
        with contextlib.suppress(Unavailable, MemoryError), CrashJournal(file.fileno()).checking(POLL):
            if error:
                raise error
        successor = CrashJournal(file.fileno())
        assert len(list(successor.suspects(POLL))) == suspects
        assert not successor.is_culprit((0, 7))
        successor.committed(POLL)
        assert list(CrashJournal(file.fileno()).suspects(POLL)) == []
