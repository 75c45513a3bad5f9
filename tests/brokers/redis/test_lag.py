"""Lag is undelivered plus pending entries: right, or unknown, whatever was trimmed or deleted."""

import random

import pytest

from geowatch.brokers import HeadRecord, Partition
from geowatch.brokers.redis import groups
from geowatch.brokers.redis.entries import position_of
from tests.support.redis import RedisServer
from tests.support.waiting import eventually


class Shard:
    """One stream and its group, driven as another application would."""

    def __init__(self, client, name):
        self.client, self.topic, self.key = client, name, f"{name}:0"
        self.partition = Partition(name, 0)
        self.last = 0
        client.xgroup_create(self.key, name, "0", mkstream=True)

    def add(self, count):
        with self.client.pipeline(transaction=False) as pipeline:
            for self.last in range(self.last + 1, self.last + 1 + count):  # noqa: B020
                pipeline.xadd(self.key, {"data": ""}, f"{self.last}-0")
            pipeline.execute()

    def read(self, count, *, ack=True, consumer="reader"):
        reply = self.client.xreadgroup(self.topic, consumer, {self.key: ">"}, count)
        if reply and ack:
            self.client.xack(self.key, self.topic, *(entry_id for entry_id, _ in reply[0][1]))

    def trim(self, length):
        self.client.xtrim(self.key, maxlen=length, approximate=False)

    def pending(self):
        return [
            entry["message_id"]
            for entry in self.client.xpending_range(self.key, self.topic, "-", "+", 10_000)
        ]

    def true_lag(self):
        """A deleted entry stays pending until it is acknowledged; a trimmed one can never be read."""
        held = [position_of(entry_id) for entry_id, _ in self.client.xrange(self.key)]
        delivered = position_of(self.client.xinfo_groups(self.key)[0]["last-delivered-id"])
        pending = sum(position_of(entry) >= held[0] for entry in self.pending()) if held else 0
        return min(sum(position > delivered for position in held) + pending, len(held))

    async def lag(self, broker):
        commit = (await broker.commits(self.topic, [self.topic]))[self.partition]
        log = (await broker.watermarks([self.topic]))[self.partition]
        return None if commit.offset is None else log.end - max(commit.offset, log.start)

    async def lost(self, broker):
        return int((await broker.group_commits({self.topic: [self.topic]}))[self.topic][self.topic].lost[0])


@pytest.fixture
def shard(client, name):
    return Shard(client, name)


async def test_pending_entries_count_and_date_the_lag(broker, shard):
    shard.add(10)
    shard.read(3)
    shard.read(2, ack=False)
    shard.read(1)
    assert await shard.lag(broker) == 6
    commit = (await broker.commits(shard.topic, [shard.topic]))[shard.partition]
    waiting = await broker.head_records({shard.partition: commit.position}, 1 << 20)
    assert waiting[shard.partition] == HeadRecord(True, 4)


async def test_entries_trimmed_unread_stay_counted_after_the_group_catches_up(broker, shard):
    shard.add(100)
    shard.read(10)
    assert await shard.lost(broker) == 0
    shard.trim(60)
    assert await shard.lost(broker) == await shard.lost(broker) == 30
    shard.trim(50)
    shard.read(100)
    assert (await shard.lag(broker), await shard.lost(broker)) == (0, 40)
    shard.add(20)
    shard.trim(5)
    shard.read(100)
    assert (await shard.lag(broker), await shard.lost(broker)) == (0, 55)


@pytest.mark.parametrize("command", ["XDEL", "XTRIM"])
async def test_entries_that_a_group_deletes_after_its_work_are_not_lost(broker, shard, command):
    for read in (10, 4, 30, 1):
        shard.add(10)
        shard.read(read)
        delivered = shard.client.xinfo_groups(shard.key)[0]["last-delivered-id"]
        finished = [entry_id for entry_id, _ in shard.client.xrange(shard.key, max=delivered)]
        if command == "XDEL":
            shard.client.xdel(shard.key, *finished)
        else:
            shard.trim(shard.client.xlen(shard.key) - len(finished))
        assert (await shard.lag(broker), await shard.lost(broker)) == (shard.true_lag(), 0)


async def test_lag_is_right_after_trimming_overtook_the_group(broker, connect, shard):
    shard.add(100)
    shard.read(10)
    shard.trim(60)
    commit = (await broker.commits(shard.topic, [shard.topic]))[shard.partition]
    assert (commit.offset, await shard.lag(broker)) == (10, 60)
    shard.read(25)
    assert await shard.lag(broker) == await shard.lag(connect()) == 35


@pytest.mark.parametrize("seed", range(12))
async def test_lag_is_never_wrong(broker, shard, seed, monkeypatch):
    monkeypatch.setattr(groups, "PAGE", 4)
    monkeypatch.setattr(groups, "PAGES_PER_POLL", 3)
    chance, known = random.Random(seed), 0

    def near_the_end():
        return f"{max(1, shard.last - chance.randrange(60))}-0"

    acts = {
        lambda: shard.add(chance.randint(1, 25)): 5,
        lambda: shard.read(chance.randint(1, 15)): 5,
        lambda: shard.read(chance.randint(1, 5), ack=False): 2,
        lambda: [shard.client.xack(shard.key, shard.topic, entry) for entry in shard.pending()[::2]]: 2,
        lambda: shard.trim(chance.randint(0, 70)): 2,
        lambda: shard.client.xdel(shard.key, near_the_end()): seed % 3,
    }
    for _ in range(80):
        for act in chance.choices(list(acts), list(acts.values()), k=chance.randint(1, 4)):
            act()
        lag = await shard.lag(broker)
        assert lag in (None, shard.true_lag())
        known += lag is not None
    assert known > 20


async def test_a_long_count_goes_on_over_several_polls_and_is_not_repeated(broker, shard, monkeypatch):
    monkeypatch.setattr(groups, "PAGES_PER_POLL", 2)
    shard.add(5000)
    shard.trim(4900)
    shard.read(1000)
    assert [await shard.lag(broker) for _ in range(5)] == [None, None, None, None, 3900]
    monkeypatch.setattr(groups, "PAGES_PER_POLL", 0)
    shard.add(50)
    shard.read(700)
    shard.trim(4500)
    assert await shard.lag(broker) == 3250


async def test_a_group_that_was_moved_is_counted_afresh(broker, shard):
    shard.add(50)
    shard.read(40)
    assert await shard.lag(broker) == 10
    shard.client.xgroup_setid(shard.key, shard.topic, "20-0")
    assert await shard.lag(broker) == 30
    shard.read(5)
    assert await shard.lag(broker) == 25


async def test_lag_is_right_although_a_restart_set_the_servers_counter_back(connect, tmp_path, name):
    with RedisServer(tmp_path) as server, server.client() as client:
        shard, broker = Shard(client, name), connect(url=server.url)
        shard.add(100)
        # The append-only file keeps a counter that is set, but on 7.0 not one that reads have raised.
        client.xgroup_setid(shard.key, name, "10-0", entries_read=10)
        shard.read(40)
        assert await shard.lag(broker) == 50
        server.stop()
        server.start()
        with server.client() as shard.client:
            shard.read(45)
            assert await shard.lag(broker) == await shard.lag(connect(url=server.url)) == 5


async def test_after_a_rewind_a_pending_entry_counts_once(broker, shard, monkeypatch):
    shard.add(50)
    shard.read(10)
    shard.read(20, ack=False)
    shard.client.xgroup_setid(shard.key, shard.topic, "15-0")
    assert await shard.lag(broker) == 40
    monkeypatch.setattr(groups, "_MAX_LISTED_PENDING", 10)
    assert await shard.lag(broker) is None


async def test_entries_that_a_group_was_set_to_skip_are_not_lag(broker, shard):
    shard.add(10)
    shard.client.xgroup_setid(shard.key, shard.topic, "20-0")
    assert await shard.lag(broker) == 0
    shard.add(15)
    assert await shard.lag(broker) == 5


async def test_silent_consumers_count_as_gone_only_while_entries_wait(connect, shard):
    patient, hasty = connect(member_timeout=3600), connect(member_timeout=0.001)
    for broker in (patient, hasty):
        await broker.groups([shard.topic])
    assert (await patient.members(shard.topic)).members == 0
    shard.add(1)
    shard.read(1, consumer="host-7")
    membership = await patient.members(shard.topic)
    assert (membership.members, membership.owners) == (1, {shard.partition: "host-7"})

    async def unknown():
        return await hasty.members(shard.topic) is None

    await eventually(unknown)
    shard.add(1)
    assert (await hasty.members(shard.topic)).members == 0
