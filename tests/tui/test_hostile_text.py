"""Whatever a producer, a consumer or a layer calls things, it is shown and never obeyed."""

import re

import pytest
from pydantic import BaseModel
from rich.cells import cell_len

from geowatch.errors import Unavailable
from tests.tui import scenes
from tests.tui.driving import LARGE, SMALL, fixed_host, seated
from tests.tui.staged import Staged

HOSTILE = "[/x][b]\x1b[2J\x9b\x00\u202e東京e\u0301[@click=app.quit]\r\n\x1b]52;c;x\x07"
SHOWN = r"[/x][b]\x1b"
FIELDS = {
    *("topic", "group", "summary", "owner", "label", "place", "who", "why", "flag", "rule", "reason", "key"),
    *("source", "error", "input_topic", "output_topic", "dlq_topic", "payload"),
}


def poisoned(value, field=None):
    if isinstance(value, BaseModel):
        return value.model_copy(update={name: poisoned(item, name) for name, item in value})
    if field in ("notes", "costs", "advice"):
        return [HOSTILE]
    if field == "headers":
        return [(HOSTILE, HOSTILE * 5000)] * 100
    if field == "places":
        return dict.fromkeys(value, HOSTILE)
    if isinstance(value, list):
        return [poisoned(item) for item in value]
    if field in FIELDS and isinstance(value, str | None):
        return HOSTILE + (value or "") + ("x" * 1_000_000 if field in ("reason", "key", "payload") else "")
    return value


def hostile_exporter():
    client = Staged()
    client.letters = client.letters[:10]
    for name, answer in client.answers.items():
        client.answers[name] = (
            (lambda *a, f=answer: poisoned(f(*a))) if callable(answer) else poisoned(answer)
        )
    return client


@pytest.mark.parametrize("size", [SMALL, LARGE])
async def test_every_screen_and_dialog_shows_it_as_text(size, tmp_path):
    client = hostile_exporter()
    async with seated(client, size, fixed_host(tmp_path, pace=1)) as seat:

        async def harmless(*ready):
            await seat.sees(SHOWN, *ready)
            assert not re.search("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202e]", seat.text + seat.app.clipboard)
            assert {cell_len(strip.text) for strip in seat.strips} == {size[0]}

        for screen, ready, dialogs in [
            ("1", "71%", {"i": "Close", "a": "Predicted"}),
            ("2", "◆", {"p": "Predicted", "t": "Type to search", "e": "Wrote the map"}),
            ("3", "History · 2", {"d": "Predicted"}),
            ("4", "Letter 0@249", {"enter": "Close", "R": "Replay 150 events"}),
            ("5", "263 areas", {"l": "Reload the areas"}),
        ]:
            await seat.press(screen)
            await seat.sees(ready)
            await seat.press("y")
            await harmless("clipboard")
            for key, opened in dialogs.items():
                await seat.press(key)
                await harmless(opened)
                await seat.close_dialog()
        client.failure = Unavailable(HOSTILE)
        await harmless("STALE")
    assert [re.fullmatch(r"[\w.-]+", path.name, re.ASCII) is not None for path in tmp_path.iterdir()] == [
        True
    ]


async def test_a_large_payload_is_cut_short_and_says_so():
    huge = scenes.detail(scenes.letter(249)).model_copy(update={"payload": "ab" * 500_000, "headers": []})
    async with seated(Staged(dead_letter=huge)) as seat:
        await seat.press("4")
        await seat.sees("Payload")
        await seat.press("enter")
        await seat.sees("abababab")
        await seat.press("G")
        await seat.sees("cut short")
