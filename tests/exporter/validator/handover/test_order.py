"""Real workers keep order through changes of the salted set, for a plain consumer that is far behind."""

import asyncio
import contextlib
import json
import pickle

import h3
import pytest

from exporter.validator.handover.policy import HandoverPolicy
from exporter.validator.handover.status import HandoverWatcher
from exporter.validator.messages import WorkerConfig
from exporter.validator.worker.loop import WorkerLoop
from geowatch.config.daemon import Config
from geowatch.keys.partitioners import murmur2_partition
from geowatch.tasks import cancel_and_wait
from tests.support.handover import (
    PARTITIONS,
    RESOLUTION,
    UNITS,
    Fleet,
    by_bus_and_cell,
    by_cell,
    committed_by,
    fall_behind,
    hot_cells,
    reading,
    warm_up,
)
from tests.support.pipeline import headers_of
from tests.support.waiting import eventually

pytestmark = pytest.mark.timeout(600)
on_redis = pytest.mark.parametrize("backend", ["redis"], indirect=True)


def config_of(pipeline, stream=(), **validator):
    topics = {"input_topic": pipeline.input, "output_topic": pipeline.output, "dlq_topic": pipeline.dlq}
    watched = {"topic": pipeline.output, "entity_field": "vehicle", "group_pattern": f"{pipeline.output}.*"}
    return Config(
        kafka=pipeline.backend.settings.kafka,
        redis=pipeline.backend.settings.redis,
        validator={**topics, "group": pipeline.group, "rekey": True, **validator},
        streams=[watched | dict(stream)],
        salting={"topic": pipeline.salted},
    )


@contextlib.asynccontextmanager
async def working(pipeline, config):
    settings, policy = pipeline.backend.settings, HandoverPolicy.of(config)
    own = WorkerConfig(
        settings, config.validator, pipeline.salted, "vehicle", pickle.dumps(None), handover=policy
    )
    async with settings.connect() as broker:
        worker = WorkerLoop(broker, own, "worker")
        running = asyncio.create_task(worker.run())
        try:
            yield worker
        finally:
            worker.stop()
            await running


@contextlib.asynccontextmanager
async def watching(pipeline, config):
    async with pipeline.backend.settings.connect() as broker:
        watcher = HandoverWatcher(broker)
        running = asyncio.create_task(watcher.run(lambda: config))
        try:
            await eventually(lambda: watcher.state)
            yield watcher
        finally:
            await cancel_and_wait([running])


async def measured(watcher, version):
    def final():
        return next((own for own in watcher.state.overtaken if own.version == version and own.final), None)

    return await eventually(final, lambda: watcher.state)


async def change_while_behind(fleet, reader, kind, backlog):
    """Return the number of the backlog's first event."""
    start = await fall_behind(fleet, reader, backlog)
    await fleet.change(kind)
    await fleet.send(1000)
    await fleet.until_any(lambda marker: marker.holding and marker.awaited)
    reader.rate = 10_000
    await fleet.read_by(reader)
    await fleet.handed_over()
    return start


async def test_move_entity_undo_and_split_keep_order_for_a_consumer_that_is_15_000_behind(pipeline):
    fleet, config = Fleet(pipeline.create(PARTITIONS)), config_of(pipeline)
    async with working(pipeline, config), reading(pipeline) as reader:
        await warm_up(fleet, reader)
        for kind, unit in UNITS.items():
            start = await change_while_behind(fleet, reader, kind, 15_000)
            assert (kind, fleet.out_of_order(reader, unit, start)) == (kind, 0)
            after = range(start + 15_000, len(fleet.sent))
            hot_keys = {reader.numbers[number] for number in after if fleet.sent[number].cell in hot_cells()}
            assert {b":" in key for key in hot_keys} == {kind != "undo"}


async def test_an_immediate_handover_breaks_order_and_the_exporter_counts_by_how_much(pipeline):
    fleet, config = Fleet(pipeline.create(PARTITIONS)), config_of(pipeline, {"handover": "immediate"})
    async with working(pipeline, config), reading(pipeline) as reader, watching(pipeline, config) as watcher:
        await warm_up(fleet, reader)
        start = await fall_behind(fleet, reader, 15_000)
        await fleet.change("move")
        await fleet.send(2000, hot=True)
        await pipeline.drained()
        await eventually(lambda: watcher.state.overtaken)
        # The late partition is read only after the exporter has seen the new events committed.
        reader.rate, reader.skipped = 10_000, {murmur2_partition(hot_cells()[0].encode(), PARTITIONS)}
        await committed_by(pipeline, reader, start + 2000)
        for _ in range(4):
            await eventually(lambda seen=watcher.state.overtaken[0]: watcher.state.overtaken[0] is not seen)
        reader.skipped = set()
        await fleet.read_by(reader)
        overtaken = await measured(watcher, 1)
    count = fleet.out_of_order(reader, by_bus_and_cell, start)
    assert count > 5000
    assert (overtaken.group, overtaken.complete) == (reader.group, True)
    assert overtaken.events == count


async def test_a_second_change_a_new_worker_and_unequal_partition_counts_keep_order(pipeline):
    exactly_once = {"exactly_once": True} if pipeline.broker.kind == "kafka" else {}
    fleet, config = Fleet(pipeline.create(PARTITIONS, PARTITIONS + 1)), config_of(pipeline, **exactly_once)
    async with reading(pipeline) as reader, watching(pipeline, config) as watcher:
        async with working(pipeline, config):
            await warm_up(fleet, reader)
            await fall_behind(fleet, reader, 2000)
            await fleet.change("move")
            await fleet.send(500)
            await fleet.until_any(lambda marker: marker.holding)
        async with working(pipeline, config):
            await fleet.change("entity")
            await fleet.send(500)
            await eventually(
                lambda: watcher.state.awaited_groups == (reader.group,) and watcher.state.version == 2
            )
            assert all(state.held_records for state in watcher.state.in_phase("holding"))
            reader.rate = 10_000
            await fleet.read_by(reader)
            await eventually(lambda: not watcher.state.pending)
            assert (await measured(watcher, 2)).events == 0
    assert (fleet.out_of_order(reader, by_bus_and_cell), reader.repeats) == (0, 0)
    assert {key.partition(b":")[2][:1] for key in reader.numbers.values()} == {b"", b"2"}


@on_redis
async def test_a_stopped_group_ends_the_hold_and_the_change_is_made_when_it_reads_again(pipeline):
    fleet = Fleet(pipeline.create(PARTITIONS))
    async with reading(pipeline) as reader:
        config = config_of(pipeline, {"protect": [reader.group], "handover_timeout": 2})
        async with working(pipeline, config) as worker:
            await warm_up(fleet, reader)
            await fall_behind(fleet, reader, 500)
            await fleet.change("move")
            await fleet.send(500, hot=True)
            await pipeline.drained()
            abandoned = await fleet.until_any(lambda marker: marker.abandoned)
            assert (abandoned.version.number, worker.report().salted_version) == (0, 0)
            assert not any(b":" in record.key for record in await pipeline.records(pipeline.output))

            reader.rate = 10_000
            await fleet.handed_over()
            await fleet.send(10, hot=True)
            await fleet.read_by(reader)
    assert b":" in reader.numbers[len(fleet.sent) - 1]
    assert fleet.out_of_order(reader, by_cell) == 0


@on_redis
async def test_a_group_that_has_long_stopped_is_not_waited_for(pipeline):
    fleet = Fleet(pipeline.create(PARTITIONS))
    with pipeline.backend.client() as client:
        for shard in range(PARTITIONS):
            client.xgroup_create(f"{pipeline.output}:{shard}", f"{pipeline.output}.gone", "0")
    async with working(pipeline, config_of(pipeline, {"handover_timeout": 4})):
        await fleet.send(500)
        await pipeline.drained()
        await fleet.change("move")
        await fleet.handed_over()


@on_redis
async def test_an_undo_ends_a_hold_at_once(pipeline):
    fleet = Fleet(pipeline.create(PARTITIONS))
    async with working(pipeline, config_of(pipeline)), reading(pipeline) as reader:
        await warm_up(fleet, reader)
        await fall_behind(fleet, reader, 500)
        await fleet.change("move")
        await fleet.send(50, hot=True)
        await fleet.until_any(lambda marker: marker.holding)
        await fleet.change("undo")
        await pipeline.drained()
    assert not any(b":" in record.key for record in await pipeline.records(pipeline.output))


async def test_key_resolution_keys_a_topic_of_vehicles_by_cell_and_hands_over_in_order(pipeline):
    fleet = Fleet(pipeline.create(3, PARTITIONS), key=lambda fix: fix.bus)
    async with working(pipeline, config_of(pipeline, key_resolution=RESOLUTION)), reading(pipeline) as reader:
        await warm_up(fleet, reader)
        await change_while_behind(fleet, reader, "entity", 2000)
    assert fleet.out_of_order(reader, by_bus_and_cell) == 0

    inputs = {
        f"{partition}@{pipeline.broker.spell_position(record.position)}": json.loads(record.value)["event_id"]
        for partition, records in (await pipeline.partitions(pipeline.input)).items()
        for record in records
    }
    for partition, records in (await pipeline.partitions(pipeline.output)).items():
        for record in records:
            number, headers = json.loads(record.value)["event_id"], headers_of(record)
            fix, (cell, _, salt) = fleet.sent[number], record.key.decode().partition(":")
            assert (cell, bool(salt)) == (fix.cell, number >= 3000 and fix.cell in hot_cells())
            assert partition == murmur2_partition(record.key, PARTITIONS)
            assert (headers["original_key"], inputs[headers["source_position"]]) == (fix.bus, number)


@on_redis
async def test_key_resolution_needs_no_salted_set_and_can_make_cells_finer(pipeline):
    fleet = Fleet(pipeline.create(PARTITIONS))
    async with working(pipeline, config_of(pipeline, rekey=False, key_resolution=9)):
        await fleet.send(200)
        await pipeline.drained()
    keys = {
        json.loads(record.value)["event_id"]: record.key for record in await pipeline.records(pipeline.output)
    }
    assert keys == {n: h3.latlng_to_cell(fix.lat, fix.lon, 9).encode() for n, fix in enumerate(fleet.sent)}


@on_redis
async def test_every_event_can_carry_its_source_position(pipeline):
    fleet = Fleet(pipeline.create(1))
    async with working(pipeline, config_of(pipeline, source_header="all")):
        await fleet.send(3)
        await pipeline.drained()
    positions = [
        pipeline.broker.spell_position(record.position) for record in await pipeline.records(pipeline.input)
    ]
    assert list(map(headers_of, await pipeline.records(pipeline.output))) == [
        {"source_position": f"0@{position}"} for position in positions
    ]
