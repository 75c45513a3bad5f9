"""A shard has one owner, and output is written together with the commit or not at all."""

import asyncio

import pytest

from geowatch.brokers import BrokerError, ConsumerOptions, NoSuchTopic, Partition, ProducerRecord, TooLarge
from geowatch.brokers.redis.consumer import POLL_BYTES
from geowatch.brokers.redis.members import roster_key
from tests.support.redis import RedisServer
from tests.support.waiting import eventually


async def prepare(broker, name, count, shards=1, size=0):
    for topic in (name, f"{name}.out", f"{name}.dlq"):
        await broker.create_topic(topic, shards)
    await broker.write(
        name, [ProducerRecord(b"%d" % n, b"x" * size, partition=n % shards) for n in range(count)]
    )


def copies(batches):
    return [
        ProducerRecord(record.key, record.value, partition=batch.partition)
        for batch in batches
        for record in batch.records
    ]


async def keys(broker, topic):
    return [int(record.key) async for record in broker.scan(Partition(topic, 0), 0, 1 << 127)]


async def drain(broker, consumer, name, count):
    async def drained():
        await consumer.produce_and_commit({f"{name}.out": copies(await consumer.poll(0.05))})
        return sum(log.end for log in (await broker.watermarks([f"{name}.out"])).values()) >= count

    await eventually(drained, every=0)


async def test_members_share_the_shards_fairly_and_take_over_from_one_that_leaves(connect, client, name):
    broker = connect(lease=3600)
    await prepare(broker, name, 0, shards=8)
    consumers = [broker.group_consumer(name, "group", "same name") for _ in range(3)]

    async def shares():
        for consumer in consumers * 3:
            await consumer.poll(0)
        owners = list((await broker.members("group")).owners.values())
        return sorted(map(owners.count, set(owners)))

    assert await shares() == [2, 3, 3]
    await consumers.pop().close()
    assert await shares() == [4, 4]
    client.xadd(f"{name}:8", {"data": "a new shard"})
    await broker.topics([name])
    assert await shares() == [4, 5]


async def test_a_former_owner_writes_nothing_and_its_entries_keep_their_order(connect, client, name):
    broker = connect(lease=0.2)
    await prepare(broker, name, 500)
    stalled, successor = (
        broker.group_consumer(name, "group", "stalled"),
        connect(lease=3600).group_consumer(name, "group", "heir"),
    )
    stale = await stalled.poll(0)
    inherited = await eventually(lambda: successor.poll(0.05))
    assert inherited == stale
    with pytest.raises(BrokerError, match="took over"):
        await stalled.produce_and_commit({f"{name}.out": copies(stale)})
    assert await keys(broker, f"{name}.out") == []

    await successor.produce_and_commit({f"{name}.out": copies(inherited)})
    rebalance = successor._rebalance

    async def interrupted():
        """The former owner's read arrives between the successor's check for pending entries and its read."""
        pending, successor._rebalance = await rebalance(), rebalance
        client.xreadgroup("group", "stalled", {f"{name}:0": ">"}, 10)
        return pending

    successor._rebalance = interrupted
    await drain(broker, successor, name, 500)
    assert await keys(broker, f"{name}.out") == list(range(500))


async def test_a_member_that_sends_heartbeats_keeps_its_shard(connect, client, name):
    broker = connect(lease=3600)
    await prepare(broker, name, 5)
    busy, other = broker.group_consumer(name, "group", "busy"), broker.group_consumer(name, "group", "other")
    records = copies(await busy.poll(0))
    roster = roster_key(name, "group")
    [lease] = [field for field in client.hkeys(roster) if field.startswith(b"member:")]
    client.hset(roster, lease, 1)  # The lease expired long ago.
    await busy.heartbeat()
    assert await other.poll(0) == []
    await busy.produce_and_commit({f"{name}.out": records})
    assert await keys(broker, f"{name}.out") == list(range(5))


async def test_produced_records_are_written_only_with_the_commit(connect, name):
    broker, out = connect(max_record_bytes=2000), f"{name}.out"
    await prepare(broker, name, 5)
    consumer = broker.group_consumer(name, "group", "member")
    await consumer.produce(out, copies(await consumer.poll(0)))
    await consumer.rewind()

    records = copies(await consumer.poll(0))
    with pytest.raises(TooLarge):
        await consumer.produce(out, [records[0], ProducerRecord(b"9", b"x" * 3000, partition=0)])
    await consumer.produce(out, records[:3])
    assert await keys(broker, out) == []
    await consumer.produce_and_commit({out: records[3:]})
    assert await keys(broker, out) == list(range(5))


async def test_a_commit_that_arrives_twice_writes_once(broker, name):
    await prepare(broker, name, 5)
    consumer = broker.group_consumer(name, "group", "member")
    outcomes = {f"{name}.out": copies(await consumer.poll(0))}
    polled = consumer._polled
    await consumer.produce_and_commit(outcomes)
    consumer._polled = polled
    with pytest.raises(BrokerError):
        await consumer.produce_and_commit(outcomes)
    assert await keys(broker, f"{name}.out") == list(range(5))


async def test_one_broken_output_stops_the_whole_batch(broker, client, name):
    await prepare(broker, name, 6)
    consumer = broker.group_consumer(name, "group", "member")
    records = copies(await consumer.poll(0))
    await broker.topics([f"{name}.dlq"])
    client.set(f"{name}.dlq:0", "no longer a stream")
    with pytest.raises(NoSuchTopic):
        await consumer.produce_and_commit({f"{name}.out": records[:3], f"{name}.dlq": records[3:]})
    assert await keys(broker, f"{name}.out") == []
    assert copies(await consumer.poll(0)) == records


async def test_full_memory_and_a_crash_lose_and_repeat_nothing(connect, tmp_path):
    with RedisServer(tmp_path) as server:
        broker, client = connect(url=server.url, lease=3600), server.client()
        await prepare(broker, "raw", 300, size=20_000)
        consumer = broker.group_consumer("raw", "group", "member")
        await consumer.produce_and_commit({"raw.out": copies(await consumer.poll(0))})
        written, outcomes = await keys(broker, "raw.out"), {"raw.out": copies(await consumer.poll(0))}

        client.config_set("maxmemory", 1)
        with pytest.raises(BrokerError, match="out of memory"):
            await consumer.produce_and_commit(outcomes)
        assert await keys(broker, "raw.out") == written
        assert (await broker.commits("group", ["raw"]))["raw", 0].offset == len(written)
        assert await consumer.poll(0)

        server.stop()
        with pytest.raises(BrokerError):
            await consumer.produce_and_commit(outcomes)
        await asyncio.to_thread(server.start)
        await drain(broker, consumer, "raw", 300)
        assert await keys(broker, "raw.out") == list(range(300))


async def test_large_entries_make_small_polls(broker, name):
    await prepare(broker, name, 24, size=1 << 20)
    batches = await broker.group_consumer(name, "group", "member").poll(0)
    assert 1 <= len(batches[0].records) <= 2 * POLL_BYTES >> 20
    await broker.delete_topic(name)


async def test_an_entry_with_thousands_of_fields_goes_through(broker, client, name):
    await prepare(broker, name, 0)
    client.xadd(f"{name}:0", {f"h{number}": "v" for number in range(9000)})
    consumer = broker.group_consumer(name, "group", "member")
    ((_, (record,)),) = await consumer.poll(0)
    await consumer.produce_and_commit({f"{name}.out": [ProducerRecord(None, None, record.headers)]})
    assert (await broker.read(Partition(f"{name}.out", 0), 0)).records[0].headers == record.headers


async def test_carries_on_past_trimmed_entries_and_a_destroyed_group(broker, client, name, caplog):
    await prepare(broker, name, 10)
    consumer = broker.group_consumer(name, "group", "member")
    await consumer.poll(0)
    await consumer.rewind()
    client.xtrim(f"{name}:0", maxlen=4, approximate=False)
    await drain(broker, consumer, name, 4)
    assert "6 entries" in caplog.text
    client.xgroup_destroy(f"{name}:0", "group")
    await drain(broker, consumer, name, 8)
    assert await keys(broker, f"{name}.out") == [6, 7, 8, 9] * 2


async def test_a_commit_by_a_worker_that_knows_no_metadata_makes_it_invalid(connect, client, name):
    broker = connect()
    await prepare(broker, name, 3)
    consumer = broker.group_consumer(name, "group", "member")
    [batch] = await eventually(lambda: consumer.poll(0.05))
    consumer.pause(0, batch.records[1].position)
    await consumer.produce_and_commit({})
    consumer.set_metadata(0, "text")
    await consumer.produce_and_commit({})
    assert await consumer.committed_metadata([0]) == {0: "text"}
    client.xack(f"{name}:0", "group", broker.spell_position(batch.records[1].position))
    assert await consumer.committed_metadata([0]) == {0: ""}


async def test_a_member_that_lost_a_shard_cannot_store_metadata_and_gets_a_new_epoch(connect, client, name):
    broker = connect()
    await prepare(broker, name, 0)
    consumer = broker.group_consumer(name, "group", "member")
    await consumer.poll(0)
    epoch = consumer.assignment()[0]
    client.hdel(roster_key(name, "group"), "shard:0")
    await consumer.poll(0)
    assert consumer.assignment()[0] != epoch

    consumer.set_metadata(0, "text")
    client.hset(roster_key(name, "group"), "shard:0", "another")
    with pytest.raises(BrokerError, match="took over"):
        await consumer.produce_and_commit({})
    assert await consumer.committed_metadata([0]) == {0: ""}


async def test_a_new_group_can_start_after_the_newest_entry(connect, name):
    broker = connect()
    await prepare(broker, name, 3)
    consumer = broker.group_consumer(name, "group", "member")
    consumer.options = ConsumerOptions(start="latest")
    assert await consumer.poll(0) == []
    await broker.write(name, [ProducerRecord(b"new", b"x")])
    assert [record.key for record in copies(await eventually(lambda: consumer.poll(0.05)))] == [b"new"]
