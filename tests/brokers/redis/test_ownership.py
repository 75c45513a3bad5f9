"""One owner a shard, and outcomes that are written with the acknowledgement or not at all."""

import asyncio

import pytest

from geowatch.brokers import BrokerError, NoSuchTopic, Outgoing, Partition, TooLarge
from geowatch.brokers.redis.members import roster_key
from geowatch.brokers.redis.relay import TAKE_BYTES
from tests.support.redis import RedisServer
from tests.support.waiting import eventually


async def prepare(broker, name, count, shards=1, size=0):
    for topic in (name, f"{name}.out", f"{name}.dlq"):
        await broker.create_topic(topic, shards)
    await broker.write(name, [Outgoing(b"%d" % n, b"x" * size, partition=n % shards) for n in range(count)])


def copies(batches):
    return [
        Outgoing(one.key, one.value, partition=batch.partition) for batch in batches for one in batch.records
    ]


async def keys(broker, topic):
    return [int(record.key) async for record in broker.scan(Partition(topic, 0), 0, 1 << 127)]


async def drain(broker, relay, name, count):
    async def drained():
        await relay.settle({f"{name}.out": copies(await relay.take(0.05))})
        return sum(log.end for log in (await broker.logs([f"{name}.out"])).values()) >= count

    await eventually(drained, every=0)


async def test_members_share_the_shards_fairly_and_take_over_from_one_that_leaves(connect, client, name):
    broker = connect(lease=3600)
    await prepare(broker, name, 0, shards=8)
    relays = [broker.relay(name, "group", "same name") for _ in range(3)]

    async def shares():
        for relay in relays * 3:
            await relay.take(0)
        owners = list((await broker.members("group")).owners.values())
        return sorted(map(owners.count, set(owners)))

    assert await shares() == [2, 3, 3]
    await relays.pop().close()
    assert await shares() == [4, 4]
    client.xadd(f"{name}:8", {"data": "a new shard"})
    await broker.topics([name])
    assert await shares() == [4, 5]


@pytest.mark.guarantee
async def test_a_former_owner_writes_nothing_and_its_entries_keep_their_order(connect, client, name):
    broker = connect(lease=0.2)
    await prepare(broker, name, 500)
    stalled, heir = broker.relay(name, "group", "stalled"), connect(lease=3600).relay(name, "group", "heir")
    stale = await stalled.take(0)
    inherited = await eventually(lambda: heir.take(0.05))
    assert inherited == stale
    with pytest.raises(BrokerError, match="took over"):
        await stalled.settle({f"{name}.out": copies(stale)})
    assert await keys(broker, f"{name}.out") == []

    await heir.settle({f"{name}.out": copies(inherited)})
    share = heir._share

    async def interrupted():
        """The former owner's read arrives between the heir's look at what is pending and its own read."""
        pending, heir._share = await share(), share
        client.xreadgroup("group", "stalled", {f"{name}:0": ">"}, 10)
        return pending

    heir._share = interrupted
    await drain(broker, heir, name, 500)
    assert await keys(broker, f"{name}.out") == list(range(500))


async def test_a_member_that_holds_its_batch_keeps_its_shard(connect, client, name):
    broker = connect(lease=3600)
    await prepare(broker, name, 5)
    busy, other = broker.relay(name, "group", "busy"), broker.relay(name, "group", "other")
    records = copies(await busy.take(0))
    roster = roster_key(name, "group")
    [lease] = [field for field in client.hkeys(roster) if field.startswith(b"member:")]
    client.hset(roster, lease, 1)  # Long run out.
    await busy.hold()
    assert await other.take(0) == []
    await busy.settle({f"{name}.out": records})
    assert await keys(broker, f"{name}.out") == list(range(5))


@pytest.mark.guarantee
async def test_offered_outcomes_are_written_only_with_the_acknowledgement(connect, name):
    broker, out = connect(max_record_bytes=2000), f"{name}.out"
    await prepare(broker, name, 5)
    relay = broker.relay(name, "group", "member")
    await relay.offer(out, copies(await relay.take(0)))
    await relay.release()

    records = copies(await relay.take(0))
    with pytest.raises(TooLarge):
        await relay.offer(out, [records[0], Outgoing(b"9", b"x" * 3000, partition=0)])
    await relay.offer(out, records[:3])
    assert await keys(broker, out) == []
    await relay.settle({out: records[3:]})
    assert await keys(broker, out) == list(range(5))


@pytest.mark.guarantee
async def test_a_settlement_that_arrives_twice_is_written_once(broker, name):
    await prepare(broker, name, 5)
    relay = broker.relay(name, "group", "member")
    outcomes = {f"{name}.out": copies(await relay.take(0))}
    taken = relay._taken
    await relay.settle(outcomes)
    relay._taken = taken
    with pytest.raises(BrokerError):
        await relay.settle(outcomes)
    assert await keys(broker, f"{name}.out") == list(range(5))


@pytest.mark.guarantee
async def test_one_broken_output_stops_the_whole_batch(broker, client, name):
    await prepare(broker, name, 6)
    relay = broker.relay(name, "group", "member")
    records = copies(await relay.take(0))
    await broker.topics([f"{name}.dlq"])
    client.set(f"{name}.dlq:0", "no longer a stream")
    with pytest.raises(NoSuchTopic):
        await relay.settle({f"{name}.out": records[:3], f"{name}.dlq": records[3:]})
    assert await keys(broker, f"{name}.out") == []
    assert copies(await relay.take(0)) == records


@pytest.mark.guarantee
async def test_full_memory_and_a_crash_lose_and_repeat_nothing(connect, tmp_path):
    with RedisServer(tmp_path) as server:
        broker, client = connect(url=server.url, lease=3600), server.client()
        await prepare(broker, "raw", 300, size=20_000)
        relay = broker.relay("raw", "group", "member")
        await relay.settle({"raw.out": copies(await relay.take(0))})
        written, outcomes = await keys(broker, "raw.out"), {"raw.out": copies(await relay.take(0))}

        client.config_set("maxmemory", 1)
        with pytest.raises(BrokerError, match="out of memory"):
            await relay.settle(outcomes)
        assert await keys(broker, "raw.out") == written
        assert (await broker.commits("group", ["raw"]))["raw", 0].offset == len(written)
        assert await relay.take(0)

        server.stop()
        with pytest.raises(BrokerError):
            await relay.settle(outcomes)
        await asyncio.to_thread(server.start)
        await drain(broker, relay, "raw", 300)
        assert await keys(broker, "raw.out") == list(range(300))


async def test_large_entries_make_small_takes(broker, name):
    await prepare(broker, name, 24, size=1 << 20)
    batches = await broker.relay(name, "group", "member").take(0)
    assert 1 <= len(batches[0].records) <= 2 * TAKE_BYTES >> 20
    await broker.delete_topic(name)


async def test_an_entry_with_thousands_of_fields_goes_through(broker, client, name):
    await prepare(broker, name, 0)
    client.xadd(f"{name}:0", {f"h{number}": "v" for number in range(9000)})
    relay = broker.relay(name, "group", "member")
    ((_, (record,)),) = await relay.take(0)
    await relay.settle({f"{name}.out": [Outgoing(None, None, record.headers)]})
    assert (await broker.read(Partition(f"{name}.out", 0), 0)).records[0].headers == record.headers


async def test_carries_on_past_trimmed_entries_and_a_destroyed_group(broker, client, name, caplog):
    await prepare(broker, name, 10)
    relay = broker.relay(name, "group", "member")
    await relay.take(0)
    await relay.release()
    client.xtrim(f"{name}:0", maxlen=4, approximate=False)
    await drain(broker, relay, name, 4)
    assert "6 entries" in caplog.text
    client.xgroup_destroy(f"{name}:0", "group")
    await drain(broker, relay, name, 8)
    assert await keys(broker, f"{name}.out") == [6, 7, 8, 9] * 2
