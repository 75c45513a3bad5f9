"""Consumer groups on real Kafka, seen from outside."""

import asyncio
import contextlib

import pytest
from confluent_kafka import Consumer, TopicPartition

from geowatch.brokers import Broker, Commit, Membership, Partition, ProducerRecord
from geowatch.brokers.arrays import from_arrays
from tests.support.commits import commit
from tests.support.stage import producer, share_consumer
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
        assert (seen.members, seen.subscribers) == (2, {name: 2})
        assert seen.owners_by_topic == {name: {p.number: owner for p, owner in seen.owners.items()}}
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


async def test_many_groups_cost_the_same_requests_as_one(backend, broker, name):
    backend.create_topic(name, 3)
    groups = [f"{name}-{n}" for n in range(8)]
    for n, group in enumerate(groups):
        commit(backend, group, name, {0: n, 2: 2**40 + n})
        commit(backend, group, name, {1: 7}, note="x" * (n % 2 * 200))
    wanted = {group: [name] for group in groups}
    await broker.group_commits(wanted)

    before = broker.cluster.connections.requests
    commits, members = await broker.group_commits(wanted), await broker.group_members(groups)
    assert broker.cluster.connections.requests - before == 2
    assert members == dict.fromkeys(groups)
    for n, group in enumerate(groups):
        arrays = commits[group][name]
        assert dict(zip(arrays.partitions, arrays.offsets, strict=True)) == {0: n, 1: 7, 2: 2**40 + n}
        assert arrays.lags is None
    by_default = await Broker.group_commits(broker, wanted)
    assert all(from_arrays(by_default[group]) == from_arrays(commits[group]) for group in groups)


async def test_an_absent_group_has_no_commits_and_no_members(backend, broker, name):
    backend.create_topic(name, 1)
    assert await broker.group_commits({name: [name]}) == {name: {}}
    assert await broker.group_members([name]) == {name: Membership(0, {})}


async def test_the_first_line_of_a_commits_metadata_is_read(backend, broker, name):
    backend.create_topic(name, 3)
    for number, note in enumerate(["größe\nprivate", "", "\nprivate"]):
        commit(backend, name, name, {number: 0}, note)
    assert await broker.commit_metadata(name, name) == {0: "größe"}


async def test_a_share_group_is_listed_with_its_members_and_its_own_lag(backend, broker, name):
    backend.create_topic(name, 1)
    writer = producer(backend)

    def write(count):
        for _ in range(count):
            writer.produce(name, b"{}")
        assert writer.flush(90) == 0

    async def lags():
        arrays = (await broker.group_commits({name: [name]}))[name].get(name)
        return arrays and arrays.lags.tolist()

    write(5)
    with contextlib.closing(share_consumer(backend, name, name)) as member:

        async def finished():
            member.poll(0.1)
            return await lags() == [0]

        await eventually(finished)
        seen = await broker.members(name)
        assert (seen.members, seen.subscribers, list(seen.owners)) == (1, {name: 1}, [Partition(name, 0)])
    write(3)

    async def behind():
        return await lags() == [3] and await broker.members(name) == Membership(0, {})

    await eventually(behind)
    assert name in await broker.groups([name])
