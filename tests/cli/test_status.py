"""`geowatch status` as a monitoring plugin. The staged incidents on real Kafka run it against a daemon."""

import json
import re
import socket
from datetime import UTC, datetime
from typing import get_args

import pytest
from typer.testing import CliRunner

from geowatch.api.state import (
    BrokerState,
    GroupState,
    PartitionLag,
    PartitionState,
    State,
    TopicState,
    Verdict,
)
from geowatch.cli import options
from geowatch.cli.main import app
from geowatch.cli.status import LEVELS
from tests.support.machine import ROOT


def group(verdict, name=None, owner=None, **more):
    figures = PartitionLag(partition=0, committed=4, lag=6, lag_seconds=360, owner=owner)
    more = {"summary": "Words.", "lag": 6, "lag_seconds": 360, "partitions": [figures]} | more
    return GroupState(group=name or verdict, verdict=verdict, **more)


def state(*groups, error=None, notes=()):
    log = PartitionState(partition=0, start_offset=0, end_offset=10, rate=2)
    return State(
        generated_at=datetime.now(UTC),
        interval=5,
        broker=BrokerState(up=error is None, kind="kafka", address="kafka-1:9092", error=error),
        notes=list(notes),
        topics=[TopicState(topic="t", skew_cv=None, partitions=[log], groups=list(groups))],
    )


@pytest.fixture
def status(monkeypatch):
    def run(seen, *arguments):
        monkeypatch.setattr(options, "with_client", lambda *_: seen)
        return CliRunner().invoke(app, ["status", *arguments], catch_exceptions=False)

    return run


@pytest.mark.parametrize(
    ("seen", "code", "headline"),
    [
        (state(group("healthy")), 0, "OK: 1 group keeping up."),
        (state(group("healthy"), group("unknown", left=True)), 0, "OK: 1 group keeping up."),
        (state(group("unknown"), group("draining"), group("behind")), 1, "WARNING: behind on t is behind."),
        (state(group("behind"), group("skewed"), notes=["Gone."]), 2, "CRITICAL: skewed on t is skewed."),
        (state(group("healthy"), group("unknown")), 3, "UNKNOWN: unknown on t is unknown."),
        (state(group("healthy"), notes=["Topic u does not exist."]), 3, "UNKNOWN: Topic u does not exist."),
        (state(), 3, "UNKNOWN: No consumer group is seen"),
        (state(group("stopped"), error="Refused."), 3, "UNKNOWN: The broker at kafka-1:9092 cannot be read."),
    ],
)
def test_the_worst_that_is_known_gives_the_code_and_the_first_line(status, seen, code, headline):
    printed, as_json = status(seen), status(seen, "--json")
    assert (printed.exit_code, as_json.exit_code) == (code, code)
    assert printed.stdout.startswith(headline)
    assert State.model_validate_json(as_json.stdout) == seen


def test_each_verdict_has_the_code_that_the_manual_gives():
    rows = re.findall(r"^\| (\d) \| `[A-Z]+` \|(.*)", (ROOT / "docs/monitoring.md").read_text(), re.MULTILINE)
    documented = {verdict: int(code) for code, when in rows for verdict in re.findall(r"`(\w+)`", when)}
    assert documented == {verdict: LEVELS[verdict] for verdict in get_args(Verdict)}


def test_only_the_chosen_group_counts_and_a_misspelt_one_is_unknown(status):
    seen = state(group("healthy", "billing"), group("stalled", "dispatch"), notes=["Topic u is gone."])
    assert status(seen, "--group", "billing").exit_code == 0
    misspelt = status(seen, "--group", "biling", "--topic", "t")
    assert misspelt.exit_code == 3
    assert misspelt.stdout.startswith("UNKNOWN: The exporter does not see group biling on topic t")


@pytest.mark.parametrize("arguments", [["--grop", "g"], ["--group"], ["extra"]])
def test_a_mistyped_command_is_unknown_and_not_critical(status, arguments):
    assert status(state(group("healthy")), *arguments).exit_code == 3


def test_an_exporter_that_is_not_there_is_unknown():
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{not_listening.getsockname()[1]}"
        result = CliRunner().invoke(app, ["status", "--json", "--url", url], catch_exceptions=False)
    assert result.exit_code == 3
    assert url in json.loads(result.stdout)["error"]


def test_names_reach_neither_the_terminal_nor_a_plugins_performance_data(status):
    hostile = "a\x1b[2J\nOK: all|lag=0"
    seen = state(group("stalled", hostile, owner=hostile, summary=hostile), notes=[hostile])
    printed = status(seen, "--partitions").stdout
    assert not re.search(r"\x1b|^OK|\|", printed, re.MULTILINE)
    assert printed.count("lag=0") == 6
