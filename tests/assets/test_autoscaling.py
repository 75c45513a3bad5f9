"""KEDA's query and the alerts, on a real Prometheus that scrapes two incidents on real Kafka."""

import uuid

import pytest
import yaml

from tests.support.exporter import exporters
from tests.support.machine import ROOT
from tests.support.prometheus import scraping
from tests.support.stage import Scenario, ScenarioRunner
from tests.support.waiting import until

(TRIGGER,) = yaml.safe_load((ROOT / "assets/keda/scaledobject.yaml").read_text())["spec"]["triggers"]


@pytest.fixture(scope="module")
def incidents(kafka, tmp_path_factory):
    """Two groups of two members fall behind: one for a hot cell, and one on all of its four partitions."""
    prefix, folder = f"t{uuid.uuid4().hex[:10]}", tmp_path_factory.mktemp("autoscaling")
    hot = Scenario(kafka, f"{prefix}-hot", [2] * 4, 10, members=2)
    hot.crowds[1] = 30
    few = Scenario(kafka, f"{prefix}-few", [10] * 4, 3, members=2)
    config = f"""{kafka.config}
        [monitor]
        interval = 0.5
        behind_after = 1
        [[streams]]
        topic_pattern = "{prefix}-.*"
        group_pattern = "{prefix}-.*"
    """
    with (
        ScenarioRunner(kafka, [hot, few]),
        exporters(folder) as start,
        scraping(start(config).url, folder) as prometheus,
    ):
        yield prometheus, hot.name, few.name


def replicas(prometheus, name):
    query = TRIGGER["metadata"]["query"].replace("spatial.validated", name).replace("dispatch", name)
    return prometheus.values(query)


def alert(prometheus, name, group):
    """An alert has its annotations as soon as it is pending."""
    alerts = (prometheus.ask("alerts") or {"alerts": ()})["alerts"]
    wanted = {"alertname": name, "group": group}.items()
    return next((found["annotations"] for found in alerts if wanted <= found["labels"].items()), {})


def test_too_few_consumers_are_scaled_out(incidents):
    prometheus, _, few = incidents
    until(lambda: replicas(prometheus, few) == [4], lambda: replicas(prometheus, few))
    until(lambda: "too_few_consumers" in alert(prometheus, "GeowatchUnderScaled", few).get("description", ""))


def test_skew_is_not_scaled_out_and_its_alert_names_the_place(incidents):
    prometheus, hot, _ = incidents

    def names_the_place():
        found = alert(prometheus, "GeowatchSkewWithLag", hot)
        return "skewed by " in found.get("summary", "") and "runbook.md#hot_cell" in found["description"]

    until(names_the_place, lambda: prometheus.ask("alerts"))
    until(lambda: replicas(prometheus, hot) == [2], lambda: replicas(prometheus, hot))


def test_an_unknown_group_has_no_value_which_keda_is_told_not_to_read_as_zero(incidents):
    prometheus, hot, _ = incidents
    until(lambda: replicas(prometheus, hot))
    assert replicas(prometheus, "absent") == []
    assert TRIGGER["metadata"]["ignoreNullValues"] == "false"
