"""`geowatch status` as a monitoring plugin. The staged incidents on real Kafka run it against a daemon."""

import asyncio
import json
import re
import socket
from datetime import UTC, datetime
from types import SimpleNamespace
from typing import get_args

import pytest
from typer.testing import CliRunner

from geowatch.api.state import (
    BrokerState,
    Evidence,
    GroupState,
    PartitionLag,
    PartitionState,
    Pipeline,
    State,
    TopicState,
    Verdict,
)
from geowatch.cli import options
from geowatch.cli.main import app
from geowatch.errors import Unavailable
from tests.support.machine import ROOT
from tests.tui import incident


def group(verdict, name=None, owner=None, **more):
    figures = PartitionLag(partition=0, committed=4, lag=6, lag_seconds=360, owner=owner)
    more = {"summary": "Words.", "lag": 6, "lag_seconds": 360, "partitions": [figures]} | more
    return GroupState(group=name or verdict, verdict=verdict, **more)


def pipeline(level, cause):
    return Pipeline(
        level=level, cause=cause, summary=f"About {cause}.", input_topic="raw", output_topic="t", group="v"
    )


def state(*groups, error=None, notes=(), pipeline=None):
    log = PartitionState(partition=0, start_offset=0, end_offset=10, rate=2)
    return State(
        generated_at=datetime.now(UTC),
        interval=5,
        broker=BrokerState(up=error is None, kind="kafka", address="kafka-1:9092", error=error),
        notes=list(notes),
        pipeline=pipeline,
        topics=[TopicState(topic="t", skew_cv=None, partitions=[log], groups=list(groups))],
    )


@pytest.fixture
def status(monkeypatch):
    def run(seen, *arguments):
        async def read_state(*query):
            run.query = query
            return seen

        client = SimpleNamespace(state=read_state)
        monkeypatch.setattr(options, "with_client", lambda _url, _token, work: asyncio.run(work(client)))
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
        (state(group("healthy", "g", cause="records_lost")), 1, "WARNING: g on t has lost records. Words."),
        (
            state(group("healthy"), pipeline=pipeline("critical", "rejections")),
            2,
            "CRITICAL: About rejections.",
        ),
        (state(group("stalled"), pipeline=pipeline("critical", "breaker")), 2, "CRITICAL: About breaker."),
        (state(group("stalled"), pipeline=pipeline("warning", "records_lost")), 2, "CRITICAL: stalled on t"),
        (
            state(group("behind"), pipeline=pipeline("warning", "records_lost")),
            1,
            "WARNING: About records_lost.",
        ),
        (
            state(group("healthy"), group("behind", cause="handover"), pipeline=pipeline("ok", "handover")),
            0,
            "OK: 1 group keeping up. About handover.",
        ),
    ],
)
def test_the_worst_that_is_known_gives_the_code_and_the_first_line(status, seen, code, headline):
    printed, as_json = status(seen), status(seen, "--json")
    assert (printed.exit_code, as_json.exit_code) == (code, code)
    assert printed.stdout.startswith(headline)
    assert State.model_validate_json(as_json.stdout) == seen


def test_each_verdict_has_the_code_that_the_manual_gives(status):
    rows = re.findall(r"^\| (\d) \| `[A-Z]+` \|([^|]*)", (ROOT / "docs/status.md").read_text(), re.MULTILINE)
    documented = {verdict: int(code) for code, when in rows for verdict in re.findall(r"`(\w+)`", when)}
    assert documented == {verdict: status(state(group(verdict))).exit_code for verdict in get_args(Verdict)}


@pytest.mark.parametrize(
    ("arguments", "code"), [("-t t", 2), ("-g v", 2), ("-t t -g billing", 0), ("-t other", 0)]
)
def test_the_pipeline_counts_only_for_its_own_topics_and_group(status, arguments, code):
    seen = state(
        group("healthy", "billing"), group("healthy", "v"), pipeline=pipeline("critical", "rejections")
    )
    other = seen.topics[0].model_copy(update={"topic": "other"})
    assert (
        status(seen.model_copy(update={"topics": [*seen.topics, other]}), *arguments.split()).exit_code
        == code
    )


def test_the_pipeline_and_the_worst_topic_come_first_with_causes_and_evidence(status):
    lines = status(incident.troubled_state()).stdout.splitlines()
    assert lines[0].startswith("CRITICAL: The validator rejects 51% of the events, most for STR_CRS_001.")
    expected = [
        "Validator, spatial.raw → spatial.validated: critical, cause rejections",
        "  Runbook: docs/runbook.md#rejections",
        "shapes: 6 partitions, 300 records/s, skew 0.00, peak 1.0× the mean",
        "  In bytes: 188k bytes/s, skew 1.77, peak 5.0× the mean",
        "  tiles: skewed, lag 10,825 (2 min), 3 members, cause bytes",
        "    - Partition 4 gets 156k bytes/s, and the others 6.5k.",
        "    Runbook: docs/runbook.md#bytes",
        "  notify: under_scaled, lag 10,800 (36 s), 3 members (5 would help), "
        "share group, cause too_few_consumers",
        "  audit: healthy, lag 30 (0 s), 3 members, cause records_lost",
    ]
    assert [line for line in lines if line in expected] == expected


def test_a_healthy_groups_evidence_is_shown_only_if_the_group_is_named(status):
    seen = state(group("healthy", "sink", evidence=Evidence(lines=["It commits every 5 min."])))
    assert "every 5 min" not in status(seen).stdout
    assert "    - It commits every 5 min." in status(seen, "-g", "sink").stdout


@pytest.mark.parametrize(
    ("arguments", "query"),
    [
        ("", (0, None, None)),
        ("-t t -g healthy -p", (0, "t", "healthy")),
        ("-t t -p", (None, "t", None)),
        ("--json", (None, None, None)),
    ],
)
def test_partitions_are_fetched_only_to_be_printed(status, arguments, query):
    status(state(group("healthy")), *arguments.split())
    assert status.query == query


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


def test_all_contexts_are_listed_worst_first_and_the_worst_gives_the_code(status, monkeypatch):
    states = {"calm": state(group("healthy")), "prod": state(group("stalled", "g"))}

    async def read_context(name):
        if name not in states:
            raise Unavailable("No exporter answers.")
        return "eu-west" if name == "prod" else None, states[name]

    monkeypatch.setattr("geowatch.cli.status.configured_names", lambda: ["calm", "down", "prod"])
    monkeypatch.setattr("geowatch.cli.status.read_context", read_context)
    result = status(None, "--all-contexts")
    assert result.exit_code == 2
    assert result.stdout.splitlines() == [
        "CRITICAL: prod (eu-west): g on t is stalled. Words.",
        "UNKNOWN: down: No exporter answers.",
        "OK: calm: 1 group keeping up.",
    ]
    for flag in ("--url", "--context"):
        refused = status(None, "--all-contexts", flag, "prod")
        assert (refused.exit_code, "cannot be used with" in refused.stdout) == (3, True)
