"""The parts of the validator that need no broker."""

import zlib
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from exporter.validator.messages import LATENCY_BOUNDS, WorkerCounts
from exporter.validator.supervisor.areas import LayerComparison, added_rejection_share, fingerprint
from exporter.validator.worker.loop import Breaker
from exporter.validator.worker.rekey import Routes, add_source_headers, apply_salts, entity_hashes
from geowatch.brokers import Batch, ProducerRecord, Record
from geowatch.brokers.columns import PolledColumns, ProducerColumns
from geowatch.config.validator import ValidatorSettings
from geowatch.deadletters import reading, writing
from geowatch.keys.salted import entity_hash
from geowatch.routing import Entry, SaltedSet
from geowatch.validation.outcomes import Outcomes

SOURCE = writing.SourcePosition("raw", 3, "17")
CELL = "872a100d2ffffff"


@given(st.lists(st.none() | st.text(max_size=30) | st.text("ab\0", min_size=55, max_size=80)))
def test_ids_hash_in_a_batch_as_they_do_one_by_one(ids):
    assert entity_hashes(ids).tolist() == [entity_hash(entity) for entity in ids]


def rekeyed(key, **entry):
    entry = Entry(topic="out", cell=CELL, **{"by": "entity", "salts": (7,)} | entry)
    copies = ProducerColumns.of([ProducerRecord(key, b"{}", [("trace", b"1")], partition=0)])
    polled = PolledColumns.of([Batch(3, [Record(17, None, key, b"{}")])])
    routes = Routes(SaltedSet(topic="out", entries=(entry,)), tuple(range(12))).of(copies, slice(0, 1))
    add_source_headers(copies, polled, apply_salts(copies, routes, Outcomes.blank(1)), int)
    [(_, copy)] = copies.records()
    return copy


@pytest.mark.parametrize(
    "key",
    [
        CELL.encode(),
        CELL.upper().encode(),
        b"%d" % int(CELL, 16),
        bytes.fromhex(f"0{CELL}"),
        f"{CELL}#2".encode(),
    ],
)
def test_rekey_knows_a_cell_in_any_spelling(key):
    copy = rekeyed(key)
    assert copy.key == f"{CELL}:7".encode()
    assert copy.headers == [("trace", b"1"), ("original_key", key), ("source_position", b"3@17")]


@pytest.mark.parametrize("key", [None, b"", b"bus-1", b"872a100d3ffffff", b"\xff" * 200])
def test_rekey_leaves_other_keys_where_they_are(key):
    assert rekeyed(key) == ProducerRecord(key, b"{}", [("trace", b"1")], partition=0)


def test_rekey_keeps_a_version_prefix_and_uses_the_partitioner_that_was_planned_for():
    assert rekeyed(f"v2:{CELL}".encode()).key == f"v2:{CELL}:7".encode()
    assert rekeyed(CELL.encode(), partitioner="crc32").partition == zlib.crc32(f"{CELL}:7".encode()) % 12


def test_an_event_without_a_position_goes_to_the_centre_of_a_split():
    assert rekeyed(CELL.encode(), by="child", salts=tuple(range(20, 27))).key == f"{CELL}:20".encode()


def test_the_breaker_allows_a_few_failures_and_trips_on_many():
    breaker = Breaker(0.1, window=1000)
    for _ in range(100):
        assert breaker.trip_reason(1, 1) is None
        breaker.record(1, 1)
    assert breaker.trip_reason(1, 1) == "101 of the last 101 events fail, over the limit of 10%"
    assert breaker.trip_reason(50, 5) is None


def test_the_breaker_counts_only_events_in_its_window():
    breaker = Breaker(0.1, window=1000)
    for _ in range(1000):
        breaker.record(100, 0)
    assert breaker.trip_reason(100, 100) is None
    assert breaker.trip_reason(200, 200) is not None


def test_the_guard_weighs_partitions_by_their_rate():
    now = 1e12
    busy, idle = (
        LayerComparison(500, 0, now - 1000, now),
        LayerComparison(500, 500, now - 86_400_000, now - 86_000_000),
    )
    assert added_rejection_share([busy, idle]) < 0.001
    assert added_rejection_share(
        [busy._replace(newly_rejected=250), idle._replace(newly_rejected=0)]
    ) == pytest.approx(0.5, abs=0.001)
    assert added_rejection_share([LayerComparison(3, 3, now, now)]) == added_rejection_share([]) == 0


def test_a_shapefile_changes_with_any_of_its_parts(tmp_path):
    (tmp_path / "zones [1].shp").write_text("shapes")
    before = fingerprint(tmp_path / "zones [1].shp")
    (tmp_path / "zones [1].prj").write_text("projection")
    assert fingerprint(tmp_path / "zones [1].shp") != before


def test_latency_quantiles_come_from_the_buckets():
    counts = WorkerCounts(latencies=Counter({LATENCY_BOUNDS.index(0.1): 98, len(LATENCY_BOUNDS): 2}))
    assert counts.latency(0.49) == pytest.approx(0.075)
    assert counts.latency(0.99) == LATENCY_BOUNDS[-1]
    assert (counts - counts).latency(0.5) is None


def test_an_event_s_own_headers_survive_a_letter_even_under_the_letter_s_names():
    own = [("reason", b"resent"), ("trace", None), ("geowatch.original.rule", b"odd")]
    letter = writing.letter(Record(17, 5, b"k", b"v", own), SOURCE, "STR_PARSE_001", "not JSON")
    assert [value for name, value in letter.headers if name == "reason"] == [b"not JSON"]
    assert writing.event_headers(letter.headers) == own


@pytest.mark.parametrize(("written", "matches"), [(None, True), (-1, True), (5, False)])
def test_a_pointer_finds_a_source_record_without_a_timestamp(written, matches):
    pointer = writing.pointer(Record(17, written, b"k", b"v"), SOURCE, "STR_LIMIT_001", "too large")
    assert reading.points_at(pointer.headers, Record(17, None, b"k", b"v")) == matches


def test_headers_are_not_duplicated_when_a_dead_letter_fails_again():
    first = writing.letter(Record(17, 5, b"k", b"v", [("reason", b"own")]), SOURCE, "STR_PARSE_001", "no")
    again = writing.letter(Record(17, 5, b"k", b"v", first.headers), SOURCE, "STR_PARSE_001", "no")
    assert again.headers == first.headers


@pytest.mark.parametrize(
    ("header", "count"), [(b"3", 3), (None, 0), (b"-1", 0), (b"9" * 5000, 0), (b"\xff", 0)]
)
def test_a_retry_count_is_read_leniently(header, count):
    assert writing.retry_count([("retry_count", header)]) == count


def test_an_output_that_feeds_the_input_is_refused():
    with pytest.raises(ValidationError, match="must differ"):
        ValidatorSettings(input_topic="a", output_topic="a", dlq_topic="b")
