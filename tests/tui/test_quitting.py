"""Quitting at any time raises no error, leaves no task running, and sends no later request."""

import asyncio

import pytest
from textual import events

from geowatch.api import contexts
from geowatch.tui.app import Dashboard
from geowatch.tui.session import Session
from tests.support.waiting import eventually
from tests.tui.driver import Driver, fixed_host, open_dashboard
from tests.tui.fake_client import FakeClient

pytestmark = pytest.mark.slow

# The first keys, the text that they lead to, and the keys that are still queued at the time of quitting.
SITUATIONS = {
    "switching": ("", "SoHo", ["2", "3", "4", "5"]),
    "opening": ("", "SoHo", ["a"]),
    "applying": ("a", "Predicted", ["tab", "enter"]),
    "closing": ("a", "Predicted", ["escape"]),
    "choosing": (":", "COMMAND", ["down", "enter"]),
    "filtering": ("/", "words to search for", ["d", "enter"]),
    "replaying": ("4", "Payload", ["R"]),
    "exporting": ("2", "Harlem", ["e"]),
}


async def yield_to_loop(count):
    for _ in range(count):
        await asyncio.sleep(0)


def assert_clean(app, client, before):
    assert app.return_code in (0, None)
    assert client.closed
    ours = [
        task for task in asyncio.all_tasks() - before if "geowatch" in task.get_coro().cr_code.co_filename
    ]
    assert ours == []


@pytest.mark.parametrize("situation", SITUATIONS)
async def test_quitting_with_keys_and_responses_in_flight(situation, tmp_path):
    first_keys, reached, keys = SITUATIONS[situation]
    for delay in (0, 4, 12, 40):
        client, before = FakeClient(), asyncio.all_tasks()
        async with open_dashboard(client, host=fixed_host(tmp_path, poll_seconds=0.05)) as ui:
            await ui.press(*first_keys)
            await ui.wait_for(reached)
            gate = client.hold(*client.answers)
            ui.send(*keys)
            await yield_to_loop(delay)
            gate.set()
            ui.send("ctrl+c")
            while ui.app.is_running:
                await asyncio.sleep(0)
        assert_clean(ui.app, client, before)


async def test_exiting_without_a_key_while_a_change_completes():
    """The app exits without a key press, just as the dialog is about to close itself."""
    for delay in (0, 2, 4, 8):
        client, before = FakeClient(), asyncio.all_tasks()
        gate = client.hold("apply")
        async with open_dashboard(client, host=fixed_host(poll_seconds=0.05)) as ui:
            await ui.press("a")
            await ui.confirm()
            await ui.wait_for("Waiting for the broker")
            gate.set()
            await yield_to_loop(delay)
        assert_clean(ui.app, client, before)


async def test_exiting_without_a_key_with_keys_still_waiting():
    client, before = FakeClient(), asyncio.all_tasks()
    async with open_dashboard(client) as ui:
        ui.send("2", "a")
    assert_clean(ui.app, client, before)


async def test_whatever_comes_after_the_screens_are_closed_does_nothing():
    client, before = FakeClient(), asyncio.all_tasks()
    async with open_dashboard(client) as ui:
        await ui.press("a")
        await ui.wait_for("Predicted")
        main, dialog = ui.main_screen, ui.app.screen
    asked = len(client.calls)
    for event in (events.Key("a", "a"), events.Paste("a")):
        await ui.app.on_event(event)
    await main.action_press("2")
    for late in (main.tick, main.on_changed, dialog.on_changed, dialog.action_close):
        late()
    ui.session.state.poll_now()
    await yield_to_loop(5)
    assert len(client.calls) == asked
    assert_clean(ui.app, client, before)


async def test_quitting_while_it_starts():
    for delay in (0, 3, 10, 30):
        client, before = FakeClient(), asyncio.all_tasks()
        app = Dashboard(Session(client, host=fixed_host(poll_seconds=0.01)))

        async def leave(pilot, delay=delay):
            await yield_to_loop(delay)
            Driver(pilot.app, pilot).send("q")

        factory = asyncio.get_running_loop().get_task_factory()
        await app.run_async(headless=True, auto_pilot=leave)
        asyncio.get_running_loop().set_task_factory(factory)
        assert_clean(app, client, before)


@pytest.mark.parametrize("keys", [["ctrl+c"], ["a", "tab", "enter", "2", "ctrl+c"]])
async def test_quitting_while_the_cluster_is_switched(keys, monkeypatch):
    old, new = FakeClient(), FakeClient()
    monkeypatch.setattr(contexts, "context_names", lambda: ["us"])
    monkeypatch.setattr(contexts, "read_context", lambda _: asyncio.Event().wait())
    monkeypatch.setattr(Session, "on_context", lambda self, _: Session(new, host=self.host))
    new.hold("whoami")
    async with open_dashboard(old) as ui:
        await ui.press("c")
        await ui.wait_for("Switch to us")
        ui.send("enter", *keys)
        await eventually(lambda: not ui.app.is_running)
    assert (ui.app.return_code, old.closed, new.closed) == (0, True, True)
    assert old.calls_to("plan") == new.calls_to("plan") == []
