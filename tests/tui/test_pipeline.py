"""The first screen shows the whole pipeline, in records or bytes, on a cluster of any size."""

import pytest

from geowatch.api.salting import AutoSalt
from geowatch.api.validator import Layer
from tests.tui import incident
from tests.tui.driver import LARGE, open_dashboard
from tests.tui.fake_client import FakeClient

pytestmark = pytest.mark.slow


def calm_state(**pipeline):
    state = incident.state()
    return state.model_copy(update={"topics": state.topics[:1], "pipeline": incident.pipeline(**pipeline)})


def calm_client(**answers):
    adoption = incident.adoption().model_copy(update={"state": "full"})
    return FakeClient(**{"state": calm_state(), "adoption": adoption} | answers)


async def test_a_tab_is_marked_while_its_view_has_a_problem():
    client = calm_client()
    stale_layer = Layer(source="zones.geojson", areas=1, age_seconds=1, error="The file is missing.")
    stopped = AutoSalt(state="stopped", summary="A result missed its prediction.")
    auto_stopped = client.answers["adoption"].model_copy(update={"auto": stopped})
    calm = "1 Streams  2 Cells  3 Salted  4 Letters  5 Validator "
    async with open_dashboard(client) as ui:
        await ui.press("2")
        for answers, tabs in [
            ({"state": incident.state()}, "Streams▲ 2 Cells  3 Salted  4"),
            ({"state": calm_state(level="warning", cause="rejections")}, "Letters! 5 Validator!"),
            ({"state": calm_state(level="critical", cause="breaker")}, "Letters  5 Validator▲"),
            ({"state": calm_state(cause="handover")}, calm),
            ({"adoption": incident.adoption()}, "Salted! 4"),
            ({}, calm),
            ({"adoption": auto_stopped}, "Salted! 4"),
            ({"validator": incident.validator().model_copy(update={"layer": stale_layer})}, "Validator!"),
            ({}, calm),
        ]:
            client.answers |= calm_client(**answers).answers
            await ui.refresh()
            await ui.wait_until(lambda tabs=tabs: tabs in ui.text.splitlines()[0])


async def test_the_validators_problem_leads_while_every_group_is_healthy():
    state = calm_state(level="critical", cause="rejections", summary="It rejects 51%, for STR_CRS_001.")
    async with open_dashboard(calm_client(state=state), ready="HEALTHY") as ui:
        assert ui.text.splitlines()[1] == "  VALIDATOR  It rejects 51%, for STR_CRS_001."
        await ui.press("i")
        await ui.wait_for("Cause: rejections.", "docs/runbook.md#rejections")
        await ui.close_dialog()
        await ui.click("VALIDATOR")
        await ui.wait_for("Rejections by rule")


async def test_the_unit_follows_the_cause_until_the_user_chooses():
    async with open_dashboard(FakeClient(state=incident.troubled_state()), LARGE) as ui:
        await ui.wait_for("byte skew 1.77", "Top cells on partition 4 by bytes")
        await ui.press("j")
        await ui.wait_for("notify (share group)", "rate 300/s", "3 members (5 would help)", "3→5")
        await ui.press("b")
        await ui.wait_for("notify (share group)", "rate 39.0kB/s")
        await ui.press("b", "k")
        await ui.wait_for("cause bytes skew 0.00")


async def test_cells_are_ranked_by_bytes_and_a_sort_by_a_hidden_column_ends():
    async with open_dashboard(FakeClient(), LARGE) as ui:
        await ui.press("2")
        await ui.wait_for("527 ± 44/s")
        await ui.press(*"sss")
        await ui.wait_for("RATE/S↓")
        await ui.press("b")
        await ui.wait_for("SoHo 872a100d4ffffff 209kB/s")
        assert [row.place for row in ui.view.ranking.rows.shown[:2]] == ["SoHo", "Midtown"]
        assert ui.view.ranking.rows.sorted_by is None


async def test_a_large_cluster_sends_only_the_partitions_that_are_shown():
    client = FakeClient(state=lambda limit, *selected: incident.large_state(limit, selected, topics=3))
    async with open_dashboard(client, ready="Partitions · 100") as ui:
        await ui.press("j")
        await ui.wait_for("Summary 0001.", "Partitions · 100")
        assert len(client.calls_to("state")) == 1
        answered = client.hold("state")
        await ui.press("G")
        await ui.wait_for("Summary 0029.", "Partitions · 0", "Loading…")
        answered.set()
        await ui.wait_for("Summary 0029.", "Partitions · 100", "Top cells on partition 0")
        assert client.calls_to("state")[1:] == [(1000, "topic-002", "group-0029")]
        await ui.press("z", "k")
        await ui.wait_for("Summary 0028.", "Press ctrl+r to load")
        await ui.press("ctrl+r")
        await ui.wait_for("Partitions · 100")
