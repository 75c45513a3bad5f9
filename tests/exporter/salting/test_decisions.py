"""The salting service's decisions, tested without a broker."""

from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import numpy as np
import pytest

from exporter.salting.adoption import flag, measure, overall, settling_note, summary
from exporter.salting.editor import Edit, Signature, draft
from exporter.salting.history import undo_target
from exporter.salting.locate import keys_at
from exporter.salting.plans import Plans
from exporter.salting.results import Results
from exporter.sampling.cells import TrafficView, attribute_topic
from geowatch.analysis.key_source import key_source
from geowatch.analysis.planning.advice import VALIDATOR_LATE
from geowatch.analysis.planning.backlog import GroupBacklog
from geowatch.api.handover import Handover, Overtaken, PartitionHandover
from geowatch.api.plan import PlanQuery
from geowatch.api.salting import EntryAdoption, Spot
from geowatch.api.state import GroupState, PartitionLag, TopicState
from geowatch.brokers import Topic, TopicLimits
from geowatch.config.daemon import Config
from geowatch.config.validator import ValidatorSettings
from geowatch.errors import BadInput, Conflict, NotFound
from geowatch.keys.stored import StoredSet, encode
from geowatch.routing import Entry, SaltedSet
from geowatch.spatial.places import Places
from tests.support.salting import CELL, moved
from tests.support.traffic import EMPTY, LONG_AGO, SECONDS, attributed, city, city_cells, routed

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
    entries = [EntryAdoption(entry=ENTRY, state=given) for given in states]
    assert (overall(entries), words in summary(entries)) == (state, True)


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


HOT = city_cells()[0]
CROWD = city(6000, [0.3, 0.06, 0.05])
REKEY = {"input_topic": "raw", "output_topic": "t", "dlq_topic": "dlq", "rekey": True}


def late_group(records, lag=7500, capacity=12.5, **fields):
    """A group that is late on the busiest partition."""
    worst = int(np.bincount([partition for partition, _ in records]).argmax())
    row = PartitionLag(partition=worst, committed=0, lag=lag, lag_seconds=200)
    defaults = {"group": "dispatch", "verdict": "skewed", "partition_capacity": capacity}
    return GroupState(**defaults | fields, summary="", lag=lag, partitions=[row])


def planning(records, *groups, validator=None, handover=None, notes=(), **stream):
    """Return `Plans` and a view of the topic `t`, whose store is healthy and whose input is not watched."""

    def not_watched(topic):
        raise NotFound(topic)

    async def no_warning():
        return None

    config = Config(kafka={"bootstrap": "unused:1"}, streams=[{"topic": "t", **stream}], validator=validator)
    state = TopicState(topic="t", skew_cv=None, partitions=[], groups=groups)
    watched = SimpleNamespace(
        topic=Topic("t", tuple(range(12))), stream=config.streams[0], limits=TopicLimits(), state=state
    )
    store = SimpleNamespace(problem=lambda _: None, retention_warning=no_warning)
    plans = Plans(config, SimpleNamespace(view=not_watched), store, SimpleNamespace(handover=handover))
    return plans, TrafficView(watched, attributed(records), Places(), notes)


async def planned(*arguments, query=None, **options):
    plans, view = planning(*arguments, **options)
    return await plans.best(view, SaltedSet(topic="t", version=1), query or PlanQuery())


async def test_a_plan_names_its_base_version_and_its_sample():
    plan = await planned(routed(city(2000)), notes=("A note of the sampler.",))
    assert (plan.topic, plan.base_version, plan.partitions, plan.outcome) == ("t", 1, 12, "even")
    assert (plan.window_seconds, plan.sampled_records) == (SECONDS, 2000)
    assert plan.advice == ["A note of the sampler."]


async def test_under_rekey_both_handovers_are_predicted_and_the_ordered_one_is_chosen():
    records = routed(CROWD)
    options = {"validator": REKEY, "entity_field": "vehicle_id"}
    plan = await planned(records, late_group(records), **options)
    assert (plan.handover, plan.only_immediate, plan.backlog) == ("ordered", None, 7500)
    assert (plan.recovery_seconds, plan.overtaking_events) == (plan.ordered.recovery_seconds, 0)
    assert plan.ordered.hold_seconds == pytest.approx(600) and plan.immediate.overtaking_events > 3000
    assert "after 5 min the change is abandoned" in " ".join(plan.costs)
    assert "can overtake" not in " ".join(plan.costs)

    quick = await planned(records, late_group(records), query=PlanQuery(handover="immediate"), **options)
    assert quick.spared and quick.recovery_seconds < plan.recovery_seconds
    assert quick.overtaking_events == quick.immediate.overtaking_events > 3000


@pytest.mark.parametrize(
    ("validator", "words"), [(None, "producers follow"), (REKEY | {"shadow": True}, "shadow mode")]
)
async def test_without_a_validator_that_rekeys_only_an_immediate_handover_is_possible(validator, words):
    records = routed(CROWD)
    options = {"validator": validator, "entity_field": "vehicle_id"}
    plan = await planned(records, late_group(records), **options)
    assert (plan.handover, plan.ordered, words in plan.only_immediate) == ("immediate", None, True)
    assert "Producers must follow" in " ".join(plan.costs) and "No producer needs" not in " ".join(plan.costs)
    with pytest.raises(BadInput, match=words):
        await planned(records, query=PlanQuery(handover="ordered"), **options)


async def test_what_cannot_be_predicted_is_null_and_explained():
    records = routed(CROWD)
    unmeasured = await planned(records, late_group(records, capacity=None))
    assert (unmeasured.recovery_seconds, unmeasured.overtaking_events) == (None, None)
    assert "not measured" in unmeasured.recovery_note
    too_slow = await planned(records, late_group(records, capacity=5))
    assert (too_slow.recovery_seconds, too_slow.immediate.recovery_text) == (None, "never")
    stopped = await planned(records, late_group(records, verdict="stopped"))
    assert stopped.recovery_note == "No group is reading." and "leave out" in stopped.costs[0]


async def test_nothing_is_planned_while_a_handover_holds_events():
    held = PartitionHandover(partition=3, phase="holding", version=0, target=1, seconds=9, held_records=40)
    handover = Handover(version=1, timeout_seconds=300, partitions=[held])
    plan = await planned(routed(CROWD), validator=REKEY, handover=handover)
    assert (plan.outcome, plan.changes, plan.summary) == ("waiting", [], handover.summary)


async def test_a_plan_warns_while_the_validator_is_behind_on_its_input():
    records = routed(CROWD)
    plans, view = planning(records, validator=REKEY)
    for lag, verdict, warned in ((0, "healthy", False), (500, "behind", True), (500, "stalled", True)):
        _, source = planning(records, late_group(records, lag, group="geowatch-validator", verdict=verdict))
        plans._sampling.view = {"raw": source}.get
        plan = await plans.best(view, EMPTY, PlanQuery())
        assert (VALIDATOR_LATE in plan.advice) == warned


def test_an_undo_of_an_ordered_change_is_ordered_too():
    plans, _ = planning([], validator=REKEY)
    ordered = SaltedSet(topic="t", version=1, handover="ordered")
    assert [plans.handover_mode("t"), plans.handover_mode("t", undone=ordered)] == ["immediate", "ordered"]
    assert plans.handover_mode("t", "immediate", undone=ordered) == "immediate"


async def test_a_plan_balances_bytes_when_they_cause_the_lag():
    events = city(6000, [0.02] * 3)
    records = [
        (n, seen._replace(size=9000 if seen.key == HOT.encode() else 100)) for n, seen in routed(events)
    ]
    assert (await planned(records, late_group(records, lag=0))).balance == "records"
    plan = await planned(records, late_group(records, lag=0, cause="bytes"), entity_field="vehicle_id")
    assert plan.balance == "bytes" and plan.byte_peak_before > 5 and plan.byte_peak_after <= 1.15


@pytest.mark.parametrize("entity_field", ["driverId", None])
async def test_no_order_is_promised_for_an_entity_that_the_events_lack(entity_field):
    records = [(n, seen._replace(entity=None)) for n, seen in routed(city(6000, [0.7]))]
    plan = await planned(records, entity_field=entity_field)
    assert plan.changes[0].kind == "entity" and not plan.entities_in_order
    assert "Salted with no order" in " ".join(plan.costs) and "for each" not in " ".join(plan.costs)
    assert ('"driverId" is in 0 of 6,000 sampled events' in " ".join(plan.advice)) == bool(entity_field)
    strict = await planned(records, entity_field=entity_field, require="entity")
    assert {entry.kind for entry in strict.changes} <= {"move"}


def salting_hot(**fields):
    entry = Entry(topic="t", cell=HOT, by="entity", salts=tuple(range(16)), when=LONG_AGO, **fields)
    return SaltedSet(topic="t", version=1, entries=(entry,), when=LONG_AGO)


@pytest.mark.parametrize(
    ("rekeyed", "words"), [(True, "neither an entity nor an id"), (False, "do not arrive")]
)
def test_salted_events_that_all_land_on_one_partition_are_not_called_followed(rekeyed, words):
    events = [event._replace(entity="") for event in CROWD]
    records = [(n, seen._replace(entity=None, has_id=False)) for n, seen in routed(events, salting_hot())]
    [entry] = measure(planning(records)[1], salting_hot(), rekeyed)
    assert (entry.salted_share, entry.state, words in entry.flag) == (1, "partial", True)
    assert "does not land as planned" in summary([entry], rekeyed)


def test_under_rekey_an_entry_is_not_flagged_for_the_producers_partitioner():
    salted = salting_hot(partitioner="murmur2")
    pairs = zip(routed(CROWD, EMPTY, mix={"crc32": 1}), routed(CROWD, salted), strict=True)
    records = [new if new[1].key != old[1].key else old for old, new in pairs]
    [entry] = measure(planning(records)[1], salted, True)
    assert (entry.state, entry.flag) == ("full", None)


def test_the_recovery_is_timed_until_no_group_is_late_and_nothing_is_held():
    start = datetime(2030, 1, 1, tzinfo=UTC)
    salted = SaltedSet(topic="t", version=2, when=start, predicted_recovery_seconds=25)
    results = Results(start)
    for seconds, lag, held in ((10, 500, True), (20, 0, True), (30, 0, False)):
        assert results.is_open(salted)
        group = GroupBacklog("g", np.array([lag]), np.arange(1), None)
        results.observe(salted, start + timedelta(seconds=seconds), [group], held)
    counts = [Overtaken(version=version, group="g", events=10**version, final=True) for version in (2, 3)]
    assert not results.is_open(salted)
    assert results.report(salted, counts).comparison == [
        ("time to recover", "25 s", "30 s"),
        ("events out of order", "-", "100"),
    ]
    assert not Results(start + timedelta(seconds=1)).is_open(salted)


def test_a_stalled_group_and_a_stopped_one_that_is_protected_count_as_stuck():
    records = routed(CROWD)
    verdicts = {"late": "behind", "hung": "stalled", "retired": "stopped", "awaited": "stopped"}
    groups = [late_group(records, group=name, verdict=verdict) for name, verdict in verdicts.items()]
    plans, view = planning(records, *groups, validator=REKEY, protect=["awaited"])
    assert plans.stuck_groups(view.watched) == ["hung", "awaited"]


def test_auto_salt_does_not_act_where_it_cannot_see_the_handover():
    rekeyed = moved(1, topic="t", handover="ordered")
    assert "[validator]" in planning(routed(CROWD))[0].why_not_automatic(rekeyed)
    plans, _ = planning(routed(CROWD), validator=REKEY, handover=None)
    assert plans.why_not_automatic(rekeyed) is None and plans.is_handing_over(rekeyed)


@pytest.mark.parametrize("configured", [None, "crc32"])
def test_under_rekey_the_salted_keys_do_not_hide_the_producers_partitioner(configured):
    pairs = zip(
        routed(CROWD, mix={"crc32": 1}), routed(CROWD, salting_hot(partitioner="murmur2")), strict=True
    )
    records = [new if new[1].key != old[1].key else old for old, new in pairs]
    _, view = planning(records, partitioner=configured)
    view.watched.epoch = 0
    contents = SimpleNamespace(sample=lambda: view.traffic.sample)
    assert attribute_topic(view.watched, contents, Places(), 5, rekeyed=True).traffic.mix == {"crc32": 1}
