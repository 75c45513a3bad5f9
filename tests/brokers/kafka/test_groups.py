"""Consumer groups on real Kafka, seen from outside."""

import asyncio
import contextlib

import pytest
from confluent_kafka import Consumer, TopicPartition

from geowatch.brokers import Commit, Membership, Partition, ProducerRecord
from tests.support.commits import commit
from tests.support.waiting import eventually

pytestmark = pytest.mark.parametrize("backend", ["kafka"], indirect=True)


@contextlib.contextmanager
def consumer_in(backend, group, **config):
    settings = {"bootstrap.servers": backend.bootstrap, "group.id": group, "enable.auto.commit": False}
    if config.get("group.protocol") != "consumer":
        settings["heartbeat.interval.ms"] = 200
    with contextlib.closing(Consumer({**settings, "log_level": 0, **config})) as consumer:
        yield consumer


@pytest.mark.parametrize("protocol", ["classic", "consumer"])
async def test_members_are_counted_and_told_apart_until_they_leave(backend, broker, name, protocol):
    backend.create_topic(name, 4)
    config = {"group.protocol": protocol, "client.id": "dispatch"}
    with consumer_in(backend, name, **config) as first, consumer_in(backend, name, **config) as second:
        for consumer in (first, second):
            consumer.subscribe([name])

        async def settled():
            for consumer in (first, second):
                consumer.poll(0.05)
            seen = await broker.members(name)
            held = [{each.partition for each in consumer.assignment()} for consumer in (first, second)]
            if seen is None or len(seen.owners) < 4 or list(map(len, held)) != [2, 2]:
                return None
            names = [{seen.owners[Partition(name, number)] for number in numbers} for numbers in held]
            return list(map(len, names)) == [1, 1] and names[0] != names[1] and seen

        seen = await eventually(settled)
        assert seen.members == 2
        assert all(owner.startswith("dispatch@127.0.0.1") for owner in seen.owners.values())
        first.commit(offsets=[TopicPartition(name, first.assignment()[0].partition, 0)], asynchronous=False)
        assert list((await broker.commits(name, [name])).values()) == [Commit(0, 0)]
        assert name in await broker.groups([name])

    async def emptied():
        return await broker.members(name) == Membership(0, {})

    await eventually(emptied)


async def test_a_group_that_uses_assign_is_never_said_to_have_no_members(backend, broker, name):
    backend.create_topic(name, 2)
    await broker.write(name, [ProducerRecord(b"k", b"v", partition=1)])
    with consumer_in(backend, name) as consumer:
        consumer.assign([TopicPartition(name, 1, 0)])
        consumer.commit(await eventually(lambda: consumer.poll(0.1)), asynchronous=False)
        assert await broker.members(name) is None
    assert await broker.commits(name, [name]) == {Partition(name, 1): Commit(1, 1)}
    assert name in await broker.groups([name])


async def test_groups_on_one_coordinator_are_not_mixed_up(backend, broker, name):
    topics = [f"{name}-a", f"{name}-b"]
    groups = [f"{name} größe {n}" for n in range(6)]
    for topic in topics:
        backend.create_topic(topic, 3)
    for n, group in enumerate(groups):
        commit(backend, group, topics[0], {0: n, 2: 10 + n}, note="x" * n)
    commit(backend, groups[0], topics[1], {1: 99})
    found = await asyncio.gather(*(broker.commits(group, topics[:1]) for group in groups))
    assert [{p.number: each.offset for p, each in commits.items()} for commits in found] == [
        {0: n, 2: 10 + n} for n in range(6)
    ]
    assert await asyncio.gather(*map(broker.members, groups)) == [None] * 6


async def test_a_warm_poll_costs_the_same_requests_however_many_partitions(backend, broker, name):
    async def requests_for(topic, partitions):
        backend.create_topic(topic, partitions)
        commit(backend, topic, topic, dict.fromkeys(range(partitions), 0))
        counts = []
        for _ in range(5):
            before = broker.cluster.connections.requests
            await broker.topics([topic])
            assert (
                len(await broker.commits(topic, [topic]))
                == len(await broker.watermarks([topic]))
                == partitions
            )
            counts.append(broker.cluster.connections.requests - before)
        return min(counts)

    assert await requests_for(f"{name}-small", 1) == await requests_for(f"{name}-large", 40) == 4
