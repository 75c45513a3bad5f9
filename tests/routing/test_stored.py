import json
import re
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from geowatch.errors import BadInput
from geowatch.keys.stored import StoredSet, StoredSets, encode
from geowatch.routing import Entry, SaltedSet
from geowatch.routing.follower import supersedes
from tests.support.machine import ROOT
from tests.support.salting import CELL, moved

FORMAT_1 = (
    b'{"format":1,"topic":"rides","version":3,"entries":[{"topic":"rides","cell":"872a100d2ffffff",'
    b'"by":"child","salts":[4,9,4,0,21,9,7],"separator":"#","who":"oncall","when":"2030-01-01T03:00:00Z",'
    b'"why":"stadium","partitions":12,"partitioner":"murmur2","prefix":"v2:",'
    b'"pinned_until":"2030-01-02T00:00:00Z"}],"who":"oncall","when":"2030-01-01T03:00:00Z","why":"stadium",'
    b'"predicted_cv":0.11,"restores":1}'
)


def stored_sets(*records):
    sets = StoredSets()
    for position, (key, value) in enumerate(records):
        sets.add(position, key, value)
    return sets


def test_format_1_is_read_and_written_as_it_always_was():
    salted = StoredSet.read(0, b"rides/3/00ff", FORMAT_1).parse()
    [entry] = salted.entries
    assert (salted.version, entry.cell, entry.kind, entry.salts[4]) == (3, CELL, "split", 21)
    assert entry.pinned(datetime(2030, 1, 1, 23, tzinfo=UTC))
    assert json.loads(encode(salted)[1]) == json.loads(FORMAT_1)


def test_two_writers_of_a_version_have_their_own_keys_and_the_earlier_wins():
    first, second = encode(moved(1, version=1)), encode(moved(2, version=1))
    assert first[0] != second[0]
    assert [stored.value for stored in stored_sets(first, second).history("rides")] == [first[1]]


@given(st.binary(max_size=40) | st.integers(0, len(FORMAT_1) - 1).map(lambda cut: FORMAT_1[:cut]))
def test_a_damaged_record_is_reported_and_never_wins(value):
    good = encode(moved(1, version=1))
    sets = stored_sets(good, (b"rides/3/00ff", value), (None, value))
    assert sets.winner("rides").value == good[1]
    assert [stored.version for stored in sets.unread("rides")] == [3]


def test_a_deeply_nested_record_counts_as_damaged():
    assert not StoredSet.read(0, None, FORMAT_1[:-1] + b',"x":' + b"[" * 100_000).readable


def test_a_tombstone_takes_its_version_out():
    first, second = encode(moved(1, version=1)), encode(moved(2, version=2))
    assert stored_sets(first, second, (second[0], None)).winner("rides").version == 1


def test_a_set_too_large_for_a_record_is_refused():
    entries = [Entry(topic="t", cell=f"c{n}", by="entity", salts=(1,), why="w" * 500) for n in range(2000)]
    with pytest.raises(BadInput, match="limit"):
        encode(SaltedSet(topic="t", entries=entries))


def test_over_http_a_lagging_exporter_is_ignored_and_a_recreated_topic_is_not():
    def written(version, hour):
        return moved(1, version, when=datetime(2030, 1, 1, hour, tzinfo=UTC))

    assert supersedes(written(6, 2), written(5, 3))
    assert supersedes(written(1, 4), written(5, 3))
    assert not supersedes(written(4, 2), written(5, 3))
    assert not supersedes(SaltedSet(topic="rides"), written(5, 3))


def test_the_documented_record_is_readable():
    [example] = re.findall(r"```json\n(.*?)```", (ROOT / "docs" / "producers.md").read_text(), re.DOTALL)
    assert StoredSet.read(0, None, example.encode()).parse().entries[0].salts == (3, 17, 4)
