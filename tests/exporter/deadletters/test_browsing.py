import json
import time
from base64 import b64decode
from datetime import UTC, datetime

import pytest

from exporter.deadletters.browse import summary
from geowatch.api.deadletters import PageQuery, ReplayRequest
from geowatch.brokers import ProducerRecord
from geowatch.errors import BadInput, Forbidden, NotFound
from tests.support.letters import OUTSIDE, connect_headers, event, spring_headers
from tests.support.waiting import eventually

HOUR_AGO = int(time.time() - 3600) * 1000
on_one_broker = pytest.mark.parametrize("backend", ["redis"], indirect=True)


def numbers(letters):
    return [letter.source.offset for letter in letters]


def at(milliseconds):
    return datetime.fromtimestamp(milliseconds / 1000, UTC)


async def test_pages_run_from_the_newest_to_the_oldest_whatever_arrives_meanwhile(scene, broker):
    await broker.write(scene.dlq, [scene.letter(number, at=HOUR_AGO + number) for number in range(100)])
    async with scene.harness() as harness:
        first = await harness.admin.dead_letters(scene.dlq, PageQuery(limit=7))
        await broker.write(scene.dlq, [scene.letter(number) for number in range(100, 110)])
        rest, cursor = [], first.next
        while cursor:
            page = await harness.admin.dead_letters(scene.dlq, PageQuery(limit=31, cursor=cursor))
            rest, cursor = rest + page.records, page.next

    assert numbers(first.records + rest) == list(range(99, -1, -1))
    newest = first.records[0]
    assert (newest.rule, newest.key, newest.replayed, newest.time) == (
        OUTSIDE,
        "k0",
        False,
        at(HOUR_AGO + 99),
    )
    assert await broker.topics([scene.ledger]) == {}


@on_one_broker
async def test_the_newest_page_reads_little_more_than_a_page(scene, broker, monkeypatch):
    await broker.write(scene.dlq, [scene.letter(number) for number in range(6000)])
    async with scene.harness() as harness:
        asked, read_back = [], harness.broker.read_back
        monkeypatch.setattr(
            harness.broker, "read_back", lambda *call: asked.append(call[-1]) or read_back(*call)
        )
        page = await harness.admin.dead_letters(scene.dlq, PageQuery(limit=50))
    assert len(page.records) == 50
    assert 50 <= sum(asked) <= 250


async def test_filters_by_rule_time_key_and_text_within_a_budget(scene, broker):
    letters = [scene.letter(number, at=HOUR_AGO + 10_000 * number) for number in range(200)]
    letters[4] = scene.letter(4, "STR_CRS_001", event(4, street="Königsallee"), at=HOUR_AGO + 40_000)
    letters[5] = scene.letter(5, key=b"872a100d6ffffff:3", at=HOUR_AGO + 50_000)
    letters[6] = scene.letter(6, key=b"872a100d6ffffff", reason="an odd one", at=HOUR_AGO + 60_000)
    await broker.write(scene.dlq, letters)
    async with scene.harness("scan_records = 30") as harness:
        pages = await harness.pages(rule="STR_CRS_001")
        assert [number for page in pages for number in numbers(page.records)] == [4]
        assert pages[0].records == []
        assert max(page.scanned for page in pages) <= 30
        assert sum(page.scanned for page in pages) == 200

        ranged = await harness.letters(since=at(HOUR_AGO + 100_000), until=at(HOUR_AGO + 130_000))
        assert numbers(ranged) == [12, 11, 10]
        assert numbers(await harness.letters(key="872a100d6ffffff")) == [6, 5]
        assert await harness.letters(key="872a") == []
        assert numbers(await harness.letters(text="königsALLEE")) == [4]
        assert numbers(await harness.letters(text="odd one")) == [6]


async def test_reads_the_letters_of_kafka_connect_and_spring(scene, broker):
    twice = [*spring_headers("first", 1, 1), *spring_headers("orders", 2, 2**40)]
    records = [
        ProducerRecord(b"a", b"{}", connect_headers("orders", 7, 42, message=None), HOUR_AGO + 3, 0),
        ProducerRecord(b"b", b"\x00\x00\x00\x00\x07avro", twice, HOUR_AGO + 2, 0),
        ProducerRecord(None, None, (), HOUR_AGO + 1, 0),
    ]
    await broker.write(scene.dlq, records[::-1])
    async with scene.harness() as harness:
        connect, spring, bare = await harness.letters()
        detail = await harness.admin.dead_letter(scene.dlq, 0, spring.offset)
        assert await harness.letters(rule="java.lang.IllegalStateException") == [spring]
        assert await harness.letters(rule="(none)") == [bare]

    assert (connect.rule, connect.reason) == ("DataException", "VALUE_CONVERTER")
    assert dict(connect.source) == {"topic": "orders", "partition": 7, "offset": 42}
    assert (spring.rule, spring.reason) == ("IllegalStateException", "Listener failed")
    assert dict(spring.source) == {"topic": "orders", "partition": 2, "offset": 2**40}
    assert [value for name, value in detail.headers if name.endswith("partition")] == ["1", "2"]
    assert detail.payload_format == "hex"
    assert (bare.rule, bare.reason, bare.source, bare.key) == (None, None, None, None)


async def test_hostile_bytes_are_shown_harmless_and_exported_whole(scene, broker):
    nasty = b"\x1b]0;title\x07[/x]\xff\xe2\x80\xae"
    value = json.dumps({"note": "\x9b31m\u202e" + "x" * 900_000}, ensure_ascii=False).encode()
    letter = scene.letter(0, "\x1b[2J", value, key=nasty, headers=[("\x1b[1m", nasty), ("empty", None)])
    await broker.write(scene.dlq, [letter])
    async with scene.harness() as harness:
        (line,) = await harness.letters()
        detail = await harness.admin.dead_letter(scene.dlq, 0, line.offset)
        (whole,) = (await harness.admin.export_dead_letters(scene.dlq)).records
        assert await harness.admin.export_dead_letter(scene.dlq, 0, line.offset) == whole
        assert await harness.letters(rule=line.rule, key=line.key) == [line]

    shown = detail.model_dump_json()
    assert not any(mark in shown for mark in ("\\u001b", "\\u0007", "\x9b", "\u202e"))
    assert (detail.payload_format, detail.truncated, detail.size) == ("json", True, len(value))
    assert len(shown) < 50_000
    assert (b64decode(whole.key_base64), b64decode(whole.value_base64)) == (nasty, value)
    assert whole.headers_base64[1] == ("empty", None)


@on_one_broker
async def test_nothing_of_an_event_reaches_a_caller_without_the_payloads_scope(scene, broker):
    secret = b"SECRET"
    own = scene.letter(
        0, value=secret, key=secret, headers=[("SECRET", secret), ("rule", secret)], reason="SECRET"
    )
    foreign = ProducerRecord(
        secret, secret, [("source_topic", secret), *connect_headers("orders", message=secret)]
    )
    await broker.write(scene.dlq, [own, foreign])
    async with scene.harness() as harness:
        page = await harness.viewer.dead_letters(scene.dlq)
        details = [
            await harness.viewer.dead_letter(scene.dlq, letter.partition, letter.offset)
            for letter in page.records
        ]
        replies = [page, await harness.viewer.dead_letter_summary(scene.dlq), *details]
        assert not any("SECRET" in reply.model_dump_json() for reply in replies)
        assert [detail.withheld for detail in details] == [True, True]
        assert {letter.reason for letter in page.records} == {"outside every operating area", None}

        letter = page.records[0]
        for call in (
            harness.viewer.dead_letters(scene.dlq, PageQuery(text="SEC")),
            harness.viewer.dead_letters(scene.dlq, PageQuery(key="SECRET")),
            harness.viewer.export_dead_letters(scene.dlq),
            harness.viewer.export_dead_letter(scene.dlq, letter.partition, letter.offset),
            harness.viewer.replay(scene.dlq, ReplayRequest()),
            harness.operator.replay(scene.dlq, ReplayRequest(text="SEC", dry_run=True)),
        ):
            with pytest.raises(Forbidden):
                await call


async def test_bad_requests_get_a_clear_error(scene, broker):
    (written,) = await broker.write(scene.dlq, [scene.letter(0)])
    async with scene.harness() as harness:
        with pytest.raises(NotFound, match="not a configured dead-letter topic"):
            await harness.admin.dead_letters(scene.raw)
        with pytest.raises(BadInput, match="cursor"):
            await harness.admin.dead_letters(scene.dlq, PageQuery(cursor="é-nonsense"))
        with pytest.raises(BadInput, match="earlier"):
            await harness.admin.dead_letters(scene.dlq, PageQuery(since=at(2000), until=at(1000)))
        with pytest.raises(BadInput, match="offset"):
            await harness.admin.dead_letter(scene.dlq, 0, "abc")
        for partition, position in ((0, written.position + 1), (9, written.position), (0, 1 << 100)):
            with pytest.raises(NotFound, match="no letter"):
                await harness.admin.dead_letter(scene.dlq, partition, broker.spell_position(position))
        far = {"since": datetime(1, 1, 2, tzinfo=UTC), "until": datetime(9999, 12, 30, tzinfo=UTC)}
        assert len(await harness.letters(**far)) == 1


async def counts(harness):
    async def counted():
        found = await harness.viewer.dead_letter_summary(harness.topic)
        return not found.counting and found

    return await eventually(counted)


async def test_the_summary_counts_by_rule_over_time_and_adds_new_letters(scene, broker):
    async with scene.harness("summary_records = 50") as harness:
        assert (await counts(harness)).rules == []
        await broker.write(scene.dlq, [scene.letter(number, at=HOUR_AGO) for number in range(30)])
        await counts(harness)
        await broker.write(scene.dlq, [scene.letter(number, "STR_CRS_001") for number in range(10)])
        both = await counts(harness)
        await broker.write(scene.dlq, [scene.letter(number, "STR_CRS_001") for number in range(70)])
        capped = await counts(harness)

    assert [(series.rule, series.total, sum(series.counts)) for series in both.rules] == [
        (OUTSIDE, 30, 30),
        ("STR_CRS_001", 10, 10),
    ]
    start = both.times[both.rules[0].counts.index(30)]
    assert 0 <= (at(HOUR_AGO) - start).total_seconds() < both.bucket_seconds
    assert (capped.records, capped.counted) == (110, 50)
    assert [(series.rule, series.total) for series in capped.rules] == [("STR_CRS_001", 50)]


@on_one_broker
async def test_an_interrupted_summary_continues_and_forgets_what_was_trimmed(scene, broker, monkeypatch):
    await broker.write(scene.dlq, [scene.letter(number, f"R{number % 3}") for number in range(30)])
    async with scene.harness() as harness:
        with monkeypatch.context() as patch:
            patch.setattr(summary, "_SECONDS_PER_CALL", -1)
            first = await harness.viewer.dead_letter_summary(scene.dlq)
        assert (first.counting, first.counted) == (True, 1)
        assert {series.rule: series.total for series in (await counts(harness)).rules} == {
            "R0": 10,
            "R1": 10,
            "R2": 10,
        }
        scene.backend.client().xtrim(f"{scene.dlq}:1", maxlen=4, approximate=False)
        assert {series.rule: series.total for series in (await counts(harness)).rules} == {
            "R0": 10,
            "R1": 4,
            "R2": 10,
        }


@pytest.mark.parametrize("backend", ["embedded"], indirect=True)
async def test_browses_and_replays_on_the_embedded_broker(scene, broker):
    scene.backend.create_topic(scene.ledger, 1)
    await broker.write(scene.dlq, [scene.letter(number, at=HOUR_AGO + number) for number in range(9)])
    async with scene.harness() as harness:
        assert numbers(await harness.letters(since=at(HOUR_AGO + 3), until=at(HOUR_AGO + 6))) == [5, 4, 3]
        assert [(await harness.replay()).sent for _ in range(2)] == [9, 0]
