"""Two incidents from page to fix, by keys alone, against a real exporter and a real broker."""

import asyncio
import contextlib
import json
import random
from collections import Counter

import h3

from geowatch.brokers import ProducerRecord
from geowatch.routing import Follower, Router
from geowatch.tasks import cancel_and_wait
from geowatch.tui.session import Host
from tests.support.pipeline import PLACES, SIDE, WEST, Pipeline, event, number_of, write_areas
from tests.support.waiting import eventually
from tests.tui.driver import LARGE, open_dashboard
from tests.tui.incident import MIDTOWN

LIVE = Host(poll_seconds=(0.5, 0.5))


@contextlib.asynccontextmanager
async def skewed_producers(backend, broker, topic, salted_topic):
    """Producers that follow the salted set. Midtown sends 60% of their events."""
    rng, router, others = random.Random(6), Router(7), sorted(h3.grid_disk(MIDTOWN, 5))

    def ride():
        cell, vehicle = (
            MIDTOWN if rng.random() < 0.6 else rng.choice(others),
            f"cab-{rng.randrange(5000)}",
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
            assert not producing.done(), producing.exception()
        finally:
            await cancel_and_wait([producing])


async def test_a_skewed_stream_is_fixed_by_its_plan_and_undo_brings_the_skew_back(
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
    async with (
        skewed_producers(backend, broker, topic, salted),
        open_dashboard(exporter.client(), LARGE, host=LIVE) as ui,
    ):

        async def shows_skew(low, high):
            def within():
                cv = ui.session.topic_state and ui.session.topic_state.skew_cv
                return cv is not None and low < cv < high and f"skew {cv:.2f}" in ui.flat_text

            await ui.wait_until(within)

        await shows_skew(0.7, 2)
        await ui.wait_until(lambda: (top := ui.view.top_cells.rows.all) and top[0].name == MIDTOWN)
        # A plan from the first few records would be too rough to promise an even topic.
        await eventually(
            lambda: (exporter.get(f"/topics/{topic}/plan") or {}).get("sampled_records", 0) > 1000, every=0.5
        )
        await ui.press("a")
        await ui.wait_for("Predicted", MIDTOWN)
        await ui.confirm()
        await ui.wait_for("Done: version 1")
        await shows_skew(0, 0.35)

        await ui.press("3")
        await ui.wait_for("FOLLOWED", "100%", MIDTOWN)
        await ui.press("u")
        await ui.wait_for("back to its unsalted key")
        await ui.press("shift+tab")
        await ui.type("a drill")
        await ui.press("tab")
        await ui.confirm()
        await ui.wait_for("No cell is salted", "undo to v0", "a drill")
        await ui.press("1")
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

    async with open_dashboard(exporter.client(), host=LIVE) as ui:

        async def dry_run(*expected):
            await ui.press("4")
            await ui.wait_for("20 dead letters", "STR_AOI_001 outside the areas 20", "Dead letter 0@")
            await ui.wait_until(lambda: not ui.session.stale_reason)
            await ui.press("R")
            await ui.wait_for("Dry run", *expected)

        await dry_run("20 skipped: still failing", "Nothing to send.")
        await ui.close_dialog()

        write_areas(layer)
        await ui.press("5")
        await ui.wait_for("1 area")
        await ui.press("l")
        await ui.confirm()
        await ui.wait_for("Reloaded")

        await dry_run("20 would be sent", "out of order", "Replay 20 dead letters")
        await ui.confirm()
        await ui.wait_for("Replay finished", "20 sent")
        await ui.close_dialog()
        await ui.wait_until(lambda: [letter.replayed for letter in ui.view.letters.rows.all] == [True] * 20)
        await pipeline.drained()

        await dry_run("20 skipped: already replayed", "0 would be sent", "Nothing to send.")
        assert ui.app.screen.confirm.disabled

    assert len(await pipeline.records(pipeline.input)) == 120
    assert Counter(map(number_of, await pipeline.records(pipeline.output))).keys() == set(range(100))
    assert len(await pipeline.records(pipeline.dlq)) == 20
