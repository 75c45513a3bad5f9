"""The cases that lag tools get wrong, on real Kafka. One exporter discovers all their topics."""

import subprocess
import time
import uuid

import pytest
from confluent_kafka import ConsumerGroupTopicPartitions, TopicPartition
from confluent_kafka.admin import NewPartitions

from tests.support.exporter import exporters
from tests.support.machine import needs
from tests.support.stage import commit, consumer, join, producer
from tests.support.waiting import until
from tests.support.watching import await_group, await_polls, await_topic, group_state, topic_state

PREFIX = f"t{uuid.uuid4().hex[:10]}"
POLLS_TO_STALL = 14


@pytest.fixture(scope="module")
def exporter(kafka, tmp_path_factory):
    config = f"""{kafka.config}
[monitor]
interval = 0.15
stall_after = 1.2
behind_after = 0.5
kafka_exporter_metrics = true

[[streams]]
topic_pattern = "{PREFIX}.*"
exclude_topics = [".*-private"]
group_pattern = "{PREFIX}.*"
exclude_groups = [".*-console"]
sample = false
"""
    with exporters(tmp_path_factory.mktemp("lag")) as start:
        yield start(config).ready()


@pytest.fixture
def name():
    """Of a topic, and of its group."""
    return f"{PREFIX}{uuid.uuid4().hex[:6]}"


@pytest.fixture
def member(kafka, name):
    client = consumer(kafka, name)
    yield client
    client.close()


def write(kafka, topic, counts, age=0, key=None):
    client = producer(kafka)
    for number, count in counts.items():
        for _ in range(count):
            client.produce(topic, b"{}", key, partition=number, timestamp=int((time.time() - age) * 1000))
    assert client.flush(90) == 0


def set_offsets(kafka, group, topic, offsets):
    admin = kafka.admin()
    wanted = ConsumerGroupTopicPartitions(group, [TopicPartition(topic, *pair) for pair in offsets.items()])
    admin.alter_consumer_group_offsets([wanted], request_timeout=90)[group].result()


def lagging(kafka, name, counts, offsets, age=0, **configs):
    kafka.create_topic(name, len(counts), **configs)
    write(kafka, name, dict(enumerate(counts)), age)
    set_offsets(kafka, name, name, offsets)


def test_lag_equals_what_kafkas_own_tool_prints(kafka, exporter, name):
    lagging(kafka, name, [500, 70, 0, 33], {0: 123, 1: 70, 2: 0})
    tool = "org.apache.kafka.tools.consumer.group.ConsumerGroupCommand"
    printed = kafka.tool(
        tool, "--bootstrap-server", kafka.bootstrap, "--timeout", "90000", "--describe", "--group", name
    )
    rows = [line.split() for line in printed.splitlines() if line.startswith(name)]
    theirs = {int(row[2]): (int(row[3]), int(row[5])) for row in rows}
    assert len(theirs) == 3
    group = await_group(exporter, name, name, lambda group: group["lag"] is not None)
    ours = {
        partition["partition"]: (partition["committed"], partition["lag"])
        for partition in group["partitions"]
    }
    assert ours == theirs | {3: (None, 33)}
    assert group["lag"] == 410


def test_a_commit_below_the_log_start_counts_lost_records_apart(kafka, exporter, name):
    lagging(kafka, name, [100], {0: 10})
    admin = kafka.admin()
    for deletion in admin.delete_records([TopicPartition(name, 0, 40)], request_timeout=90).values():
        deletion.result()
    group = await_group(
        exporter, name, name, lambda group: "deleted 30 records" in group["summary"] and group["lag"]
    )
    figures = group["partitions"][0]
    assert (figures["lag"], figures["lost"], figures["retention_seconds"]) == (60, 30, 0)


def test_a_commit_past_the_end_is_no_negative_lag_and_a_rewind_is_counted(kafka, exporter, name):
    lagging(kafka, name, [10], {0: 500})
    await_group(exporter, name, name, lambda group: group["lag"] == 0)
    set_offsets(kafka, name, name, {0: 4})
    assert await_group(exporter, name, name, lambda group: group["lag"] == 6)["partitions"][0]["rewinds"] == 1


def test_a_transaction_marker_is_no_stall_and_has_no_age(kafka, exporter, name):
    kafka.create_topic(name, 1)
    client = producer(kafka, **{"transactional.id": name})
    client.init_transactions(90)
    client.begin_transaction()
    client.produce(name, b"{}", partition=0)
    client.commit_transaction(90)
    set_offsets(kafka, name, name, {0: 1})
    await_group(exporter, name, name, lambda group: group["lag"] == 1)
    await_polls(exporter, POLLS_TO_STALL)
    await_group(
        exporter, name, name, lambda g: (g["verdict"], g["lag"], g["lag_seconds"]) == ("healthy", 1, 0)
    )


def test_an_old_backlog_has_its_records_age_and_its_time_to_retention(kafka, exporter, name):
    # The pattern does not match the topic until it is written, as at a cold start.
    kafka.create_topic(f"{name}-private", 1, retention_ms=86_400_000)
    write(kafka, f"{name}-private", {0: 50}, age=2700)
    set_offsets(kafka, name, f"{name}-private", {0: 5})
    await_polls(exporter, 2)
    assert topic_state(exporter, f"{name}-private") is None
    config = exporter.config_file.read_text()
    exporter.write_config(f'{config}\n[[streams]]\ntopic = "{name}-private"\n')
    exporter.reload()

    def known(group):
        return (group["lag_seconds"] or 0) >= 2700 and group["partitions"][0]["retention_seconds"]

    figures = await_group(exporter, f"{name}-private", name, known)["partitions"][0]
    assert figures["lag_seconds"] < 3000
    assert not figures["lag_seconds_at_least"]
    assert figures["retention_seconds"] + figures["lag_seconds"] == pytest.approx(86_400)
    exporter.write_config(config)
    exporter.reload()
    until(lambda: topic_state(exporter, f"{name}-private") is None)


def test_timestamps_in_the_future_give_no_negative_age(kafka, exporter, name):
    lagging(kafka, name, [20], {0: 0}, age=-1800)
    assert 0 < await_group(exporter, name, name, lambda group: group["lag_seconds"])["lag_seconds"] < 300


def test_a_compacted_topic_says_that_offsets_are_not_records_and_gaps_hang_nothing(kafka, exporter, name):
    kafka.create_topic(name, 1, cleanup_policy="compact", segment_ms=100, min_cleanable_dirty_ratio=0)
    write(kafka, name, {0: 50}, key=b"same")
    reader = consumer(kafka, f"{name}-console", **{"auto.offset.reset": "earliest"})

    def compacted():
        write(kafka, name, {0: 1}, key=b"same")
        reader.assign([TopicPartition(name, 0, 0)])
        first = reader.poll(2)
        return first is not None and first.offset() >= 49

    until(compacted)
    reader.close()
    set_offsets(kafka, name, name, {0: 3})
    topic = await_topic(
        exporter, name, lambda t: t["compacted"] and t["groups"] and t["groups"][0]["lag_seconds"]
    )
    assert any("lag counts offsets" in note for note in topic["notes"])
    assert topic["groups"][0]["partitions"][0]["retention_seconds"] is None


def test_a_topic_that_is_resized_deleted_or_recreated_gets_a_new_history(kafka, exporter, name):
    def times(topic):
        return (exporter.get(f"/topics/{topic}/history") or {"times": []})["times"]

    kafka.create_topic(f"{name}-other", 1)
    lagging(kafka, name, [300], {0: 100})
    await_group(exporter, name, name)
    until(lambda: times(f"{name}-other"))
    before = until(lambda: times(name))
    admin = kafka.admin()
    admin.create_partitions([NewPartitions(name, 3)], request_timeout=90)[name].result()
    topic = await_topic(
        exporter, name, lambda topic: len(topic["partitions"]) == 3 and topic["rate"] is not None
    )
    assert topic["rate"] == 0
    assert times(name)[0] > before[-1]
    kafka.delete_topic(name)
    until(lambda: name.encode() + b'"' not in exporter.request("GET", "/metrics")[1])
    kafka.create_topic(name, 3)
    assert await_topic(exporter, name, lambda topic: topic["rate"] is not None)["rate"] == 0
    assert times(f"{name}-other")[0] < times(name)[0]


def test_an_empty_group_keeps_its_series_and_a_deleted_one_loses_them(kafka, exporter, name):
    kafka.create_topic(name, 1)
    write(kafka, name, {0: 10})
    member = consumer(kafka, name)
    join([member], name, 1)
    commit(member, name, {0: 4})
    member.close()
    await_group(exporter, name, name, lambda group: group["verdict"] == "stopped")
    until(lambda: exporter.metric("spatial_consumer_lag", group=name) == 6)
    admin = kafka.admin()
    admin.delete_consumer_groups([name], request_timeout=90)[name].result()
    until(lambda: f'group="{name}"'.encode() not in exporter.request("GET", "/metrics")[1])


def test_a_group_that_left_a_topic_pages_nobody(kafka, exporter, name, member):
    lagging(kafka, name, [10], {0: 4})
    kafka.create_topic(f"{name}-next", 1)
    join([member], f"{name}-next", 1)
    await_group(exporter, name, name, lambda group: group["left"])
    await_polls(exporter, POLLS_TO_STALL)
    await_group(
        exporter, name, name, lambda group: group["verdict"] == "unknown" and "left" in group["summary"]
    )
    until(lambda: exporter.metric("spatial_consumer_left", topic=name) == 1)


@pytest.mark.parametrize("kind", ["new protocol", "assign"])
def test_a_group_is_not_stopped_while_its_commits_move(kafka, exporter, name, kind):
    kafka.create_topic(name, 1)
    write(kafka, name, {0: 5000})
    member = consumer(kafka, name, **({"group.protocol": "consumer"} if kind == "new protocol" else {}))
    if kind == "assign":
        member.assign([TopicPartition(name, 0, 0)])
    else:
        member.subscribe([name])
        until(lambda: (member.poll(0.1), member.assignment())[1])
    offsets, verdicts = iter(range(1, 5000)), set()

    def judged():
        commit(member, name, {0: next(offsets)})
        group = group_state(exporter, name, name)
        verdicts.add(group and group["verdict"])
        return group and group["verdict"] == "draining" and 0 < group["lag"] < 5000

    until(judged)
    member.close()
    assert "stopped" not in verdicts


def test_excluded_groups_are_not_watched(kafka, exporter, name):
    kafka.create_topic(name, 1)
    for group in (f"{name}-console", f"other-{name}", name):
        set_offsets(kafka, group, name, {0: 0})
    await_group(exporter, name, name)
    await_polls(exporter, 7)
    assert [group["group"] for group in await_topic(exporter, name)["groups"]] == [name]


def test_kafka_exporters_metrics_and_a_clean_page(kafka, exporter, name, member):
    needs("promtool")
    lagging(kafka, name, [30, 20], {0: 10, 1: 20})
    odd = f'{name} "quoted" \\ é'
    set_offsets(kafka, odd, name, {0: 1, 1: 1})
    until(lambda: exporter.metric("spatial_consumer_lag", group=odd) == 48)
    join([member], name, 2)
    group, partition = {"consumergroup": name, "topic": name}, {"topic": name, "partition": "0"}
    expected = [
        ("kafka_consumergroup_members", {"consumergroup": name}, 1),
        ("kafka_consumergroup_lag", group | partition, 20),
        ("kafka_consumergroup_current_offset", group | partition, 10),
        ("kafka_consumergroup_lag_sum", group, 20),
        ("kafka_topic_partitions", {"topic": name}, 2),
        ("kafka_topic_partition_current_offset", partition, 30),
        ("kafka_topic_partition_oldest_offset", partition, 0),
    ]
    for metric, labels, value in expected:
        until(
            lambda m=metric, k=labels, v=value: (
                [(s.labels, s.value) for s in exporter.samples(m, **k)] == [(k, v)]
            )
        )
    page = exporter.request("GET", "/metrics")[1]
    checked = subprocess.run(["promtool", "check", "metrics"], input=page, capture_output=True)
    assert (checked.returncode, checked.stdout + checked.stderr) == (0, b"")
