"""The validator inside a real exporter."""

import json
import signal

import psutil
import pytest

from geowatch.errors import Conflict, GeowatchError
from tests.support.pipeline import is_bad, write_areas
from tests.support.waiting import until

pytestmark = pytest.mark.parametrize("backend", ["kafka"], indirect=True)


def workers(exporter):
    return exporter.get("/validator")["workers"]


def running_workers(exporter, count=1):
    until(
        lambda: [worker["state"] for worker in workers(exporter)] == ["running"] * count, lambda: exporter.log
    )
    return [psutil.Process(worker["pid"]) for worker in workers(exporter)]


def wait_for_metric(exporter, name, value, **labels):
    name = f"spatial_validator_{name}"
    until(
        lambda: exporter.metric(name, **labels) == value,
        lambda: f"{name} is {exporter.metric(name, **labels)}, not {value}\n{exporter.log}",
    )


def layer(exporter):
    return exporter.get("/validator")["layer"]


async def test_counts_are_summed_over_workers_and_outlive_them(pipeline, start_exporter):
    exporter = start_exporter(pipeline.create().config(workers=2))
    first, _ = running_workers(exporter, 2)
    await pipeline.send(470)
    wait_for_metric(exporter, "events_total", 470)
    await pipeline.drained()
    first.kill()
    wait_for_metric(exporter, "restarts_total", 1)
    await pipeline.send(470)
    wait_for_metric(exporter, "events_total", 920, outcome="valid")

    exporter.write_config(pipeline.config(workers=0))
    exporter.reload()
    wait_for_metric(exporter, "workers", 0)
    assert exporter.metric("spatial_validator_rejections_total", rule="STR_CRS_001") == 20
    assert exporter.metric("spatial_validator_rejections_total", rule="STR_AOI_001") == 0
    assert exporter.metric("spatial_validator_partition_rejections_total") == 20
    assert exporter.metric("spatial_validator_latency_seconds_bucket", le="1800.0") == 940
    assert exporter.metric("spatial_validator_partition_latency_seconds_bucket", le="1800.0") == 940
    assert exporter.metric("spatial_validator_partition_errors_total", kind="rejected") == 20
    assert exporter.metric("spatial_validator_lost_records_total") == 0
    assert exporter.metric("spatial_validator_restarts_total") == 1
    async with exporter.client() as client:
        state = await client.validator()
    assert (state.valid, state.rejected, state.workers, state.rate) == (920, 20, [], None)
    assert ([own.partition for own in state.partitions], sum(own.rejected for own in state.partitions)) == (
        [0, 1, 2],
        20,
    )


async def test_a_frozen_worker_is_replaced(pipeline, start_exporter):
    exporter = start_exporter(pipeline.create().config(stuck_after=4))
    [frozen] = running_workers(exporter)
    frozen.suspend()
    await pipeline.send(100)
    await pipeline.drained()
    assert "stopped reporting" in exporter.log
    assert not frozen.is_running()


async def test_sigterm_finishes_the_current_batch(pipeline, start_exporter):
    exporter = start_exporter(pipeline.create().config())
    [worker] = running_workers(exporter)
    await pipeline.send(30_000)
    assert exporter.stop(signal.SIGTERM) == 0
    assert not worker.is_running()
    watermarks = await pipeline.broker.watermarks([pipeline.output, pipeline.dlq])
    assert sum(marks.end for marks in watermarks.values()) == await pipeline.committed()
    assert "Traceback" not in exporter.log


async def test_a_layer_that_would_reject_many_more_events_is_refused_until_forced(
    pipeline, start_exporter, tmp_path
):
    areas = write_areas(tmp_path / "areas.geojson")
    exporter = start_exporter(pipeline.create().config(areas=areas, areas_refresh=0.1))
    await pipeline.send(1000)
    await pipeline.drained()

    areas.write_text("{ half a file")
    wait_for_metric(exporter, "layer_stale", 1)
    assert not layer(exporter)["refused"]
    assert "areas.geojson" in layer(exporter)["error"]
    assert exporter.metric("spatial_validator_layer_refresh_failures_total") >= 1

    write_areas(areas, width=0.5)
    wait_for_metric(exporter, "layer_refused", 1)
    running_workers(exporter)[0].kill()
    await pipeline.send(1000)
    await pipeline.drained()
    assert all(map(is_bad, await pipeline.numbers(pipeline.dlq))), "the next worker got the old layer"

    exporter.stop()
    exporter.start()
    await pipeline.send(1000)
    wait_for_metric(exporter, "paused", 1)
    assert (workers(exporter), await pipeline.committed()) == ([], 2000)

    async with exporter.client() as client:
        with pytest.raises(Conflict, match=r"would reject \d\d% more .* The workers wait"):
            await client.refresh_areas()
        state = await client.refresh_areas(force=True)
    assert (state.paused, state.layer.refused, state.layer.error) == (False, False, None)
    await pipeline.drained()
    eastern = {number for number in range(2000, 3000) if number % 100 >= 50}
    assert {n for n in await pipeline.numbers(pipeline.dlq) if not is_bad(n)} == {
        n for n in eastern if not is_bad(n)
    }


async def test_a_better_layer_is_loaded_by_running_workers(pipeline, start_exporter, tmp_path):
    areas = write_areas(tmp_path / "areas.geojson", width=0.5)
    exporter = start_exporter(pipeline.create().config(areas=areas, areas_refresh=0.1, breaker_share=0.2))
    await pipeline.send(2000)
    until(lambda: exporter.get("/validator")["paused"], lambda: exporter.log)
    assert "mostly by STR_AOI_001" in exporter.get("/validator")["pause_reason"]
    wait_for_metric(exporter, "paused", 1)
    [paused] = workers(exporter)

    write_areas(areas)
    await pipeline.drained()
    wait_for_metric(exporter, "paused", 0)
    assert workers(exporter)[0]["pid"] == paused["pid"]
    assert json.loads((await pipeline.records(pipeline.output))[0].value)["area_id"] == "city"

    areas.unlink()
    async with exporter.client() as client:
        with pytest.raises(GeowatchError, match=r"areas\.geojson"):
            await client.refresh_areas(force=True)
    assert layer(exporter)["areas"] == 1
