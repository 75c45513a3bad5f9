"""The validator with Kafka's own features: codecs, transactions, retention and added partitions."""

import pytest
from aiokafka.protocol.produce import ProduceRequest
from aiokafka.record.default_records import DefaultRecordBatchBuilder
from aiokafka.record.util import calc_crc32c
from confluent_kafka import Producer, TopicPartition
from confluent_kafka.admin import NewPartitions

from geowatch.brokers import Partition
from geowatch.brokers.interface import MAX_EXPANDED_BYTES
from tests.support.exporter import geowatch
from tests.support.machine import data
from tests.support.pipeline import event, headers_of, number_of
from tests.support.waiting import eventually, until
from tests.support.worker import working

pytestmark = pytest.mark.parametrize("backend", ["kafka"], indirect=True)


def producer_for(pipeline, **options):
    settings = {"bootstrap.servers": pipeline.backend.bootstrap, "enable.idempotence": True, "linger.ms": 50}
    return Producer(settings | {key.replace("_", "."): value for key, value in options.items()})


def produce(pipeline, producer, numbers, **fields):
    for record in (event(number, **fields) for number in numbers):
        producer.produce(pipeline.input, record.value, record.key)
    assert producer.flush(90) == 0


async def test_input_in_all_four_codecs_is_read(pipeline):
    pipeline.create()
    for codec in ("gzip", "snappy", "lz4", "zstd"):
        produce(
            pipeline,
            producer_for(pipeline, compression_type=codec),
            range(pipeline.sent, pipeline.sent + 500),
        )
        pipeline.sent += 500
    async with working(pipeline):
        await pipeline.drained()
    await pipeline.assert_nothing_lost()


async def test_aborted_events_get_no_outcome_and_the_commit_passes_the_markers(pipeline):
    pipeline.create()
    producer = producer_for(pipeline, transactional_id=pipeline.input)
    producer.init_transactions(90)
    for numbers, end_transaction in [
        (range(9000, 9100), producer.abort_transaction),
        (range(100), producer.commit_transaction),
        (range(9100, 9200), producer.abort_transaction),
        (range(100, 200), producer.commit_transaction),
        (range(9200, 9300), producer.abort_transaction),
    ]:
        producer.begin_transaction()
        produce(pipeline, producer, numbers)
        end_transaction(90)
    pipeline.sent = 200
    async with working(pipeline):
        await pipeline.drained()
    await pipeline.assert_nothing_lost()


async def test_a_batch_that_expands_beyond_the_limit_ends_in_a_pointer(pipeline):
    pipeline.create(partitions=1)
    producer = producer_for(pipeline, compression_type="zstd", message_max_bytes=2 * MAX_EXPANDED_BYTES)
    produce(pipeline, producer, [0])
    produce(pipeline, producer, [1], fill="x" * MAX_EXPANDED_BYTES)
    produce(pipeline, producer, [2])
    pipeline.sent = 3
    async with working(pipeline):
        await pipeline.drained()
    assert await pipeline.numbers(pipeline.output) == {0, 2}
    [headers] = map(headers_of, await pipeline.records(pipeline.dlq))
    assert (headers["rule"], headers["source_offset"]) == ("STR_LIMIT_001", "1")
    assert headers["payload_omitted"] == "unknown"


async def test_a_header_name_that_is_not_utf8_holds_up_no_event(pipeline):
    pipeline.create(partitions=1)
    await pipeline.send(1)
    builder = DefaultRecordBatchBuilder(2, 0, 0, -1, -1, -1, 1 << 20)
    builder.append(0, None, b"k", event(1).value, [("né", b"v")])
    data = bytes(builder.build()).replace("é".encode(), b"\xff\xff")
    data = data[:17] + calc_crc32c(data[21:]).to_bytes(4) + data[21:]
    request = ProduceRequest(None, -1, 60_000, [(pipeline.input, [(0, data)])])
    await pipeline.broker.cluster.ask_leader(Partition(pipeline.input, 0), "Write", request)
    pipeline.sent += 1
    async with working(pipeline):
        await pipeline.drained()
        await pipeline.send(1)
        await pipeline.drained()
    assert [headers_of(record) for record in await pipeline.records(pipeline.output)] == [
        {},
        {"n\ufffd\ufffd": "v"},
        {},
    ]


async def test_reading_goes_on_from_the_start_of_the_log_when_the_commit_has_expired(pipeline, caplog):
    pipeline.create(partitions=1)
    await pipeline.send(10)
    async with working(pipeline):
        await pipeline.drained()
    await pipeline.send(20)
    admin = pipeline.backend.admin()
    for deletion in admin.delete_records([TopicPartition(pipeline.input, 0, 20)]).values():
        deletion.result()
    async with working(pipeline) as worker:
        await pipeline.drained()
    assert await pipeline.numbers(pipeline.output) == {*range(10), *range(20, 30)}
    assert (worker.counts.partition_errors, worker.counts.resets) == ({(0, "lost"): 10}, {"expired": 1})
    assert "Offset 10 of" in caplog.text


async def test_a_worker_that_stops_leaves_the_group_at_once(pipeline, monkeypatch):
    monkeypatch.setattr("geowatch.brokers.kafka.rdkafka.member.LEAVE_SECONDS", 60)
    monkeypatch.setattr("geowatch.brokers.kafka.rdkafka.client.CLOSE_SECONDS", 60)
    await pipeline.create().send(10)
    async with working(pipeline):
        await pipeline.drained()
    assert (await pipeline.broker.members(pipeline.group)).members == 0


async def test_added_partitions_are_read_too(pipeline):
    pipeline.create(partitions=1)
    async with working(pipeline):
        await pipeline.send(10)
        await pipeline.drained()
        admin = pipeline.backend.admin()
        admin.create_partitions([NewPartitions(pipeline.input, 2)])[pipeline.input].result()

        async def added():
            return Partition(pipeline.input, 1) in await pipeline.broker.watermarks([pipeline.input])

        await eventually(added)
        late = event(10)
        late.partition = 1
        await pipeline.write([late])
        await pipeline.drained()
    assert await pipeline.numbers(pipeline.output) == set(range(11))


async def test_one_pass_of_the_taxi_file_gives_19815_events_and_185_letters(pipeline, start_exporter):
    zones, taxis = data("areas/nyc_taxi_zones.geojson"), data("events/nyc_taxi_pickups.csv.gz")
    pipeline.create(partitions=12)
    exporter = start_exporter(pipeline.config(areas=zones, area_id="OBJECTID"))
    fed = geowatch("feed", taxis, "--bootstrap", pipeline.backend.bootstrap, "--topic", pipeline.input)
    assert fed.returncode == 0, fed.stderr
    pipeline.sent = 20_000
    await pipeline.drained()

    assert len(await pipeline.numbers(pipeline.output)) == 19_815
    rules = {number_of(letter): headers_of(letter)["rule"] for letter in await pipeline.records(pipeline.dlq)}
    assert list(rules.values()) == ["STR_AOI_001"] * 185
    until(lambda: exporter.metric("spatial_validator_events_total", outcome="valid") == 19_815)
    until(lambda: exporter.metric("spatial_validator_rejections_total", rule="STR_AOI_001") == 185)
