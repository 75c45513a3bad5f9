"""Markup and control characters from producers, consumers or areas always show as plain text."""

import re

import pytest
from pydantic import BaseModel
from rich.cells import cell_len

from geowatch.errors import Unavailable
from tests.tui import incident
from tests.tui.driver import LARGE, SMALL, fixed_host, open_dashboard
from tests.tui.fake_client import FakeClient

pytestmark = pytest.mark.slow

HOSTILE = "[/x][b]\x1b[2J\x9b\x00\u202e東京e\u0301[@click=app.quit]\r\n\x1b]52;c;x\x07"
SHOWN = r"[/x][b]\x1b"
FIELDS = {
    *("topic", "group", "summary", "owner", "label", "place", "who", "why", "flag", "rule", "reason", "key"),
    *(
        "source",
        "error",
        "input_topic",
        "output_topic",
        "dlq_topic",
        "payload",
        "cause",
        "ignored",
        "entity",
        "cluster",
        "text",
        "predicted",
        "measured",
        "awaited_group",
        "phase",
    ),
}


def with_hostile_text(value, field=None):
    if isinstance(value, BaseModel):
        return value.model_copy(update={name: with_hostile_text(item, name) for name, item in value})
    if field in ("notes", "costs", "advice", "lines"):
        return [HOSTILE]
    if field == "headers":
        return [(HOSTILE, HOSTILE * 5000)] * 100
    if field == "places":
        return dict.fromkeys(value, HOSTILE)
    if isinstance(value, list):
        return [with_hostile_text(item) for item in value]
    if field in FIELDS and isinstance(value, str | None):
        return HOSTILE + (value or "") + ("x" * 1_000_000 if field in ("reason", "key", "payload") else "")
    return value


def hostile_exporter():
    client = FakeClient(validator=incident.troubled_validator())
    client.letters = client.letters[:10]
    for name, answer in client.answers.items():
        client.answers[name] = (
            (lambda *a, f=answer: with_hostile_text(f(*a))) if callable(answer) else with_hostile_text(answer)
        )
    return client


@pytest.mark.parametrize("size", [SMALL, LARGE])
async def test_every_screen_and_dialog_shows_it_as_text(size, tmp_path):
    client = hostile_exporter()
    async with open_dashboard(client, size, fixed_host(tmp_path, poll_seconds=1)) as ui:

        async def assert_shown_as_text(*ready):
            await ui.wait_for(SHOWN, *ready)
            assert not re.search("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202e]", ui.text + ui.app.clipboard)
            assert {cell_len(strip.text) for strip in ui.strips} == {size[0]}

        for screen, ready, dialogs in [
            ("1", "71%", {"i": "Close", "a": "Predicted"}),
            ("2", "◆", {"p": "Predicted", "t": "Type to search", "e": "Saved the map"}),
            ("3", "History · 2", {"d": "Predicted"}),
            ("4", "Dead letter 0@249", {"enter": "Close", "R": "Replay 150 dead letters"}),
            ("5", "263 areas", {"l": "Reload the areas"}),
            ("6", "ongoing", {"e": "Saved the report"}),
        ]:
            await ui.press(screen)
            await ui.wait_for(ready)
            await ui.press("y")
            await assert_shown_as_text("clipboard")
            for key, opened in dialogs.items():
                await ui.press(key)
                await assert_shown_as_text(opened)
                await ui.close_dialog()
        client.failure = Unavailable(HOSTILE)
        await assert_shown_as_text("STALE")
    assert [bool(re.fullmatch(r"[\w.-]+", path.name, re.ASCII)) for path in tmp_path.iterdir()] == [
        True,
        True,
    ]


async def test_a_large_payload_is_truncated_and_says_so():
    huge = incident.detail(incident.letter(249)).model_copy(update={"payload": "ab" * 500_000, "headers": []})
    async with open_dashboard(FakeClient(dead_letter=huge)) as ui:
        await ui.press("4")
        await ui.wait_for("Payload")
        await ui.press("enter")
        await ui.wait_for("abababab")
        await ui.press("G")
        await ui.wait_for("truncated")
