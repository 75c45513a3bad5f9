"""What every broker's consumer promises."""

import asyncio
import contextlib
from collections import defaultdict

import pytest
from confluent_kafka import Consumer

from geowatch.brokers import BrokerError, NoSuchTopic, Partition, ProducerRecord
from tests.support.waiting import eventually

PARTITIONS = 4


class CopyHarness:
    """An input topic, an output topic and a group between them."""

    def __init__(self, broker, name):
        self.broker = broker
        self.input, self.output, self.group = f"{name}.in", f"{name}.out", f"{name}.group"
        self.consumers = []
        self.sent = 0

    def join(self):
        self.consumers.append(
            self.broker.group_consumer(self.input, self.group, f"member-{len(self.consumers)}")
        )
        return self.consumers[-1]

    async def send(self, count, padding=b""):
        numbers = range(self.sent, self.sent + count)
        self.sent += count
        records = [ProducerRecord(b"%d" % n, b"v" + padding, partition=n % PARTITIONS) for n in numbers]
        await self.broker.write(self.input, records)

    def copies(self, batches):
        return {
            self.output: [
                ProducerRecord(r.key, r.value, r.headers, r.timestamp_ms, batch.partition)
                for batch in batches
                for r in batch.records
            ]
        }

    async def copy(self, consumer):
        batches = await consumer.poll(0.1)
        await consumer.produce_and_commit(self.copies(batches))
        return batches

    async def copy_all(self, consumer):
        async def done():
            await self.copy(consumer)
            return await self.committed() == self.sent

        await eventually(done, every=0)

    async def committed(self):
        return sum(c.offset for c in (await self.broker.commits(self.group, [self.input])).values())

    async def arrived(self):
        """The output's numbers, by partition."""
        found = {}
        for partition, log in (await self.broker.watermarks([self.output])).items():
            records = self.broker.scan(partition, log.start_position, log.end_position)
            found[partition.number] = [int(record.key) async for record in records]
        return found

    def everything(self):
        return {number: list(range(number, self.sent, PARTITIONS)) for number in range(PARTITIONS)}


@pytest.fixture
async def harness(backend, broker, name):
    harness = CopyHarness(broker, name)
    backend.create_topic(harness.input, PARTITIONS)
    backend.create_topic(harness.output, PARTITIONS)
    yield harness
    for consumer in harness.consumers:
        await consumer.close()


def some(consumer):
    return eventually(lambda: consumer.poll(0.1), every=0)


async def test_a_new_group_copies_everything_from_the_start_once(harness):
    await harness.send(100)
    consumer = harness.join()
    await harness.copy_all(consumer)
    await harness.send(30)
    await harness.copy_all(consumer)
    assert await harness.arrived() == harness.everything()
    assert await consumer.poll(0.05) == []


async def test_records_arrive_as_they_were_written(harness):
    headers = [("trace", b"\xff1"), ("trace", b"2")]
    [written] = await harness.broker.write(
        harness.input, [ProducerRecord(None, b"\x00\xfe", headers, partition=2)]
    )
    [(partition, [record])] = await some(harness.join())
    assert (partition, record.position) == written
    assert (record.key, record.value, list(record.headers)) == (None, b"\x00\xfe", headers)


async def test_an_empty_commit_is_harmless_before_and_while_the_group_forms(harness):
    consumer = harness.join()
    await consumer.produce_and_commit({})
    await consumer.rewind()
    assert await consumer.poll(0) == []
    await consumer.produce_and_commit({harness.output: []})
    await harness.send(8)
    await harness.copy_all(consumer)
    assert await harness.arrived() == harness.everything()


async def test_records_come_again_after_a_rewind(harness):
    consumer = harness.join()
    await harness.send(8)
    await harness.copy_all(consumer)
    await harness.send(8)
    await some(consumer)
    await consumer.rewind()
    await consumer.produce_and_commit({})
    assert await harness.committed() == 8
    await harness.copy_all(consumer)
    assert await harness.arrived() == harness.everything()


async def test_a_failed_write_commits_nothing_and_the_records_come_again(harness):
    await harness.send(20)
    consumer = harness.join()
    await some(consumer)
    with pytest.raises(BrokerError):
        await consumer.produce_and_commit(
            {harness.output: [ProducerRecord(b"0", b"v", partition=PARTITIONS + 5)]}
        )
    await consumer.produce_and_commit({})
    assert await harness.committed() == 0
    await harness.copy_all(consumer)
    assert await harness.arrived() == harness.everything()


async def test_uncommitted_records_of_a_leaving_member_go_to_the_next(harness):
    await harness.send(20)
    first = harness.join()
    await some(first)
    await first.close()
    await harness.copy_all(harness.join())
    assert await harness.arrived() == harness.everything()


async def test_members_share_the_partitions_without_repeating_or_reordering(harness):
    served = defaultdict(set)
    leaving = set()

    async def work(consumer):
        while consumer not in leaving:
            batches = await consumer.poll(0.1)
            await asyncio.sleep(0.05)  # Most rebalances then happen while a batch is being processed.
            await consumer.produce_and_commit(harness.copies(batches))
            served[consumer] |= {batch.partition for batch in batches}
        await consumer.close()

    async def serves(consumer, partitions):
        await harness.send(8)
        return len(served[consumer]) >= partitions

    async def caught_up():
        return await harness.committed() == harness.sent

    first, second = harness.join(), harness.join()
    async with asyncio.TaskGroup() as members:
        members.create_task(work(first))
        await eventually(lambda: serves(first, PARTITIONS))
        members.create_task(work(second))
        await eventually(lambda: serves(second, PARTITIONS // 2))
        leaving.add(first)
        await eventually(lambda: serves(second, PARTITIONS))
        await eventually(caught_up)
        leaving.add(second)
    assert await harness.arrived() == harness.everything()


@pytest.mark.parametrize(("count", "size"), [(30_000, 0), (200, 200_000)])
async def test_a_backlog_comes_in_bounded_pieces(harness, count, size):
    await harness.send(count, b"x" * size)
    taken = sum(len(batch.records) for batch in await some(harness.join()))
    assert taken <= count // 2


async def test_a_group_without_output_only_commits(harness):
    await harness.send(4)
    consumer = harness.join()

    async def consumed():
        await consumer.poll(0.1)
        await consumer.produce_and_commit({})
        return await harness.committed() == 4

    await eventually(consumed, every=0)
    assert (await harness.broker.watermarks([harness.output]))[Partition(harness.output, 0)].end == 0


async def test_a_missing_topic_is_reported_and_not_created(broker, name):
    consumer = broker.group_consumer(name, name, "member")
    with pytest.raises(NoSuchTopic):
        await some(consumer)
    await consumer.close()
    assert await broker.topics([name]) == {}


@pytest.mark.parametrize("backend", ["embedded"], indirect=True)
async def test_the_embedded_broker_serves_one_member_also_after_an_outage(harness, backend):
    await harness.send(20)
    consumer = harness.join()
    await harness.copy_all(consumer)
    backend.down()
    with pytest.raises(BrokerError):
        await some(consumer)
    backend.up()
    await harness.send(20)
    await harness.copy_all(consumer)
    assert await harness.arrived() == harness.everything()


@pytest.mark.parametrize("backend", ["kafka"], indirect=True)
async def test_a_member_that_is_fenced_during_a_rebalance_joins_again(harness, backend):
    """The revocation and the fatal error arrive in one poll, as they can after a worker was frozen."""
    await harness.send(20)
    consumer = harness.join()
    await harness.copy_all(consumer)
    config = {
        "bootstrap.servers": backend.bootstrap,
        "group.id": harness.group,
        "partition.assignment.strategy": "roundrobin",
        "enable.auto.commit": False,
        "session.timeout.ms": 6000,
    }
    with contextlib.ExitStack() as stack:
        for identity in ({}, {"group.instance.id": "member-0"}):
            stack.enter_context(contextlib.closing(Consumer(config | identity))).subscribe([harness.input])
            await asyncio.sleep(2)  # Four heartbeats. A poll would take their events too early.
    with pytest.raises(BrokerError, match="fenced"):
        await consumer.poll(5)
    await harness.send(20)
    await harness.copy_all(consumer)
    assert await harness.arrived() == harness.everything()
