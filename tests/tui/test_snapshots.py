"""Every screen and dialog as plain text. `UPDATE_SNAPSHOTS=1` rewrites the frames; review the diff."""

import os
from pathlib import Path

import pytest

from geowatch.api.transport import Unreachable
from geowatch.errors import Conflict
from tests.tui import scenes
from tests.tui.driving import LARGE, SMALL, Clock, fixed_host, seated
from tests.tui.staged import Staged

FRAMES = Path(__file__).parent / "frames"

pytestmark = pytest.mark.parametrize("size", [SMALL, LARGE], ids=["80x24", "160x50"])


async def matches(seat, name, *ready):
    await seat.sees(*ready)
    path = FRAMES / "{}.{}x{}.txt".format(name, *seat.app.size)
    if os.environ.get("UPDATE_SNAPSHOTS"):
        await seat.pilot.pause(1)
        path.write_text(seat.text, encoding="utf-8")
    expected = path.read_text(encoding="utf-8")
    try:
        await seat.until(lambda: seat.text == expected, timeout=30)
    except AssertionError:
        assert seat.text == expected


async def test_screens(size):
    async with seated(Staged(), size) as seat:
        await matches(seat, "streams", "Behind partition 4", "SoHo", "Last 60 min")
        for key, name, ready in [
            ("2", "cells", "◇ Chelsea"),
            ("3", "salted", "Stadium crowd"),
            ("4", "dead-letters", "Payload"),
            ("5", "validator", "263 areas"),
        ]:
            await seat.press(key)
            await matches(seat, name, ready)


async def test_dialogs_that_inform(size):
    async with seated(Staged(), size) as seat:
        for keys, name, ready in [
            ("?", "help", "Everywhere"),
            (":", "commands", "Drill in"),
            ("i", "notes", "Close"),
            ("2t", "topics", "scooters"),
            ("n", "narrow", "busiest first"),
        ]:
            await seat.press(*keys)
            await matches(seat, name, ready)
            await seat.close_dialog()
        await seat.press("4")
        await seat.sees("Payload")
        await seat.press("enter")
        await matches(seat, "letter", "STR_PARSE_001 at 0@249", "Headers")


async def test_dialogs_that_change(size):
    async with seated(Staged(apply=Conflict("The salted set is at version 3 now.")), size) as seat:
        await seat.press("a")
        await matches(seat, "plan", "Predicted")
        await seat.confirm()
        await matches(seat, "conflict", "Preview again")
        await seat.close_dialog()
        await seat.press("5")
        await seat.sees("263 areas")
        await seat.press("l")
        await matches(seat, "reload", "Reload the areas")


async def test_replay(size):
    async with seated(Staged(), size, fixed_host(pace=0.3)) as seat:
        await seat.press("4")
        await seat.sees("Payload")
        await seat.press("R")
        await matches(seat, "dry-run", "Replay 150 events")
        await seat.confirm()
        await matches(seat, "replaying", "Stop the replay")


async def test_export(size, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with seated(Staged(), size, fixed_host(Path())) as seat:
        await seat.press("2", "e")
        await matches(seat, "export", "Wrote the map")


async def test_256_partitions_when_read_only_and_then_stale(size):
    client, clock = Staged(state=scenes.state(scenes.many_rates(256))), Clock()
    async with seated(client, size, fixed_host(clock=clock), read_only=True) as seat:
        await matches(seat, "256-partitions", "Partitions · 256", "Last 60 min", "No traffic")
        client.failure, clock.seconds = Unreachable("No exporter answers at http://exporter:10190."), 180
        await seat.refresh()
        await matches(seat, "stale", "STALE 3 min")


async def test_before_any_data(size):
    client = Staged()
    client.failure = Unreachable("No exporter answers at http://exporter:10190.")
    async with seated(client, size) as seat:
        await matches(seat, "no-data", "NO DATA")
