"""Browsing, exporting and replaying dead letters."""

import json
import shlex
import stat
from datetime import UTC, datetime
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from geowatch.api import deadletters as dlq
from geowatch.errors import BadInput
from geowatch.tui.dialogs.export import scp_line
from geowatch.tui.query import parse_filter, with_rule
from tests.tui import scenes
from tests.tui.driving import fixed_host, seated
from tests.tui.staged import Staged


@pytest.mark.parametrize(
    ("typed", "fields"),
    [
        ("rule:STR_AOI_001 no area", {"rule": "STR_AOI_001", "text": "no area"}),
        ('key:"a b" since:15m', {"key": "a b", "since": scenes.ago(900)}),
        ("since:23:00 until:03:00", {"since": scenes.ago(4.25 * 3600), "until": scenes.ago(900)}),
        ("until:2026-02-01T10:00+01:00", {"until": datetime(2026, 2, 1, 9, tzinfo=UTC)}),
        ("since:2026-02-01", {"since": datetime(2026, 2, 1, tzinfo=UTC)}),
        ("monkey:1 EPSG:3857", {"text": "monkey:1 EPSG:3857"}),
    ],
)
def test_filters(typed, fields):
    assert parse_filter(typed, scenes.NOW) == dlq.Filter(**fields)


@pytest.mark.parametrize(
    "typed", ["rule:", "rule:a rule:b", "since:soon", "since:25:00", "since:999999d", "x" * 1001]
)
def test_a_filter_that_cannot_be_meant_is_refused(typed):
    with pytest.raises(BadInput):
        parse_filter(typed, scenes.NOW)


@given(st.text(min_size=1, max_size=30))
def test_any_rule_can_be_put_in_a_filter(rule):
    assert parse_filter(with_rule("rule:old key:k", rule), scenes.NOW) == dlq.Filter(rule=rule, key="k")


def test_the_scp_line_is_one_argument_whatever_the_path():
    assert shlex.split(scp_line("me@host", Path("/a b/$(x)'.html"))) == [
        "scp",
        "me@host:/a b/$(x)'.html",
        ".",
    ]


async def open_letters(seat):
    await seat.press("4")
    await seat.sees("Letter 0@249", "Payload")


async def test_pages_and_filters():
    client = Staged()
    async with seated(client) as seat:
        await open_letters(seat)
        await seat.press("]")
        await seat.sees("Page 2", "Letter 0@149")
        await seat.press("[")
        await seat.sees("Page 1", "Letter 0@249")
        await seat.press("/")
        await seat.type("since:1x")
        await seat.press("enter")
        await seat.sees("1x is not a time")
        await seat.press("backspace")
        await seat.type("h")
        await seat.press("enter")
        await seat.sees("Page 1 · since:1h")
        await seat.press("shift+tab", "enter")
        await seat.sees("rule:STR_AOI_001 since:1h", "Letter 0@248")
    assert client.asked("dead_letters")[-1][1] == dlq.PageQuery(rule="STR_AOI_001", since=scenes.ago(3600))


async def test_a_scan_that_finds_nothing_within_its_budget_offers_to_go_on():
    def sparse(_topic, query):
        step = int(query.cursor or 0)
        return dlq.Page(records=[scenes.letter(7)] * (step == 7), next=str(step + 1), scanned=1000)

    async with seated(Staged(dead_letters=sparse)) as seat:
        await seat.press("4")
        await seat.sees("No match among the 5,000 scanned")
        await seat.press("]")
        await seat.sees("Letter 0@7")


async def test_the_list_holds_still_unless_it_is_followed():
    client = Staged()
    async with seated(client, host=fixed_host(pace=0.05)) as seat:
        await open_letters(seat)
        client.letters.insert(0, scenes.letter(250))
        polls = len(client.asked("replays"))
        await seat.until(lambda: len(client.asked("replays")) > polls + 2)
        assert len(client.asked("dead_letters")) == 1
        await seat.press("f")
        await seat.sees("Following", "Letter 0@250")
        client.letters.insert(0, scenes.letter(251))
        await seat.sees("Letter 0@251")
        await seat.press("j")
        await seat.sees("Page 1", "Letter 0@250")


async def test_a_replay_sends_what_its_dry_run_showed():
    client = Staged()
    async with seated(client, host=fixed_host(pace=0.1)) as seat:
        await open_letters(seat)
        seat.send("space", "j", "space", "r")
        await seat.sees("Replay 2 dead letters", "Replay 150 events")
        await seat.press("shift+tab", "shift+tab", "space")
        await seat.until(lambda: len(client.asked("replay")) == 2)
        await seat.press("tab", "tab")
        await seat.confirm()
        await seat.sees("Replaying", "40%")
        client.answers["replays"] = dlq.Jobs(jobs=[scenes.job(False, "running")])
        await seat.close_dialog()
        await seat.sees("J Replaying: 60 sent")
        await seat.press("J")
        await seat.confirm()
        await seat.until(lambda: (scenes.DLQ, "real") in client.asked("cancel_replay"))
        client.answers["replay_job"] = scenes.job(False, "cancelled")
        await seat.sees("Stopped")
    records = [dlq.Position(partition=0, offset=offset) for offset in (247, 249)]
    assert [request for _, request in client.asked("replay")] == [
        dlq.ReplayRequest(records=records, dry_run=True),
        dlq.ReplayRequest(records=records, dry_run=True, force=True),
        dlq.ReplayRequest(records=records, force=True),
    ]


async def test_leaving_a_dry_run_cancels_it():
    client = Staged(replay_job=scenes.job(True, "running"))
    async with seated(client) as seat:
        await open_letters(seat)
        await seat.press("R")
        await seat.sees("Dry run", "40%")
        assert seat.app.screen.confirm.disabled
        await seat.close_dialog()
        await seat.until(lambda: client.asked("cancel_replay") == [(scenes.DLQ, "dry")])


async def test_exports_are_private_whole_and_never_replace_a_file(tmp_path):
    client = Staged()
    async with seated(client, host=fixed_host(tmp_path)) as seat:
        await open_letters(seat)
        await seat.press("e")
        await seat.sees("Wrote 250 dead letters")
        await seat.close_dialog()
        await seat.press("space", "e")
        await seat.sees("Wrote 1 dead letter")
        await seat.confirm()
        await seat.sees("Sent the scp line")
        marked, everything = sorted(tmp_path.iterdir())
        assert seat.app.clipboard == scp_line("oncall@bastion", marked)
        client.hold("export_dead_letter")
        await seat.press("e")
        await seat.until(lambda: len(client.asked("export_dead_letter")) == 2)
        await seat.close_dialog()
        await seat.until(lambda: sorted(tmp_path.iterdir()) == [marked, everything])
    assert [json.loads(line)["offset"] for line in everything.read_text().splitlines()] == [
        *range(249, -1, -1)
    ]
    assert json.loads(marked.read_text())["offset"] == 249
    assert stat.S_IMODE(everything.stat().st_mode) == 0o600
