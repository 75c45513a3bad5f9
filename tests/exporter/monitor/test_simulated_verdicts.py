"""Whole incidents at the default settings: which verdicts come, in what order, and none in between."""

import pytest

from exporter.monitor.facts import HotCell, PartitionSample
from geowatch.brokers import Membership, Partition, TopicLimits
from tests.support.simulation import SimulatedPartition, Simulation, lanes, story

pytestmark = pytest.mark.slow

MIDTOWN = HotCell("872a100d6ffffff", "Midtown", 0.71)


@pytest.fixture(params=range(2, 4))
def simulate(request, monkeypatch):
    async def started(lanes, **options):
        simulation = Simulation(monkeypatch, lanes, seed=request.param, **options)
        assert story(await simulation.run(180)) == ["healthy"]
        return simulation

    return started


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"commit_every": 5},
        {"commit_every": 30},
        {"commit_every": 5.5},
        {"batch_every": 20, "capacity": 1000},
        {"rate": 0.05, "commit_every": 5},
        {"rate": 0.04, "commit_every": 30},
        {"rate": 0},
        {"capacity": 115},
    ],
    ids=str,
)
async def test_a_group_that_keeps_up_is_never_anything_but_healthy(simulate, options):
    simulation = await simulate(lanes(**options))
    assert story(await simulation.run(600)) == ["healthy"]


async def test_a_crowd_is_named_and_then_drains_once_it_is_salted(simulate):
    simulation = await simulate(lanes(commit_every=5))
    simulation.facts.samples = {0: {4: PartitionSample(cell=MIDTOWN)}}
    simulation.lanes[4].rate = 500
    assert story(await simulation.run(60)) == ["healthy", "skewed"]
    groups = await simulation.run(540)
    assert story(groups) == ["skewed"]
    assert groups[-1].summary == (
        "Partition 4 is 6 min behind and growing. Midtown (872a100d6ffffff) is 71% of its traffic. "
        "More consumers will not help: apply the plan."
    )
    simulation.lanes[4].rate = 100
    assert story(await simulation.run(2400)) == ["skewed", "draining", "healthy"]


async def test_a_verdict_that_is_kept_despite_better_figures_says_so(simulate):
    simulation = await simulate(lanes())
    simulation.lanes[2].capacity = 0
    stalled = (await simulation.run(120))[-1]
    simulation.lanes[2].capacity = 100_000
    held, *_, later = await simulation.run(60)
    assert (stalled.verdict, held.verdict, later.verdict) == ("stalled", "stalled", "healthy")
    assert held.lag < stalled.lag / 10
    assert held.summary == f"This seems to be changing. Until just now: {stalled.summary}"


async def test_skew_that_consumers_absorb_is_healthy(simulate):
    simulation = await simulate([SimulatedPartition(rate=900), *(SimulatedPartition() for _ in range(5))])
    assert simulation.topic.skewed
    assert simulation.topic.groups[0].summary == "Keeping up, although the topic is skewed."


async def test_busy_partitions_on_one_consumer_name_it(simulate):
    simulation = await simulate(lanes(8, members=4, capacity=350))
    simulation.lanes[1].rate = simulation.lanes[5].rate = 500
    last = (await simulation.run(120))[-1]
    assert last.verdict == "skewed"
    assert "Busy partitions 1 and 5 share consumer worker-1: give each its own" in last.summary
    assert "will not help" not in last.summary


async def test_a_cool_partition_with_a_slow_consumer_is_not_blamed_on_skew(simulate):
    simulation = await simulate([SimulatedPartition(rate=900, owner="fast"), *lanes(5)])
    simulation.lanes[3].capacity = 40
    groups = await simulation.run(300)
    assert story(groups) == ["healthy", "slow_consumer"]
    assert "Consumer worker-2 is too slow on partition 3" in groups[-1].summary


async def test_one_member_with_most_partitions_is_still_one_slow_member(simulate):
    simulation = await simulate(
        [*(SimulatedPartition(owner="slow") for _ in range(4)), SimulatedPartition(owner="fine")]
    )
    for lane in simulation.lanes[:4]:
        lane.capacity = 40
    assert story(await simulation.run(300)) == ["healthy", "slow_consumer"]


@pytest.mark.parametrize(("members", "step"), [(2, "Add consumers (2 now, up to 6"), (6, "add partitions")])
async def test_too_little_capacity_everywhere(simulate, members, step):
    simulation = await simulate(lanes(members=members))
    for lane in simulation.lanes:
        lane.capacity = 60
    groups = await simulation.run(600)
    assert story(groups) == ["healthy", "under_scaled"]
    assert step in groups[-1].summary


async def test_one_dip_does_not_end_a_rising_trend(simulate):
    simulation = await simulate(lanes())
    simulation.lanes[0].capacity = 60
    await simulation.run(300)
    simulation.lanes[0].position += 1500
    assert story(await simulation.run(300)) == ["slow_consumer"]


async def test_lag_that_retention_holds_level_is_still_falling_behind(simulate):
    simulation = await simulate(lanes(keeps=4000))
    simulation.lanes[2].capacity, simulation.lanes[2].commit_every = 40, 5
    groups = await simulation.run(900)
    assert story(groups) == ["healthy", "slow_consumer"]
    assert groups[-1].partitions[2].lag <= 4000
    assert groups[-1].partitions[2].retention_seconds < 10


async def test_a_burst_drains_without_being_taken_for_growth(simulate):
    simulation = await simulate(lanes())
    for lane in simulation.lanes:
        lane.write(30_000, simulation.now)
    groups = await simulation.run(100)
    assert groups[-1].partitions[0].catch_up_seconds == pytest.approx(200, rel=0.3)
    groups += await simulation.run(400)
    assert [verdict for verdict in story(groups) if verdict != "behind"] == ["healthy", "draining", "healthy"]


async def test_a_steady_backlog_is_behind(simulate):
    simulation = await simulate(lanes(), noise=0.05)
    for lane in simulation.lanes:
        lane.write(30_000, simulation.now)
        lane.capacity = lane.rate
    assert story(await simulation.run(900)) == ["healthy", "behind"]


async def test_a_stuck_partition_stalls_after_a_minute(simulate):
    simulation = await simulate(lanes())
    simulation.lanes[3].capacity = 0
    assert "stalled" not in story(await simulation.run(55))
    last = (await simulation.run(20))[-1]
    assert last.verdict == "stalled"
    assert (
        f"worker-3: it may be stuck on the record at offset {simulation.lanes[3].committed}" in last.summary
    )


async def test_a_group_that_hangs_whole_is_not_told_to_add_consumers(simulate):
    simulation = await simulate(lanes())
    for lane in simulation.lanes:
        lane.capacity = 0
    assert story(await simulation.run(120)) == ["healthy", "behind", "stalled"]


async def test_no_members_is_stopped_only_once_commits_stand_still(simulate):
    simulation = await simulate(lanes(commit_every=5))
    simulation.membership = Membership(0, {})
    assert story(await simulation.run(120)) == ["healthy"]
    for lane in simulation.lanes:
        lane.capacity = 0
    assert story(await simulation.run(300)) == ["healthy", "stopped"]


async def test_a_record_after_a_quiet_hour_is_no_stall(simulate):
    simulation = await simulate(lanes(1, rate=0, commit_every=30))
    await simulation.run(3600)
    simulation.lanes[0].write(5, simulation.now)
    assert story(await simulation.run(120)) == ["healthy"]


async def test_a_group_that_left_stays_so_through_a_restart(simulate):
    simulation = await simulate(lanes())
    simulation.membership = Membership(2, {Partition("other", 0): "worker-0"})
    for lane in simulation.lanes:
        lane.capacity = 0
    groups = await simulation.run(300)
    simulation.membership = Membership(0, {})
    groups += await simulation.run(300)
    assert story(groups) == ["healthy", "unknown"]
    assert groups[-1].left


@pytest.mark.parametrize(
    ("hot", "salted", "compacted", "stream", "step"),
    [
        (MIDTOWN._replace(salted_share=0.4), True, False, {}, "only 40% of it is salted"),
        (MIDTOWN._replace(salted_share=1), True, False, {}, "salted already"),
        (MIDTOWN._replace(plan_helps=False), False, False, {}, "salting cannot fix this"),
        (MIDTOWN, False, True, {}, "a compacted topic cannot be salted"),
        (MIDTOWN._replace(share=0.99), False, False, {"require": "cell"}, "order is required"),
        (None, False, False, {"sample": False}, "`sample = true`"),
        (None, False, False, {}, "3.0 times the mean"),
    ],
)
async def test_no_plan_is_advised_that_is_applied_or_cannot_help(
    monkeypatch, hot, salted, compacted, stream, step
):
    simulation = Simulation(monkeypatch, [SimulatedPartition(500, 200), *lanes(5)], noise=0, stream=stream)
    simulation.limit = TopicLimits(compacted=compacted)
    simulation.facts.samples = {0: dict.fromkeys(range(6), PartitionSample(cell=hot))}
    simulation.facts.salted["t"] = frozenset([MIDTOWN.cell] if salted else [])
    last = (await simulation.run(90))[-1]
    assert last.verdict == "skewed"
    assert step in last.summary
    assert "apply the plan" not in last.summary
