"""The validator with transactions, quotas and an output that refuses records."""

import random
import struct
import time

import pytest
from confluent_kafka import Consumer, Producer, TopicPartition

from geowatch.brokers import BrokerError, BrokerSettings, ConsumerOptions, ProducerRecord
from geowatch.brokers.kafka.client.admin import WriteRules
from geowatch.brokers.kafka.protocol.wire import KafkaRequest
from geowatch.brokers.kafka.rdkafka.producer import KafkaProducer
from geowatch.routing import Entry
from tests.support.pipeline import CELLS, event, headers_of, is_bad, number_of, store_salted
from tests.support.waiting import eventually
from tests.support.worker import worker_config, working

pytestmark = pytest.mark.parametrize("backend", ["kafka"], indirect=True)

STRICT = {"message_timestamp_before_max_ms": 3_600_000, "max_message_bytes": 20_000}


def noise(number, size):
    return random.Random(number).randbytes(size // 2).hex()


def refusable(number):
    """One event in ten is too old for a STRICT topic, and one in a hundred too large."""
    record = event(number, fill=noise(number, 60_000) if number % 100 == 7 else "")
    record.timestamp_ms = int(time.time() * 1000) - (7_200_000 if number % 10 == 3 else 0)
    return record


def expected_rule(number):
    if is_bad(number):
        return "STR_CRS_001"
    return "STR_LIMIT_001" if number % 100 == 7 else "STR_OUTPUT_001" if number % 10 == 3 else None


async def assert_each_once_and_in_order(pipeline):
    passed = []
    for records in (await pipeline.partitions(pipeline.output)).values():
        numbers = list(map(number_of, records))
        assert numbers == sorted(numbers)
        passed += numbers
    letters = [
        (number_of(letter), headers_of(letter)["rule"]) for letter in await pipeline.records(pipeline.dlq)
    ]
    outcomes = sorted([*letters, *((number, None) for number in passed)], key=lambda outcome: outcome[0])
    assert outcomes == [(number, expected_rule(number)) for number in range(pipeline.sent)]


@pytest.mark.parametrize("exactly_once", [False, True])
async def test_many_refusals_cost_one_refused_request(pipeline, monkeypatch, exactly_once):
    refused_rounds = []

    def count_refusals(*arguments):
        unsent = read_reports(*arguments)
        refused_rounds.extend(unsent[:1])
        return unsent

    read_reports = KafkaProducer._read_reports
    monkeypatch.setattr(KafkaProducer, "_read_reports", count_refusals)
    await pipeline.create(output_config=STRICT).write([refusable(number) for number in range(2000)])
    async with working(pipeline, exactly_once=exactly_once) as worker:
        await pipeline.drained()
    await assert_each_once_and_in_order(pipeline)
    assert len(refused_rounds) == 1
    refused = sum(count for (_, kind), count in worker.counts.partition_errors.items() if kind == "refused")
    assert refused == sum(
        expected_rule(number) in ("STR_LIMIT_001", "STR_OUTPUT_001") for number in range(2000)
    )


@pytest.mark.parametrize("exactly_once", [False, True])
async def test_refused_events_are_found_without_the_topic_s_settings(pipeline, monkeypatch, exactly_once):
    async def unknown(*_):
        return WriteRules()

    monkeypatch.setattr("geowatch.brokers.kafka.rdkafka.destination.write_rules", unknown)
    await pipeline.create(2, output_config=STRICT).write([refusable(number) for number in range(60)])
    async with working(pipeline, exactly_once=exactly_once):
        await pipeline.drained()
    await assert_each_once_and_in_order(pipeline)


async def test_in_a_transaction_a_refused_letter_repeats_no_event(pipeline, monkeypatch):
    async def unknown(*_):
        return WriteRules()

    monkeypatch.setattr("geowatch.brokers.kafka.rdkafka.destination.write_rules", unknown)
    pipeline.create(1, dlq_config={"max_message_bytes": 5000})
    await pipeline.write([event(0), event(46, fill=noise(0, 20_000)), event(1)])
    async with working(pipeline, exactly_once=True):
        await pipeline.drained()
    assert list(map(number_of, await pipeline.records(pipeline.output))) == [0, 1]
    assert [headers_of(pointer)["source_offset"] for pointer in await pipeline.records(pipeline.dlq)] == ["1"]


async def test_in_a_transaction_the_breaker_takes_back_what_was_written_before_the_refusals(pipeline):
    await pipeline.create(1, output_config=STRICT).write([refusable(number) for number in range(200)])
    keys = {"exactly_once": True, "breaker_window": 50}
    async with working(pipeline, breaker_share=0.08, **keys) as worker:
        await eventually(lambda: worker.pause_rule == "STR_OUTPUT_001")
        assert (await pipeline.committed(), await pipeline.records(pipeline.output)) == (0, [])
        worker.apply_config(worker_config(pipeline, **keys))
        await pipeline.drained()
    await assert_each_once_and_in_order(pipeline)


async def test_rekey_works_in_transactions(pipeline):
    cell = max(CELLS, key=CELLS.count)
    await pipeline.create().send(1000)
    await store_salted(pipeline, [Entry(topic=pipeline.output, cell=cell, by="entity", salts=(1, 2))])
    async with working(pipeline, exactly_once=True, rekey=True):
        await pipeline.drained()
    assert await pipeline.assert_nothing_lost() == 0
    keys = {record.key.decode() for record in await pipeline.records(pipeline.output)}
    assert {key for key in keys if key.startswith(cell)} == {f"{cell}:1", f"{cell}:2"}


async def test_a_member_that_was_replaced_in_mid_batch_cannot_commit(pipeline):
    await pipeline.create(1).send(1)
    stalled = pipeline.broker.group_consumer(pipeline.input, pipeline.group, "worker")
    stalled.options = ConsumerOptions(exactly_once=True)
    try:
        await eventually(lambda: stalled.poll(0.1))
        await stalled.produce(pipeline.output, [ProducerRecord(b"k", b"from the stalled member")])
        async with working(pipeline, member="worker", exactly_once=True):
            await pipeline.drained()
            with pytest.raises(BrokerError):
                await stalled.produce_and_commit({})
    finally:
        await stalled.close()
    assert list(map(number_of, await pipeline.records(pipeline.output))) == [0]


class SetQuota(KafkaRequest):
    """AlterClientQuotas, which confluent-kafka lacks."""

    KEY, VERSIONS, FLEXIBLE_FROM = 49, range(1), 1

    def __init__(self, client_id, bytes_per_second):
        self.client_id, self.rate = client_id, bytes_per_second

    def encode(self, out, version):
        out.count(1).count(1).text("client-id").text(self.client_id)
        out.count(1).text("producer_byte_rate").row("d??", self.rate, False, False)

    def decode(self, reply, version):
        return reply.row(struct.Struct(">8xh"))[0]


async def test_a_quota_slows_the_worker_and_repeats_nothing(pipeline, name, caplog):
    """The events are twice what the quota allows in its window, so the letter waits longer than `timeout`."""
    assert await pipeline.broker.cluster.ask_any(SetQuota(name, 20_000)) == 0
    await pipeline.create(1).write([event(number, fill=noise(number, 16_000)) for number in range(47)])
    limited = BrokerSettings(kafka={"bootstrap": pipeline.backend.bootstrap, "client_id": name, "timeout": 6})
    async with working(pipeline, limited) as worker:
        await pipeline.drained()
        assert "producer_byte_rate" in worker.error
    assert worker.counts.throttled_seconds > 6
    assert (await pipeline.assert_nothing_lost(), worker.counts.delivery_errors) == (0, 0)
    assert "producer_byte_rate" in caplog.text


async def test_a_worker_says_that_a_transaction_holds_its_commits(pipeline):
    bootstrap = pipeline.backend.bootstrap
    await pipeline.create(1).send(20)
    outsider = Consumer({"bootstrap.servers": bootstrap, "group.id": pipeline.group})
    holder = Producer({"bootstrap.servers": bootstrap, "transactional.id": f"{pipeline.group}.holder"})
    holder.init_transactions(60)
    holder.begin_transaction()
    offsets = [TopicPartition(pipeline.input, 0, 0)]
    holder.send_offsets_to_transaction(offsets, outsider.consumer_group_metadata(), 60)
    outsider.close()

    settings = BrokerSettings(kafka={"bootstrap": bootstrap, "timeout": 2})
    async with working(pipeline, settings, exactly_once=True) as worker:
        await eventually(lambda: "an open transaction holds them" in (worker.error or ""))
        holder.abort_transaction(60)
        await pipeline.drained()
    assert await pipeline.assert_nothing_lost() == 0
