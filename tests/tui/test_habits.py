"""Keys, mouse, pause, themes, and terminals of any size."""

import pytest

from geowatch.api.endpoint import Endpoint
from geowatch.api.state import PartitionLag
from geowatch.errors import BadInput
from geowatch.tui import create_app
from tests.tui import scenes
from tests.tui.driving import LARGE, Clock, fixed_host, seated
from tests.tui.staged import Staged


def places(seat):
    return [row.place for row in seat.view.ranking.rows.shown]


async def test_enter_drills_from_a_stream_to_the_cells_of_a_partition():
    async with seated(Staged()) as seat:
        seat.send("enter", "j", "enter")
        await seat.sees("Cells on partition 6", "Chelsea")
        assert "Midtown" not in places(seat)
        await seat.press("escape")
        await seat.sees("Cells · 61")
        await seat.press("n")
        await seat.type("4")
        await seat.press("enter")
        await seat.sees("Cells on partition 4")


async def test_filter_sort_and_copy():
    async with seated(Staged()) as seat:
        await seat.press("2")
        await seat.sees("Cells · 61")
        seat.send("/", *"qua")
        await seat.sees("Nothing matches")
        await seat.press("escape")
        seat.send("/", *"HILL")
        await seat.sees("1 of 61 /HILL")
        await seat.press("enter")
        await seat.until(lambda: seat.app.focused is seat.view.ranking)
        await seat.press("y")
        await seat.until(lambda: seat.app.clipboard == scenes.cells().cells[3].cell)
        await seat.press("escape", "s")
        await seat.sees("PLACE↑")
        assert places(seat)[0] == "Astoria"
        await seat.press("S")
        await seat.sees("PLACE↓")
        assert places(seat)[0] == "Upper East Side"


async def test_every_column_of_every_table_sorts():
    async with seated(Staged(), LARGE) as seat:
        for key, ready in zip("12345", ["SoHo", "Harlem", "deploy", "Payload", "263 areas"], strict=True):
            await seat.press(key)
            await seat.sees(ready)
            for rows in (pane.rows for pane in seat.view.panes if hasattr(pane, "rows")):
                await seat.until(lambda rows=rows: rows.all)
                for column in rows.columns:
                    rows.sort(column, descending=False)
                    values = [column.value(row) for row in rows.shown]
                    assert values == sorted(values), column.title


async def test_the_mouse_works_tabs_rows_headings_the_map_and_buttons():
    client = Staged()
    async with seated(client, LARGE) as seat:
        await seat.click("2 Cells")
        await seat.click("Upper East Side")
        await seat.until(lambda: seat.view.ranking.rows.current.place == "Upper East Side")
        await seat.press("g")
        await seat.click("◇Chelsea")
        await seat.sees("◆Chelsea")
        await seat.click("d Demote")
        await seat.sees("Demote Chelsea", "Predicted")
        await seat.click("Cancel")
        await seat.loses("Predicted")
        await seat.click("PLACE")
        await seat.sees("PLACE↑")
        await seat.click("? Help")
        await seat.sees("Everywhere")
    assert [proposal.demote for _, proposal in client.asked("preview")] == [[scenes.CHELSEA]]


async def test_the_palette_runs_commands_and_a_chosen_topic_holds_on_every_screen():
    async with seated(Staged()) as seat:
        await seat.press("ctrl+p")
        await seat.type("cells")
        await seat.press("enter")
        await seat.sees("Cells · 61")
        await seat.press("t")
        await seat.type("scoo")
        await seat.press("enter")
        await seat.sees("scooters cells by key")
        await seat.press("1")
        await seat.sees("HEALTHY scooters › billing")


async def test_pause_holds_the_figures_and_shows_their_age():
    client, clock = Staged(), Clock()
    async with seated(client, host=fixed_host(clock=clock, pace=0.05), ready="SoHo") as seat:
        await seat.press("z")
        await seat.sees("PAUSED")
        client.answers["state"] = scenes.state([*scenes.RATES[:4], 999, *scenes.RATES[5:]])
        clock.seconds += 120
        await seat.sees("PAUSED 2 min")
        await seat.press("enter", "j")
        await seat.sees("Behind partition 6", "Chelsea")
        assert "999" not in seat.text
        await seat.press("z")
        await seat.sees("999", "2 s old")


async def test_unknown_is_never_drawn_as_zero():
    state = scenes.state()
    topic = state.topics[1]
    lags = [PartitionLag(partition=0, committed=None, lag=None, lag_seconds=None)]
    group = topic.groups[1].model_copy(update={"lag": None, "lag_seconds": None, "partitions": lags})
    partitions = [topic.partitions[0].model_copy(update={"rate": None})]
    blank = {"rate": None, "skew_cv": None, "peak_ratio": None, "groups": [group], "partitions": partitions}
    async with seated(
        Staged(state=state.model_copy(update={"topics": [topic.model_copy(update=blank)]}))
    ) as seat:
        await seat.sees("rate ? skew ? peak ?", "dispatch ? ? ?", "▌ 0 ? ? ? ?")
        assert "threshold" not in seat.text and "OWNER" not in seat.text


def styles(seat):
    return [segment.style for strip in seat.strips for segment in strip if segment.style]


async def test_no_color_sends_no_colour_and_still_shows_selection_focus_and_heat(monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    async with seated(Staged()) as seat:
        await seat.press("2")
        await seat.sees("◆Midtown", "█", "░", "┏")
        row = seat.strips[seat.where("▌")[1]]
        assert any(segment.style.reverse and "Midtown" in segment.text for segment in row)
        for ready in ("Cells · 61", "Predicted"):
            await seat.sees(ready)
            assert all(c is None or c.is_default for s in styles(seat) for c in (s.color, s.bgcolor))
            await seat.press("a")
        buttons = {s.text.strip(): s.style.reverse for s in seat.strips[seat.where("Cancel")[1]]}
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


def illegible(seat):
    words = [segment for strip in seat.strips for segment in strip if any(map(str.isalnum, segment.text))]
    return [segment.text for segment in words if contrast(segment.style) < 3.5]


async def test_all_text_is_legible_in_the_light_theme_and_in_the_dark(monkeypatch):
    monkeypatch.setenv("GEOWATCH_THEME", "light")
    async with seated(Staged()) as seat:
        for light in (True, False):
            for key, ready in zip("23451", ["Harlem", "deploy", "Payload", "263 areas", "SoHo"], strict=True):
                await seat.press(key)
                await seat.sees(ready)
                await seat.until(
                    lambda light=light: (styles(seat)[-1].bgcolor.get_truecolor().red > 128) == light
                )
                await seat.until(lambda: not illegible(seat))
            await seat.press("T")


def test_an_unknown_theme_is_refused(monkeypatch):
    monkeypatch.setenv("GEOWATCH_THEME", "sepia")
    with pytest.raises(BadInput, match="dark or light"):
        create_app(Endpoint())


async def test_no_terminal_is_too_small():
    async with seated(Staged()) as seat:
        for width, height in [(12, 4), (44, 14), (121, 20)]:
            await seat.pilot.resize_terminal(width, height)
            await seat.press("2", "a", "escape", "3", "4", "?", "escape", "5", "1")
        await seat.pilot.resize_terminal(*LARGE)
        await seat.sees("All partitions", "More consumers will not help")
