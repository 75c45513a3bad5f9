"""Two incidents from page to fix, by keys alone, against a real exporter and a real broker."""

import asyncio
import contextlib
import json
import random
from collections import Counter

import h3

from geowatch.brokers import ProducerRecord
from geowatch.routing import Follower, Router
from geowatch.tui.session import Host
from tests.support.pipeline import PLACES, SIDE, WEST, Pipeline, event, number_of, write_areas
from tests.support.waiting import eventually
from tests.tui.driving import seated
from tests.tui.scenes import MIDTOWN

LIVE = Host(pace=(0.5, 0.5))


@contextlib.asynccontextmanager
async def crowd(backend, broker, topic, salted_topic):
    """Producers that follow the salted set. Midtown sends 60% of their events."""
    chance, router, others = random.Random(6), Router(7), sorted(h3.grid_disk(MIDTOWN, 5))

    def ride():
        cell, vehicle = (
            MIDTOWN if chance.random() < 0.6 else chance.choice(others),
            f"cab-{chance.randrange(5000)}",
        )
        return ProducerRecord(router.key_for_cell(cell, vehicle), json.dumps({"vehicle": vehicle}).encode())

    async def produce():
        while True:
            await broker.write(topic, [ride() for _ in range(100)])
            await asyncio.sleep(0.1)

    async with Follower.broker(router, topic, backend.settings, salted_topic=salted_topic):
        producing = asyncio.create_task(produce())
        try:
            yield
        finally:
            producing.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await producing


async def test_a_skewed_stream_is_evened_by_its_plan_and_undo_brings_the_skew_back(
    backend, broker, name, start_exporter
):
    topic, salted = f"{name}.rides", f"{name}.salted"
    backend.create_topic(topic, 4)
    exporter = start_exporter(f"""
        {backend.config}
        [monitor]
        interval = 0.5
        [sampler]
        window = 10
        [salting]
        topic = "{salted}"
        [[streams]]
        topic = "{topic}"
        entity_field = "vehicle"
    """)
    async with crowd(backend, broker, topic, salted), seated(exporter.client(), host=LIVE) as seat:

        async def shows_skew(low, high):
            def within():
                cv = seat.session.topic_state and seat.session.topic_state.skew_cv
                return cv is not None and low < cv < high and f"skew {cv:.2f}" in seat.prose

            await seat.until(within)

        await shows_skew(0.7, 2)
        await seat.until(lambda: (top := seat.view.behind.rows.all) and top[0].name == MIDTOWN)
        # A plan from the first few records would be too rough to promise an even topic.
        await eventually(
            lambda: (exporter.get(f"/topics/{topic}/plan") or {}).get("sampled_records", 0) > 1000, every=0.5
        )
        await seat.press("a")
        await seat.sees("Predicted", MIDTOWN)
        await seat.confirm()
        await seat.sees("Done: version 1")
        await shows_skew(0, 0.35)

        await seat.press("3")
        await seat.sees("FOLLOWED", "100%", MIDTOWN)
        await seat.press("u")
        await seat.sees("back to its bare key")
        await seat.press("shift+tab")
        await seat.type("a drill")
        await seat.press("tab")
        await seat.confirm()
        await seat.sees("No cell is salted", "undo to 0", "a drill")
        await seat.press("1")
        await shows_skew(0.6, 2)
    assert exporter.get(f"/topics/{topic}/salted")["entries"] == []


async def test_dead_letters_of_a_stale_layer_are_each_delivered_once_it_is_fixed(
    backend, broker, name, start_exporter, tmp_path
):
    pipeline = Pipeline(backend, broker, name).create()
    layer = write_areas(tmp_path / "areas.geojson", width=0.8)
    exporter = start_exporter(pipeline.config(areas=layer))
    await pipeline.write([event(number, crs="EPSG:4326") for number in range(len(PLACES))])
    assert sum(lon > WEST + 0.8 * SIDE for lon, _ in PLACES) == 20
    await pipeline.drained()

    async with seated(exporter.client(), host=LIVE) as seat:

        async def dry_run(*expected):
            await seat.press("4")
            await seat.sees("20 dead letters", "STR_AOI_001 outside the areas 20", "Letter 0@")
            await seat.until(lambda: not seat.session.trouble)
            await seat.press("R")
            await seat.sees("Dry run", *expected)

        await dry_run("20 left: still failing", "Nothing to send.")
        await seat.close_dialog()

        write_areas(layer)
        await seat.press("5")
        await seat.sees("1 area")
        await seat.press("l")
        await seat.confirm()
        await seat.sees("Reloaded")

        await dry_run("20 would now pass", "out of order", "Replay 20 events")
        await seat.confirm()
        await seat.sees("Finished", "20 sent")
        await seat.close_dialog()
        await seat.until(lambda: [letter.replayed for letter in seat.view.letters.rows.all] == [True] * 20)
        await pipeline.drained()

        await dry_run("20 left: already replayed", "0 would be sent", "Nothing to send.")
        assert seat.app.screen.confirm.disabled

    assert len(await pipeline.records(pipeline.input)) == 120
    assert Counter(map(number_of, await pipeline.records(pipeline.output))).keys() == set(range(100))
    assert len(await pipeline.records(pipeline.dlq)) == 20
