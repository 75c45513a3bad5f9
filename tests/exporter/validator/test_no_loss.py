"""At-least-once delivery through faults that need a Kafka broker of the test's own."""

import os

import psutil
import pytest

from tests.support.faults import PROCESS_FAULTS, FaultInjector, restartable_kafka
from tests.support.pipeline import Pipeline, event, write_areas
from tests.support.waiting import eventually, until
from tests.support.worker import working

FAULTS = PROCESS_FAULTS | {"kill_workers": 5, "freeze_one": 1, "kill_host": 1, "restart_broker": 1}

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with restartable_kafka(tmp_path_factory.mktemp("kafka")) as cluster:
        yield cluster


async def test_events_at_the_reused_offsets_of_a_truncated_log_are_read(cluster, start_exporter):
    """One worker sees the truncation at once. The other is frozen until the log has grown past its offset."""
    async with cluster.settings.connect() as broker:
        live, frozen = pipelines = [Pipeline(cluster, broker, name).create(1) for name in ("live", "frozen")]
        exporter = start_exporter(frozen.config())
        async with working(live) as worker:
            kept_bytes = {}
            for pipeline in pipelines:
                await pipeline.send(20)
                [segment] = cluster.directory.glob(f"*.data/{pipeline.input}-0/*.log")
                kept_bytes[segment] = segment.stat().st_size
                await pipeline.send(20)
                await pipeline.drained()
            [process] = psutil.Process(exporter.process.pid).children()
            process.suspend()
            cluster.kill()
            for segment, size in kept_bytes.items():
                os.truncate(segment, size)
            cluster.start()
            for pipeline in pipelines:
                await eventually(pipeline.committed)
                assert len(await pipeline.records(pipeline.input)) == 20
                await pipeline.write([event(number) for number in range(40, 90)])
                pipeline.sent = 70
            process.resume()
            for pipeline in pipelines:
                await pipeline.drained()
                assert await pipeline.numbers(pipeline.output) | await pipeline.numbers(pipeline.dlq) == set(
                    range(90)
                )
        assert worker.counts.resets == {"truncated": 1}
    until(lambda: exporter.metric("spatial_validator_input_resets_total", reason="truncated") == 1)
    assert "lost its records from offset 20 on" in exporter.log


async def test_every_event_gets_its_outcome_in_order_through_twenty_faults(cluster, tmp_path, start_exporter):
    assert sum(FAULTS.values()) == 20
    async with cluster.settings.connect() as broker:
        pipeline = Pipeline(cluster, broker, "city").create(partitions=6)
        injector = FaultInjector(
            pipeline, start_exporter, seed=3, areas=write_areas(tmp_path / "areas.geojson")
        )
        await injector.run(FAULTS, events=200_000)
        assert pipeline.sent == 200_000
        print("repeated outcomes:", await pipeline.assert_nothing_lost())
