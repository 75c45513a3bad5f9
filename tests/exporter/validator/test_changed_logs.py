"""An input whose log no longer matches the group's commit."""

import pytest

from geowatch.brokers import Watermarks
from geowatch.brokers.kafka.rdkafka.resume import LogPosition, StoredCommit, resumption
from tests.exporter.validator.test_kafka_input import produce, producer_for
from tests.support.commits import commit
from tests.support.waiting import eventually
from tests.support.worker import working

on_kafka = pytest.mark.parametrize("backend", ["kafka"], indirect=True)


@pytest.mark.parametrize(
    ("offset", "source", "epoch_end", "expected"),
    [
        (150, "here/topic", 200, (LogPosition(150, 4), None, 0)),
        (150, "", -1, (LogPosition(150), None, 0)),
        (150, "here/", 200, (LogPosition(150, 4), None, 0)),
        (150, "elsewhere/other", -1, (LogPosition(150), None, 0)),
        (150, "here/earlier", 200, (LogPosition(100), "recreated", 0)),
        (150, "here/topic", 120, (LogPosition(120), "truncated", 0)),
        (250, "here/topic", 120, (LogPosition(120), "truncated", 0)),
        (150, "here/topic", 90, (LogPosition(100), "truncated", 10)),
        (70, "here/topic", 100, (LogPosition(100), "expired", 30)),
        (205, "", -1, (LogPosition(200), "past_end", 0)),
    ],
)
def test_where_reading_goes_on(offset, source, epoch_end, expected):
    stored = StoredCommit(LogPosition(offset, 4), "", source)
    found = resumption(stored, "here/topic", Watermarks(100, 200, 100, 200), epoch_end)
    assert (found.position, found.reason, found.lost) == expected


def recreate_and_fill(pipeline, numbers):
    """This blocks the event loop, so a worker is held meanwhile. librdkafka's own threads go on."""
    pipeline.backend.delete_topic(pipeline.input)
    pipeline.backend.create_topic(pipeline.input, 3)
    produce(pipeline, producer_for(pipeline), numbers)
    pipeline.sent = len(numbers)


@on_kafka
async def test_a_topic_that_is_recreated_and_filled_past_the_old_offsets_is_read_whole(pipeline):
    await pipeline.create().send(400)
    async with working(pipeline, exactly_once=True) as worker:
        await pipeline.drained()
        recreate_and_fill(pipeline, range(400, 2400))
        await pipeline.drained()
    assert worker.counts.resets["recreated"]
    assert await pipeline.numbers(pipeline.output) | await pipeline.numbers(pipeline.dlq) == set(range(2400))
    assert len(await pipeline.records(pipeline.output) + await pipeline.records(pipeline.dlq)) == 2400


@on_kafka
async def test_a_late_commit_for_the_deleted_topic_skips_nothing_on_the_new_one(pipeline):
    pipeline.create()
    old_id = (await pipeline.broker.topics([pipeline.input]))[pipeline.input].identity
    recreate_and_fill(pipeline, range(300))
    admin = pipeline.backend.admin()
    source = f"\n{admin.list_topics(pipeline.input, timeout=90).cluster_id}/{old_id}"
    commit(pipeline.backend, pipeline.group, pipeline.input, dict.fromkeys(range(3), 5), source)
    async with working(pipeline) as worker:
        await pipeline.drained()
    assert worker.counts.resets == {"recreated": 3}
    await pipeline.assert_nothing_lost()


@on_kafka
async def test_after_a_commit_past_the_end_reading_goes_on_at_the_end(pipeline, caplog):
    await pipeline.create(1).send(20)
    commit(pipeline.backend, pipeline.group, pipeline.input, {0: 25})
    async with working(pipeline) as worker:
        await pipeline.drained()
        await pipeline.send(10)
        await pipeline.drained()
    assert await pipeline.numbers(pipeline.output) == set(range(20, 30))
    assert worker.counts.resets == {"past_end": 1}
    assert "is 5 past the end of the log. Reading goes on at offset 20." in caplog.text


async def test_a_recreated_topic_is_read_from_its_start_although_new_groups_start_at_the_end(pipeline):
    await pipeline.create().send(30)
    async with working(pipeline, start="latest") as worker:
        await pipeline.drained()
        await pipeline.broker.delete_topic(pipeline.input)
        pipeline.backend.create_topic(pipeline.input, 3)
        await pipeline.send(100)

        async def all_written():
            found = await pipeline.numbers(pipeline.output) | await pipeline.numbers(pipeline.dlq)
            return found == set(range(30, 130))

        await eventually(all_written, every=0.3)
    assert worker.counts.resets["recreated"]
