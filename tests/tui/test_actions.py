"""Previews, rights, and losing the exporter."""

import pytest
from textual.widgets import Button

from geowatch.api.model import Identity
from geowatch.api.salting import Undo
from geowatch.api.state import BrokerState
from geowatch.api.transport import Unreachable
from geowatch.errors import Conflict, NotFound
from tests.tui import scenes
from tests.tui.driving import Clock, fixed_host, seated
from tests.tui.staged import Staged

GONE = Unreachable("No exporter answers.")


async def test_three_keys_apply_the_plan_that_was_shown():
    client = Staged()
    async with seated(client) as seat:
        await seat.press("a")
        await seat.confirm()
        await seat.sees("Done: version 3 has 2 salted cells.")
    assert client.asked("apply") == [(scenes.TOPIC, scenes.plan(), None)]


async def test_enter_alone_cancels_and_keys_typed_ahead_apply_nothing_unseen():
    client = Staged()
    async with seated(client) as seat:
        await seat.press("a")
        await seat.sees("Predicted")
        seat.send("enter", "2")
        await seat.sees("Cells · 61")
        gate = client.hold("plan")
        seat.send("a", "tab", "enter")
        await seat.sees("Working out")
        await seat.settle()
        gate.set()
        await seat.sees("Predicted")
    assert client.asked("apply") == []


async def test_a_change_is_sent_once_with_its_reason_and_is_waited_for():
    client = Staged()
    gate = client.hold("undo")
    async with seated(client) as seat:
        await seat.press("3", "u")
        await seat.sees("Predicted")
        await seat.press("shift+tab")
        await seat.type("quiet again q1")
        await seat.press("enter")
        await seat.until(lambda: seat.app.focused is seat.app.screen.confirm)
        seat.send("enter", "enter")
        await seat.sees("Waiting for the broker")
        await seat.press("escape")
        assert seat.app.screen is not seat.console
        gate.set()
        await seat.sees("Done")
    assert client.asked("undo") == [(scenes.TOPIC, Undo(base_version=2, why="quiet again q1"))]


async def test_a_conflict_is_explained_and_needs_a_new_preview():
    client = Staged()
    applied, client.answers["apply"] = client.answers["apply"], Conflict("It is at version 3.")
    async with seated(client) as seat:
        await seat.press("a")
        await seat.confirm()
        await seat.sees("Nothing was applied", "It is at version 3.", "Preview again")
        client.answers |= {"apply": applied, "plan": scenes.plan().model_copy(update={"base_version": 3})}
        await seat.confirm()
        await seat.sees("Predicted")
        await seat.confirm()
        await seat.sees("Done")
    assert [plan.base_version for _, plan, _ in client.asked("apply")] == [2, 3]


async def test_an_empty_plan_gives_its_advice_and_cannot_be_applied():
    empty = scenes.plan().model_copy(update={"changes": [], "advice": ["Use a finer resolution."]})
    async with seated(Staged(plan=empty)) as seat:
        await seat.press("a")
        await seat.sees("Use a finer resolution.", "Nothing to change.")
        assert seat.app.screen.confirm.disabled


@pytest.mark.parametrize("by", ["flag", "token"])
async def test_read_only_turns_every_change_off(by):
    scopes = ["read"] if by == "token" else ["read", "payloads", "write"]
    client = Staged(whoami=Identity(name="viewer", scopes=scopes, version="1"))
    async with seated(client, read_only=by == "flag", ready="READ-ONLY") as seat:
        for screen, keys in {"1": "ap", "2": "pda", "3": "uda", "4": "rR", "5": "l"}.items():
            await seat.press(screen)
            for key in keys:
                seat.session.flash = None
                await seat.press(key)
                await seat.until(
                    lambda: seat.session.flash and seat.session.flash.text.startswith("Read-only")
                )
                assert seat.app.screen is seat.console
        await seat.press("2")
        await seat.until(lambda: [b.name for b in seat.view.query(Button) if not b.disabled] == ["e"])
        await seat.press("v")
        await seat.sees("Predicted", "Read-only")
        assert seat.app.screen.confirm.disabled


async def test_with_the_exporter_gone_the_data_stays_and_it_reconnects_by_itself():
    client, clock = Staged(), Clock()
    async with seated(client, host=fixed_host(clock=clock, pace=0.1), ready="SoHo") as seat:
        client.failure = GONE
        await seat.sees("STALE", "No exporter answers.", "188k", "Midtown")
        clock.seconds += 600
        await seat.sees("STALE 10 min")
        await seat.press("a")
        await seat.sees("Actions are off")
        client.answers["whoami"] = Identity(name="viewer", scopes=["read"], version="1")
        client.failure = None
        await seat.sees("2 s old", "READ-ONLY")
        await seat.loses("No exporter answers.")
    assert client.asked("plan") == []


async def test_an_open_preview_cannot_be_applied_once_the_exporter_hangs():
    client, clock = Staged(), Clock()
    async with seated(client, host=fixed_host(clock=clock, pace=0.1)) as seat:
        await seat.press("a")
        await seat.sees("Predicted")
        gate, asked = client.hold("state"), len(client.asked("state"))
        await seat.until(
            lambda: len(client.asked("state")) > asked or seat.session.state.asked_at is not None
        )
        await seat.settle()
        clock.seconds += 11
        await seat.until(lambda: seat.app.screen.confirm.disabled)
        await seat.sees("Actions are off")
        gate.set()
        await seat.until(lambda: not seat.app.screen.confirm.disabled)


async def test_a_broker_that_is_down_makes_the_figures_stale():
    down = BrokerState(up=False, kind="kafka", address="kafka-1:9092", error="Connection refused.")
    state = scenes.state().model_copy(update={"broker": down, "age_seconds": 300})
    async with seated(Staged(state=state)) as seat:
        await seat.sees("STALE 5 min", "cannot reach kafka-1:9092. Connection refused.")


async def test_a_failure_shows_in_its_own_panel_and_never_quotes_a_library():
    client = Staged(validator=NotFound("No validator is configured."), adoption=ValueError("Bearer s3cret"))
    async with seated(client) as seat:
        await seat.press("5")
        await seat.sees("No validator is configured.", "2 s old")
        await seat.press("3")
        await seat.sees("failed unexpectedly (ValueError)", "Stadium crowd")
        assert "s3cret" not in seat.text


async def test_reloading_the_areas_tells_of_a_refusal_and_can_be_forced():
    state = scenes.validator()
    refused = state.layer.model_copy(update={"error": "It would reject 80%.", "refused": True})
    client = Staged(
        refresh_areas=lambda force: state if force else state.model_copy(update={"layer": refused})
    )
    async with seated(client) as seat:
        await seat.press("5")
        await seat.sees("263 areas")
        await seat.press("l")
        await seat.confirm()
        await seat.sees("It would reject 80%.")
        await seat.press("shift+tab", "space")
        await seat.sees("[x] Take it")
        await seat.press("tab")
        await seat.confirm()
        await seat.sees("Reloaded")
    assert client.asked("refresh_areas") == [(False,), (True,)]
