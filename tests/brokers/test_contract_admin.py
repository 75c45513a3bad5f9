"""What real brokers promise about making topics, about groups, and about diagnosis."""

from geowatch.brokers import Partition, ProducerRecord, RequiredAccess
from tests.support.waiting import eventually


async def test_a_created_topic_serves_at_once_and_is_left_alone_later(broker, name):
    await broker.create_topic(name, 4)
    await broker.write(name, [ProducerRecord(b"k", b"v", partition=3)])
    await broker.create_topic(name, 2)
    assert (await broker.topics([name]))[name].partitions == (0, 1, 2, 3)
    assert sum(log.end - log.start for log in (await broker.watermarks([name])).values()) == 1


async def test_a_topic_made_again_is_empty_and_takes_writes(broker, name):
    await broker.create_topic(name, 1)
    await broker.write(name, [ProducerRecord(b"k", b"old")])
    before = (await broker.topics([name]))[name]
    await broker.delete_topic(name)
    assert await broker.topics([name]) == {}
    assert await broker.watermarks([name]) == {}
    await broker.create_topic(name, 1)
    await broker.write(name, [ProducerRecord(b"k", b"new")])
    assert [record.value for record in (await broker.read(Partition(name, 0), 0)).records] == [b"new"]
    assert before.identity is None or (await broker.topics([name]))[name].identity != before.identity


async def test_a_compacted_topic_never_loses_records_to_retention(broker, name):
    await broker.create_topic(name, 1, compacted=True)
    limits = (await broker.limits([name]))[name]
    assert not limits.deletes
    assert limits.retention_seconds is None


async def test_a_group_is_seen_from_outside(backend, broker, name):
    backend.create_topic(name, 2)
    group, busy = f"{name}-group", Partition(name, 0)
    await broker.write(name, [ProducerRecord(b"k", b"v", partition=0)] * 5)
    consumer = broker.group_consumer(name, group, "worker-1")
    try:
        taken = 0
        while taken < 5:
            taken += sum(len(batch.records) for batch in await eventually(lambda: consumer.poll(0.2)))
            await consumer.produce_and_commit({})
        (later,) = await broker.write(name, [ProducerRecord(b"k", b"v", partition=0)])
        commit, log = (await broker.commits(group, [name]))[busy], (await broker.watermarks([name]))[busy]
        assert log.end - commit.offset == 1
        assert (await broker.read(busy, commit.position)).records[0].position == later.position
        assert group in await broker.groups([name])
        assert await broker.commits(group, [f"{name}-other"]) == {}
        assert (await broker.members(group)).members == 1
    finally:
        await consumer.close()


async def test_diagnosis_finds_an_absent_topic_and_changes_nothing(backend, broker, name):
    backend.create_topic(name, 1)
    absent, group = f"{name}-absent", f"{name}-group"
    met = [
        RequiredAccess("a feature", "topic", name, access)
        for access in ("describe", "configs", "read", "write")
    ]
    met += [RequiredAccess("a feature", "group", group, access) for access in ("describe", "read")]
    met += [RequiredAccess("a feature", "topic", absent, "create")]
    assert [finding for finding in await broker.diagnose(met) if finding.level == "failure"] == []

    findings = await broker.diagnose([RequiredAccess("lag", "topic", absent, "describe")])
    (failure,) = [finding for finding in findings if finding.level == "failure"]
    assert absent in failure.subject + failure.message
    assert failure.fix
    assert await broker.topics([absent]) == {}
    assert group not in await broker.groups([name])
    assert all(log.start == log.end for log in (await broker.watermarks([name])).values())
