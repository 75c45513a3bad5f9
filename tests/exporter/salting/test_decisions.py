from datetime import UTC, datetime

import pytest

from exporter.salting.adoption import adoption, flag, settling_note
from exporter.salting.drafts import Signature, draft
from exporter.salting.history import undo_target
from exporter.salting.locate import keying_topics, keys_at
from geowatch.api.cells import Cells
from geowatch.api.plan import Plan
from geowatch.api.salting import EntryAdoption, Spot
from geowatch.config.validator import ValidatorSettings
from geowatch.errors import Conflict
from geowatch.keys.stored import StoredSet, encode
from tests.support.salting import CELL, moved

[ENTRY] = moved(1).entries


@pytest.mark.parametrize(
    ("states", "state", "words"),
    [
        ([], "idle", "No cell is salted"),
        (["full", "idle", "unknown"], "full", "arrives salted"),
        (["idle", "unknown"], "unknown", "Too little"),
        (["full", "partial"], "partial", "order is broken"),
        (["full", "none"], "partial", "follows 1 entry"),
    ],
)
def test_a_topics_state_comes_from_the_entries_that_were_measured(states, state, words):
    report = adoption(moved(1), [EntryAdoption(entry=ENTRY, state=one) for one in states], None, [])
    assert (report.state, words in report.summary) == (state, True)


@pytest.mark.parametrize(
    ("placed_for", "resolution", "words"),
    [("murmur2+crc32", 7, None), ("murmur2", 7, "hashed by crc32"), ("crc32", 8, "resolution 8")],
)
def test_an_entry_is_flagged_when_the_keys_have_changed(placed_for, resolution, words):
    mix = {"crc32": 0.6, "murmur2": 0.4}
    keys = Cells(topic="rides", scheme="h3", source="key", resolution=resolution, partitioners=mix, cells=[])
    found = flag(ENTRY.model_copy(update={"partitioner": placed_for}), 12, keys)
    assert words in found if words else found is None


def test_a_note_says_how_long_the_measured_skew_lags_a_change():
    salted = moved(1, when=datetime.fromtimestamp(1000, UTC))
    assert "another 30 s" in settling_note(salted, 60, now=1032)
    assert settling_note(salted, 60, now=1063) is None


@pytest.mark.parametrize(("rekey", "salt"), [(True, 2), (False, 1)])
def test_a_point_on_the_validators_output_has_the_key_that_really_reaches_it(rekey, salt):
    validator = ValidatorSettings(input_topic="raw", output_topic="fit", dlq_topic="dlq", rekey=rekey)
    sets = {"raw": moved(1, topic="raw"), "fit": moved(2, topic="fit")}
    keying = [sets[topic] for topic in keying_topics("fit", validator)]
    assert keys_at(Spot(lat=0, lon=0), CELL, keying, str.encode) == [f"{CELL}:{salt}".encode()]


def test_an_entry_is_signed_by_the_caller_and_its_time_moves_only_with_its_keys():
    def put(current, day, **fields):
        plan = Plan(base_version=0, partitions=12, changes=[ENTRY.model_copy(update=fields)])
        return draft(current, plan, Signature("oncall", datetime(2030, 1, day, tzinfo=UTC), None))

    first = put(moved(0), 1, who="someone else")
    pinned = put(first, 2, pinned_until=datetime(2031, 1, 1, tzinfo=UTC))
    resalted = put(pinned, 3, salts=(2,))
    assert [one.entries[0].when.day for one in (first, pinned, resalted)] == [1, 1, 3]
    assert (first.entries[0].who, first.entries[0].partitions) == ("oncall", 12)


def test_an_undo_past_the_kept_history_is_refused_rather_than_emptying_the_set():
    current = moved(1, version=300)
    with pytest.raises(Conflict, match="no longer kept"):
        undo_target(current, [StoredSet.read(0, *encode(current))])
