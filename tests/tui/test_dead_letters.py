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
from geowatch.api.repairs import parse_repairs
from geowatch.errors import BadInput
from geowatch.tui.dialogs.export import scp_line
from geowatch.tui.query import parse_filter, with_rule
from tests.tui import incident
from tests.tui.driver import fixed_host, open_dashboard
from tests.tui.fake_client import FakeClient


@pytest.mark.parametrize(
    ("typed", "fields"),
    [
        ("rule:STR_AOI_001 no area", {"rule": "STR_AOI_001", "text": "no area"}),
        ('key:"a b" since:15m', {"key": "a b", "since": incident.ago(900)}),
        ("since:23:00 until:03:00", {"since": incident.ago(4.25 * 3600), "until": incident.ago(900)}),
        ("until:2026-02-01T10:00+01:00", {"until": datetime(2026, 2, 1, 9, tzinfo=UTC)}),
        ("since:2026-02-01", {"since": datetime(2026, 2, 1, tzinfo=UTC)}),
        ("monkey:1 EPSG:3857", {"text": "monkey:1 EPSG:3857"}),
    ],
)
def test_filters(typed, fields):
    assert parse_filter(typed, incident.NOW) == dlq.Filter(**fields)


@pytest.mark.parametrize(
    "typed", ["rule:", "rule:a rule:b", "since:soon", "since:25:00", "since:999999d", "x" * 1001]
)
def test_an_invalid_filter_is_refused(typed):
    with pytest.raises(BadInput):
        parse_filter(typed, incident.NOW)


@given(st.text(min_size=1, max_size=30))
def test_any_rule_can_be_put_in_a_filter(rule):
    assert parse_filter(with_rule("rule:old key:k", rule), incident.NOW) == dlq.Filter(rule=rule, key="k")


def test_the_scp_line_is_one_argument_whatever_the_path():
    assert shlex.split(scp_line("me@host", Path("/a b/$(x)'.html"))) == [
        "scp",
        "me@host:/a b/$(x)'.html",
        ".",
    ]


async def open_letters(ui):
    await ui.press("4")
    await ui.wait_for("Dead letter 0@249", "Payload")


async def test_pages_and_filters():
    client = FakeClient()
    async with open_dashboard(client) as ui:
        await open_letters(ui)
        await ui.press("]")
        await ui.wait_for("Page 2", "Dead letter 0@149")
        await ui.press("[")
        await ui.wait_for("Page 1", "Dead letter 0@249")
        await ui.press("/")
        await ui.type("since:1x")
        await ui.press("enter")
        await ui.wait_for("1x is not a time")
        await ui.press("backspace")
        await ui.type("h")
        await ui.press("enter")
        await ui.wait_for("Page 1 · since:1h")
        await ui.press("shift+tab", "enter")
        await ui.wait_for("rule:STR_AOI_001 since:1h", "Dead letter 0@248")
    assert client.calls_to("dead_letters")[-1][1] == dlq.PageQuery(
        rule="STR_AOI_001", since=incident.ago(3600)
    )


async def test_a_scan_that_finds_nothing_within_its_budget_offers_to_continue():
    def sparse(_topic, query):
        step = int(query.cursor or 0)
        return dlq.Page(records=[incident.letter(7)] * (step == 7), next=str(step + 1), scanned=1000)

    async with open_dashboard(FakeClient(dead_letters=sparse)) as ui:
        await ui.press("4")
        await ui.wait_for("No match in 5,000 dead letters")
        await ui.press("]")
        await ui.wait_for("Dead letter 0@7")


async def test_the_list_does_not_move_unless_it_is_tailed():
    client = FakeClient()
    async with open_dashboard(client, host=fixed_host(poll_seconds=0.05)) as ui:
        await open_letters(ui)
        client.letters.insert(0, incident.letter(250))
        polls = len(client.calls_to("replays"))
        await ui.wait_until(lambda: len(client.calls_to("replays")) > polls + 2)
        assert len(client.calls_to("dead_letters")) == 1
        await ui.press("f")
        await ui.wait_for("Tailing", "Dead letter 0@250")
        client.letters.insert(0, incident.letter(251))
        await ui.wait_for("Dead letter 0@251")
        await ui.press("j")
        await ui.wait_for("Page 1", "Dead letter 0@250")


async def test_a_replay_sends_what_its_dry_run_showed():
    client = FakeClient()
    async with open_dashboard(client, host=fixed_host(poll_seconds=0.1)) as ui:
        await open_letters(ui)
        ui.send("space", "j", "space", "r")
        await ui.wait_for("Replay 2 dead letters", "Replay 150 dead letters")
        await ui.press("shift+tab", "shift+tab", "space")
        await ui.wait_until(lambda: len(client.calls_to("replay")) == 2)
        await ui.press("tab", "tab")
        await ui.confirm()
        await ui.wait_for("Replaying", "40%")
        client.answers["replays"] = dlq.Jobs(jobs=[incident.job(False, "running")])
        await ui.close_dialog()
        await ui.wait_for("J Replaying: 60 sent")
        await ui.press("J")
        await ui.confirm()
        await ui.wait_until(lambda: (incident.DLQ, "real") in client.calls_to("cancel_replay"))
        client.answers["replay_job"] = incident.job(False, "cancelled")
        await ui.wait_for("Replay stopped")
    records = [dlq.Position(partition=0, offset=offset) for offset in (247, 249)]
    assert [request for _, request in client.calls_to("replay")] == [
        dlq.ReplayRequest(records=records, dry_run=True),
        dlq.ReplayRequest(records=records, dry_run=True, force=True),
        dlq.ReplayRequest(records=records, force=True),
    ]


async def test_typed_repairs_get_their_own_dry_run():
    client = FakeClient()
    async with open_dashboard(client, host=fixed_host(poll_seconds=0.1)) as ui:
        await open_letters(ui)
        await ui.press("R")
        await ui.wait_for("Replay 150 dead letters")
        await ui.press(*["shift+tab"] * 4)
        await ui.type("rename:lng")
        await ui.wait_for("Press ⏎ to try the repairs.")
        await ui.press("enter")
        await ui.wait_for("rename:lng is not a repair")
        assert ui.app.screen.confirm.disabled
        await ui.press(*["shift+tab"] * 4)
        await ui.type("=lon")
        await ui.press("enter")
        await ui.confirm()
        await ui.wait_for("Replaying")
    repairs = parse_repairs("rename:lng=lon")
    assert [request for _, request in client.calls_to("replay")] == [
        dlq.ReplayRequest(dry_run=True),
        dlq.ReplayRequest(dry_run=True, repairs=repairs),
        dlq.ReplayRequest(repairs=repairs),
    ]


async def test_a_dismissal_needs_a_reason():
    def dismiss(_topic, request):
        counts = {"action": "dismiss", "dismissed": 1, "sent": 0, "skipped": {}, "summary": ""}
        return incident.job(request.dry_run).model_copy(update=counts)

    client = FakeClient(dismiss=dismiss)
    async with open_dashboard(client) as ui:
        await open_letters(ui)
        await ui.press("x")
        await ui.wait_for("1 would be dismissed", "A reason is required.")
        await ui.press("shift+tab")
        await ui.type("a drill")
        await ui.press("tab")
        await ui.confirm()
        await ui.wait_for("Dismissal finished")
    records = [dlq.Position(partition=0, offset=249)]
    assert client.calls_to("dismiss")[-1] == (
        incident.DLQ,
        dlq.DismissRequest(records=records, why="a drill"),
    )


async def test_leaving_a_dry_run_cancels_it():
    client = FakeClient(replay_job=incident.job(True, "running"))
    async with open_dashboard(client) as ui:
        await open_letters(ui)
        await ui.press("R")
        await ui.wait_for("Dry run", "40%")
        assert ui.app.screen.confirm.disabled
        await ui.close_dialog()
        await ui.wait_until(lambda: client.calls_to("cancel_replay") == [(incident.DLQ, "dry")])


async def test_exports_are_private_whole_and_never_replace_a_file(tmp_path):
    client = FakeClient()
    async with open_dashboard(client, host=fixed_host(tmp_path)) as ui:
        await open_letters(ui)
        await ui.press("e")
        await ui.wait_for("Saved 250 dead letters")
        await ui.close_dialog()
        await ui.press("space", "e")
        await ui.wait_for("Saved 1 dead letter")
        await ui.confirm()
        await ui.wait_for("Sent the scp command")
        marked, everything = sorted(tmp_path.iterdir())
        assert ui.app.clipboard == scp_line("oncall@bastion", marked)
        client.hold("export_dead_letter")
        await ui.press("e")
        await ui.wait_until(lambda: len(client.calls_to("export_dead_letter")) == 2)
        await ui.close_dialog()
        await ui.wait_until(lambda: sorted(tmp_path.iterdir()) == [marked, everything])
    assert [json.loads(line)["offset"] for line in everything.read_text().splitlines()] == [
        *range(249, -1, -1)
    ]
    assert json.loads(marked.read_text())["offset"] == 249
    assert stat.S_IMODE(everything.stat().st_mode) == 0o600
