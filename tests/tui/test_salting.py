"""The preview's two handovers, and what the Salted set view shows of a handover and of auto_salt."""

from geowatch.api.handover import Handover, PartitionHandover
from geowatch.api.salting import AutoDecision, AutoSalt, AutoSwitch, ChangeResult
from geowatch.tui.draw.lines import plain
from geowatch.tui.draw.plan import draw_plan
from geowatch.tui.draw.salted import outcome
from tests.tui import incident
from tests.tui.driver import open_dashboard
from tests.tui.fake_client import FakeClient


def text(lines):
    return "\n".join(map(plain, lines))


def with_auto(state):
    return incident.adoption().model_copy(update={"auto": AutoSalt(state=state, summary="It missed.")})


async def test_the_other_handover_is_previewed_and_then_applied():
    def plan(_topic, _require, handover):
        return incident.plan().model_copy(update={"handover": handover or "immediate"})

    client = FakeClient(plan=plan)
    async with open_dashboard(client) as ui:
        await ui.press("a")
        await ui.wait_for("(x) immediate")
        await ui.press("o")
        await ui.wait_for("(x) ordered")
        await ui.press("tab", "enter")
        await ui.wait_for("Done: version 3")
    assert [plan.handover for _, plan, _ in client.calls_to("apply")] == ["ordered"]


def test_a_preview_leads_with_the_recovery_and_says_when_there_is_no_choice():
    plan = incident.plan().model_copy(update={"ordered": None, "only_immediate": "Producers follow the set."})
    first = text(draw_plan(plan, 76, tall=False)[:4])
    assert all(words in first for words in ("62 s", "11,200", "Producers follow the set."))
    assert "ordered" not in first and "Switch" not in first


def test_without_an_entity_a_preview_does_not_say_that_entities_stay_in_order():
    shown = text(draw_plan(incident.plan().model_copy(update={"entities_in_order": False}), 76, tall=False))
    assert "order kept: none" in shown and "per entity" not in shown


def test_what_is_held_and_who_is_awaited_is_shown_with_the_measurements():
    held = PartitionHandover(
        partition=4,
        phase="holding",
        version=1,
        target=2,
        seconds=20,
        held_records=9000,
        awaited_group="dispatch",
        awaited_partition=4,
    )
    fields = {
        "handover": Handover(version=2, timeout_seconds=300, partitions=[held]),
        "result": ChangeResult(predicted_recovery_seconds=80, recovery_seconds=20, recovered=False),
    }
    shown = text(outcome(incident.adoption().model_copy(update=fields), 150, tall=True))
    assert "HANDING OVER" in shown and "holding for 20 s, 9,000 held, waits for dispatch" in shown
    assert "20 s so far    predicted 80 s" in shown


async def test_one_key_switches_auto_salt_off_and_its_decisions_are_in_the_history():
    fields = {"version": 2, "action": "hold", "reason": "thin_sample", "who": "auto_salt", "why": "Too thin."}
    changes = incident.changes().model_copy(
        update={"decisions": [AutoDecision(when=incident.ago(9), **fields)]}
    )
    client = FakeClient(adoption=with_auto("on"), changes=changes)
    async with open_dashboard(client) as ui:
        await ui.press("3")
        await ui.wait_for("auto_salt on")
        await ui.wait_for("Too thin.")
        await ui.press("o")
        await ui.wait_for("switched off by oncall")
    assert client.calls_to("switch_auto") == [(incident.TOPIC, AutoSwitch(enabled=False))]


async def test_switching_auto_salt_on_needs_a_choice():
    client = FakeClient(adoption=with_auto("stopped"))
    async with open_dashboard(client) as ui:
        await ui.press("3")
        await ui.wait_for("It missed.")
        await ui.press("o")
        await ui.wait_for("Switch it on")
        assert client.calls_to("switch_auto") == []
        await ui.press("down", "enter")
        await ui.wait_for("switched off by oncall")
    assert client.calls_to("switch_auto") == [(incident.TOPIC, AutoSwitch(enabled=True))]
