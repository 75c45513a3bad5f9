"""Every screen and dialog as plain text. `UPDATE_SNAPSHOTS=1` rewrites the frames; review the diff."""

import asyncio
import os
from pathlib import Path

import pytest

from geowatch.api import contexts
from geowatch.api.transport import Unreachable
from geowatch.errors import Conflict
from tests.tui import incident
from tests.tui.driver import LARGE, SMALL, Clock, fixed_host, open_dashboard
from tests.tui.fake_client import FakeClient

FRAMES = Path(__file__).parent / "frames"

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("size", [SMALL, LARGE], ids=["80x24", "160x50"])]


async def assert_frame(ui, name, *ready):
    await ui.wait_for(*ready)
    path = FRAMES / "{}.{}x{}.txt".format(name, *ui.app.size)
    if os.environ.get("UPDATE_SNAPSHOTS"):
        await ui.pilot.pause(1)
        path.write_text(ui.text, encoding="utf-8")
    expected = path.read_text(encoding="utf-8")
    try:
        await ui.wait_until(lambda: ui.text == expected, timeout=30)
    except AssertionError:
        assert ui.text == expected


async def test_screens(size):
    async with open_dashboard(FakeClient(), size) as ui:
        await assert_frame(ui, "streams", "Top cells on partition 4", "SoHo", "Last 60 min")
        for key, name, ready in [
            ("2", "cells", "◇ Chelsea"),
            ("3", "salted", "Stadium crowd"),
            ("4", "dead-letters", "Payload"),
            ("5", "validator", "263 areas"),
            ("6", "incidents", "Timeline of incident 7"),
        ]:
            await ui.press(key)
            await assert_frame(ui, name, ready)


async def test_rejections_lead_and_a_skew_in_bytes_is_shown_in_bytes(size):
    async with open_dashboard(FakeClient(state=incident.troubled_state()), size) as ui:
        await assert_frame(ui, "troubled", "on partition 4 by bytes", "Midtown", "Last 60 min")


async def test_a_handover_a_quota_and_lost_records_on_the_validators_screen(size):
    async with open_dashboard(FakeClient(validator=incident.troubled_validator()), size) as ui:
        await ui.press("5")
        await assert_frame(ui, "handover", "WAITS FOR", "Validator!")
        await ui.press("i")
        await ui.wait_for("Close", "Lost: 1,200 records", "lost its newest records", "workers by 14 s")


async def test_contexts(size, monkeypatch):
    async def read_context(name):
        if name == "asia":
            raise Unreachable("No exporter answers at https://asia:10190.")
        if name == "lab":
            await asyncio.Event().wait()
        state = incident.state()
        return f"{name}-1", state if name == "us" else state.model_copy(update={"topics": state.topics[:1]})

    monkeypatch.setattr(contexts, "context_names", lambda: ["eu", "us", "asia", "lab"])
    monkeypatch.setattr(contexts, "read_context", read_context)
    async with open_dashboard(FakeClient(), size) as ui:
        await ui.press("c")
        await ui.wait_for("CRITICAL us", "OK eu", "No exporter")
        await ui.press("g")
        await assert_frame(ui, "contexts", "Switch to us")


async def test_dialogs_that_inform(size):
    async with open_dashboard(FakeClient(), size) as ui:
        for keys, name, ready in [
            ("?", "help", "Everywhere"),
            (":", "commands", "COMMAND"),
            ("i", "notes", "Close"),
            ("2t", "topics", "scooters"),
            ("n", "partitions", "busiest first"),
        ]:
            await ui.press(*keys)
            await assert_frame(ui, name, ready)
            await ui.close_dialog()
        await ui.press("4")
        await ui.wait_for("Payload")
        await ui.press("enter")
        await assert_frame(ui, "letter", "STR_PARSE_001 at 0@249", "Headers")


async def test_dialogs_that_change(size):
    async with open_dashboard(FakeClient(apply=Conflict("The salted set is at version 3 now.")), size) as ui:
        await ui.press("a")
        await assert_frame(ui, "plan", "Predicted")
        await ui.confirm()
        await assert_frame(ui, "conflict", "Preview again")
        await ui.close_dialog()
        await ui.press("5")
        await ui.wait_for("263 areas")
        await ui.press("l")
        await assert_frame(ui, "reload", "Reload the areas")


async def test_replay(size):
    async with open_dashboard(FakeClient(), size, fixed_host(poll_seconds=0.3)) as ui:
        await ui.press("4")
        await ui.wait_for("Payload")
        await ui.press("R")
        await assert_frame(ui, "dry-run", "Replay 150 dead letters")
        await ui.confirm()
        await assert_frame(ui, "replaying", "Stop the replay")


async def test_export(size, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with open_dashboard(FakeClient(), size, fixed_host(Path())) as ui:
        await ui.press("2", "e")
        await assert_frame(ui, "export", "Saved the map")


async def test_256_partitions_when_read_only_and_then_stale(size):
    client, clock = FakeClient(state=incident.state(incident.many_rates(256))), Clock()
    async with open_dashboard(client, size, fixed_host(clock=clock), read_only=True) as ui:
        await assert_frame(ui, "256-partitions", "Partitions · 256", "Last 60 min", "No traffic")
        client.failure, clock.seconds = Unreachable("No exporter answers at http://exporter:10190."), 180
        await ui.refresh()
        await assert_frame(ui, "stale", "STALE 3 min")


async def test_before_any_data(size):
    client = FakeClient()
    client.failure = Unreachable("No exporter answers at http://exporter:10190.")
    async with open_dashboard(client, size) as ui:
        await assert_frame(ui, "no-data", "NO DATA")
