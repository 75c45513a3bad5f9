import time
from datetime import UTC, datetime

import pytest

from geowatch.api.deadletters import Position
from geowatch.brokers import Partition, ProducerRecord, Refused
from geowatch.deadletters import writing
from geowatch.errors import Conflict
from tests.support.letters import (
    OUTSIDE,
    DlqTopics,
    connect_headers,
    contents,
    delivered,
    ended,
    event,
    spring_headers,
)
from tests.support.waiting import eventually

on_one_broker = pytest.mark.parametrize("backend", ["redis"], indirect=True)


async def test_what_would_now_pass_goes_back_once_as_it_was(scene, broker):
    own = [("trace", b"a"), ("trace", b"b"), ("reason", b"the producer's"), ("empty", None)]
    fixed = [scene.letter(number, key=b"same", headers=own) for number in range(12)]
    await broker.write(scene.dlq, [*fixed, fixed[0], scene.letter(12, value=event(12, lon=20))])
    async with scene.harness() as harness:
        dry = await harness.replay(dry_run=True)
        assert (dry.state, dry.matched, dry.would_pass, dry.sent) == ("done", 14, 12, 12)
        assert dry.oldest == datetime.fromtimestamp(1_700_000_000, UTC)
        assert " d old and will arrive out of order" in dry.summary
        assert await contents(broker, scene.raw) == []
        assert await broker.topics([scene.ledger]) == {}

        job = await harness.replay()
        assert (job.state, job.sent, job.progress) == ("done", 12, 1)
        assert job.skipped["still_failing"] == 1
    async with scene.harness() as restarted:
        again = await restarted.replay()
        assert (again.sent, again.skipped) == (0, {"already_replayed": 13, "still_failing": 1})
        assert [letter.source.offset for letter in await restarted.letters() if not letter.replayed] == [12]

    back = await contents(broker, scene.raw)
    expected = [(number % 3, b"same", event(number)) for number in sorted(range(12), key=lambda n: n % 3)]
    assert [(partition, record.key, record.value) for partition, record in back] == expected
    *headers, (last, stamp) = back[0][1].headers
    assert (headers, last) == ([*own, ("retry_count", b"1")], "replayed_at")
    assert abs(datetime.fromisoformat(stamp.decode()).timestamp() - time.time()) < 3600
    assert (await broker.limits([scene.ledger]))[scene.ledger].compacted


async def test_replays_a_selection_a_rule_or_a_time_range(scene, broker):
    start = int(time.time() - 600) * 1000
    rules = ["STR_CRS_001" if number in (3, 4) else OUTSIDE for number in range(12)]
    written = await broker.write(
        scene.dlq, [scene.letter(n, rules[n], at=start + 1000 * n) for n in range(12)]
    )
    chosen = [
        Position(partition=record.partition, offset=broker.spell_position(record.position))
        for record in written
    ]
    absent = Position(partition=0, offset=broker.spell_position(written[9].position + 50))
    since, until = (datetime.fromtimestamp(start / 1000 + seconds, UTC) for seconds in (7, 9))
    async with scene.harness() as harness:
        assert (await harness.replay(records=[])).matched == 0
        some = await harness.replay(records=[chosen[6], chosen[0], chosen[0], absent])
        assert (some.sent, some.skipped) == (2, {"not_found": 1})
        assert (await harness.replay(rule="STR_CRS_001")).sent == 2
        assert (await harness.replay(since=since, until=until)).sent == 2
        assert (await harness.replay(records=[chosen[0]], force=True)).sent == 1
    assert sorted(await delivered(broker, scene.raw)) == [0, 0, 3, 4, 6, 7, 8]


@on_one_broker
async def test_letters_stay_at_the_retry_limit_even_when_forced(scene, broker):
    tried = [scene.letter(count, headers=[("retry_count", b"%d" % count)]) for count in (2, 3)]
    await broker.write(scene.dlq, tried)
    async with scene.harness() as harness:
        job = await harness.replay(force=True, include_failing=True)
    assert (job.sent, job.skipped) == (1, {"retry_limit": 1})
    ((_, record),) = await contents(broker, scene.raw)
    assert dict(record.headers)["retry_count"] == b"3"


@on_one_broker
async def test_a_new_event_at_a_reused_source_position_is_not_counted_as_replayed(scene, broker):
    async with scene.harness() as harness:
        for number in (1, 2):
            await broker.write(scene.dlq, [scene.letter(0, value=event(number))])
            assert (await harness.replay()).sent == 1


@on_one_broker
async def test_a_dry_run_passes_only_letters_whose_cause_it_can_check(scene, broker):
    uncheckable = [
        scene.letter(0, "STR_OUTPUT_001"),
        scene.letter(1, "STR_LIMIT_001", reason="A record of 2,000,000 bytes is too large for the output"),
        scene.letter(2, source=scene.other),
        ProducerRecord(b"k", event(3), connect_headers(scene.raw)),
    ]
    raised = scene.letter(4, "STR_LIMIT_001", reason="the event is past the limit of 64 bytes (max_bytes)")
    await broker.write(scene.dlq, [*uncheckable, raised])
    async with scene.harness(f'topics = [{{topic = "{scene.dlq}", sources = ["{scene.other}"]}}]') as harness:
        job = await harness.replay(dry_run=True)
    assert (job.would_pass, job.sent, job.skipped) == (1, 1, {"unchecked": 4})


async def test_a_header_never_chooses_a_topic_that_is_not_configured(scene, broker):
    scene.backend.create_topic(scene.other, 1)
    forged = [scene.letter(n, source=topic) for n, topic in enumerate((scene.other, scene.dlq, scene.ledger))]
    await broker.write(
        scene.dlq,
        [*forged, ProducerRecord(b"k", event(4), spring_headers(scene.other)), ProducerRecord(b"k", b"")],
    )
    async with scene.harness() as harness:
        job = await harness.replay(include_failing=True, force=True)
    assert (job.sent, job.skipped) == (0, {"no_destination": 5})
    assert await contents(broker, scene.other) == await contents(broker, scene.raw) == []


async def test_other_tools_letters_go_to_the_retry_topic_without_their_errors(scene, broker):
    scene.backend.create_topic(scene.other, 2)
    piled = [("rule", b"the producer's"), ("replayed_at", b"then"), ("retry_count", b"1")]
    piled += [*connect_headers("orders"), *spring_headers("orders", 7), *spring_headers("orders", 7, 1)]
    await broker.write(scene.dlq, [ProducerRecord(b"k", b"\x00\xffproto", piled)])
    async with scene.harness(
        f'topics = [{{topic = "{scene.dlq}", retry_topic = "{scene.other}"}}]'
    ) as harness:
        assert (await harness.replay()).skipped == {"unchecked": 1}
        assert (await harness.replay(include_failing=True)).destinations == [scene.other]
    ((_, record),) = await contents(broker, scene.other)
    assert (record.key, record.value) == (b"k", b"\x00\xffproto")
    assert list(record.headers[:-1]) == [("rule", b"the producer's"), ("retry_count", b"2")]


async def test_a_pointer_is_replayed_from_its_source_or_not_at_all(scene, broker):
    (written,) = await broker.write(
        scene.raw, [ProducerRecord(b"real", event(1), [("trace", b"t")], partition=2)]
    )
    (record,) = (await broker.read(Partition(scene.raw, 2), written.position)).records

    def pointer(partition, position, size=len(record.value)):  # noqa: B008
        source = writing.SourcePosition(scene.raw, partition, str(broker.spell_position(position)))
        made = writing.pointer(record, source, OUTSIDE, "outside")
        return ProducerRecord(
            made.key, made.value, [*made.headers[:-1], (writing.PAYLOAD_OMITTED, b"%d" % size)]
        )

    wrong = [
        pointer(2, written.position, size=7),
        pointer(2, written.position + 9),
        pointer(8, written.position),
    ]
    await broker.write(scene.dlq, [*wrong, pointer(2, written.position)])
    async with scene.harness() as harness:
        assert all(letter.pointer for letter in await harness.letters())
        job = await harness.replay(include_failing=True)
    assert (job.sent, job.would_pass, job.skipped) == (1, 1, {"source_gone": 3})
    _, (partition, copy) = await contents(broker, scene.raw)
    assert (partition, copy.key, copy.value, copy.headers[0]) == (2, b"real", event(1), ("trace", b"t"))


async def test_what_kafka_refuses_is_skipped_and_reported(kafka, name, tmp_path):
    scene = DlqTopics(kafka, name, tmp_path)
    kafka.create_topic(scene.dlq, 1)
    kafka.create_topic(scene.raw, 3, cleanup_policy="compact", max_message_bytes=20_000)
    records = [
        scene.letter(0),
        scene.letter(3),
        scene.letter(6, value=event(6, pad="x" * 30_000)),
        scene.letter(9),
    ]
    records[1].key = None
    async with scene.harness() as harness:
        await harness.broker.write(
            scene.dlq,
            [ProducerRecord(record.key, record.value, record.headers, partition=0) for record in records],
        )
        first, second = await harness.replay(), await harness.replay()
        assert await delivered(harness.broker, scene.raw) == [0, 9]
    assert (first.state, first.sent, sorted(position.offset for position in first.refused)) == (
        "done",
        2,
        [1, 2],
    )
    assert (second.state, second.skipped) == ("done", {"already_replayed": 2, "refused": 2})


@on_one_broker
async def test_one_refusal_in_a_batch_repeats_none_of_the_others(scene, broker, monkeypatch):
    await broker.write(scene.dlq, [scene.letter(number) for number in range(30)])
    async with scene.harness() as harness:
        write = harness.broker.write

        async def refuse_event_12(topic, records):
            if any(record.value == event(12) for record in records):
                raise Refused("no")
            return await write(topic, records)

        monkeypatch.setattr(harness.broker, "write", refuse_event_12)
        assert (await harness.replay()).skipped == {"refused": 1}
    assert sorted(await delivered(broker, scene.raw)) == [n for n in range(30) if n != 12]


@on_one_broker
async def test_a_missing_destination_fails_the_job_and_marks_nothing(scene, broker):
    await broker.write(scene.dlq, [scene.letter(0)])
    await broker.delete_topic(scene.raw)
    async with scene.harness() as harness:
        job = await harness.replay()
        assert (job.state, job.sent) == ("failed", 0)
        assert f"{scene.raw} does not exist" in job.error
        await broker.create_topic(scene.raw, 3)
        assert (await harness.replay()).sent == 1


async def test_a_job_keeps_its_rate_and_can_be_cancelled(scene, broker):
    await broker.write(scene.dlq, [scene.letter(number) for number in range(300)])
    async with scene.harness() as harness:
        job = await harness.watch(await harness.start(rate=0.5), lambda job: job.progress)
        assert job.progress < 1
        with pytest.raises(Conflict, match=job.id):
            await harness.start()
        job = await harness.watch(await harness.admin.cancel_replay(scene.dlq, job.id), ended)
        assert (job.state, len(await contents(broker, scene.raw))) == ("cancelled", job.sent)
        assert job.sent <= 1 + 0.5 * (datetime.now(UTC) - job.started_at).total_seconds()
        assert (await harness.replay()).sent == 300 - job.sent
        assert [listed.state for listed in (await harness.viewer.replays(scene.dlq)).jobs] == [
            "done",
            "cancelled",
        ]
    assert sorted(await delivered(broker, scene.raw)) == list(range(300))


@on_one_broker
async def test_a_job_covers_only_what_existed_when_it_began(scene, broker, monkeypatch):
    await broker.write(scene.dlq, [scene.letter(number) for number in range(3)])
    async with scene.harness() as harness:
        write, later = harness.broker.write, iter(range(3, 1000))

        async def write_and_add_letters(topic, records):
            await write(scene.dlq, [scene.letter(next(later)) for _ in range(3)])
            return await write(topic, records)

        monkeypatch.setattr(harness.broker, "write", write_and_add_letters)
        assert (await harness.replay()).matched == 3


@on_one_broker
async def test_a_job_slows_down_while_the_lag_on_the_destination_grows(scene, broker):
    await broker.write(scene.dlq, [scene.letter(number) for number in range(6000)])
    scene.backend.client().xgroup_create(f"{scene.raw}:0", scene.group, "0")
    async with scene.harness("rate = 40\nlag_tolerance = 5", background=True) as harness:
        job = await harness.watch(await harness.start(), lambda job: job.slowed)
        assert "lag grows" in job.summary

        def metrics():
            return {
                sample.name: sample.value for family in harness.service.metrics() for sample in family.samples
            }

        await eventually(lambda: metrics().get("spatial_dead_letters") == 6000)
        assert metrics()["spatial_dead_letter_replays_running"] == 1
        job = await harness.watch(await harness.admin.cancel_replay(scene.dlq, job.id), ended)
        assert metrics()["spatial_dead_letter_replayed_total"] == job.sent > 0
        assert metrics()["spatial_dead_letters_written_total"] == 6000
        assert abs(metrics()["spatial_dead_letters_newest_timestamp_seconds"] - time.time()) < 3600
