"""What only real Kafka shows of records: codecs, transactions, limits, retention and compaction."""

import asyncio
import random
import time

import pytest
from aiokafka import AIOKafkaProducer
from confluent_kafka import Producer, TopicPartition
from confluent_kafka.admin import NewPartitions

from geowatch.brokers import (
    BrokerDown,
    BrokerSettings,
    HeadRecord,
    Partition,
    ProducerRecord,
    Refused,
    TooLarge,
    TopicLimits,
)
from geowatch.brokers.kafka.client import reading
from geowatch.brokers.kafka.protocol import batches
from geowatch.brokers.kafka.protocol.fetch import FetchCall, FetchPosition
from tests.support.waiting import eventually

pytestmark = pytest.mark.parametrize("backend", ["kafka"], indirect=True)

BASE_TIME = time.time_ns() // 1_000_000


@pytest.fixture
def first(backend, name):
    backend.create_topic(name, 1)
    return Partition(name, 0)


def producer_for(backend, **config):
    return Producer({"bootstrap.servers": backend.bootstrap, "log_level": 0, **config})


def send(producer, partition, *values):
    for value in values:
        producer.produce(partition.topic, value, partition=partition.number)
    assert producer.flush(90) == 0


async def values_in(broker, partition):
    return [record.value async for record in broker.scan(partition, 0, 2**40)]


async def ends_at(broker, partition, end):
    async def reached():
        call = FetchCall({partition: FetchPosition(0, 1)})
        return (await broker.cluster.ask_leader(partition, "Read", call)).partitions[
            partition
        ].stable_end == end

    await eventually(reached)


@pytest.mark.parametrize("codec", ["gzip", "snappy", "lz4", "zstd"])
async def test_every_codec_is_read_as_either_client_writes_it(backend, broker, first, codec):
    values = [b"%d " % n * 2000 for n in range(30)]
    send(producer_for(backend, **{"compression.type": codec, "linger.ms": 100}), first, *values)
    async with AIOKafkaProducer(bootstrap_servers=backend.bootstrap, compression_type=codec) as producer:
        await asyncio.gather(*[await producer.send(first.topic, value) for value in values])
    assert await values_in(broker, first) == values * 2
    assert (await broker.read(first, 0)).fetched_bytes < sum(map(len, values))


async def test_only_committed_records_are_seen_and_markers_are_not_head_records(backend, broker, first):
    aborting, other = (producer_for(backend, **{"transactional.id": f"{first.topic}-{n}"}) for n in range(2))
    for producer in (aborting, other):
        producer.init_transactions(90)
        producer.begin_transaction()
    send(aborting, first, b"aborted")
    send(other, first, b"committed")
    send(aborting, first, b"aborted too")
    assert await values_in(broker, first) == []
    assert (await broker.watermarks([first.topic]))[first].end == 3
    assert await broker.head_records({first: 0}, 10_000) == {first: HeadRecord(True, None)}

    aborting.abort_transaction(90)
    other.commit_transaction(90)
    await ends_at(broker, first, 5)
    assert await broker.head_records({first: 2}, 10_000) == {first: HeadRecord(False, None)}
    aborting.begin_transaction()
    send(aborting, first, b"later")
    aborting.commit_transaction(90)
    await ends_at(broker, first, 7)

    assert await values_in(broker, first) == [b"committed", b"later"]
    assert (await broker.read(first, 2, max_bytes=1))[:2] == ([], 3)
    assert (await broker.head_records({first: 2}, 10_000))[first].exists
    assert await broker.head_records({first: 6}, 10_000) == {first: HeadRecord(False, None)}
    page = await broker.read_back(first, 0, 7, 2)
    assert [record.value for record in page.records] == [b"later", b"committed"]


async def test_an_open_transaction_holds_the_stable_end_and_is_named(backend, broker, first):
    async def stable_end():
        return (await broker.stable_ends(await broker.watermarks([first.topic]))).get(first)

    earlier = await broker.watermarks([first.topic])
    send(producer_for(backend), first, b"plain")
    assert await broker.stable_ends(earlier) == {first: 0}
    assert (await stable_end(), await broker.open_transactions([first])) == (1, {})

    hanging = producer_for(backend, **{"transactional.id": first.topic, "transaction.timeout.ms": 600_000})
    hanging.init_transactions(90)
    hanging.begin_transaction()
    send(hanging, first, b"open", b"open too")
    transaction = (await broker.open_transactions([first]))[first]
    assert (await stable_end(), transaction.first_offset, transaction.transactional_id) == (1, 1, first.topic)
    assert BASE_TIME <= transaction.last_write_ms <= time.time() * 1000

    hanging.commit_transaction(90)
    await ends_at(broker, first, 4)
    assert (await stable_end(), await broker.open_transactions([first])) == (4, {})


async def test_an_empty_fetch_from_slow_remote_storage_is_not_the_end(backend, broker, first, monkeypatch):
    await broker.write(first.topic, [ProducerRecord(b"k", b"old", (), BASE_TIME)])
    decode, slow_fetches = FetchCall.decode, 1

    def as_tiered_storage(*arguments):
        nonlocal slow_fetches
        reply, slow_fetches = decode(*arguments), slow_fetches - 1
        if slow_fetches >= 0:
            reply.partitions[first] = reply.partitions[first]._replace(data=b"")
        return reply

    monkeypatch.setattr(FetchCall, "decode", as_tiered_storage)
    assert await broker.head_records({first: 0}, 10_000) == {}
    assert await broker.head_records({first: 0}, 10_000) == {first: HeadRecord(True, BASE_TIME)}
    slow_fetches = 2
    assert [record.value for record in (await broker.read_back(first, 0, 1, 10)).records] == [b"old"]
    slow_fetches = 2
    assert await values_in(broker, first) == [b"old"]

    slow_fetches = float("inf")
    monkeypatch.setattr(reading, "retry", lambda attempt, _: attempt())
    with pytest.raises(BrokerDown, match="Remote storage may be slow"):
        await broker.read_back(first, 0, 1, 10)


async def test_a_sample_reports_and_limits_what_it_expands(backend, broker, first):
    earlier, size = (await broker.watermarks([first.topic]))[first], 2 << 20
    producer = producer_for(backend, **{"compression.type": "zstd", "message.max.bytes": 2 * size})
    for _ in range(3):
        send(producer, first, bytes(size))
    later = (await broker.watermarks([first.topic]))[first]
    fetched = await broker.sample(first, earlier, later, 0, 3)
    assert len(fetched.records) == 1
    assert fetched.fetched_bytes < 10_000 < size < fetched.expanded_bytes < 2 * size


async def test_reads_below_the_start_of_the_log_begin_at_its_start(backend, broker, first):
    await broker.write(first.topic, [ProducerRecord(b"k", b"%d" % n, (), BASE_TIME + n) for n in range(10)])
    admin = backend.admin()
    for deleted in admin.delete_records([TopicPartition(first.topic, 0, 6)], request_timeout=90).values():
        deleted.result()
    assert (await broker.watermarks([first.topic]))[first][:2] == (6, 10)
    assert await values_in(broker, first) == [b"6", b"7", b"8", b"9"]
    assert await broker.head_records({first: 2}, 10_000) == {first: HeadRecord(True, BASE_TIME + 6)}
    page = await broker.read_back(first, 0, 10, 50)
    assert (len(page.records), page.next_position) == (4, 0)


async def test_gaps_left_by_compaction_hang_nothing(backend, broker, name):
    backend.create_topic(name, 1, cleanup_policy="compact", segment_ms=1, min_cleanable_dirty_ratio=0)
    first = Partition(name, 0)
    await broker.write(name, [ProducerRecord(b"kept", b"first")] + [ProducerRecord(b"again", b"old")] * 2000)

    async def compacted():
        await broker.write(name, [ProducerRecord(b"again", b"new")])
        return b"old" not in await values_in(broker, first)

    await eventually(compacted, every=0.3)
    assert (await broker.read(first, 1)).next_position > 1
    assert (await broker.head_records({first: 1}, 1 << 20))[first].exists
    page = await broker.read_back(first, 0, 2001, 5)
    assert ([record.value for record in page.records], page.next_position) == ([b"first"], 0)
    with pytest.raises(Refused, match="without a key"):
        await broker.write(name, [ProducerRecord(None, b"v")])


async def test_head_records_reads_batches_larger_than_its_first_fetch(backend, broker, name):
    backend.create_topic(name, 6)
    noise = random.Random(2)
    await broker.write(
        name, [ProducerRecord(None, noise.randbytes(40_000), (), BASE_TIME + n, n) for n in range(6)]
    )
    positions = {Partition(name, n): 0 for n in (4, 1, 0, 2, 3, 5)}
    assert await broker.head_records(positions, 1 << 20) == {
        p: HeadRecord(True, BASE_TIME + p.number) for p in positions
    }
    assert list(await broker.head_records(positions, 1000)) == [Partition(name, 4)]


async def test_limits_come_from_the_topic(backend, broker, name):
    backend.create_topic(
        name, 1, cleanup_policy="compact,delete", retention_ms=90_000, max_message_bytes=5000
    )
    backend.create_topic(f"{name}-forever", 1, retention_ms=-1)
    limits = await broker.limits([name, f"{name}-forever"])
    assert limits[name] == TopicLimits(True, True, 90, 5000)
    assert (limits[f"{name}-forever"].compacted, limits[f"{name}-forever"].retention_seconds) == (False, None)


async def test_an_oversized_record_is_refused_before_any_is_sent(backend, broker, name):
    backend.create_topic(name, 2, max_message_bytes=5000)
    noise = random.Random(3)
    fitting = [ProducerRecord(None, noise.randbytes(4800), partition=0) for _ in range(20)]
    with pytest.raises(TooLarge, match=r"takes 5,000: raise the topic's max\.message\.bytes"):
        await broker.write(name, [*fitting, ProducerRecord(None, noise.randbytes(5000), partition=1)])
    assert [log.end for log in (await broker.watermarks([name])).values()] == [0, 0]
    await broker.write(name, fitting)
    assert await values_in(broker, Partition(name, 0)) == [record.value for record in fitting]


async def test_writes_go_on_after_the_broker_rejects_a_batch(backend, broker, name):
    backend.create_topic(name, 1, message_timestamp_before_max_ms=3_600_000)
    await broker.write(name, [ProducerRecord(b"k", b"before")])
    with pytest.raises(Refused, match="INVALID_TIMESTAMP"):
        await broker.write(name, [ProducerRecord(b"k", b"ancient", (), 1000)])
    await broker.write(name, [ProducerRecord(b"k", b"after")])
    assert await values_in(broker, Partition(name, 0)) == [b"before", b"after"]


@pytest.mark.parametrize(
    ("compression", "attributes"), [(None, 4), ("lz4", 3), ("snappy", 2), ("gzip", 1), ("none", 0)]
)
async def test_writes_are_idempotent_batches_in_the_chosen_codec(backend, first, compression, attributes):
    keys = {"bootstrap": backend.bootstrap} | ({"compression": compression} if compression else {})
    async with BrokerSettings(kafka=keys).connect() as broker:
        await broker.write(first.topic, [ProducerRecord(b"k", b"v" * 100)] * 1000)
        reply = await broker.cluster.ask_leader(first, "Read", FetchCall({first: FetchPosition(0, 1 << 20)}))
    header = batches.BatchHeader._make(batches.HEADER.unpack_from(reply.partitions[first].data))
    assert (header.records, header.attributes) == (1000, attributes)
    assert header.producer >= 0


async def test_only_a_record_without_a_timestamp_gets_the_current_time(broker, first):
    before = time.time_ns() // 1_000_000
    await broker.write(first.topic, [ProducerRecord(None, b"v", (), own, 0) for own in (5, -1, None)])
    old, absent, new = (record.timestamp_ms for record in (await broker.read(first, 0)).records)
    assert (old, absent) == (5, None)
    assert new >= before


async def test_a_header_name_that_cannot_be_encoded_fails_only_its_own_write(broker, first):
    with pytest.raises(UnicodeEncodeError):
        await broker.write(first.topic, [ProducerRecord(None, b"bad", [("\ud800", b"")], None, 0)])
    await broker.write(first.topic, [ProducerRecord(None, b"good", (("né", None),), None, 0)])
    [record] = (await broker.read(first, 0)).records
    assert (record.value, record.headers) == (b"good", [("né", None)])


async def test_a_writer_follows_a_topic_that_grows_or_is_made_again(backend, broker, first):
    await broker.write(first.topic, [ProducerRecord(b"k", b"v")] * 3)
    backend.delete_topic(first.topic)
    backend.create_topic(first.topic, 1)
    assert await broker.write(first.topic, [ProducerRecord(b"k", b"v")]) == [(0, 0)]
    admin = backend.admin()
    admin.create_partitions([NewPartitions(first.topic, 2)], request_timeout=90)[first.topic].result()
    await eventually(lambda: len(backend.leaders(first.topic)) == 2)
    assert await broker.write(first.topic, [ProducerRecord(b"k", b"v", partition=1)]) == [(1, 0)]


async def test_a_name_that_kafka_forbids_is_refused(broker):
    with pytest.raises(Refused, match="letters, digits"):
        await broker.create_topic("no spaces", 1)
