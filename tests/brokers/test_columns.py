"""Columns hold the same records as lists do."""

from hypothesis import given
from hypothesis import strategies as st

from geowatch.brokers import Batch, ProducerRecord, Record
from geowatch.brokers.columns import PolledColumns, ProducerColumns

BYTES = st.none() | st.binary(max_size=2)
TIMES = st.none() | st.integers(0, 2**64)
HEADERS = st.sampled_from([(), [("trace", b"1")]])


@st.composite
def polls(draw):
    """Runs of records from three partitions in any order. Positions have gaps, and can be very large."""
    runs, position = [], draw(st.sampled_from([0, 2**100]))
    for partition in draw(st.lists(st.integers(0, 2), max_size=6)):
        runs.append(Batch(partition, []))
        for gap in draw(st.lists(st.integers(1, 3), max_size=4)):
            position += gap
            runs[-1].records.append(Record(position, draw(TIMES), draw(BYTES), draw(BYTES), draw(HEADERS)))
    return runs


def by_partition(runs):
    found = {}
    for partition, records in runs:
        found[partition] = found.get(partition, []) + records
    return {partition: records for partition, records in found.items() if records}


@given(polls())
def test_a_poll_gives_its_records_back_by_row_and_by_partition(runs):
    polled, expected = PolledColumns.of(runs), by_partition(runs)
    rows = [(partition, record) for partition, records in runs for record in records]
    assert list(map(polled.record, range(len(polled)))) == rows
    assert dict(polled.batches()) == expected
    for partition, records in expected.items():
        assert polled.positions(partition) == [record.position for record in records]
        assert polled.position_ranges()[partition] == range(records[0].position, records[-1].position + 1)


@given(polls(), st.dictionaries(st.integers(0, 2), st.integers(0, 9)))
def test_the_head_of_a_poll_has_the_first_records_of_each_partition(runs, counts):
    expected = [(number, records[: counts.get(number, 0)]) for number, records in by_partition(runs).items()]
    assert dict(PolledColumns.of(runs).head(counts).batches()) == by_partition(expected)


@given(st.lists(st.builds(ProducerRecord, BYTES, BYTES, HEADERS, TIMES, st.none() | st.integers(-1, 3))))
def test_skipped_rows_are_left_out_and_the_others_keep_their_numbers(records):
    columns = ProducerColumns.of(records)
    columns.skipped = {0, 2}
    assert list(columns.records()) == [pair for pair in enumerate(records) if pair[0] not in (0, 2)]
