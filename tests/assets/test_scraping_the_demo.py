"""A real Prometheus scrapes the demo, and is asked what the Grafana dashboard asks."""

import json
import re
import subprocess

import pytest

from tests.support.demo import run_demo
from tests.support.machine import ROOT, needs
from tests.support.prometheus import scraping
from tests.support.waiting import until

DASHBOARD = json.loads((ROOT / "assets/grafana/geowatch.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]
NOT_IN_THE_DEMO = {
    "spatial_auto_salt_decisions_total",
    "spatial_consumer_members",
    "spatial_consumer_useful_members",
}
"""The demo runs without `auto_salt`, and its broker reports no members. These queries must only be valid."""
METRIC = re.compile(r"\b(?:spatial|geowatch|kafka|process)_[a-z_]+")


@pytest.fixture(scope="module")
def demo():
    with run_demo() as demo:
        yield demo


@pytest.fixture(scope="module")
def prometheus(demo, tmp_path_factory):
    """A plan is applied, so that the salting metrics exist."""
    with scraping(demo.url, tmp_path_factory.mktemp("prometheus")) as prometheus:

        def applied():
            plan = demo.get(f"/topics/{demo.topic}/plan")
            path = f"/api/v1/topics/{demo.topic}/plan"
            return plan and plan["changes"] and demo.request("POST", path, plan)[0] == 200

        until(lambda: prometheus.values("spatial_salted_version"), lambda: demo.log)
        until(applied, lambda: demo.log, timeout=150, every=1)
        yield prometheus


def filled(query, demo):
    variables = {"$job": "geowatch", "$topic": demo.topic, "$group": demo.group}
    variables |= {"$__rate_interval": "5m", "$__interval": "1s"}
    return re.sub(r"\$\w+", lambda match: variables[match[0]], query)


def test_every_query_of_the_dashboard_returns_data(demo, prometheus):
    empty = {filled(query, demo) for query in QUERIES}
    assert len(empty) > 40

    def answered(query):
        return prometheus.values(query) or NOT_IN_THE_DEMO.intersection(METRIC.findall(query))

    def all_answered():
        empty.difference_update([query for query in empty if answered(query)])
        return not empty

    until(all_answered, lambda: "\n".join(empty), timeout=120, every=1)


def test_the_one_change_of_the_salted_set_gives_one_annotation(demo, prometheus):
    (annotation,) = DASHBOARD["annotations"]["list"]
    count = f"count_over_time(({filled(annotation['expr'], demo)})[30m:1s])"
    assert until(lambda: prometheus.values(count)) == [1]


@pytest.mark.parametrize("name", ["job", "topic", "group"])
def test_each_variable_offers_the_demos_value(demo, prometheus, name):
    (variable,) = (one for one in DASHBOARD["templating"]["list"] if one["name"] == name)
    selector, label = re.fullmatch(r"label_values\((.+), (\w+)\)", filled(variable["query"], demo)).groups()
    until(
        lambda: (
            filled(f"${name}", demo)
            in (prometheus.ask(f"label/{label}/values", **{"match[]": selector}) or ())
        )
    )


def test_every_rule_evaluates(prometheus):
    def healths():
        groups = (prometheus.ask("rules") or {"groups": ()})["groups"]
        return {rule["health"] for group in groups for rule in group["rules"]}

    until(lambda: healths() == {"ok"})


@pytest.mark.usefixtures("prometheus")
def test_the_whole_page_is_clean_and_documented(demo):
    needs("promtool")
    page = demo.request("GET", "/metrics")[1]
    checked = subprocess.run(["promtool", "check", "metrics"], input=page, capture_output=True)
    assert (checked.returncode, checked.stdout + checked.stderr) == (0, b"")
    reference = (ROOT / "docs/reference/metrics.md").read_text()
    documented = set(METRIC.findall(reference))
    documented |= {f"{name}_bucket" for name in re.findall(r"`(\w+)` \| histogram", reference)}
    assert set(re.findall(r"^# TYPE (\S+)", page.decode(), re.MULTILINE)) <= documented
    assert set(METRIC.findall((ROOT / "assets/prometheus/rules.yml").read_text())) <= documented
    assert set(METRIC.findall(" ".join(QUERIES))) <= documented
