"""Lag in seconds, retention and history, compared with a simulation's exact values."""

import asyncio
from itertools import pairwise

import pytest

from exporter.runtime.exposition import Exposition
from geowatch.brokers import Commit, Partition, TopicLimits
from tests.support.machine import ROOT
from tests.support.simulation import SimulatedPartition, Simulation

pytestmark = pytest.mark.slow

INTERVAL = 5


def figures(simulation, number=0):
    return simulation.topic.groups[0].partitions[number]


async def history(simulation, partition=None):
    return simulation.monitor.history("t", partition)


@pytest.mark.parametrize("backlog_before_start", [0, 2700])
async def test_lag_in_seconds_is_within_an_interval_at_every_poll(monkeypatch, backlog_before_start):
    lanes = [
        SimulatedPartition(capacity=30),
        SimulatedPartition(capacity=0),
        SimulatedPartition(commit_every=30),
        SimulatedPartition(batch_every=60, capacity=90),
    ]
    simulation = Simulation(monkeypatch, lanes)
    simulation.elapse(backlog_before_start)
    for poll in range(300):
        lanes[0].rate = 1000 if poll % 40 < 3 else 20
        await simulation.run(INTERVAL)
        for number in range(len(lanes)):
            assert figures(simulation, number).lag_seconds == pytest.approx(
                simulation.true_age(number), abs=5
            )
            assert not figures(simulation, number).lag_seconds_at_least


@pytest.mark.parametrize(
    "trouble", [{"readable": False}, {"stamp_error": None}, {"stamp_error": 86400}], ids=str
)
async def test_without_a_usable_timestamp_an_old_backlog_gets_a_marked_lower_bound(monkeypatch, trouble):
    simulation = Simulation(monkeypatch, [SimulatedPartition(capacity=1)])
    vars(simulation).update(trouble)
    simulation.elapse(2700)
    groups = await simulation.run(305)
    assert groups[0].partitions[0].lag_seconds is None
    assert groups[0].lag_seconds is None
    assert (figures(simulation).lag_seconds, figures(simulation).lag_seconds_at_least) == (300, True)
    assert "at least 5 min" in groups[-1].summary
    assert any("lower bounds" in note for note in simulation.topic.notes)


async def test_event_time_stamps_of_years_ago_are_ignored(monkeypatch):
    simulation = Simulation(monkeypatch, [SimulatedPartition()])
    simulation.stamp_error = -3e8
    await simulation.run(60)
    simulation.lanes[0].capacity = 0
    for _ in range(120):
        await simulation.run(INTERVAL)
        assert simulation.true_age(0) - 5 <= figures(simulation).lag_seconds <= simulation.true_age(0) + 5


async def test_lookups_keep_to_the_budget_and_a_stuck_partition_costs_one(monkeypatch):
    simulation = Simulation(
        monkeypatch, [SimulatedPartition(100 * (n + 1), 0) for n in range(5)], lookup_bytes=2000, noise=0
    )
    simulation.elapse(600)
    await simulation.run(INTERVAL)
    assert simulation.looked_at == [4, 3]
    await simulation.run(100)
    assert simulation.looked_at == [4, 3, 2, 1, 0]


async def test_a_budget_of_zero_fetches_nothing(monkeypatch):
    simulation = Simulation(monkeypatch, [SimulatedPartition(capacity=0)], lookup_bytes=0)
    await simulation.run(300)
    assert simulation.looked_at == []


async def test_time_until_retention_by_age_and_by_size(monkeypatch):
    simulation = Simulation(monkeypatch, [SimulatedPartition(), SimulatedPartition(keeps=50_000)], noise=0)
    simulation.limit = TopicLimits(deletes=True, retention_seconds=3600)
    await simulation.run(600)
    for lane in simulation.lanes:
        lane.capacity = 0
    await simulation.run(200)
    assert figures(simulation, 0).retention_seconds == pytest.approx(3400, abs=5)
    assert figures(simulation, 1).retention_seconds == pytest.approx(300, abs=5)


async def test_lost_records_are_remembered_after_the_group_moves_on(monkeypatch):
    lane = SimulatedPartition(rate=0, capacity=0)
    lane.write(1000, 0)
    lane.committed, lane.start = 100, 400
    simulation = Simulation(monkeypatch, [lane])
    await simulation.run(INTERVAL)
    lane.capacity = 1000
    await simulation.run(20)
    assert (figures(simulation).lag, figures(simulation).lost) == (0, 300)


async def test_a_long_outage_is_not_a_stall(monkeypatch):
    simulation = Simulation(monkeypatch, [SimulatedPartition(commit_every=5)])
    await simulation.run(60)
    simulation.lanes[0].capacity = 0
    simulation.elapse(600)
    assert "stalled" not in {group.verdict for group in await simulation.run(50)}


async def test_history_covers_an_hour_evenly_in_a_bounded_number_of_points(monkeypatch):
    simulation = Simulation(
        monkeypatch, [SimulatedPartition(rate=10, capacity=5), SimulatedPartition(rate=30)], noise=0
    )
    await simulation.run(50)
    assert len((await history(simulation)).times) == 10
    await simulation.run(3 * 3600)
    whole, first = await history(simulation), await history(simulation, 0)
    gaps = {(after - before).total_seconds() for before, after in pairwise(whole.times[:-1])}
    assert len(whole.times) <= 120
    assert len(gaps) == 1
    assert 3550 <= (whole.times[-1] - whole.times[0]).total_seconds() <= 3600
    assert (set(whole.rate), set(first.rate)) == ({40}, {10})
    assert first.groups[0].lag[-1] == figures(simulation).lag
    assert len(simulation.monitor._trackers["t"]._timeline.times) <= 91


async def test_a_poll_loop_that_hangs_takes_its_series_off_the_page(monkeypatch):
    simulation = Simulation(monkeypatch, [SimulatedPartition()])
    monkeypatch.setattr("exporter.runtime.exposition.time", simulation)
    await simulation.run(10)
    exposition = Exposition([simulation.monitor])
    await exposition.render()
    assert b"\ngeowatch_up 1\n" in b"".join(exposition.packed_page())
    assert b"\nspatial_consumer_lag{" in b"".join(exposition.packed_page())
    simulation.elapse(70)
    assert b"\ngeowatch_up 0\n" in b"".join(exposition.packed_page())
    assert b"spatial_" not in b"".join(exposition.packed_page())
    assert b"geowatch_last_poll_timestamp_seconds" in b"".join(exposition.packed_page())
    assert not simulation.monitor.fresh


async def test_commits_are_read_before_ends(monkeypatch):
    """Everything moves between any two reads, and the consumer is always at the end."""
    simulation = Simulation(monkeypatch, [SimulatedPartition(commit_every=0.5)])
    commits = simulation.commits

    async def late_commits(*arguments):
        await asyncio.sleep(0)
        simulation.elapse(1)
        return await commits(*arguments)

    simulation.commits = late_commits
    await simulation.run(30)
    assert figures(simulation).committed == simulation.topic.partitions[0].end_offset


async def test_the_manual_lists_every_metric_even_the_rare_ones(monkeypatch):
    simulation = Simulation(
        monkeypatch,
        [SimulatedPartition(owner="a"), SimulatedPartition(capacity=10, owner="b")],
        kafka_exporter_metrics=True,
    )
    await simulation.run(120)
    manual = (ROOT / "docs" / "reference" / "metrics.md").read_text()
    names = {family.name + "_total" * (family.type == "counter") for family in simulation.monitor.metrics()}
    assert {"spatial_consumer_rewinds", "kafka_consumergroup_lag"} < names
    assert [name for name in names if f"`{name}`" not in manual] == []


async def test_each_change_of_verdict_is_logged_once(monkeypatch, caplog):
    caplog.set_level("INFO")
    simulation = Simulation(monkeypatch, [SimulatedPartition()])
    await simulation.run(30)
    for capacity in (0, 100_000):
        simulation.lanes[0].capacity = capacity
        await simulation.run(100)
    changes = [
        (line.previous, line.verdict, line.cause) for line in caplog.records if "verdict" in line.message
    ]
    assert changes == [
        ("healthy", "behind", "commit_overdue"),
        ("behind", "stalled", "stuck_partition"),
        ("stalled", "healthy", None),
    ]


async def test_on_a_large_cluster_only_the_groups_with_most_lag_have_a_history_by_partition(monkeypatch):
    monkeypatch.setattr("exporter.monitor.service.MAX_DETAILED_PARTITIONS", 1)
    simulation = Simulation(monkeypatch, [SimulatedPartition(capacity=0)], noise=0)

    async def two_groups(topics):
        return ["g", "late"]

    async def commits(group, topics):
        offset = 0 if group == "late" else 400
        return {Partition("t", 0): Commit(offset, offset)}

    simulation.groups, simulation.commits = two_groups, commits
    await simulation.run(INTERVAL)
    assert [group.lag for group in (await history(simulation)).groups] == [[100], [500]]
    assert [group.lag for group in (await history(simulation, 0)).groups] == [[None], [500]]
