"""Previews, rights, and losing the exporter."""

import pytest
from textual.widgets import Button

from geowatch.api.model import Identity
from geowatch.api.salting import Undo
from geowatch.api.state import BrokerState
from geowatch.api.transport import Unreachable
from geowatch.errors import Conflict, NotFound
from tests.tui import incident
from tests.tui.driver import Clock, fixed_host, open_dashboard
from tests.tui.fake_client import FakeClient

UNREACHABLE = Unreachable("No exporter answers.")


async def test_three_keys_apply_the_plan_that_was_shown():
    client = FakeClient()
    async with open_dashboard(client) as ui:
        await ui.press("a")
        await ui.confirm()
        await ui.wait_for("Done: version 3 has 2 salted cells.")
    assert client.calls_to("apply") == [(incident.TOPIC, incident.plan(), None)]


async def test_enter_alone_cancels_and_keys_typed_ahead_apply_nothing_unseen():
    client = FakeClient()
    async with open_dashboard(client) as ui:
        await ui.press("a")
        await ui.wait_for("Predicted")
        ui.send("enter", "2")
        await ui.wait_for("Cells · 61")
        gate = client.hold("plan")
        ui.send("a", "tab", "enter")
        await ui.wait_for("Calculating the preview")
        await ui.process_events()
        gate.set()
        await ui.wait_for("Predicted")
    assert client.calls_to("apply") == []


async def test_a_change_is_sent_once_with_its_reason_and_is_waited_for():
    client = FakeClient()
    gate = client.hold("undo")
    async with open_dashboard(client) as ui:
        await ui.press("3", "u")
        await ui.wait_for("Predicted")
        await ui.press("shift+tab")
        await ui.type("quiet again q1")
        await ui.press("enter")
        await ui.wait_until(lambda: ui.app.focused is ui.app.screen.confirm)
        ui.send("enter", "enter")
        await ui.wait_for("Waiting for the broker")
        await ui.press("escape")
        assert ui.app.screen is not ui.main_screen
        gate.set()
        await ui.wait_for("Done")
    undo = Undo(base_version=2, handover="immediate", why="quiet again q1")
    assert client.calls_to("undo") == [(incident.TOPIC, undo)]


async def test_a_conflict_is_explained_and_needs_a_new_preview():
    client = FakeClient()
    applied, client.answers["apply"] = client.answers["apply"], Conflict("It is at version 3.")
    async with open_dashboard(client) as ui:
        await ui.press("a")
        await ui.confirm()
        await ui.wait_for("Nothing was applied", "It is at version 3.", "Preview again")
        client.answers |= {"apply": applied, "plan": incident.plan().model_copy(update={"base_version": 3})}
        await ui.confirm()
        await ui.wait_for("Predicted")
        await ui.confirm()
        await ui.wait_for("Done")
    assert [plan.base_version for _, plan, _ in client.calls_to("apply")] == [2, 3]


async def test_an_empty_plan_gives_its_advice_and_cannot_be_applied():
    empty = incident.plan().model_copy(update={"changes": [], "advice": ["Use a finer resolution."]})
    async with open_dashboard(FakeClient(plan=empty)) as ui:
        await ui.press("a")
        await ui.wait_for("Use a finer resolution.", "Nothing to change.")
        assert ui.app.screen.confirm.disabled


@pytest.mark.parametrize("by", ["flag", "token"])
async def test_read_only_turns_every_change_off(by):
    scopes = ["read"] if by == "token" else ["read", "payloads", "write"]
    client = FakeClient(whoami=Identity(name="viewer", scopes=scopes, version="1"))
    async with open_dashboard(client, read_only=by == "flag", ready="READ-ONLY") as ui:
        for screen, keys in {"1": "ap", "2": "pda", "3": "uda", "4": "rR", "5": "l"}.items():
            await ui.press(screen)
            for key in keys:
                ui.session.flash = None
                await ui.press(key)
                await ui.wait_until(
                    lambda: ui.session.flash and ui.session.flash.text.startswith("Read-only")
                )
                assert ui.app.screen is ui.main_screen
        await ui.press("2")
        await ui.wait_until(lambda: [b.name for b in ui.view.query(Button) if not b.disabled] == ["e"])
        await ui.press("v")
        await ui.wait_for("Predicted", "Read-only")
        assert ui.app.screen.confirm.disabled


async def test_with_the_exporter_gone_the_data_stays_and_it_reconnects_by_itself():
    client, clock = FakeClient(), Clock()
    async with open_dashboard(client, host=fixed_host(clock=clock, poll_seconds=0.1), ready="SoHo") as ui:
        client.failure = UNREACHABLE
        await ui.wait_for("STALE", "No exporter answers.", "188k", "Midtown")
        clock.seconds += 600
        await ui.wait_for("STALE 10 min")
        await ui.press("a")
        await ui.wait_for("Actions are off")
        client.answers["whoami"] = Identity(name="viewer", scopes=["read"], version="1")
        client.failure = None
        await ui.wait_for("2 s old", "READ-ONLY")
        await ui.wait_until_gone("No exporter answers.")
    assert client.calls_to("plan") == []


async def test_an_open_preview_cannot_be_applied_once_the_exporter_hangs():
    client, clock = FakeClient(), Clock()
    async with open_dashboard(client, host=fixed_host(clock=clock, poll_seconds=0.1)) as ui:
        await ui.press("a")
        await ui.wait_for("Predicted")
        gate, asked = client.hold("state"), len(client.calls_to("state"))
        await ui.wait_until(
            lambda: len(client.calls_to("state")) > asked or ui.session.state.asked_at is not None
        )
        await ui.process_events()
        clock.seconds += 11
        await ui.wait_until(lambda: ui.app.screen.confirm.disabled)
        await ui.wait_for("Actions are off")
        gate.set()
        await ui.wait_until(lambda: not ui.app.screen.confirm.disabled)


async def test_a_broker_that_is_down_makes_the_data_stale():
    down = BrokerState(up=False, kind="kafka", address="kafka-1:9092", error="Connection refused.")
    state = incident.state().model_copy(update={"broker": down, "age_seconds": 300})
    async with open_dashboard(FakeClient(state=state)) as ui:
        await ui.wait_for("STALE 5 min", "cannot reach kafka-1:9092. Connection refused.")


async def test_a_failure_shows_in_its_own_panel_and_never_quotes_a_library():
    client = FakeClient(
        validator=NotFound("No validator is configured."), adoption=ValueError("Bearer s3cret")
    )
    async with open_dashboard(client) as ui:
        await ui.press("5")
        await ui.wait_for("No validator is configured.", "2 s old")
        await ui.press("3")
        await ui.wait_for("failed unexpectedly (ValueError)", "Stadium crowd")
        assert "s3cret" not in ui.text


async def test_reloading_the_areas_shows_a_refusal_and_can_be_forced():
    state = incident.validator()
    refused = state.layer.model_copy(update={"error": "It would reject 80%.", "refused": True})
    client = FakeClient(
        refresh_areas=lambda force: state if force else state.model_copy(update={"layer": refused})
    )
    async with open_dashboard(client) as ui:
        await ui.press("5")
        await ui.wait_for("263 areas")
        await ui.press("l")
        await ui.confirm()
        await ui.wait_for("It would reject 80%.")
        await ui.press("shift+tab", "space")
        await ui.wait_for("[x] Use the new areas")
        await ui.press("tab")
        await ui.confirm()
        await ui.wait_for("Reloaded")
    assert client.calls_to("refresh_areas") == [(False,), (True,)]
