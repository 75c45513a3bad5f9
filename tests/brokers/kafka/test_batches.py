"""Decoding batches, and the limits on what they may expand to."""

import struct

import pytest
from aiokafka.record.default_records import DefaultRecordBatchBuilder
from aiokafka.record.legacy_records import LegacyRecordBatchBuilder
from aiokafka.record.util import calc_crc32c
from hypothesis import given, settings
from hypothesis import strategies as st

from geowatch.brokers import Partition, ProducerRecord, Record, Refused, TooLarge, Unsupported
from geowatch.brokers.kafka.client.groups import membership
from geowatch.brokers.kafka.protocol import batches as compression
from geowatch.brokers.kafka.protocol.batches import MAX_HEADERS, MAX_RECORDS, decode_batches, plain_records
from geowatch.brokers.kafka.protocol.groups import GroupDescription, assigned_partitions
from geowatch.brokers.types import why_unread

HERE = Partition("places", 0)

maybe_bytes = st.none() | st.binary(max_size=300)
outgoing = st.builds(
    ProducerRecord,
    maybe_bytes,
    maybe_bytes,
    st.lists(st.tuples(st.text(max_size=5), maybe_bytes), max_size=3),
    st.just(-1) | st.integers(0, 2**50),
)


def batch(values, codec=0, offset=0, headers=()):
    builder = DefaultRecordBatchBuilder(2, codec, 0, -1, -1, -1, 1 << 30)
    for number, value in enumerate(values):
        builder.append(number, 5, None, value, list(headers))
    return struct.pack(">q", offset) + bytes(builder.build()[8:])


def values_of(data, position=0, count=MAX_RECORDS):
    records, position, _ = decode_batches(HERE, data, [], position, count)
    return [record.value for record in records], position


@settings(max_examples=60)
@given(st.lists(outgoing, min_size=1, max_size=20))
def test_the_plain_reading_agrees_with_the_fast_one(records):
    builder = DefaultRecordBatchBuilder(2, 0, 0, -1, -1, -1, 1 << 30)
    for number, record in enumerate(records):
        builder.append(number, record.timestamp_ms, record.key, record.value, record.headers)
    data = bytes(builder.build())
    assert list(plain_records(data)) == decode_batches(HERE, data, [], 0)[0]


def test_a_header_name_that_is_not_utf8_blocks_no_record():
    data = batch([b"a", b"b"], headers=[("né", b"v")]).replace("é".encode(), b"\xff\xff")
    data = data[:17] + struct.pack(">I", calc_crc32c(data[21:])) + data[21:]
    records, position, _ = decode_batches(HERE, data, [], 1)
    assert (records, position) == ([Record(1, 5, None, b"b", [("n\ufffd\ufffd", b"v")])], 2)


def test_a_timestamp_that_overflows_stays_within_64_bits():
    builder = DefaultRecordBatchBuilder(2, 0, 0, -1, -1, -1, 1000)
    for offset, timestamp in enumerate([5, 7]):
        builder.append(offset, timestamp, None, b"v", [])
    data = builder.build()
    struct.pack_into(">q", data, 27, 2**63 - 1)  # the first timestamp
    assert [record.timestamp_ms for record in plain_records(bytes(data))] == [2**63 - 1, -(2**63) + 1]


def test_a_batch_that_the_broker_cut_short_is_left_for_the_next_read():
    whole, cut = batch([b"a", b"b"]), batch([b"c"], offset=2)
    assert {str(values_of(whole + cut[:size])) for size in range(len(cut))} == {str(([b"a", b"b"], 2))}
    assert values_of(whole + cut, position=1) == ([b"b", b"c"], 3)
    assert values_of(whole + cut, count=1) == ([b"a"], 1)


@pytest.mark.parametrize("codec", [1, 2, 3, 4])
def test_expansion_stops_at_the_limit(codec):
    body = batch([bytes(1_000_000)], codec)[61:]
    size = len(compression.expand(codec, body))
    assert len(compression.expand(codec, body, size)) == size > 1_000_000
    with pytest.raises(compression.Overflow):
        compression.expand(codec, body, size - 1)
    with pytest.raises(ValueError):
        compression.expand(codec, body[:20] + b"\xff" * 40)


def test_a_batch_that_expands_too_much_is_refused_after_the_records_before_it():
    data = batch([b"fine"]) + batch([bytes(compression.MAX_EXPANDED_BYTES)], compression.ZSTD, offset=1)
    assert values_of(data) == ([b"fine"], 1)
    with pytest.raises(TooLarge, match=r"offset 1 of topic places, partition 0, expands beyond .* 64 MiB"):
        values_of(data, position=1)


def test_many_highly_compressed_batches_are_spread_over_reads():
    data = b"".join(batch([bytes(6 << 20)], compression.ZSTD, offset) for offset in range(10))
    assert values_of(data)[1] == 3
    assert values_of(batch([b""] * (MAX_RECORDS + 5), compression.ZSTD))[1] == MAX_RECORDS


def test_a_flood_of_empty_headers_is_spread_over_reads():
    many = [("", None)] * (MAX_HEADERS // 2)
    apart = b"".join(batch([b"v"], compression.ZSTD, offset, many) for offset in range(5))
    for data in (apart, batch([b"v"] * 5, compression.ZSTD, headers=many)):
        assert values_of(data) == ([b"v"] * 3, 3)
        assert values_of(data, position=3) == ([b"v"] * 2, 5)


def test_a_record_with_too_many_headers_is_left_unread():
    data = batch([b"a", b"b"], headers=[("", None)] * (MAX_HEADERS + 1)) + batch([bytes(1 << 20)], offset=2)
    (crowded, large), position, _ = decode_batches(HERE, data, [], 1)
    assert (crowded.position, len(large.value), position) == (1, 1 << 20, 3)
    assert "headers" in why_unread(crowded)


def test_damaged_batches_and_old_formats_are_named():
    with pytest.raises(Refused, match="is damaged"):
        values_of(batch([b"value"]).replace(b"value", b"vague"))
    ancient = LegacyRecordBatchBuilder(1, 0, 1000)
    ancient.append(0, 5, None, b"v")
    with pytest.raises(Unsupported, match=r"Kafka 0\.10 or older"):
        values_of(bytes(ancient.build()))


@given(st.binary(max_size=60))
def test_foreign_assignment_bytes_name_no_more_partitions_than_they_hold(assignment):
    assert 4 * sum(len(numbers) for _, numbers in assigned_partitions(assignment)) <= len(assignment)


@pytest.mark.parametrize(
    ("error", "error_message"), [(69, "Group g is not a consumer group."), (69, ""), (29, "")]
)
def test_a_group_of_another_kind_is_not_said_to_be_empty(error, error_message):
    assert membership(GroupDescription(error, "", "consumer", [], error_message=error_message)) is None
