"""Consumers as teams really run them, on real Kafka, judged with the default thresholds.

Each case is a script and its tests. A healthy habit has a sick twin, which must still be caught.
All scripts run together, once, in the steps of `tests.support.lockstep`.
"""

import os
import random
import re
import signal
import tempfile
from pathlib import Path

import pytest
from confluent_kafka import OFFSET_INVALID, ConsumerGroupTopicPartitions, TopicPartition
from confluent_kafka.admin import OffsetSpec

from geowatch.brokers.kafka.protocol.fetch import FetchCall
from tests.support import jvm, lockstep, stage
from tests.support.commits import commit
from tests.support.lockstep import STEP, assert_caught, assert_healthy
from tests.support.waiting import PATIENCE, until

SECONDS = 1000
DAY = 86_400
SOON = 60 + 4 * STEP
"""`stall_after`, and the polls that see a fault and confirm it."""
SCRIPTS = []


def script(function):
    SCRIPTS.append(function)
    return function


@pytest.fixture(scope="module")
def run(kafka):
    admin, groups = kafka.admin(), [f"any-{number}" for number in range(20)]

    def coordinators_are_loaded():
        return not any(answer.exception() for answer in admin.describe_consumer_groups(groups).values())

    until(coordinators_are_loaded)
    return lockstep.run(kafka, SCRIPTS, SECONDS)


def offsets_of(admin, group):
    [listing] = admin.list_consumer_group_offsets([ConsumerGroupTopicPartitions(group)]).values()
    commits = listing.result().topic_partitions
    return {(each.topic, each.partition): each.offset for each in commits if each.offset != OFFSET_INVALID}


@script
def rare_commits(case):
    case.settings["per_group"] = [{"group": case.group("configured"), "commit_interval": 30}]
    topic = case.topic(2)
    habits = {
        "sink": (120, SECONDS),
        "checkpoints": (300, SECONDS),
        "hangs": (120, 480),
        "configured": (30, 0),
    }
    readers = {role: case.reader(role, topic) for role in habits}
    for now in case.steps():
        topic.write(5)
        for role, (every, last) in habits.items():
            if now % every == 0 and now <= last:
                readers[role].work()
        yield


@pytest.mark.parametrize(("role", "every"), [("sink", 120), ("checkpoints", 300)])
def test_rare_commits_are_learned_and_raise_no_alarm(run, role, every):
    sightings = run.of(rare_commits, role)
    assert_healthy(sightings)
    assert sightings[-1].group.evidence.commit_interval == pytest.approx(every, abs=STEP)


def test_a_group_with_rare_commits_that_hangs_is_caught(run):
    assert_caught(run.of(rare_commits, "hangs"), "stalled", "no_commits", fault_at=480, within=300 + 4 * STEP)


def test_a_configured_commit_interval_needs_no_learning(run):
    assert_caught(
        run.of(rare_commits, "configured"), "stalled", "no_commits", fault_at=0, within=75 + 4 * STEP
    )


@script
def starts_at_latest(case):
    topics = case.topic(2), case.topic(2, ".twin")
    readers = []
    for topic, role in zip(topics, ("quiet", "ignores"), strict=True):
        topic.write(50, age=DAY)
        readers.append(case.reader(role, topic, **{"auto.offset.reset": "latest"}))
        readers[-1].skip_to_end()
    for now in case.steps():
        topics[0].write(5, [0])
        topics[1].write(5, [0, 1] if now >= 200 else [0])
        for reader in readers:
            reader.work(partitions=[0])
        yield


def test_old_records_on_a_quiet_partition_are_lag_but_no_alarm(run):
    sightings = run.of(starts_at_latest, "quiet")
    assert_healthy(sightings)
    assert [partition.lag for partition in sightings[-1].group.partitions] == [0, 50]


def test_new_records_that_nobody_commits_there_are_caught(run):
    sightings = run.of(starts_at_latest, "ignores", ".twin")
    group = assert_caught(sightings, "stalled", "stuck_partition", fault_at=200, within=SOON)
    assert group.evidence.partitions == [1]


@script
def assigns_some(case):
    case.settings["per_group"] = [{"group_pattern": case.group("(named|hangs)"), "partitions": [0]}]
    topic = case.topic(3)
    readers = {role: case.reader(role, topic, assign=[0]) for role in ("named", "unnamed", "hangs")}
    for now in case.steps():
        topic.write(5)
        for role, reader in readers.items():
            if role != "hangs" or now < 200:
                reader.work()
        yield


def test_a_group_that_assigns_only_its_named_partitions_is_healthy(run):
    assert_healthy(run.of(assigns_some, "named"))


def test_without_that_setting_the_summary_points_to_it(run):
    group = assert_caught(
        run.of(assigns_some, "unnamed"), "stalled", "unread_partitions", fault_at=0, within=SOON
    )
    assert "`partitions` in `[[streams.per_group]]`" in group.summary


def test_a_hang_on_a_named_partition_is_caught(run):
    group = assert_caught(
        run.of(assigns_some, "hangs"), "stalled", "stuck_partition", fault_at=200, within=SOON
    )
    assert group.evidence.partitions == [0]


@script
def long_transactions(case):
    topic = case.topic(2)
    topic.use_transactions()
    reader, twin = case.reader("reads", topic), case.reader("hangs", topic)
    for now in case.steps():
        topic.write(5)
        if now % 120 == 0:
            topic.commit_transaction()
        reader.work()
        if now <= 480:
            twin.work()
        yield


def test_waiting_for_long_transactions_raises_no_alarm(run):
    assert_healthy(run.of(long_transactions, "reads"))


def test_a_consumer_that_hangs_behind_long_transactions_is_blamed_itself(run):
    sightings = run.of(long_transactions, "hangs")
    assert_caught(sightings, "stalled", "no_commits", fault_at=600, within=300 + 4 * STEP)


@script
def hung_transaction(case):
    topic = case.topic(1)
    topic.use_transactions()
    reader = case.reader("reads", topic)
    for now in case.steps():
        topic.write(5)
        if now < 40:
            topic.commit_transaction()
        reader.work()
        yield


def test_a_hung_transaction_is_named_and_the_consumer_is_not_blamed(run):
    sightings = run.of(hung_transaction, "reads")
    group = assert_caught(sightings, "stalled", "open_transaction", fault_at=40, within=900 + 4 * STEP)
    assert f"({run.name(hung_transaction)})" in group.summary
    assert "kafka-transactions find-hanging" in group.summary
    assert group.evidence.offset == 4 * (5 + 1)
    assert {seen.group.cause for seen in sightings if seen.seconds >= 40 + SOON} == {"open_transaction"}


@script
def console_consumers(case):
    named = f"console-consumer-{random.SystemRandom().randrange(10**5, 10**9)}"
    case.settings |= {"groups": [named], "group_pattern": "console-consumer-.*"}
    topic, admin = case.topic(1), case.backend.admin()
    topic.write(5)
    case.backend.tool(
        "org.apache.kafka.tools.consumer.ConsoleConsumer",
        *("--bootstrap-server", case.backend.bootstrap, "--topic", topic.name, "--from-beginning"),
        *("--max-messages", 5, "--command-property", "enable.auto.commit=true"),
    )
    listed = [group.group_id for group in admin.list_consumer_groups().result().valid]
    tools = [group for group in listed if re.fullmatch(r"console-consumer-\d+", group)]
    assert any((topic.name, 0) in offsets_of(admin, group) for group in tools)
    member = stage.consumer(case.backend, named)
    stage.join([member], topic.name, 1)
    stage.commit(member, topic.name, {0: 5})
    member.close()
    for _ in case.steps():
        topic.write(5)
        yield


def test_an_abandoned_console_consumer_raises_an_alarm_only_if_it_is_named(run):
    [sightings] = [seen for (topic, _), seen in run.sightings.items() if topic == run.name(console_consumers)]
    assert len(sightings[-1].group.group) > len("console-consumer-99999")
    assert_caught(sightings, "stopped", "no_members", fault_at=0, within=SOON)


PROTOCOLS = ("classic", "streams")


@script
def kafka_streams(case):
    """The application runs freely, so its commits and deletions race with the polls."""
    topic, admin = case.topic(1), case.backend.admin()
    directory = Path(case.cleanup.enter_context(tempfile.TemporaryDirectory()))
    path, log = jvm.compiled(Path(__file__).with_name("Repartition.java")), directory / "streams.log"
    arguments = case.backend.bootstrap, topic.name, directory, *PROTOCOLS
    process = jvm.spawn(jvm.java("Repartition", *arguments, path=path), log)
    case.cleanup.callback(process.wait)
    case.cleanup.callback(os.killpg, process.pid, signal.SIGKILL)

    def finished(group):
        if list(offsets_of(admin, group).values()) != topic.readable * 2:
            return False
        repartition = TopicPartition(f"{group}-by-key-repartition", 0)
        [start] = admin.list_offsets({repartition: OffsetSpec.earliest()}, request_timeout=PATIENCE).values()
        return start.result().offset > 0

    for now in case.steps():
        topic.write(5)
        if now % 40 == 0 and now <= 400:
            until(lambda: all(finished(case.group(name)) for name in PROTOCOLS), log.read_text, timeout=300)
        if now == 400:
            process.send_signal(signal.SIGSTOP)
        yield


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_kafka_streams_loses_nothing_when_it_deletes_from_its_repartition_topic(run, protocol):
    sightings = run.of(kafka_streams, protocol, f".{protocol}-by-key-repartition")
    running = [seen for seen in sightings if seen.seconds <= 400]
    assert [seen for seen in sightings if seen.group.level == "critical" or seen.group.recently_lost] == []
    assert {(p.lost or 0, p.retention_seconds) for seen in sightings for p in seen.group.partitions} == {
        (0, None)
    }
    assert running[-1].topic.partitions[0].start_offset > 0
    assert (running[-1].group.members, running[-1].group.lag) == (1, 0)
    assert "StreamThread" in running[-1].group.partitions[0].owner


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_frozen_kafka_streams_application_is_caught(run, protocol):
    """It is `stalled`, or `stopped` if the run is so slow that its session expires."""
    sightings = run.of(kafka_streams, protocol)
    assert [seen for seen in sightings if seen.seconds <= 400 and seen.group.level == "critical"] == []
    assert {seen.group.verdict for seen in sightings if seen.seconds >= 600} <= {"stalled", "stopped"}


@script
def share_groups(case):
    topic = case.topic(1)
    case.settings |= {"groups": [case.group("named")], "group_pattern": case.group("(found|stops)")}
    members = {
        role: stage.share_consumer(case.backend, case.group(role), topic.name)
        for role in ("named", "found", "stops")
    }
    case.cleanup.callback(lambda: [member.close() for member in members.values()])
    received = dict.fromkeys(members, 0)

    def caught_up():
        for role, member in members.items():
            if received[role] < topic.readable[0]:
                offsets = [message.offset() for message in member.poll(0.05) if not message.error()]
                if offsets and not any(member.commit_sync(PATIENCE).values()):
                    received[role] = max(offsets) + 1
        return all(received[role] == topic.readable[0] for role in members)

    for now in case.steps():
        if now % 30 == 0:
            topic.write(5)
            until(caught_up, every=0, timeout=300)
        if now == 300:
            members.pop("stops").close()
        yield


@pytest.mark.parametrize("role", ["named", "found"])
def test_a_share_group_that_keeps_up_is_healthy(run, role):
    sightings = run.of(share_groups, role)
    assert_healthy(sightings)
    group = sightings[-1].group
    assert (group.share_group, group.lag, group.members) == (True, 0, 1)


def test_a_share_group_that_stops_has_its_real_lag(run):
    group = assert_caught(run.of(share_groups, "stops"), "stopped", "no_members", fault_at=330, within=SOON)
    assert group.lag == 5 * ((SECONDS - 300) // 30)


@script
def moved_commits(case):
    topic = case.topic(1)
    topic.write(20)
    clients = {
        role: stage.consumer(case.backend, case.group(role)) for role in ("past-end", "loops", "reset")
    }
    for role, client in clients.items():
        case.cleanup.callback(client.close)
        commit(case.backend, case.group(role), topic.name, {0: 10})
    for now in case.steps():
        topic.write(5)
        end = topic.readable[0]
        offsets = {
            "past-end": end if now < 200 else 100_000,
            "loops": 15 if now % 40 < 20 else 10,
            "reset": end if now < 200 else min(end, 3 * (now - 200)),
        }
        for role, offset in offsets.items():
            stage.commit(clients[role], topic.name, {0: offset})
        yield


def test_a_commit_past_the_end_is_critical_when_records_arrive(run):
    group = assert_caught(
        run.of(moved_commits, "past-end"), "stalled", "commit_past_end", fault_at=200, within=4 * STEP
    )
    assert "past the end" in group.summary


def test_a_crash_loop_is_stalled_as_rewinding(run):
    assert_caught(run.of(moved_commits, "loops"), "stalled", "rewinding", fault_at=0, within=SOON)


def test_one_deliberate_reset_is_no_crash_loop(run):
    sightings = run.of(moved_commits, "reset")
    assert [seen for seen in sightings if seen.group.level == "critical"] == []
    assert (sightings[-1].group.verdict, sightings[-1].group.partitions[0].rewinds) == ("healthy", 1)


@script
def tiered_storage(case):
    """For 100 s, each fetch of this topic is empty and has no error, as after a slow remote read."""
    topic, decode = case.topic(1), FetchCall.decode
    topic.write(1, age=3.5 * 3600)
    commit(case.backend, case.group("late"), topic.name, {0: 0})

    def slow_remote_read(*arguments):
        reply = decode(*arguments)
        if case.clock.seconds < 100 and (fetched := reply.partitions.get((topic.name, 0))):
            reply.partitions[topic.name, 0] = fetched._replace(data=b"")
        return reply

    case.cleanup.enter_context(pytest.MonkeyPatch.context()).setattr(FetchCall, "decode", slow_remote_read)
    while True:
        yield


def test_an_age_in_slow_remote_storage_is_unknown_and_asked_for_again(run):
    sightings = run.of(tiered_storage, "late")
    assert [seen for seen in sightings if seen.group.verdict == "healthy"] == []
    unknown = [seen.group.partitions[0] for seen in sightings if seen.seconds < 100]
    assert all(partition.lag_seconds is None or partition.lag_seconds_at_least for partition in unknown)
    assert sightings[-1].group.lag_seconds == pytest.approx(3.5 * 3600 + SECONDS, abs=STEP)


@script
def two_services(case):
    orders, payments = case.topic(1, ".orders"), case.topic(1, ".payments")
    migrating = case.reader("migrates", orders, payments)
    services = [case.reader("shared", orders), case.reader("shared", payments, assign=[])]
    services[1].client.subscribe([payments.name])
    admin = case.backend.admin()

    def settled():
        for service in services:
            service.wait_until(lambda: True)
        [description] = admin.describe_consumer_groups([case.group("shared")]).values()
        owned = [len(member.assignment.topic_partitions) for member in description.result().members]
        return owned == [1] * len(services) and all(service.assignment() for service in services)

    until(settled)
    for now in case.steps():
        if now == 200:
            services.pop().close()
            until(settled)
            migrating.subscribe(orders)
        for topic in (orders, payments):
            topic.write(5)
        for reader in (migrating, *services):
            reader.work()
        yield


def test_a_dead_service_in_a_shared_group_is_caught(run):
    assert_healthy(run.of(two_services, "shared", ".orders"))
    sightings = run.of(two_services, "shared", ".payments")
    assert_caught(sightings, "stopped", "topic_abandoned", fault_at=200, within=SOON)


def test_a_group_that_has_left_a_topic_on_purpose_raises_no_alarm(run):
    sightings = run.of(two_services, "migrates", ".payments")
    assert [seen for seen in sightings if seen.group.level == "critical"] == []
    assert sightings[-1].group.left


@script
def no_first_commit(case):
    topic = case.topic(2)
    case.reader("hangs", topic)
    for _ in case.steps():
        topic.write(5)
        yield


def test_a_member_that_hung_before_its_first_commit_is_listed_with_its_lag(run):
    sightings = run.of(no_first_commit, "hangs")
    assert [(seen.group.members, seen.group.lag) for seen in sightings[:3]] == [(1, 10), (1, 20), (1, 30)]
    assert_caught(sightings, "stalled", "never_committed", fault_at=0, within=750 + 4 * STEP)


@script
def deleted_records(case):
    topic = case.topic(1)
    keeps_up, client = case.reader("keeps-up", topic), stage.consumer(case.backend, case.group("loses"))
    case.cleanup.callback(client.close)
    commit(case.backend, case.group("loses"), topic.name, {0: 0})
    for now in case.steps():
        topic.write(5)
        keeps_up.work()
        if now == 130:
            topic.delete_before(topic.readable[0])
        if not 100 < now < 150:
            stage.commit(client, topic.name, {0: topic.readable[0]})
        yield


def test_records_deleted_unread_are_a_warning_also_after_the_group_has_caught_up(run):
    group = run.of(deleted_records, "loses")[-1].group
    assert (group.lag, group.level, group.cause, group.recently_lost) == (0, "warning", "records_lost", 15)
    assert "15 records" in group.summary


def test_records_deleted_after_they_were_read_are_not_lost(run):
    assert_healthy(run.of(deleted_records, "keeps-up"))


@script
def old_timestamps(case):
    old, fresh = (case.topic(1, suffix, retention_ms=7 * DAY * 1000) for suffix in (".old", ".fresh"))
    reader = case.reader("stops", old, fresh)
    for now in case.steps():
        old.write(5, age=7 * DAY - 3000)
        fresh.write(5)
        if now < 200:
            reader.work()
        yield


@pytest.mark.parametrize(("suffix", "lifetime"), [(".old", 3000), (".fresh", 7 * DAY)])
def test_the_time_until_deletion_follows_the_timestamps(run, suffix, lifetime):
    [partition] = run.of(old_timestamps, "stops", suffix)[-1].group.partitions
    assert partition.retention_seconds == pytest.approx(lifetime - (SECONDS - 200), abs=2 * STEP)


@script
def bursts(case):
    burst, overload = case.topic(1), case.topic(1, ".twin")
    readers = case.reader("recovers", burst), case.reader("overloaded", overload)
    for now in case.steps():
        burst.write(800 if now == 300 else 100)
        overload.write(100 if now < 300 else 250)
        for reader in readers:
            reader.work(capacity=200)
        yield


def test_a_burst_that_has_passed_leads_to_no_advice_to_add_partitions(run):
    sightings = run.of(bursts, "recovers")
    assert [
        seen for seen in sightings if seen.group.level == "critical" or "partitions" in seen.group.summary
    ] == []
    [after] = [seen.topic for seen in sightings if seen.seconds == 320]
    assert after.sustained_rate == pytest.approx(100 / STEP, rel=0.1)
    assert after.rate > 1.5 * after.sustained_rate


def test_a_lasting_overload_does(run):
    sightings = run.of(bursts, "overloaded", ".twin")
    group = assert_caught(sightings, "under_scaled", "partition_limit", fault_at=300, within=300)
    assert "add partitions" in group.summary
