"""The shipped alerts, by Prometheus's own tool."""

import re
import subprocess

import pytest
import yaml

from tests.support.machine import ROOT, needs

pytestmark = pytest.mark.slow

FOLDER = ROOT / "assets" / "prometheus"
ALERTS = [
    rule for group in yaml.safe_load((FOLDER / "rules.yml").read_text())["groups"] for rule in group["rules"]
]


@pytest.mark.parametrize("command", ["check config prometheus.yml", "test rules rules_test.yml"])
def test_promtool_passes(command):
    needs("promtool")
    result = subprocess.run(["promtool", *command.split()], cwd=FOLDER, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_each_alert_is_shown_firing_and_not_firing():
    tests = yaml.safe_load((FOLDER / "rules_test.yml").read_text())["tests"]
    shown = {
        (case["alertname"], bool(case["exp_alerts"])) for test in tests for case in test["alert_rule_test"]
    }
    assert shown == {(alert["alert"], firing) for alert in ALERTS for firing in (True, False)}


def test_each_alert_links_to_the_section_that_names_it():
    sections = re.split(r"^## ", (ROOT / "docs" / "runbook.md").read_text(), flags=re.MULTILINE)[1:]
    by_link = {f"docs/runbook.md#{text.splitlines()[0].lower().replace(' ', '-')}": text for text in sections}
    for alert in ALERTS:
        assert alert["alert"] in by_link[alert["annotations"]["runbook_url"]]
