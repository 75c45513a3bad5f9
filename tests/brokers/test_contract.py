"""What every broker promises about topics and records. Positions are never assumed to be offsets."""

import asyncio
import random
import time

import pytest

from geowatch.brokers import HeadRecord, NoSuchTopic, Partition, ProducerRecord
from geowatch.keys.partitioners import murmur2_partition
from tests.support.waiting import eventually

pytestmark = pytest.mark.parametrize("backend", ["kafka", "embedded", "redis"], indirect=True)


@pytest.fixture
def first(backend, name):
    """Partition 0 of a new topic of three."""
    backend.create_topic(name, 3)
    return Partition(name, 0)


async def fill(broker, partition, count, start=0):
    """Write the numbers from `start` on, and return their positions."""
    records = [
        ProducerRecord(b"k", b"%d" % n, partition=partition.number) for n in range(start, start + count)
    ]
    return [written.position for written in await broker.write(partition.topic, records)]


async def watermarks_of(broker, partition):
    return (await broker.watermarks([partition.topic]))[partition]


async def everything(broker, partition):
    log = await watermarks_of(broker, partition)
    return [record async for record in broker.scan(partition, log.start_position, log.end_position)]


def numbers(records):
    return [int(record.value) for record in records]


async def test_named_topics_are_found_and_absent_ones_left_out(broker, first):
    found = await broker.topics([first.topic, f"{first.topic}-typo", "not a name!"])
    assert {name: topic.partitions for name, topic in found.items()} == {first.topic: (0, 1, 2)}
    assert await broker.topics([]) == {}


async def test_listing_shows_topics_but_no_internal_ones(broker, first):
    listed = await broker.topics()
    assert listed[first.topic].partitions == (0, 1, 2)
    assert "__consumer_offsets" not in listed


async def test_no_call_creates_a_topic(broker, name):
    absent = Partition(name, 0)
    assert await broker.topics([name]) == {}
    assert await broker.watermarks([name]) == {}
    assert await broker.limits([name]) == {}
    assert await broker.commits(f"{name}-group", [name]) == {}
    assert await broker.head_records({absent: 0}, 1000) == {}
    for call in (
        lambda: broker.read(absent, 0),
        lambda: broker.read_back(absent, 0, 10, 5),
        lambda: broker.position_at(absent, 0),
        lambda: broker.write(name, [ProducerRecord(b"k", b"v")]),
    ):
        with pytest.raises(NoSuchTopic, match=name):
            await call()
    assert name not in await broker.topics()


async def test_a_record_comes_back_as_written(broker, first):
    when = int(time.time() * 1000) - 60_000
    headers = [("rule", b"a"), ("rule", b"\xff\x00"), ("nothing", None), ("größe", b"")]
    sent = [
        ProducerRecord(b"\x00\xffkey", b"\x80value", headers, when, 0),
        ProducerRecord(None, b"", (), when + 1, 0),
        ProducerRecord(b"", None, (), when - 1, 0),
    ]
    written = await broker.write(first.topic, sent)
    got = await everything(broker, first)
    assert [(r.key, r.value, list(r.headers), r.timestamp_ms) for r in got] == [
        (r.key, r.value, list(r.headers), r.timestamp_ms) for r in sent
    ]
    assert written == [(0, record.position) for record in got]


async def test_keys_are_placed_by_murmur2(broker, first):
    keys = [b"872a100d%xffffff" % (n % 7) for n in range(40)]
    written = await broker.write(first.topic, [ProducerRecord(key, b"%d" % n) for n, key in enumerate(keys)])
    assert [each.partition for each in written] == [murmur2_partition(key, 3) for key in keys]
    stored = {
        (number, record.position): int(record.value)
        for number in range(3)
        for record in await everything(broker, Partition(first.topic, number))
    }
    assert [stored[each] for each in written] == list(range(40))


async def test_records_without_a_key_are_spread(broker, first):
    used = set()
    for _ in range(60):
        used |= {each.partition for each in await broker.write(first.topic, [ProducerRecord(None, b"v")])}
    assert len(used) > 1


async def test_a_write_to_a_partition_that_is_not_there_writes_nothing(broker, first):
    with pytest.raises(NoSuchTopic):
        await broker.write(first.topic, [ProducerRecord(b"k", b"v", partition=n) for n in (0, 3)])
    assert await everything(broker, first) == []
    assert await broker.write(first.topic, []) == []


async def test_concurrent_writes_lose_nothing_and_keep_each_calls_order(broker, first):
    positions = await asyncio.gather(*(fill(broker, first, 50, start) for start in range(0, 1000, 50)))
    stored = {record.position: int(record.value) for record in await everything(broker, first)}
    assert len(stored) == 1000
    assert [stored[position] for call in positions for position in call] == list(range(1000))
    assert all(call == sorted(call) for call in positions)


async def test_a_write_of_many_batches_keeps_its_order(broker, first):
    noise = random.Random(1)
    values = [noise.randbytes(1000) for _ in range(2500)]
    await broker.write(first.topic, [ProducerRecord(b"k", value, partition=0) for value in values])
    assert [record.value for record in await everything(broker, first)] == values


async def test_offsets_count_records(broker, first):
    empty = await watermarks_of(broker, first)
    assert empty.start == empty.end
    positions = await fill(broker, first, 7)
    watermarks = await broker.watermarks([first.topic])
    assert {partition.number: log.end - log.start for partition, log in watermarks.items()} == {
        0: 7,
        1: 0,
        2: 0,
    }
    assert watermarks[first].start_position <= positions[0] <= positions[-1] < watermarks[first].end_position


async def test_reading_starts_anywhere_and_stops_at_the_end(broker, first):
    positions = await fill(broker, first, 10)
    fetched = await broker.read(first, positions[3] + 1)
    assert numbers(fetched.records) == [4, 5, 6, 7, 8, 9]
    assert fetched.fetched_bytes > 0
    rest = await broker.read(first, fetched.next_position)
    assert (rest.records, rest.next_position) == ([], fetched.next_position)
    assert (await broker.read(first, fetched.next_position + 1000)).records == []
    assert numbers([r async for r in broker.scan(first, positions[2], positions[5])]) == [2, 3, 4]


async def test_the_first_record_comes_whatever_its_size(broker, first):
    values = [random.Random(n).randbytes(200_000) for n in range(3)]
    for value in values:
        await broker.write(first.topic, [ProducerRecord(None, value, partition=0)])
    fetched = await broker.read(first, 0, max_bytes=10)
    assert fetched.records[0].value == values[0]


async def test_a_waiting_read_gets_a_new_record_and_holds_up_nothing(broker, first):
    async def follow():
        return (await broker.read(first, 0, wait=0.5)).records

    arrival = asyncio.create_task(eventually(follow))
    await broker.watermarks([first.topic])
    await fill(broker, first, 1)
    assert numbers(await arrival) == [0]


async def test_reading_back_pages_newest_first_down_to_the_floor(broker, first):
    positions = await fill(broker, first, 12) + await fill(broker, first, 13, start=12)
    floor, before, pages = positions[2], (await watermarks_of(broker, first)).end_position, []
    while before != floor:
        fetched = await broker.read_back(first, floor, before, 10)
        pages.append(numbers(fetched.records))
        assert fetched.next_position < before
        before = fetched.next_position
    assert pages == [list(range(24, 14, -1)), list(range(14, 4, -1)), [4, 3, 2]]


async def test_reading_back_an_empty_partition_ends_at_once(broker, first):
    log = await watermarks_of(broker, first)
    fetched = await broker.read_back(first, log.start_position, log.end_position, 10)
    assert (fetched.records, fetched.next_position) == ([], log.start_position)


async def test_samples_come_from_between_two_polls(broker, first):
    await fill(broker, first, 100)
    earlier = await watermarks_of(broker, first)
    for start in range(100, 300, 20):
        await fill(broker, first, 20, start)
    later = await watermarks_of(broker, first)
    await fill(broker, first, 100, start=300)
    samples = [numbers((await broker.sample(first, earlier, later, at / 10, 5)).records) for at in range(11)]
    assert all(len(fetched) <= 5 and fetched == sorted(fetched) for fetched in samples)
    seen = [number for fetched in samples for number in fetched]
    assert 100 <= min(seen) < 150 < 200 < max(seen) < 300
    assert (await broker.sample(first, later, later, 0.5, 5)).records == []


async def test_a_time_finds_its_position(broker, first):
    def now():
        return int(time.time() * 1000)

    await fill(broker, first, 5)
    between = max(now(), *(record.timestamp_ms for record in await everything(broker, first))) + 2
    await eventually(lambda: now() > between, every=0.002)
    await fill(broker, first, 5, start=5)

    async def since(timestamp_ms):
        position, end = await broker.position_at(first, timestamp_ms), await watermarks_of(broker, first)
        return numbers([record async for record in broker.scan(first, position, end.end_position)])

    assert await since(0) == list(range(10))
    assert await since(between) == [5, 6, 7, 8, 9]
    assert await since(now() + 3_600_000) == []


async def test_head_records_gives_the_time_of_the_next_record(broker, first):
    second = Partition(first.topic, 1)
    positions = await fill(broker, first, 3) + await fill(broker, first, 3)
    await fill(broker, second, 1)
    stamp = (await everything(broker, first))[4].timestamp_ms
    asked = {first: positions[4], second: (await watermarks_of(broker, second)).end_position}
    assert await broker.head_records(asked, 1 << 20) == {
        first: HeadRecord(True, stamp),
        second: HeadRecord(False, None),
    }
    assert await broker.head_records(asked, 0) == {}


async def test_a_group_that_never_ran_has_no_commits_and_no_members(broker, first):
    assert await broker.commits(f"{first.topic}-group", [first.topic]) == {}
    membership = await broker.members(f"{first.topic}-group")
    assert membership is None or membership.members == 0


async def test_a_formatted_position_parses_back(broker, first):
    (position,) = await fill(broker, first, 1)
    assert broker.parse_position(str(broker.spell_position(position))) == position
    with pytest.raises(ValueError):
        broker.parse_position("soon")
