"""A group consumer pauses one partition alone, and stores metadata with its commits."""

import pytest

from geowatch.brokers import ProducerRecord
from tests.support.waiting import eventually


@pytest.fixture
async def consumer(backend, broker, name):
    backend.create_topic(name, 2)
    member = broker.group_consumer(name, f"{name}.group", "first")

    async def assigned():
        await member.poll(0.1)
        return len(member.assignment()) == 2

    await eventually(assigned)
    yield member
    await member.close()


async def write(broker, name, partition, numbers):
    await broker.write(name, [ProducerRecord(b"%d" % n, b"x", partition=partition) for n in numbers])


async def next_batch(consumer):
    [batch] = await eventually(lambda: consumer.poll(0.1))
    return batch.partition, [int(record.key) for record in batch.records], batch.records


async def test_records_that_are_given_back_come_again_after_resume(consumer, broker, name):
    await write(broker, name, 0, range(5))
    _, numbers, records = await next_batch(consumer)
    assert numbers == [0, 1, 2, 3, 4]
    consumer.pause(0, records[2].position)
    await consumer.produce_and_commit({})
    assert (await broker.commits(f"{name}.group", [name]))[name, 0].offset == 2

    await write(broker, name, 1, [7])
    assert (await next_batch(consumer))[:2] == (1, [7])
    await consumer.produce_and_commit({})
    consumer.resume(0)
    assert (await next_batch(consumer))[:2] == (0, [2, 3, 4])


async def test_metadata_is_stored_without_records_and_kept_until_a_new_epoch(consumer, broker, name):
    consumer.pause(0)
    consumer.set_metadata(0, "first")
    await consumer.produce_and_commit({})
    assert await consumer.committed_metadata([0, 1]) == {0: "first", 1: ""}

    consumer.resume(0)
    await write(broker, name, 0, [1])
    await next_batch(consumer)
    await consumer.produce_and_commit({})
    assert await consumer.committed_metadata([0]) == {0: "first"}

    consumer.pause(0)
    epoch = consumer.assignment()[0]
    await consumer.rewind()
    await write(broker, name, 0, [2])
    *_, records = await next_batch(consumer)
    assert consumer.assignment()[0] != epoch
    consumer.pause(0, records[0].position)
    await consumer.produce_and_commit({})
    assert await consumer.committed_metadata([0]) == {0: "first"}

    consumer.resume(0)
    assert (await next_batch(consumer))[1] == [2]
    await consumer.produce_and_commit({})
    assert await consumer.committed_metadata([0]) == {0: ""}
