"""A bad deploy from the first screen to the repair, by keys alone, against a real exporter and Kafka."""

import json
from collections import Counter

import pytest

from geowatch.tui.session import Host
from tests.support.pipeline import PLACES, Pipeline, event, headers_of, number_of, write_areas
from tests.support.waiting import eventually
from tests.tui.driver import open_dashboard


def ride(number):
    """The producers of the odd numbers write the latitude first."""
    place = PLACES[number % len(PLACES)]
    point = {"type": "Point", "coordinates": place[::-1] if number % 2 else place}
    return event(number, crs="EPSG:4326", geometry=point)


@pytest.mark.parametrize("backend", ["kafka"], indirect=True)
async def test_half_of_the_producers_swap_their_axes(backend, broker, name, start_exporter, tmp_path):
    pipeline = Pipeline(backend, broker, name).create()
    exporter = start_exporter(pipeline.config(areas=write_areas(tmp_path / "areas.geojson")))

    async with open_dashboard(exporter.client(), host=Host(poll_seconds=(0.5, 0.5))) as ui:

        async def dry_run(*expected):
            await ui.wait_until(lambda: not ui.session.stale_reason)
            await ui.press("R")
            await ui.wait_for("Dry run", *expected)

        async def first_screen_says_so():
            await pipeline.write([ride(number) for number in range(pipeline.sent, pipeline.sent + 20)])
            expected = "The validator rejects", "STR_AOI_001", "Their axes look swapped."
            return all(text in ui.flat_text for text in expected)

        await eventually(first_screen_says_so, lambda: ui.text, every=0.5)
        await pipeline.drained()
        half = f"{pipeline.sent // 2:,}"

        await ui.press("4")
        await ui.wait_for(f"{half} dead letters", "Dead letter 0@")
        await dry_run(
            "Proposed repair: swap_axes would rescue", f"{half} dead letters. Press p", "Nothing to send."
        )
        await ui.press("p")
        await ui.wait_for(
            "before geometry.coordinates [40.7",
            "after geometry.coordinates [-73.9",
            f"Replay {half} dead letters",
        )
        await ui.confirm()
        await ui.wait_for("Replay finished", f"{half} sent", f"Repaired {half} of them.")
        await ui.close_dialog()
        await pipeline.drained()

        await dry_run(f"{half} skipped: already replayed", "0 would be sent", "Nothing to send.")
        assert ui.app.screen.confirm.disabled

    again = exporter.cli("dlq", "replay", "--all", "--repair", "swap_axes", "--json")
    assert json.loads(again.stdout)["sent"] == 0
    output = await pipeline.records(pipeline.output)
    assert Counter(map(number_of, output)) == Counter(range(pipeline.sent))
    for record in output:
        number = number_of(record)
        assert tuple(json.loads(record.value)["geometry"]["coordinates"]) == PLACES[number % len(PLACES)]
        assert headers_of(record).get("repaired_by") == ("swap_axes" if number % 2 else None)
    assert len(await pipeline.records(pipeline.dlq)) == pipeline.sent // 2
