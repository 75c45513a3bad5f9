"""Causes that need more than offsets: the sample, the validator and the alert rules, in a real exporter.

Each cause has a twin with the same symptom or the same traffic, which must not get that cause.
"""

import itertools
import json
import uuid
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.support.exporter import exporters
from tests.support.pipeline import Pipeline, event
from tests.support.prometheus import scraping
from tests.support.stage import CELLS, HOT_CELL, Scenario, ScenarioRunner
from tests.support.waiting import eventually, until
from tests.support.watching import await_group, await_topic, group_state

BUSY_DRIVER = "driver-4711"


class LargeRecords(Scenario):
    """Partition 2 gets as many records as the others, but 24 times the bytes."""

    def record(self, partition, key):
        return json.dumps({"trace": "x" * (2400 if partition == 2 else 100)}).encode(), key


class Drivers(Scenario):
    """Keys are drivers. The crowd is one driver."""

    _numbers = itertools.count()

    def record(self, partition, key):
        return b"{}", BUSY_DRIVER if key == HOT_CELL else f"driver-{next(self._numbers) % 1000}"


CAST = {
    "large": (LargeRecords, [10] * 4, 30, 4),
    "slow": (Scenario, [10] * 4, 30, 4),
    "driver": (Drivers, [4] * 6, 8),
    "drivers": (Drivers, [4, 4, 4, 17, 4, 4], 8),
    "crowd": (Scenario, [2] * 6, 6),
    "copes": (Scenario, [2] * 6, 100),
}


@pytest.fixture(scope="module")
def staged(kafka, tmp_path_factory):
    prefix = f"t{uuid.uuid4().hex[:10]}"
    config = f"""{kafka.config}
[monitor]
interval = 0.5
stall_after = 8
behind_after = 1
[[streams]]
topic_pattern = "{prefix}-.*"
group_pattern = "{prefix}-.*"
"""
    with exporters(tmp_path_factory.mktemp("causes")) as start, ThreadPoolExecutor(len(CAST)) as pool:
        exporter = start(config, wait=False)
        cast = {
            role: pool.submit(kind, kafka, f"{prefix}-{role}", *how) for role, (kind, *how) in CAST.items()
        }
        scenarios = SimpleNamespace(**{role: scenario.result() for role, scenario in cast.items()})
        scenarios.large.capacity[2] = scenarios.slow.capacity[2] = 3
        scenarios.driver.crowds[3] = 13
        scenarios.crowd.crowds[4] = scenarios.copes.crowds[4] = 14
        with ScenarioRunner(kafka, list(vars(scenarios).values())):
            yield exporter.ready(), scenarios


def finding(exporter, scenario, verdict, cause, *words):
    def reached(group):
        said = all(word in group["summary"] for word in words)
        return said and (group["verdict"], group["cause"]) == (verdict, cause)

    return await_group(exporter, scenario.name, scenario.name, reached)


def test_skew_in_bytes_is_found_with_its_cell(staged):
    exporter, scenarios = staged
    group = finding(exporter, scenarios.large, "skewed", "bytes", "Partition 2 is", CELLS[2], "of its bytes")
    assert group["evidence"]["cell"] == CELLS[2]
    await_topic(
        exporter, scenarios.large.name, lambda topic: topic["byte_skewed"] and topic["skewed"] is False
    )


def test_with_equal_bytes_the_same_backlog_is_a_slow_member(staged):
    exporter, scenarios = staged
    finding(exporter, scenarios.slow, "slow_consumer", "slow_member", "though skew is not the cause")


def test_a_hot_key_that_is_no_cell_is_named(staged):
    exporter, scenarios = staged
    group = finding(exporter, scenarios.driver, "skewed", "hot_key", "Partition 3 is", BUSY_DRIVER)
    assert group["evidence"]["key"] == BUSY_DRIVER


def test_no_key_is_blamed_when_many_share_the_load(staged):
    exporter, scenarios = staged
    assert "driver-" not in finding(exporter, scenarios.drivers, "skewed", "hot_partition")["summary"]


def test_skew_with_a_small_lag_raises_an_alert_that_names_the_place(staged, tmp_path):
    exporter, scenarios = staged
    crowd, copes = scenarios.crowd, scenarios.copes
    evidence = finding(exporter, crowd, "skewed", "hot_cell")["evidence"]
    finding(exporter, copes, "healthy", None, "although the topic is skewed")
    with scraping(exporter.url, tmp_path) as prometheus:

        def summaries():
            alerts = (prometheus.ask("alerts") or {}).get("alerts", ())
            skew = [alert for alert in alerts if alert["labels"]["alertname"] == "GeowatchSkewWithLag"]
            return {alert["labels"]["group"]: alert["annotations"]["summary"] for alert in skew}

        until(
            lambda: (evidence["place"] or HOT_CELL) in summaries().get(crowd.name, ""), summaries, every=0.5
        )
        assert copes.name not in summaries()
    assert group_state(exporter, crowd.name, crowd.name)["lag"] < 50_000


@pytest.mark.parametrize("backend", ["kafka"], indirect=True)
async def test_status_leads_with_rejections_and_then_with_the_breaker(backend, broker, name, start_exporter):
    pipeline = Pipeline(backend, broker, name).create(1)
    exporter = start_exporter(pipeline.config(breaker_share=0.8, breaker_window=200))

    async def state_under(is_invalid, level, cause):
        """Send more events, because only recent ones count. Return whether the pipeline has this finding."""
        numbers = range(pipeline.sent, pipeline.sent + 100)
        await pipeline.write([event(n, crs="EPSG:3857" if is_invalid(n) else "EPSG:4326") for n in numbers])
        state = (exporter.get("/state") or {}).get("pipeline") or {}
        return (state.get("level"), state.get("cause")) == (level, cause) and (
            cause is not None or state["rejected_share"]
        )

    async def status_with_half_invalid():
        if not await state_under(lambda number: number % 2, "critical", "rejections"):
            return None
        status = exporter.cli("status")
        return status if "rejects" in status.stdout else None

    await eventually(lambda: state_under(lambda number: number % 50 == 0, "ok", None), every=0.5)
    status = await eventually(status_with_half_invalid, every=0.1, timeout=240)
    before_the_topics = status.stdout.partition(pipeline.output)[0]
    assert status.returncode == 2
    assert "rejects" in before_the_topics and "STR_CRS_001" in before_the_topics, status.stdout

    await eventually(lambda: state_under(lambda _: True, "critical", "breaker"), every=0.5)
    group = await_group(exporter, pipeline.input, pipeline.group, lambda group: group["cause"] == "breaker")
    assert (group["verdict"], group["evidence"]["rule"]) == ("stalled", "STR_CRS_001")
    assert "STR_CRS_001" in group["summary"] and "hang" not in group["summary"]
