"""The shipped alerts, by Prometheus's own tool."""

import json
import re
import shlex
import subprocess
from typing import get_args

import pytest
import yaml

from geowatch.api.state import CAUSES, Verdict, level_of
from tests.support.machine import ROOT, needs
from tests.support.manual import PROGRAMS

pytestmark = pytest.mark.slow

FOLDER = ROOT / "assets" / "prometheus"
ALERTS = [
    rule for group in yaml.safe_load((FOLDER / "rules.yml").read_text())["groups"] for rule in group["rules"]
]
RUNBOOK = (ROOT / "docs" / "runbook.md").read_text()
SECTIONS = {
    text.splitlines()[0].lower().replace(" ", "-"): text
    for text in re.split(r"^###? ", RUNBOOK, flags=re.MULTILINE)[1:]
}


def promtool(*arguments, cwd=FOLDER):
    needs("promtool")
    result = subprocess.run(["promtool", *arguments], cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("command", ["check config prometheus.yml", "test rules rules_test.yml"])
def test_promtool_passes(command):
    promtool(*command.split())


def test_each_alert_keeps_the_labels_of_its_target(tmp_path):
    """Run the shipped tests again, with one more label on every series and every expected alert."""
    # The base loader keeps values as text. Others read the series `0x30` as a hexadecimal number.
    suite = yaml.load((FOLDER / "rules_test.yml").read_text(), yaml.BaseLoader)
    for test in suite["tests"]:
        for series in test["input_series"]:
            series["series"] = series["series"].replace("{", '{site="north", ', 1)
        for alert in (alert for case in test["alert_rule_test"] for alert in case["exp_alerts"]):
            if "job" in alert["exp_labels"]:
                alert["exp_labels"]["site"] = "north"
    (tmp_path / "tests.yml").write_text(json.dumps(suite | {"rule_files": [str(FOLDER / "rules.yml")]}))
    promtool("test", "rules", "tests.yml", cwd=tmp_path)


def test_a_verdict_pages_exactly_if_status_calls_it_critical(tmp_path):
    verdicts = get_args(Verdict)
    series = [
        {
            "series": f'spatial_consumer_verdict{{topic="t", group="{group}", verdict="{verdict}"}}',
            "values": f"{int(group == verdict)}x20",
        }
        for group in verdicts
        for verdict in verdicts
    ]
    paged = {
        "expr": 'count by (group) (ALERTS{alertstate="firing", severity="critical", topic="t"})',
        "eval_time": "15m",
        "exp_samples": [
            {"labels": f'{{group="{verdict}"}}', "value": 1}
            for verdict in verdicts
            if level_of(verdict) == "critical"
        ],
    }
    test = {"interval": "1m", "input_series": series, "promql_expr_test": [paged]}
    (tmp_path / "tests.yml").write_text(
        json.dumps({"rule_files": [str(FOLDER / "rules.yml")], "tests": [test]})
    )
    promtool("test", "rules", "tests.yml", cwd=tmp_path)


def test_each_alert_is_shown_firing_and_not_firing():
    tests = yaml.safe_load((FOLDER / "rules_test.yml").read_text())["tests"]
    shown = {
        (case["alertname"], bool(case["exp_alerts"])) for test in tests for case in test["alert_rule_test"]
    }
    assert shown == {(alert["alert"], firing) for alert in ALERTS for firing in (True, False)}


def test_each_alert_links_to_the_section_that_names_it():
    for alert in ALERTS:
        assert (
            alert["alert"] in SECTIONS[alert["annotations"]["runbook_url"].removeprefix("docs/runbook.md#")]
        )


def test_each_cause_has_a_section():
    assert set(re.findall(r"^### (.+)", RUNBOOK, re.MULTILINE)) == set(CAUSES)


def test_the_runbooks_commands_take_their_arguments():
    lines = set(re.findall(r"`(geowatch [^`]+)`", RUNBOOK))
    assert len(lines) > 10
    for line in lines:
        program, *words = ("0" if word == "P" else word for word in shlex.split(line))
        command = PROGRAMS[program]
        while words and hasattr(command, "get_command"):
            command = command.get_command(None, words.pop(0))
        assert command.make_context(program, words).args == [], line
