"""Dead and frozen brokers, lost leaders and error codes, staged on the embedded broker."""

import asyncio
import contextlib

import pytest
from aiokafka import errors as kafka

from geowatch.brokers import (
    BrokerDown,
    BrokerError,
    BrokerSettings,
    Denied,
    Partition,
    ProducerRecord,
    RequiredAccess,
    TooLarge,
    Unsupported,
)
from geowatch.demo.embedded import MockRequest
from tests.support.embedded import Embedded
from tests.support.waiting import PATIENCE, eventually

pytestmark = pytest.mark.slow

TOPIC = "places"
PARTITIONS = [Partition(TOPIC, number) for number in range(3)]
RECORD = ProducerRecord(b"k", b"v", partition=0)
NEVER = 10 * PATIENCE


@pytest.fixture
def cluster():
    """Broker n + 1 leads partition n."""
    with Embedded(brokers=3) as cluster:
        cluster.create_topic(TOPIC, 3)
        for number in range(3):
            cluster.set_leader(TOPIC, number, number + 1)
        yield cluster


def connect(cluster, timeout=PATIENCE, bootstrap=None):
    return BrokerSettings(kafka={"bootstrap": bootstrap or cluster.bootstrap, "timeout": timeout}).connect()


async def succeeds(call):
    async def attempt():
        with contextlib.suppress(BrokerDown):
            return [await call()]

    return (await eventually(attempt))[0]


async def answering(broker, partitions):
    async def exactly_those():
        return sorted(await broker.watermarks([TOPIC])) == partitions

    await eventually(exactly_those)


async def values_in(cluster, partition):
    async with connect(cluster) as broker:
        return [record.value async for record in broker.scan(partition, 0, 10**6)]


@pytest.mark.parametrize("fault", ["leaderless", "dead", "frozen"])
async def test_one_lost_leader_does_not_hold_up_the_rest(cluster, fault):
    async with connect(cluster, timeout=600) as broker, asyncio.timeout(2 * PATIENCE):
        await answering(broker, PARTITIONS)
        if fault == "leaderless":
            cluster.set_leader(TOPIC, 0, -1)
        elif fault == "dead":
            cluster.down(1)
        else:
            cluster.delay(NEVER, 1)
        assert (await broker.topics([TOPIC]))[TOPIC].partitions == (0, 1, 2)
        await answering(broker, PARTITIONS[1:])
        assert await broker.write(TOPIC, [ProducerRecord(b"k", b"v", partition=2)]) == [(2, 0)]
        cluster.set_leader(TOPIC, 0, 2)
        await answering(broker, PARTITIONS)


@pytest.mark.parametrize("fault", ["dead", "frozen"])
async def test_every_call_fails_in_an_outage_and_works_again_after_it(cluster, fault):
    async with connect(cluster, timeout=1) as broker:
        calls = [
            lambda: broker.write(TOPIC, [RECORD]),
            lambda: broker.topics([TOPIC]),
            lambda: broker.watermarks([TOPIC]),
            lambda: broker.commits("group", [TOPIC]),
            lambda: broker.read(PARTITIONS[0], 0),
            lambda: broker.position_at(PARTITIONS[0], 0),
        ]
        for call in calls:
            await succeeds(call)
        cluster.down() if fault == "dead" else cluster.delay(NEVER)
        async with asyncio.timeout(PATIENCE):
            queued_writes = [calls[0]() for _ in range(200)]
            failures = await asyncio.gather(
                *(call() for call in calls), *queued_writes, return_exceptions=True
            )
        assert all(isinstance(failure, BrokerDown) and "127.0.0.1" in str(failure) for failure in failures)
        cluster.up() if fault == "dead" else cluster.delay(0)
        for call in calls:
            await succeeds(call)


async def test_the_client_works_without_its_bootstrap_broker_and_returns_to_it(cluster):
    async with connect(cluster, bootstrap=cluster.bootstrap.split(",")[0]) as broker:
        await broker.topics()
        cluster.down(1)
        assert TOPIC in await broker.topics()
        assert 1 not in broker.cluster.nodes
        cluster.down()
        cluster.up(1)
        assert TOPIC in await succeeds(broker.topics)


async def test_closing_ends_the_calls_in_flight_and_leaves_no_task(cluster):
    broker = connect(cluster, timeout=600)
    await broker.write(TOPIC, [RECORD])
    cluster.delay(NEVER)
    before = broker.cluster.connections.requests
    calls = asyncio.gather(broker.write(TOPIC, [RECORD]), broker.topics(), return_exceptions=True)
    await eventually(lambda: broker.cluster.connections.requests > before)
    async with asyncio.timeout(PATIENCE):
        await broker.close()
        assert [isinstance(failure, BrokerDown) for failure in await calls] == [True, True]
    await eventually(lambda: asyncio.all_tasks() == {asyncio.current_task()})


async def test_reads_and_writes_follow_a_leader_that_moves(cluster):
    async with connect(cluster) as broker:
        for leader in (2, 3, 1):
            await broker.write(TOPIC, [RECORD])
            cluster.set_leader(TOPIC, 0, leader)
        assert len([record async for record in broker.scan(PARTITIONS[0], 0, 3)]) == 3


async def test_a_group_level_error_is_not_taken_for_no_commits(cluster):
    async with connect(cluster) as broker:
        cluster.fail_requests(MockRequest.OFFSET_FETCH, kafka.GroupAuthorizationFailedError.errno)
        with pytest.raises(Denied, match="--operation Describe --group dispatch"):
            await broker.commits("dispatch", [TOPIC])
        cluster.fail_requests(MockRequest.OFFSET_FETCH, kafka.UnknownError.errno)
        with pytest.raises(BrokerError):
            await broker.commits("dispatch", [TOPIC])
        moving = kafka.NotCoordinatorForGroupError.errno, kafka.GroupLoadInProgressError.errno
        cluster.fail_requests(MockRequest.OFFSET_FETCH, *moving)
        assert await broker.commits("dispatch", [TOPIC]) == {}


@pytest.mark.parametrize(
    "error",
    [
        kafka.NotEnoughReplicasError,
        kafka.NotLeaderForPartitionError,
        kafka.OutOfOrderSequenceNumber,
        kafka.UnknownProducerId,
        kafka.MessageSizeTooLargeError,
    ],
)
async def test_a_rejected_batch_is_sent_again_in_order(cluster, error):
    values = [b"%d" % n for n in range(8)]
    async with connect(cluster) as broker:
        cluster.fail_requests(MockRequest.PRODUCE, error.errno, error.errno)
        written = await broker.write(TOPIC, [ProducerRecord(b"k", value, partition=0) for value in values])
    assert [each.position for each in written] == list(range(8))
    assert await values_in(cluster, PARTITIONS[0]) == values


async def test_a_write_that_its_caller_gave_up_is_not_confused_with_the_next(cluster):
    async with connect(cluster) as broker:
        await broker.write(TOPIC, [ProducerRecord(b"k", b"0", partition=0)])
        cluster.delay(1, 1)
        abandoned = asyncio.create_task(broker.write(TOPIC, [ProducerRecord(b"k", b"1", partition=0)]))

        async def stored():
            async with connect(cluster) as reader:
                return (await reader.read(PARTITIONS[0], 1)).records

        await eventually(stored)
        abandoned.cancel()
        cluster.delay(0)
        assert await broker.write(TOPIC, [ProducerRecord(b"k", b"2", partition=0)]) == [(0, 2)]
    assert await values_in(cluster, PARTITIONS[0]) == [b"0", b"1", b"2"]


async def test_a_batch_that_times_out_is_sent_again(cluster):
    async with connect(cluster) as broker:
        cluster.fail_requests(MockRequest.PRODUCE, kafka.RequestTimedOutError.errno)
        assert await broker.write(TOPIC, [RECORD]) == [(0, 0)]
        assert await broker.write(TOPIC, [RECORD]) == [(0, 1)]


async def test_a_record_that_is_not_acknowledged_is_an_error(cluster):
    async with connect(cluster) as broker:
        cluster.fail_requests(MockRequest.PRODUCE, kafka.MessageSizeTooLargeError.errno)
        with pytest.raises(TooLarge):
            await broker.write(TOPIC, [RECORD])
        assert await broker.write(TOPIC, [RECORD]) == [(0, 0)]


async def test_each_feature_that_the_embedded_broker_lacks_is_reported(cluster):
    async with connect(cluster) as broker:
        assert await broker.limits([TOPIC]) == {}
        assert await broker.members("dispatch") is None
        with pytest.raises(Unsupported, match="cannot list groups"):
            await broker.groups([TOPIC])
        await broker.create_topic(TOPIC, 3)
        with pytest.raises(Unsupported, match=r"kafka-topics .* --create --topic new --partitions 2$"):
            await broker.create_topic("new", 2)
        assert list(await broker.topics()) == [TOPIC]


async def test_diagnosis_names_a_partition_without_a_leader(cluster):
    cluster.set_leader(TOPIC, 1, -1)
    async with connect(cluster) as broker:
        findings = await broker.diagnose([RequiredAccess("lag", "topic", TOPIC, "describe")])
    assert [finding.message for finding in findings if finding.level != "ok"] == [
        "No leader for 1 partition, from number 1."
    ]


async def test_diagnosis_names_a_broker_that_cannot_be_reached(cluster):
    cluster.delay(NEVER, 2)
    async with connect(cluster, timeout=1) as broker:

        async def named():
            found = [finding for finding in await broker.diagnose([]) if finding.level != "ok"]
            return [finding.subject for finding in found] == ["broker 2"] and found[0]

        assert "advertised.listeners" in (await eventually(named)).fix


async def test_a_cold_lookup_of_ten_thousand_partitions_takes_three_requests(embedded):
    topics = [f"topic-{number}" for number in range(100)]
    for topic in topics:
        embedded.create_topic(topic, 100)
    async with connect(embedded) as broker:
        assert len(await broker.watermarks(topics)) == 10_000
        assert broker.cluster.connections.requests == 3
