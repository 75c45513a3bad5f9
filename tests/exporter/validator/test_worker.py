"""One worker, run in the test's own process against real brokers."""

import json
import random
import time
from unittest.mock import ANY

import h3
import pytest

from geowatch import __version__
from geowatch.brokers import BrokerSettings, ProducerRecord
from geowatch.keys.partitioners import murmur2_partition
from geowatch.routing import Entry, Router, SaltedSet
from geowatch.validation.checker import Checker
from tests.support.pipeline import CELLS, PLACES, event, headers_of, number_of, store_salted
from tests.support.waiting import eventually
from tests.support.worker import worker_config, working

on_kafka = pytest.mark.parametrize("backend", ["kafka"], indirect=True)


def random_text(size):
    """Text that does not compress below half."""
    return random.Random(size).randbytes(size // 2).hex()


async def test_a_valid_event_is_forwarded_and_a_dead_letter_has_its_reason_and_source(pipeline):
    pipeline.create()
    valid, invalid = event(0), event(46)
    valid.headers, valid.partition = [("trace", b"a")], 2
    invalid.headers, invalid.partition = [("trace", b"b"), ("retry_count", b"2")], 1
    await pipeline.write([valid, invalid])
    async with working(pipeline):
        await pipeline.drained()

    sources = await pipeline.partitions(pipeline.input)
    [(partition, [passed])] = (await pipeline.partitions(pipeline.output)).items()
    assert (partition, passed.key, list(passed.headers)) == (2, valid.key, valid.headers)
    assert json.loads(passed.value).items() > json.loads(valid.value).items()
    [letter] = await pipeline.records(pipeline.dlq)
    assert (letter.key, letter.value) == (invalid.key, invalid.value)
    headers = headers_of(letter)
    assert "3857" in headers.pop("reason")
    assert headers == {
        "trace": "b",
        "rule": "STR_CRS_001",
        "consumer_version": f"geowatch/{__version__}",
        "source_topic": pipeline.input,
        "source_partition": "1",
        "source_offset": str(pipeline.broker.spell_position(sources[1][0].position)),
        "source_timestamp": str(sources[1][0].timestamp_ms),
        "retry_count": "2",
        "letter_format": "1",
    }


@on_kafka
async def test_an_event_keeps_its_timestamp_and_a_tombstone_gets_a_letter(pipeline):
    pipeline.create(output_config={"retention_ms": -1})
    dated = event(0)
    dated.timestamp_ms = int(time.time() * 1000) - 60_000
    await pipeline.write([dated, ProducerRecord(b"gone", None)])
    async with working(pipeline):
        await pipeline.drained()
    assert [record.timestamp_ms for record in await pipeline.records(pipeline.output)] == [dated.timestamp_ms]
    [letter] = await pipeline.records(pipeline.dlq)
    assert (letter.key, letter.value, headers_of(letter)["rule"]) == (b"gone", None, "STR_PARSE_001")


async def test_keys_stay_in_order_on_an_output_with_another_partition_count(pipeline):
    pipeline.create(partitions=3, outputs=5)
    await pipeline.send(2000)
    async with working(pipeline):
        await pipeline.drained()
    await pipeline.assert_nothing_lost()
    for partition, records in (await pipeline.partitions(pipeline.output)).items():
        assert {murmur2_partition(record.key, 5) for record in records} == {partition}


async def test_shadow_mode_counts_but_neither_writes_nor_commits_for_the_real_group(pipeline):
    pipeline.create()
    await pipeline.send(470)
    async with working(pipeline, shadow=True, breaker_share=0.001) as worker:
        await pipeline.drained(f"{pipeline.group}.shadow")
    assert (worker.counts.valid, worker.counts.rejections) == (460, {"STR_CRS_001": 10})
    assert await pipeline.committed() == 0
    assert await pipeline.records(pipeline.output) == await pipeline.records(pipeline.dlq) == []


async def test_the_breaker_pauses_the_worker_until_the_rule_is_changed(pipeline):
    pipeline.create(partitions=1)
    await pipeline.send(500, crs="EPSG:2263")
    breaker = {"breaker_share": 0.2, "breaker_window": 100}
    async with working(pipeline, **breaker) as worker:
        await eventually(lambda: worker.state == "paused")
        assert (await pipeline.committed(), await pipeline.records(pipeline.dlq)) == (0, [])
        worker.apply_config(worker_config(pipeline, rules={"STR_CRS_001": "warn"}, **breaker))
        await pipeline.drained()
    assert await pipeline.numbers(pipeline.output) == set(range(500))
    assert (worker.state, worker.counts.warnings) == ("running", {"STR_CRS_001": 500})


@on_kafka
async def test_an_outcome_too_large_for_its_topic_ends_in_a_letter_or_a_pointer(pipeline):
    pipeline.create(1, output_config={"max_message_bytes": 10_000}, dlq_config={"max_message_bytes": 50_000})
    fills = ["", random_text(40_000), "x" * 40_000, random_text(400_000), ""]
    await pipeline.write([event(number, fill=fill) for number, fill in enumerate(fills)])
    async with working(pipeline) as worker:
        await pipeline.drained()

    assert [number_of(record) for record in await pipeline.records(pipeline.output)] == [0, 2, 4]
    whole, pointer = await pipeline.records(pipeline.dlq)
    assert (number_of(whole), headers_of(whole)["rule"]) == (1, "STR_LIMIT_001")
    assert "max.message.bytes" in headers_of(whole)["reason"]
    assert (pointer.value, headers_of(pointer)["source_offset"]) == (b"", "3")
    assert int(headers_of(pointer)["payload_omitted"]) == len(event(3, fill=fills[3]).value)
    assert (worker.counts.valid, worker.counts.rejected, worker.counts.pointers) == (3, 2, 1)


@pytest.mark.parametrize("backend", ["redis"], indirect=True)
async def test_on_redis_too_an_outcome_that_is_too_large_ends_in_a_pointer(pipeline):
    pipeline.create(1)
    await pipeline.write([event(0), event(1, fill="x" * 5000), event(2)])
    tight = BrokerSettings.model_validate({"redis": {"url": pipeline.backend.url, "max_record_bytes": 2000}})
    async with working(pipeline, tight):
        await pipeline.drained()
    assert [number_of(record) for record in await pipeline.records(pipeline.output)] == [0, 2]
    [pointer] = await pipeline.records(pipeline.dlq)
    assert (pointer.value, headers_of(pointer)["rule"]) == (b"", "STR_LIMIT_001")


@on_kafka
async def test_a_batch_that_takes_longer_than_the_group_s_session_is_still_committed(pipeline, monkeypatch):
    def slow_finish(*_):
        time.sleep(0.1)  # As GEOS does, it blocks the event loop.
        return finish(*_)

    finish = Checker._finish
    monkeypatch.setattr(Checker, "_finish", slow_finish)
    monkeypatch.setattr("geowatch.validation.checker._STEP_EVENTS", 1)
    monkeypatch.setattr("geowatch.brokers.kafka.rdkafka.member.SESSION_SECONDS", 3)
    pipeline.create(1)
    await pipeline.send(40, geometry="LINESTRING (1 2, 3 4)")
    async with working(pipeline):
        await pipeline.drained()
    await pipeline.assert_nothing_lost()


@on_kafka
async def test_an_event_that_the_broker_refuses_becomes_a_letter(pipeline):
    pipeline.create(1, output_config={"message_timestamp_before_max_ms": 3_600_000})
    events = [event(number) for number in range(20)]
    events[7].timestamp_ms = int(time.time() * 1000) - 7_200_000
    await pipeline.write(events)
    async with working(pipeline) as worker:
        await pipeline.drained()
    assert [number_of(record) for record in await pipeline.records(pipeline.output)] == [
        *range(7),
        *range(8, 20),
    ]
    [letter] = await pipeline.records(pipeline.dlq)
    assert (number_of(letter), headers_of(letter)["rule"]) == (7, "STR_OUTPUT_001")
    assert worker.counts.delivery_errors >= 1


@on_kafka
async def test_nothing_is_read_or_created_while_a_topic_is_missing(pipeline):
    pipeline.backend.create_topic(pipeline.input, 3)
    pipeline.backend.create_topic(pipeline.output, 3)
    await pipeline.send(100)
    async with working(pipeline) as worker:
        await eventually(lambda: worker.state == "waiting" and pipeline.dlq in worker.error)
        assert (await pipeline.committed(), await pipeline.broker.topics([pipeline.dlq])) == (0, {})
        pipeline.backend.create_topic(pipeline.dlq, 1)
        await pipeline.drained()
    await pipeline.assert_nothing_lost()


async def test_rekey_gives_the_keys_that_a_following_producer_would(pipeline):
    pipeline.create(partitions=12)
    by_entity, split = sorted(set(CELLS), key=CELLS.count)[-2:]
    entries = (
        Entry(topic=pipeline.output, cell=by_entity, by="entity", salts=(4, 8, 15), separator="#"),
        Entry(topic=pipeline.output, cell=split, by="child", salts=tuple(range(10, 17))),
    )
    async with working(pipeline, rekey=True) as worker:
        await eventually(lambda: worker.salted_version == 0)
        await store_salted(pipeline, entries)
        await eventually(lambda: worker.salted_version == 1)
        await pipeline.send(1000)
        await pipeline.drained()

    router, salted = Router(7, SaltedSet(topic=pipeline.output, entries=entries)), 0
    for partition, records in (await pipeline.partitions(pipeline.output)).items():
        for record in records:
            lon, lat = PLACES[number_of(record) % len(PLACES)]
            cell = h3.latlng_to_cell(lat, lon, 7)
            assert record.key == router.key(lat, lon, json.loads(record.value)["vehicle"])
            assert partition == murmur2_partition(record.key, 12)
            added = {"original_key": cell, "source_position": ANY} if cell in (by_entity, split) else {}
            assert headers_of(record) == added
            salted += cell in (by_entity, split)
    assert worker.counts.rekeyed == salted > 100


@on_kafka
async def test_a_tombstone_can_be_passed_on_but_a_record_without_a_key_cannot(pipeline):
    pipeline.create(1)
    await pipeline.write(
        [event(0), ProducerRecord(b"gone", None, [("op", b"d")]), ProducerRecord(None, None)]
    )
    async with working(pipeline, tombstones="pass") as worker:
        await pipeline.drained()
    _, tombstone = await pipeline.records(pipeline.output)
    assert (tombstone.key, tombstone.value, headers_of(tombstone)) == (b"gone", None, {"op": "d"})
    assert (worker.counts.valid, worker.counts.rejections) == (2, {"STR_PARSE_001": 1})


async def test_a_new_group_can_start_at_the_end_and_then_keeps_its_place(pipeline):
    await pipeline.create().send(30)
    async with working(pipeline, start="latest"):
        await pipeline.drained()
    await pipeline.send(10)
    async with working(pipeline, start="latest"):
        await pipeline.drained()
    assert await pipeline.numbers(pipeline.output) == set(range(30, 40))
