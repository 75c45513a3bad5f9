"""Streams as other applications make them, and entries as geowatch stores them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from geowatch.brokers import NoSuchTopic, Partition, ProducerRecord, RequiredAccess, TooLarge, Unsupported
from geowatch.brokers.redis import topics
from geowatch.brokers.redis.entries import EntryCodec
from geowatch.config.redis import RedisSettings
from geowatch.keys.partitioners import murmur2_partition
from tests.support.redis import RedisServer

FIELDS = EntryCodec(RedisSettings(url="redis://127.0.0.1"))


async def test_numbered_streams_are_found_across_gaps_and_as_they_grow(broker, client, name):
    for shard in (0, 2, 200):
        client.xadd(f"{name}:{shard}", {"data": "x"})
    client.set(f"{name}:300", "not a stream")
    assert (await broker.topics([name]))[name].partitions == tuple(range(201))
    watermarks = await broker.watermarks([name])
    assert [watermarks[Partition(name, shard)].end for shard in (0, 1, 200)] == [1, 0, 1]
    assert (await broker.read(Partition(name, 1), 0)).records == []

    client.xadd(f"{name}:201", {"data": "x"})
    assert len((await broker.topics([name]))[name].partitions) == 202


async def test_declared_shards_exist_before_their_first_entry(connect, client, name):
    broker = connect(topics={name: {"shards": 12}})
    (written,) = await broker.write(name, [ProducerRecord(b"872a100d2ffffff", b"v")])
    assert written.partition == murmur2_partition(b"872a100d2ffffff", 12) == 8
    assert client.xrange(f"{name}:8") == [
        (broker.spell_position(written.position).encode(), {b"key": b"872a100d2ffffff", b"data": b"v"})
    ]


async def test_a_lone_stream_with_its_own_field_names_is_a_topic(connect, client, name):
    client.execute_command("XADD", name, "5-1", "body", "{}", "cell", "c", "tag", "a", "tag", "b")
    broker = connect(data_field="body", key_field="cell")
    (record,) = (await broker.read(Partition(name, 0), 0)).records
    assert (record.key, record.value, record.timestamp_ms) == (b"c", b"{}", 5)
    assert record.headers == [("tag", b"a"), ("tag", b"b")]
    assert broker.spell_position(record.position) == "5-1"
    assert broker.parse_position("5-1") == record.position
    for text in ("5", "-1", "5-1-1", "5-" + "9" * 20, "٥-1"):  # noqa: RUF001
        with pytest.raises(ValueError, match="entry id"):
            broker.parse_position(text)


async def test_a_pattern_keeps_each_streams_number_and_takes_no_writes(connect, client, name):
    broker, pattern = connect(discovery_interval=0), f"{name}:*"
    for cell in ("872b", "872c"):
        client.xadd(f"{name}:{cell}", {"data": "x"})
    client.set(f"{name}:cache", "x")
    assert (await broker.topics([pattern]))[pattern].labels == {0: f"{name}:872b", 1: f"{name}:872c"}

    client.xadd(f"{name}:872a", {"data": "x"})
    client.delete(f"{name}:872b")
    topic = (await broker.topics([pattern]))[pattern]
    assert topic.labels == {1: f"{name}:872c", 2: f"{name}:872a"}
    assert "salt" in topic.unsaltable
    assert set(await broker.watermarks([pattern])) == {(pattern, 1), (pattern, 2)}
    with pytest.raises(Unsupported, match="numbered"):
        await broker.write(pattern, [ProducerRecord(b"k", b"v")])


async def test_polls_never_list_all_keys_and_discovery_is_spread_out(connect, tmp_path, monkeypatch):
    monkeypatch.setattr(topics, "_PAGES_PER_CALL", 4)
    with RedisServer(tmp_path, "--rename-command", "KEYS", "") as server, server.client() as client:
        client.mset({f"cache:{number}": "" for number in range(20_000)})
        server.create_topic("orders", 3)
        client.xadd("year:2026", {"data": "x"})
        broker = connect(url=server.url, discovery_interval=3600)

        def scans():
            return client.info("commandstats").get("cmdstat_scan", {"calls": 0})["calls"]

        assert len(await broker.watermarks(await broker.topics(["orders"]))) == 3
        assert scans() == 0
        await broker.topics()
        assert scans() == 4
        for _ in range(20):
            found = await broker.topics()
        assert sorted(found) == ["orders", "year:2026"]
        assert scans() <= 24


async def test_streams_that_came_and_went_are_not_remembered(connect, client, name):
    broker = connect(discovery_interval=0)
    client.xadd(name, {"data": "x"})
    assert name in await broker.topics()
    client.delete(name)
    assert name not in await broker.topics()
    assert name not in broker._catalog._cache


async def test_a_diagnosis_tells_of_missing_shards_and_other_field_names(connect, client, name):
    async def about(**settings):
        findings = await connect(**settings).diagnose([RequiredAccess("validator", "topic", name, "read")])
        return {
            finding.subject: finding
            for finding in findings
            if name in finding.subject and finding.level != "ok"
        }

    assert f'[redis.topics."{name}"]' in (await about())[f"topic {name}"].fix
    for shard in (0, 5):
        client.xadd(f"{name}:{shard}", {"cell": "c", "body": "a secret"})
    found = await about()
    assert "2 of the streams 0 to 5" in found[f"shards of {name}"].message
    assert found[f"entries of {name}"].message.endswith("Their fields are: body, cell.")
    assert await about(data_field="body", topics={name: {"shards": 12}}) == {}


async def test_a_topic_keeps_to_its_own_keys_and_leaves_none(broker, client, name):
    before = set(client.scan_iter(count=10_000))
    await broker.create_topic(name, 2, compacted=True)
    await broker.write(name, [ProducerRecord(b"k", b"1"), ProducerRecord(b"k", None)])
    consumer = broker.group_consumer(name, "group", "member")
    await consumer.poll(0)
    await consumer.close()
    assert all(key.startswith(f"{name}:".encode()) for key in set(client.scan_iter(count=10_000)) - before)
    await broker.delete_topic(name)
    assert list(client.scan_iter(f"{name}*", count=10_000)) == []


@pytest.mark.parametrize("compacted", [False, True])
async def test_a_write_does_not_bring_back_a_deleted_topic(broker, client, name, compacted):
    await broker.create_topic(name, 1, compacted=compacted)
    await broker.write(name, [ProducerRecord(b"k", b"v")])
    client.delete(f"{name}:0")
    with pytest.raises(NoSuchTopic):
        await broker.write(name, [ProducerRecord(b"k", b"v")])
    assert await broker.watermarks([name]) == {}


async def test_compaction_removes_what_was_replaced_and_keeps_the_tombstone(connect, name):
    broker = connect(compaction_delay=0, max_entries=1)
    await broker.create_topic(name, 1, compacted=True)
    await broker.write(name, [ProducerRecord(b"%d" % (number % 3), b"%d" % number) for number in range(300)])
    await broker.write(name, [ProducerRecord(b"1", None)])
    records = (await broker.read(Partition(name, 0), 0)).records
    assert [(record.key, record.value) for record in records] == [
        (b"0", b"297"),
        (b"2", b"299"),
        (b"1", None),
    ]


async def test_streams_are_trimmed_and_records_limited_as_configured(connect, client, name):
    broker = connect(max_entries=10**9, max_record_bytes=2000, topics={name: {"max_entries": 200}})
    await broker.create_topic(name, 1)
    await broker.write(name, [ProducerRecord(b"k", b"v")] * 1000)
    assert 200 <= client.xlen(f"{name}:0") <= 300
    with pytest.raises(TooLarge, match="max_record_bytes"):
        await broker.write(name, [ProducerRecord(b"k", b"first"), ProducerRecord(b"k", b"v" * 2000)])
    assert (await broker.watermarks([name]))[name, 0].end == 1000


async def test_opens_the_keys_of_the_first_release(broker, client, name):
    client.hset(f"{name}:meta", mapping={"geowatch": 1, "identity": "abc", "compacted": 1, "shards": 2})
    packed = b"\x92\x92\xc4\x04data\xc4\x01x\x92\xc4\x04none\xc0"
    client.xadd(f"{name}:0", {"key": "k", "data": "v", "rule": "r", "gw1:headers": packed, "gw1:ts": "1234"})
    topic = (await broker.topics([name]))[name]
    assert (topic.partitions, topic.identity, (await broker.limits([name]))[name].compacted) == (
        (0, 1),
        "abc",
        True,
    )
    (record,) = (await broker.read(Partition(name, 0), 0)).records
    assert (record.timestamp_ms, record.headers) == (1234, [("rule", b"r"), ("data", b"x"), ("none", None)])

    client.hset(f"{name}:meta", "geowatch", 2)
    with pytest.raises(Unsupported, match="newer"):
        await broker.topics([name])
    client.delete(f"{name}:meta")


maybe = st.none() | st.binary(max_size=8)
names = st.sampled_from(["key", "data", "gw1:ts", "gw1:headers", "", "\udcff"]) | st.text(max_size=4)


@given(maybe, maybe, st.lists(st.tuples(names, maybe), max_size=5), st.none() | st.integers(0, 2**50))
def test_any_record_comes_back_as_written(key, value, headers, timestamp):
    fields = FIELDS.fields("topic", ProducerRecord(key, value, headers, timestamp))
    (record,) = FIELDS.records([[b"7-0", fields]])
    assert fields
    assert (record.key, record.value, list(record.headers)) == (key, value, headers)
    assert record.timestamp_ms == (7 if timestamp is None else timestamp)


async def test_samples_weigh_a_burst_by_its_entries_not_by_its_time(broker, client, name):
    await broker.create_topic(name, 1)
    partition = Partition(name, 0)
    earlier = (await broker.watermarks([name]))[partition]
    with client.pipeline(transaction=False) as pipeline:
        for millisecond in range(1000, 5000):
            pipeline.xadd(f"{name}:0", {"key": "steady"}, f"{millisecond}-0")
            for sequence in range(1, 4001) if millisecond in (1500, 4200) else ():
                pipeline.xadd(f"{name}:0", {"key": "burst"}, f"{millisecond}-{sequence}")
        pipeline.execute()
    later = (await broker.watermarks([name]))[partition]
    fetches = [
        await broker.sample(partition, earlier, later, (step * 37 + 50) % 100 / 100, 5) for step in range(100)
    ]
    keys = [record.key for fetched in fetches for record in fetched.records]
    assert keys.count(b"burst") / len(keys) == pytest.approx(2 / 3, abs=0.03)
