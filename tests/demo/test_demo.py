"""The demo's scenarios, measured through its exporter."""

import pytest

from geowatch.config.rules import RULES, RuleSettings
from tests.support.demo import run_demo
from tests.support.waiting import until


@pytest.fixture(scope="module")
def demo():
    with run_demo() as running:
        yield running


def test_the_hot_district_is_named_and_the_plan_fixes_it(demo):
    demo.wait_for_verdict("skewed")
    until(lambda: "Old Town" in demo.group_state()["summary"], demo.group_state)

    def plan_with_changes():
        plan = demo.get(f"/topics/{demo.topic}/plan")
        return plan if plan and plan["changes"] and plan["cv_after"] < 0.3 else None

    assert demo.request("POST", f"/api/v1/topics/{demo.topic}/plan", until(plan_with_changes))[0] == 200
    until(lambda: (demo.topic_state()["skew_cv"] or 1) < 0.4, demo.topic_state)
    demo.wait_for_verdict("draining", "behind", "healthy")
    until(lambda: "Version 1: dispatch has read 0 events out of order" in demo.output, lambda: demo.log)
    assert [measured["events"] for measured in demo.get("/validator")["handover"]["overtaken"]] == [0]


def test_the_producer_follows_the_set_of_its_own_topic(demo):
    def hottest():
        return next(iter((demo.get(f"/topics/{demo.raw_topic}/cells") or {"cells": ()})["cells"]), None)

    cell = until(lambda: (found := hottest()) and found["place"] == "Old Town" and found)["cell"]
    assert demo.request("PUT", f"/api/v1/topics/{demo.raw_topic}/salted/{cell}", {})[0] == 200
    until(lambda: len(hottest()["partitions"]) > 1, hottest)


def test_the_bad_events_break_every_rule(demo):
    rejecting = [rule for rule in RULES if RuleSettings().mode(rule) == "reject"]
    until(lambda: all(demo.metric("spatial_validator_rejections_total", rule=rule) for rule in rejecting))


def test_the_api_needs_the_token_which_only_the_user_can_read(demo):
    assert demo.request("GET", "/api/v1/state", headers={})[0] == 401
    assert demo.token not in demo.output
    assert demo.token_file.stat().st_mode & 0o077 == demo.directory.stat().st_mode & 0o077 == 0
