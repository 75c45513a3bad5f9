"""Leaving at any moment is clean: no error, no task left, and nothing asked afterwards."""

import asyncio

import pytest
from textual import events

from geowatch.tui.app import Dashboard
from geowatch.tui.session import Session
from tests.tui.driving import Seat, fixed_host, seated
from tests.tui.staged import Staged

# Where to be, what shows that it is reached, and the keys on their way when the end comes.
MOMENTS = {
    "switching": ("", "SoHo", ["2", "3", "4", "5"]),
    "opening": ("", "SoHo", ["a"]),
    "applying": ("a", "Predicted", ["tab", "enter"]),
    "closing": ("a", "Predicted", ["escape"]),
    "choosing": (":", "Drill in", ["down", "enter"]),
    "filtering": ("/", "words to look for", ["d", "enter"]),
    "replaying": ("4", "Payload", ["R"]),
    "exporting": ("2", "Harlem", ["e"]),
}


async def turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


def assert_clean(app, client, before):
    assert app.return_code in (0, None)
    assert client.closed
    ours = [
        task for task in asyncio.all_tasks() - before if "geowatch" in task.get_coro().cr_code.co_filename
    ]
    assert ours == []


@pytest.mark.parametrize("moment", MOMENTS)
async def test_quitting_with_keys_and_answers_on_their_way(moment, tmp_path):
    way, reached, keys = MOMENTS[moment]
    for delay in (0, 4, 12, 40):
        client, before = Staged(), asyncio.all_tasks()
        async with seated(client, host=fixed_host(tmp_path, pace=0.05)) as seat:
            await seat.press(*way)
            await seat.sees(reached)
            gate = client.hold(*client.answers)
            seat.send(*keys)
            await turns(delay)
            gate.set()
            seat.send("ctrl+c")
            while seat.app.is_running:
                await asyncio.sleep(0)
        assert_clean(seat.app, client, before)


async def test_ending_from_outside_while_a_change_completes():
    """No key says so, and the dialog is about to close itself."""
    for delay in (0, 2, 4, 8):
        client, before = Staged(), asyncio.all_tasks()
        gate = client.hold("apply")
        async with seated(client, host=fixed_host(pace=0.05)) as seat:
            await seat.press("a")
            await seat.confirm()
            await seat.sees("Waiting for the broker")
            gate.set()
            await turns(delay)
        assert_clean(seat.app, client, before)


async def test_ending_from_outside_with_keys_still_waiting():
    client, before = Staged(), asyncio.all_tasks()
    async with seated(client) as seat:
        seat.send("2", "a")
    assert_clean(seat.app, client, before)


async def test_whatever_comes_after_the_screens_are_closed_does_nothing():
    client, before = Staged(), asyncio.all_tasks()
    async with seated(client) as seat:
        await seat.press("a")
        await seat.sees("Predicted")
        dialog = seat.app.screen
    asked = len(client.calls)
    for event in (events.Key("a", "a"), events.Paste("a")):
        await seat.app.on_event(event)
    await seat.console.action_press("2")
    for late in (seat.console.tick, seat.console.on_changed, dialog.on_changed, dialog.action_close):
        late()
    seat.session.state.again()
    await turns(5)
    assert len(client.calls) == asked
    assert_clean(seat.app, client, before)


async def test_quitting_while_it_starts():
    for delay in (0, 3, 10, 30):
        client, before = Staged(), asyncio.all_tasks()
        app = Dashboard(Session(client, host=fixed_host(pace=0.01)))

        async def leave(pilot, delay=delay):
            await turns(delay)
            Seat(pilot.app, pilot).send("q")

        factory = asyncio.get_running_loop().get_task_factory()
        await app.run_async(headless=True, auto_pilot=leave)
        asyncio.get_running_loop().set_task_factory(factory)
        assert_clean(app, client, before)
