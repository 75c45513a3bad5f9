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

        until(applied, lambda: demo.log, timeout=150, every=1)
        yield prometheus


def filled(query, demo):
    values = {"$job": "geowatch", "$topic": demo.topic, "$group": demo.group, "$__rate_interval": "5m"}
    return re.sub(r"\$\w+", lambda match: values[match[0]], query)


def test_every_query_of_the_dashboard_returns_data(demo, prometheus):
    empty = {
        filled(target["expr"], demo) for panel in DASHBOARD["panels"] for target in panel.get("targets", ())
    }
    assert len(empty) > 20

    def has_data(query):
        answer = prometheus.ask("query", query=query) or {"result": ()}
        return any(series["value"][1] != "NaN" for series in answer["result"])

    def all_answered():
        empty.difference_update([query for query in empty if has_data(query)])
        return not empty

    until(all_answered, lambda: "\n".join(empty), timeout=120, every=1)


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
    documented = set(METRIC.findall((ROOT / "docs/reference/metrics.md").read_text()))
    assert set(re.findall(r"^# TYPE (\S+)", page.decode(), re.MULTILINE)) <= documented
    assert set(METRIC.findall((ROOT / "assets/prometheus/rules.yml").read_text())) <= documented
