"""The salting service's decisions, tested without a broker."""

from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from exporter.monitor.snapshot import WatchedTopic
from exporter.salting.adoption import adoption, flag, settling_note
from exporter.salting.editor import Edit, Signature, draft
from exporter.salting.history import undo_target
from exporter.salting.locate import keys_at
from exporter.salting.plans import Plans
from exporter.sampling.cells import TrafficView
from geowatch.analysis.key_source import key_source
from geowatch.api.salting import EntryAdoption, Spot
from geowatch.brokers import Topic, TopicLimits
from geowatch.config.daemon import Config
from geowatch.config.validator import ValidatorSettings
from geowatch.errors import Conflict
from geowatch.keys.stored import StoredSet, encode
from geowatch.routing import SaltedSet
from geowatch.spatial.places import Places
from tests.support.salting import CELL, moved
from tests.support.traffic import SECONDS, attributed, city, routed

[ENTRY] = moved(1).entries


@pytest.mark.parametrize(
    ("states", "state", "words"),
    [
        ([], "idle", "No cell is salted"),
        (["full", "idle", "unknown"], "full", "All producers follow"),
        (["idle", "unknown"], "unknown", "Too little"),
        (["full", "partial"], "partial", "order is broken"),
        (["full", "none"], "partial", "follows 1 entry"),
    ],
)
def test_a_topics_state_comes_from_the_entries_that_were_measured(states, state, words):
    report = adoption(moved(1), [EntryAdoption(entry=ENTRY, state=given) for given in states], None, [])
    assert (report.state, words in report.summary) == (state, True)


@pytest.mark.parametrize(
    ("placed_for", "resolution", "words"),
    [("murmur2+crc32", 7, None), ("murmur2", 7, "hashed by crc32"), ("crc32", 8, "resolution 8")],
)
def test_an_entry_is_flagged_when_the_keys_have_changed(placed_for, resolution, words):
    mix = {"crc32": 0.6, "murmur2": 0.4}
    traffic = attributed(routed(city(2000), resolution=resolution, mix=mix))
    found = flag(ENTRY.model_copy(update={"partitioner": placed_for}), traffic)
    assert words in found if words else found is None


def test_a_note_says_how_long_the_measured_skew_lags_a_change():
    salted = moved(1, when=datetime.fromtimestamp(1000, UTC))
    assert "another 30 s" in settling_note(salted, 60, now=1032)
    assert settling_note(salted, 60, now=1063) is None


@pytest.mark.parametrize(("rekey", "salt"), [(True, 2), (False, 1)])
def test_a_point_on_the_validators_output_has_the_key_that_really_reaches_it(rekey, salt):
    validator = ValidatorSettings(input_topic="raw", output_topic="valid", dlq_topic="dlq", rekey=rekey)
    sets = {"raw": moved(1, topic="raw"), "valid": moved(2, topic="valid")}
    keying = [sets[topic] for topic in key_source("valid", validator).salted_sets]
    assert keys_at(Spot(lat=0, lon=0), CELL, keying, str.encode) == [f"{CELL}:{salt}".encode()]


def test_an_entry_is_signed_by_the_caller_and_its_time_moves_only_with_its_keys():
    def put(current, day, **fields):
        edit = Edit([ENTRY.model_copy(update=fields)], [], partitions=12)
        return draft(current, edit, Signature("oncall", datetime(2030, 1, day, tzinfo=UTC), None))

    first = put(moved(0), 1, who="someone else")
    pinned = put(first, 2, pinned_until=datetime(2031, 1, 1, tzinfo=UTC))
    resalted = put(pinned, 3, salts=(2,))
    assert [salted.entries[0].when.day for salted in (first, pinned, resalted)] == [1, 1, 3]
    assert (first.entries[0].who, first.entries[0].partitions) == ("oncall", 12)


def test_an_undo_past_the_kept_history_is_refused_rather_than_emptying_the_set():
    current = moved(1, version=300)
    with pytest.raises(Conflict, match="no longer kept"):
        undo_target(current, [StoredSet.read(0, *encode(current))])


async def test_a_plan_names_its_base_version_and_its_sample():
    config = Config(kafka={"bootstrap": "unused:1"}, streams=[{"topic": "t"}])
    state = SimpleNamespace(groups=[])
    report = SimpleNamespace(outline=state, state=lambda: state)
    watched = WatchedTopic(Topic("t", tuple(range(12))), config.streams[0], TopicLimits(), report, 0)
    view = TrafficView(watched, attributed(routed(city(2000))), Places(), ("A note of the sampler.",))
    plan = await Plans(config, None, None).best(view, SaltedSet(topic="t", version=1), None)
    assert (plan.topic, plan.base_version, plan.partitions, plan.outcome) == ("t", 1, 12, "even")
    assert (plan.window_seconds, plan.sampled_records) == (SECONDS, 2000)
    assert plan.advice == ["A note of the sampler."]
