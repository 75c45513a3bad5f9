"""Every verdict on real Kafka: all incidents run at once, under one exporter."""

import uuid
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.support.exporter import exporters
from tests.support.stage import HOT_CELL, Scenario, ScenarioRunner
from tests.support.waiting import until
from tests.support.watching import await_group, await_topic

INTERVAL = 0.5
CAST = {
    "hot": ([4] * 6, 12),
    "crowd": ([0.05] * 256, 10),
    "few": ([10] * 4, 3, 2),
    "slow": ([10] * 4, 30, 2),
    "stuck": ([5] * 3, 30),
    "gone": ([5] * 2, 30),
    "burst": ([2] * 2, 8),
    "healthy": ([10] * 3, 1000),
    "idle": ([0] * 2, 10),
}


def config(kafka, pattern):
    return f"""{kafka.config}
[monitor]
interval = {INTERVAL}
stall_after = 8
behind_after = 1

[[streams]]
topic_pattern = "{pattern}"
group_pattern = "{pattern}"
"""


@pytest.fixture(scope="module")
def staged(kafka, tmp_path_factory):
    prefix = f"t{uuid.uuid4().hex[:10]}"
    with exporters(tmp_path_factory.mktemp("staged")) as start, ThreadPoolExecutor(len(CAST)) as pool:
        exporter = start(config(kafka, f"{prefix}-.*"), wait=False)
        cast = {
            role: pool.submit(Scenario, kafka, f"{prefix}-{role}", *lines) for role, lines in CAST.items()
        }
        scenarios = SimpleNamespace(**{role: scenario.result() for role, scenario in cast.items()})
        scenarios.hot.crowds[4] = 36
        scenarios.stuck.capacity[1] = 0
        scenarios.burst.backlog = 12_000
        for number in scenarios.slow.shares[1]:
            scenarios.slow.capacity[number] = 3
        scenarios.gone.close()
        with ScenarioRunner(kafka, list(vars(scenarios).values())):
            yield exporter.ready(), scenarios


def verdict(exporter, scenario, expected, *words):
    def reached(group):
        return group["verdict"] == expected and all(word in group["summary"] for word in words)

    return await_group(exporter, scenario.name, scenario.name, reached)


def test_healthy(staged):
    exporter, scenarios = staged
    verdict(exporter, scenarios.healthy, "healthy", "Keeping up")
    await_topic(exporter, scenarios.healthy.name, lambda topic: topic["skewed"] is False)


def test_idle(staged):
    exporter, scenarios = staged
    group = verdict(exporter, scenarios.idle, "healthy", "idle")
    assert (group["lag"], group["lag_seconds"]) == (0, 0)
    await_topic(exporter, scenarios.idle.name, lambda topic: topic["rate"] == 0 and topic["skew_cv"] is None)


def test_a_sudden_crowd_on_one_of_256_partitions(staged):
    exporter, scenarios = staged
    verdict(exporter, scenarios.crowd, "healthy")
    scenarios.crowd.crowds[200] = 40
    verdict(exporter, scenarios.crowd, "skewed", "Partition 200 is", HOT_CELL)


def test_a_hot_cell(staged):
    exporter, scenarios = staged
    verdict(exporter, scenarios.hot, "skewed", "Partition 4 is", HOT_CELL, "More consumers will not help")
    until(
        lambda: exporter.metric("spatial_consumer_verdict", group=scenarios.hot.name, verdict="skewed") == 1
    )


def test_too_few_consumers(staged):
    exporter, scenarios = staged
    verdict(exporter, scenarios.few, "under_scaled", "4 of 4 partitions", "2 now, up to 4")


def test_one_slow_member(staged):
    exporter, scenarios = staged
    group = verdict(exporter, scenarios.slow, "slow_consumer", "Consumer worker-1@127.0.0.1 is too slow")
    assert group["partitions"][scenarios.slow.shares[1][0]]["owner"] == "worker-1@127.0.0.1"


def test_one_stuck_partition(staged):
    exporter, scenarios = staged
    verdict(exporter, scenarios.stuck, "stalled", "on partition 1 for", "worker-0", "offset 0")


def test_consumers_gone(staged):
    exporter, scenarios = staged
    verdict(exporter, scenarios.gone, "stopped", "no members")


def test_a_burst_draining(staged):
    exporter, scenarios = staged
    name = scenarios.burst.name
    await_group(
        exporter, name, name, lambda g: g["verdict"] == "draining" and g["partitions"][0]["catch_up_seconds"]
    )


@pytest.mark.parametrize(("role", "code"), [("idle", 0), ("burst", 1), ("gone", 2)])
def test_status_exits_by_the_verdict(staged, role, code):
    exporter, scenarios = staged
    name = getattr(scenarios, role).name
    until(lambda: exporter.cli("status", "--topic", name).returncode == code)


def test_lag_in_seconds_is_within_an_interval_of_the_truth(staged):
    exporter, scenarios = staged
    until(lambda: scenarios.few.seconds_error(exporter.get("/state")) < INTERVAL)


def test_lag_in_seconds_is_right_just_after_a_cold_start(staged, kafka, start_exporter):
    exporter, scenarios = staged
    await_group(
        exporter, scenarios.few.name, scenarios.few.name, lambda group: (group["lag_seconds"] or 0) > 5
    )
    cold = start_exporter(
        config(kafka, scenarios.few.name).replace(f"interval = {INTERVAL}", "interval = 3600")
    )
    cold.ready()

    def exact():
        """No poll has seen these records arrive. One that a stall cut short is repeated by a reload."""
        error = scenarios.few.seconds_error(cold.get("/state"))
        cold.reload()
        return error < INTERVAL

    until(exact, every=2)
