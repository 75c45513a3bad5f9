"""Each habit that must raise no alarm, beside the fault that looks like it. The settings are the defaults."""

import numpy as np
import pytest
from pydantic import ValidationError

from exporter.monitor.facts import HotCell, HotKey, PartitionSample, ValidatorFacts
from geowatch.brokers import Membership, Partition, TopicLimits
from geowatch.brokers.arrays import CommitArrays
from geowatch.config.monitor import StreamSettings
from tests.support.simulation import SimulatedPartition, Simulation, lanes, story

pytestmark = pytest.mark.slow

VALIDATOR = {"input_topic": "t", "output_topic": "out", "dlq_topic": "dlq", "group": "g"}


def finding(group):
    return group.verdict, group.cause, group.level


def hang(simulation):
    for lane in simulation.lanes:
        lane.capacity = 0


async def test_a_slow_commit_interval_is_learned_and_a_hang_is_still_caught(monkeypatch):
    simulation = Simulation(monkeypatch, lanes(2, commit_every=120))
    groups = await simulation.run(600)
    assert story(groups) == ["healthy"]
    assert (groups[-1].evidence.commit_interval, groups[-1].evidence.stall_limit) == (120, 290)
    hang(simulation)
    assert finding((await simulation.run(310))[-1]) == ("stalled", "no_commits", "critical")


async def test_one_stall_does_not_delay_the_next_alarm(monkeypatch):
    simulation = Simulation(monkeypatch, lanes(1))
    await simulation.run(30)
    for _ in range(2):
        simulation.lanes[0].capacity = 0
        assert (await simulation.run(75))[-1].cause == "stuck_partition"
        simulation.lanes[0].capacity = 100_000
        assert (await simulation.run(20))[-1].verdict == "healthy"


@pytest.mark.parametrize(("stuck_for", "verdict"), [(200, "unknown"), (3600, "stalled")])
async def test_a_start_of_the_exporter_does_not_hide_an_old_stall(monkeypatch, stuck_for, verdict):
    simulation = Simulation(monkeypatch, lanes(1, capacity=0))
    simulation.elapse(stuck_for)
    assert (await simulation.run(80))[-1].verdict == verdict


async def test_a_new_group_with_an_old_backlog_has_time_for_its_second_commit(monkeypatch):
    lane = SimulatedPartition(capacity=0, committed=None)
    simulation = Simulation(monkeypatch, [lane])
    simulation.elapse(3600)
    for _ in range(30):
        simulation.elapse(5)
        await simulation.monitor.poll()
    assert not simulation.topic.groups
    lane.committed = 1000
    assert "stalled" not in story(await simulation.run(600))
    assert (await simulation.run(80))[-1].verdict == "stalled"


@pytest.mark.parametrize(
    ("stream", "limit"),
    [
        ({}, 100),
        ({"stall_after": 200}, 200),
        ({"stall_after": 200, "per_group": [{"group_pattern": "g.*", "stall_after": 30}]}, 30),
        ({"stall_after": 200, "per_group": [{"group": "other", "stall_after": 30}]}, 200),
        ({"per_group": [{"group": "g", "commit_interval": 905}]}, 1900),
    ],
)
async def test_the_most_specific_threshold_applies(monkeypatch, stream, limit):
    simulation = Simulation(monkeypatch, lanes(1), stream=stream, stall_after=100)
    assert (await simulation.run(30))[-1].evidence.stall_limit == limit


@pytest.mark.parametrize(
    "entry", [{}, {"group": "a", "group_pattern": "a"}, {"group": "a", "partitions": []}]
)
def test_a_group_entry_must_be_clear(entry):
    with pytest.raises(ValidationError):
        StreamSettings(topic="t", per_group=[entry])


def test_the_groups_of_kafkas_tools_are_watched_only_by_name():
    tool = "console-consumer-4711"
    assert not StreamSettings(topic="t").admits(tool)
    assert StreamSettings(topic="t").admits("console-consumer-service")
    assert StreamSettings(topic="t", groups=[tool]).admits(tool)
    assert StreamSettings(topic="t", per_group=[{"group": tool}]).admits(tool)


async def test_old_records_without_a_commit_raise_no_alarm_but_new_ones_do(monkeypatch):
    quiet = SimulatedPartition(rate=0, capacity=0, committed=None, owner="worker-0")
    quiet.write(500, -86_400)
    simulation = Simulation(monkeypatch, [*lanes(1), quiet])
    groups = await simulation.run(120)
    figures = groups[-1].partitions[1]
    assert story(groups) == ["healthy"]
    assert (figures.lag, figures.lag_seconds, figures.ignored) == (500, 0, "no_commit")
    quiet.rate = 1
    assert (await simulation.run(80))[-1].cause == "stuck_partition"


@pytest.mark.parametrize(("partitions", "cause"), [(None, "unread_partitions"), ([0, 9], None)])
async def test_a_group_that_assigns_some_partitions(monkeypatch, partitions, cause):
    both = [SimulatedPartition(), SimulatedPartition(capacity=0, committed=None)]
    simulation = Simulation(
        monkeypatch, both, stream={"per_group": [{"group": "g", "partitions": partitions}]}
    )
    last = (await simulation.run(120))[-1]
    assert last.cause == cause
    assert ("`partitions`" in last.summary) == (partitions is None)
    assert any("partition 9" in note for note in simulation.topic.notes) == bool(partitions)


async def test_long_transactions_are_normal_but_one_that_never_ends_is_named(monkeypatch):
    simulation = Simulation(monkeypatch, lanes(1, open_from=0), transaction_timeout=400)
    [lane], groups = simulation.lanes, []
    for _ in range(4):
        groups += await simulation.run(120)
        lane.open_from = lane.end
    assert story(groups) == ["healthy"]
    groups = await simulation.run(420)
    assert story(groups) == ["healthy", "behind", "stalled"]
    assert (groups[-1].cause, groups[-1].evidence.offset) == ("open_transaction", lane.open_from)
    assert "find-hanging" in groups[-1].summary
    assert simulation.topic.partitions[0].stable_offset == lane.open_from


async def test_a_group_that_deletes_what_it_has_finished_loses_nothing(monkeypatch):
    """It commits and deletes between the poll's two reads."""
    simulation = Simulation(monkeypatch, lanes(1, commit_every=0.5))
    [lane], watermarks = simulation.lanes, simulation.watermarks

    async def after_a_deletion(topics):
        simulation.elapse(0.5)
        lane.start = lane.committed
        lane.write(10, simulation.now)
        return await watermarks(topics)

    simulation.watermarks = after_a_deletion
    groups = await simulation.run(120)
    assert {(group.partitions[0].lost, group.partitions[0].retention_seconds) for group in groups} == {
        (0, None)
    }
    assert finding(groups[-1]) == ("healthy", None, "ok")


async def test_a_loss_is_a_warning_for_an_hour_after_the_group_has_caught_up(monkeypatch, caplog):
    simulation = Simulation(monkeypatch, lanes(1), interval=20)
    [lane] = simulation.lanes
    await simulation.run(100)
    hang(simulation)
    await simulation.run(20)
    lane.start = lane.committed + 300
    await simulation.run(20)
    lane.capacity = 100_000
    last = (await simulation.run(3500))[-1]
    assert (*finding(last), last.recently_lost) == ("healthy", "records_lost", "warning", 300)
    assert [record.records for record in caplog.records if "deleted" in record.message] == [300]
    last = (await simulation.run(200))[-1]
    assert (last.level, last.recently_lost, last.partitions[0].lost) == ("ok", 0, 300)


async def test_the_expired_marker_of_an_idle_partition_is_no_loss(monkeypatch):
    lane = SimulatedPartition(rate=0, capacity=0, start=11, end=11, committed=10)
    assert finding((await Simulation(monkeypatch, [lane]).run(10))[-1]) == ("healthy", None, "ok")


async def test_retention_counts_from_the_records_own_timestamps(monkeypatch):
    simulation = Simulation(monkeypatch, lanes(1))
    simulation.limit, simulation.stamp_error = TopicLimits(deletes=True, retention_seconds=86_400), -86_000
    await simulation.run(30)
    hang(simulation)
    figures = (await simulation.run(100))[-1].partitions[0]
    assert (figures.lag_seconds, figures.retention_seconds) == pytest.approx((100, 300), abs=6)


async def test_a_head_that_the_broker_does_not_return_has_no_age_and_is_asked_for_again(monkeypatch):
    simulation = Simulation(monkeypatch, lanes(1, capacity=0))
    simulation.elapse(3600)
    head_records = simulation.head_records

    async def slow_remote_read(positions, max_bytes):
        return {}

    simulation.head_records = slow_remote_read
    [first] = await simulation.run(5)
    assert (first.lag_seconds, first.level == "ok") == (None, False)
    simulation.head_records = head_records
    assert (await simulation.run(5))[-1].lag_seconds == pytest.approx(3610, abs=2)


async def test_a_commit_past_the_end_is_critical_once_records_arrive(monkeypatch):
    simulation = Simulation(monkeypatch, lanes(1, rate=0, capacity=0, committed=1_000_000))
    assert finding((await simulation.run(20))[-1]) == ("unknown", "commit_past_end", "warning")
    simulation.lanes[0].rate = 10
    assert finding((await simulation.run(10))[-1]) == ("stalled", "commit_past_end", "critical")


async def test_a_reset_is_no_stall_but_a_commit_that_keeps_going_back_is(monkeypatch):
    simulation = Simulation(monkeypatch, lanes(1))
    [lane] = simulation.lanes
    await simulation.run(300)
    lane.position = 0
    assert "stalled" not in story(await simulation.run(150))
    hang(simulation)
    for step in range(10):
        lane.committed = 10 + 5 * (step % 2)
        last = (await simulation.run(10))[-1]
    assert finding(last) == ("stalled", "rewinding", "critical")


def two_topics(here, elsewhere):
    owners = {Partition("other", 0): "worker-1"} | ({Partition("t", 0): "worker-0"} if here else {})
    members = max(here, elsewhere) if here == elsewhere else here + elsewhere
    return Membership(members, owners, subscribers={"t": here, "other": elsewhere})


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([(1, 2)], ("stopped", "topic_abandoned", "critical")),
        ([(3, 3), (2, 3), (1, 3)], ("unknown", "left_topic", "ok")),
    ],
    ids=["one of two services dies", "a rolling deploy drops the topic"],
)
async def test_a_topic_loses_its_last_member(monkeypatch, steps, expected):
    simulation = Simulation(monkeypatch, lanes(1))
    for here, elsewhere in steps:
        simulation.membership = two_topics(here, elsewhere)
        await simulation.run(30)
    simulation.membership = two_topics(0, 3)
    hang(simulation)
    assert finding((await simulation.run(90))[-1]) == expected


async def test_a_restart_raises_no_alarm(monkeypatch):
    simulation = Simulation(monkeypatch, lanes(1, commit_every=30))
    await simulation.run(150)
    simulation.membership, simulation.lanes[0].capacity = Membership(0, {}), 0
    groups = await simulation.run(45)
    assert finding(groups[-1]) == ("healthy", "restarting", "ok")
    simulation.membership, simulation.lanes[0].capacity = None, 200
    assert "critical" not in {group.level for group in await simulation.run(120)}


async def test_a_short_burst_is_not_blamed_on_the_consumers(monkeypatch):
    simulation = Simulation(monkeypatch, lanes(2))
    groups = await simulation.run(60)
    for rate, seconds in ((1000, 25), (100, 15)):
        for lane in simulation.lanes:
            lane.rate = rate
        groups += await simulation.run(seconds)
    assert simulation.topic.rate > 800
    assert simulation.topic.sustained_rate == pytest.approx(200, rel=0.2)
    groups += await simulation.run(240)
    assert set(story(groups)) <= {"healthy", "behind", "draining"}


MIDTOWN = HotCell("872a100d6ffffff", "Midtown", 0.9)


@pytest.mark.parametrize(
    ("rate", "sample", "cause", "words"),
    [
        (100, PartitionSample(240_000, byte_cell=MIDTOWN), "bytes", "(872a100d6ffffff) is 90% of its bytes"),
        (100, PartitionSample(10_000), "slow_member", "though skew is not the cause"),
        (100, PartitionSample(), "slow_member", "Record sizes are not sampled"),
        (600, PartitionSample(60_000, key=HotKey("driver-7", 0.8)), "hot_key", "Key driver-7 is 80%"),
        (600, PartitionSample(60_000, cell=MIDTOWN._replace(share=0.02)), "hot_partition", "is 2% of"),
    ],
)
async def test_the_sample_tells_the_causes_of_one_late_partition_apart(
    monkeypatch, rate, sample, cause, words
):
    simulation = Simulation(monkeypatch, lanes())
    simulation.facts.samples = {0: dict.fromkeys(range(6), PartitionSample(10_000)) | {2: sample}}
    simulation.lanes[2].rate, simulation.lanes[2].capacity = rate, 30
    last = (await simulation.run(90))[-1]
    assert (last.cause, last.evidence.partitions, last.useful_members) == (cause, [2], 6)
    assert words in last.summary


async def test_idle_partitions_do_not_make_a_slow_member_look_like_skew(monkeypatch):
    simulation = Simulation(monkeypatch, [*lanes(5), *lanes(2, rate=0)])
    simulation.lanes[3].capacity = 30
    assert (await simulation.run(90))[-1].cause == "slow_member"
    assert simulation.topic.skewed


async def test_useful_members_follow_the_measured_capacity(monkeypatch):
    simulation = Simulation(monkeypatch, lanes(12, members=2), noise=0.05)
    assert (await simulation.run(60))[-1].useful_members == 2
    for lane in simulation.lanes:
        lane.capacity = 50
    last = (await simulation.run(90))[-1]
    assert (last.cause, last.capacity) == ("too_few_consumers", pytest.approx(300, rel=0.05))
    assert last.useful_members == 6
    for number, lane in enumerate(simulation.lanes):
        lane.owner, lane.capacity, lane.rate = f"worker-{number}", 100_000, 50
    last = (await simulation.run(60))[-1]
    assert (last.verdict, last.members, last.useful_members) == ("healthy", 12, 3)


async def test_a_hung_share_group_is_stalled_although_its_counted_lag_is_a_little_old(monkeypatch):
    simulation = Simulation(monkeypatch, lanes(1))
    [lane], delays = simulation.lanes, np.random.default_rng(1)

    async def share_commits(wanted):
        lag = max(lane.end - int(delays.integers(50)) - lane.committed, 0)
        return {"g": {"t": CommitArrays(*np.zeros((3, 1), np.int64), lags=np.array([lag]))}}

    simulation.group_commits = share_commits
    groups = await simulation.run(60)
    assert (story(groups), groups[-1].share_group) == (["healthy"], True)
    assert groups[-1].lag < 200
    hang(simulation)
    assert (await simulation.run(80))[-1].verdict == "stalled"


@pytest.mark.parametrize(
    ("facts", "level", "cause", "words"),
    [
        (ValidatorFacts(None, "STR_AOI_001", 1000, 20), "ok", None, "passes 98.0%"),
        (ValidatorFacts(None, "STR_AOI_001", 4, 2), "ok", None, "passes 50.0%"),
        (ValidatorFacts(None, "STR_AOI_001", 1000, 150), "warning", "rejections", "15% of events"),
        (ValidatorFacts(None, "STR_AOI_001", 1000, 500), "critical", "rejections", "by STR_AOI_001"),
        (ValidatorFacts(lost=70), "warning", "records_lost", "70 records"),
    ],
)
async def test_the_pipelines_picture(monkeypatch, facts, level, cause, words):
    simulation = Simulation(monkeypatch, lanes(1), validator=VALIDATOR)
    simulation.facts.validator = facts
    await simulation.run(10)
    pipeline = simulation.monitor.snapshot.state.pipeline
    assert (pipeline.level, pipeline.cause) == (level, cause)
    assert words in pipeline.summary


async def test_the_breaker_is_the_cause_of_the_validators_stall(monkeypatch):
    simulation = Simulation(monkeypatch, lanes(1), validator=VALIDATOR)
    await simulation.run(30)
    simulation.facts.validator = ValidatorFacts("The breaker is open.", "STR_CRS_001")
    hang(simulation)
    last = (await simulation.run(20))[-1]
    assert (*finding(last), last.evidence.rule) == ("stalled", "breaker", "critical", "STR_CRS_001")
    assert "The breaker is open. The rule is STR_CRS_001." in last.summary
    assert simulation.monitor.snapshot.state.pipeline.cause == "breaker"


async def test_a_handover_pages_nobody_and_excuses_only_its_own_partition(monkeypatch):
    simulation = Simulation(monkeypatch, lanes(2), validator=VALIDATOR)
    await simulation.run(30)
    simulation.facts.validator = ValidatorFacts(held_partitions=(1,), awaited_groups=("dispatch",))
    simulation.lanes[1].capacity = 0
    groups = await simulation.run(200)
    assert {group.level for group in groups} == {"ok"}
    assert (groups[-1].cause, groups[-1].partitions[1].ignored) == ("handover", "handover")
    assert "partition 1 until the old records are read by dispatch" in groups[-1].summary
    hang(simulation)
    last = (await simulation.run(80))[-1]
    assert (last.verdict, last.evidence.partitions) == ("stalled", [0])


async def test_a_replay_that_steps_back_once_more_is_no_crash_loop(monkeypatch):
    simulation = Simulation(monkeypatch, lanes(1, capacity=130))
    [lane] = simulation.lanes
    simulation.elapse(20_000)
    await simulation.run(60)
    lane.position = 0
    await simulation.run(600)
    lane.position -= 1500
    assert "stalled" not in story(await simulation.run(600))


async def test_the_capacity_of_a_passing_slowdown_is_forgotten(monkeypatch):
    simulation = Simulation(monkeypatch, lanes(4, capacity=2000), noise=0.05)
    await simulation.run(60)
    for lane in simulation.lanes:
        lane.capacity = 30
    slow = (await simulation.run(90))[-1]
    assert (slow.capacity or slow.partition_capacity) == pytest.approx(30, rel=0.2)
    for lane in simulation.lanes:
        lane.capacity = 2000
    after = (await simulation.run(300))[-1]
    assert (after.verdict, after.capacity, after.partition_capacity) == ("healthy", None, None)


async def test_each_change_of_verdict_is_logged(monkeypatch, caplog):
    caplog.set_level("INFO")
    simulation = Simulation(monkeypatch, lanes(2))
    await simulation.run(60)
    hang(simulation)
    groups = await simulation.run(300)
    logged = [record.verdict for record in caplog.records if record.message == "verdict changed"]
    assert logged == [verdict for verdict in story(groups) if verdict != "healthy"]
    assert logged[-1] == "stalled"
