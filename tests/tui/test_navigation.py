"""Keys, mouse, automatic refresh, themes, and terminals of any size."""

import pytest

from geowatch.api.endpoint import Endpoint
from geowatch.api.state import PartitionLag
from geowatch.errors import BadInput
from geowatch.tui import create_app
from tests.tui import incident
from tests.tui.driver import LARGE, Clock, fixed_host, open_dashboard
from tests.tui.fake_client import FakeClient

pytestmark = pytest.mark.slow


def places(ui):
    return [row.place for row in ui.view.ranking.rows.shown]


async def test_enter_goes_from_a_stream_to_the_cells_of_a_partition():
    async with open_dashboard(FakeClient()) as ui:
        ui.send("enter", "j", "enter")
        await ui.wait_for("Cells on partition 6", "Chelsea")
        assert "Midtown" not in places(ui)
        await ui.press("escape")
        await ui.wait_for("Cells · 61")
        await ui.press("n")
        await ui.type("4")
        await ui.press("enter")
        await ui.wait_for("Cells on partition 4")


async def test_filter_sort_and_copy():
    async with open_dashboard(FakeClient()) as ui:
        await ui.press("2")
        await ui.wait_for("Cells · 61")
        ui.send("/", *"qua")
        await ui.wait_for("Nothing matches")
        await ui.press("escape")
        ui.send("/", *"HILL")
        await ui.wait_for("1 of 61 /HILL")
        await ui.press("enter")
        await ui.wait_until(lambda: ui.app.focused is ui.view.ranking)
        await ui.press("y")
        await ui.wait_until(lambda: ui.app.clipboard == incident.cells().cells[3].cell)
        await ui.press("escape", "s")
        await ui.wait_for("PLACE↑")
        assert places(ui)[0] == "Astoria"
        await ui.press("S")
        await ui.wait_for("PLACE↓")
        assert places(ui)[0] == "Upper East Side"


async def test_every_column_of_every_table_sorts():
    async with open_dashboard(FakeClient(), LARGE) as ui:
        for key, ready in zip(
            "123456", ["SoHo", "Harlem", "deploy", "Payload", "263 areas", "ongoing"], strict=True
        ):
            await ui.press(key)
            await ui.wait_for(ready)
            for rows in (pane.rows for pane in ui.view.panes if hasattr(pane, "rows")):
                await ui.wait_until(lambda rows=rows: rows.all)
                for column in rows.columns:
                    rows.sort(column, descending=False)
                    values = [column.value(row) for row in rows.shown]
                    known = sorted(value for value in values if value is not None)
                    assert values == known + [None] * (len(values) - len(known)), column.title


async def test_the_mouse_works_on_tabs_rows_headings_the_map_and_buttons():
    client = FakeClient()
    async with open_dashboard(client, LARGE) as ui:
        await ui.click("2 Cells")
        await ui.click("Upper East Side")
        await ui.wait_until(lambda: ui.view.ranking.rows.current.place == "Upper East Side")
        await ui.press("g")
        await ui.click("◇Chelsea")
        await ui.wait_for("◆Chelsea")
        await ui.click("d Remove salt")
        await ui.wait_for("Remove salt from Chelsea", "Predicted")
        await ui.click("Cancel")
        await ui.wait_until_gone("Predicted")
        await ui.click("PLACE")
        await ui.wait_for("PLACE↑")
        await ui.click("? Help")
        await ui.wait_for("Everywhere")
    assert [proposal.demote for _, proposal in client.calls_to("preview")] == [[incident.CHELSEA]]


async def test_the_command_search_runs_commands_and_a_chosen_topic_stays_on_every_screen():
    async with open_dashboard(FakeClient()) as ui:
        await ui.press("ctrl+p")
        await ui.type("cells")
        await ui.press("enter")
        await ui.wait_for("Cells · 61")
        await ui.press("t")
        await ui.type("scoo")
        await ui.press("enter")
        await ui.wait_for("scooters cells from key")
        await ui.press("1")
        await ui.wait_for("HEALTHY scooters › billing")


async def test_refresh_off_keeps_the_data_and_shows_its_age():
    client, clock = FakeClient(), Clock()
    async with open_dashboard(client, host=fixed_host(clock=clock, poll_seconds=0.05), ready="SoHo") as ui:
        await ui.press("z")
        await ui.wait_for("REFRESH OFF")
        client.answers["state"] = incident.state([*incident.RATES[:4], 999, *incident.RATES[5:]])
        clock.seconds += 120
        await ui.wait_for("REFRESH OFF 2 min")
        await ui.press("enter", "j")
        await ui.wait_for("Top cells on partition 6", "Chelsea")
        assert "999" not in ui.text
        await ui.press("z")
        await ui.wait_for("999", "2 s old")


async def test_unknown_is_never_drawn_as_zero():
    state = incident.state()
    topic = state.topics[1]
    lags = [PartitionLag(partition=0, committed=None, lag=None, lag_seconds=None)]
    group = topic.groups[1].model_copy(update={"lag": None, "lag_seconds": None, "partitions": lags})
    partitions = [topic.partitions[0].model_copy(update={"rate": None, "byte_rate": None})]
    blank = {"rate": None, "skew_cv": None, "peak_ratio": None, "groups": [group], "partitions": partitions}
    async with open_dashboard(
        FakeClient(state=state.model_copy(update={"topics": [topic.model_copy(update=blank)]}))
    ) as ui:
        await ui.wait_for("skew ? peak ? rate ?", "dispatch ? ? ?", "▌ 0 ? ? ? ?")
        assert "threshold" not in ui.text and "OWNER" not in ui.text


def styles(ui):
    return [segment.style for strip in ui.strips for segment in strip if segment.style]


async def test_no_color_sends_no_colour_and_still_shows_selection_focus_and_heat(monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    async with open_dashboard(FakeClient()) as ui:
        await ui.press("2")
        await ui.wait_for("◆Midtown", "█", "░", "┏")
        row = ui.strips[ui.position_of("▌")[1]]
        assert any(segment.style.reverse and "Midtown" in segment.text for segment in row)
        for ready in ("Cells · 61", "Predicted"):
            await ui.wait_for(ready)
            assert all(c is None or c.is_default for s in styles(ui) for c in (s.color, s.bgcolor))
            await ui.press("a")
        buttons = {s.text.strip(): s.style.reverse for s in ui.strips[ui.position_of("Cancel")[1]]}
        assert buttons["Cancel"] and not buttons["Apply plan"]


def contrast(style):
    def light(colour):
        parts = [part / 255 for part in colour.get_truecolor()]
        linear = [part / 12.92 if part <= 0.04045 else ((part + 0.055) / 1.055) ** 2.4 for part in parts]
        return (
            sum(weight * part for weight, part in zip((0.2126, 0.7152, 0.0722), linear, strict=True)) + 0.05
        )

    ratio = light(style.color) / light(style.bgcolor)
    return max(ratio, 1 / ratio)


def illegible(ui):
    words = [segment for strip in ui.strips for segment in strip if any(map(str.isalnum, segment.text))]
    return [segment.text for segment in words if contrast(segment.style) < 3.5]


async def test_all_text_is_legible_in_the_light_theme_and_in_the_dark(monkeypatch):
    monkeypatch.setenv("GEOWATCH_THEME", "light")
    async with open_dashboard(FakeClient()) as ui:
        for light in (True, False):
            for key, ready in zip("23451", ["Harlem", "deploy", "Payload", "263 areas", "SoHo"], strict=True):
                await ui.press(key)
                await ui.wait_for(ready)
                await ui.wait_until(
                    lambda light=light: (styles(ui)[-1].bgcolor.get_truecolor().red > 128) == light
                )
                await ui.wait_until(lambda: not illegible(ui))
            await ui.press("T")


def test_an_unknown_theme_is_refused(monkeypatch):
    monkeypatch.setenv("GEOWATCH_THEME", "sepia")
    with pytest.raises(BadInput, match="dark or light"):
        create_app(Endpoint())


async def test_no_terminal_is_too_small():
    async with open_dashboard(FakeClient()) as ui:
        for width, height in [(12, 4), (44, 14), (121, 20)]:
            await ui.pilot.resize_terminal(width, height)
            await ui.press("2", "a", "escape", "3", "4", "?", "escape", "5", "1")
        await ui.pilot.resize_terminal(*LARGE)
        await ui.wait_for("All partitions", "More consumers will not help")
