"""What the planner proposes, and when it proposes nothing."""

from dataclasses import replace
from datetime import timedelta

import numpy as np
import pytest

from geowatch.analysis.attribution.sample import SampledRecord
from geowatch.analysis.planning.adoption import following
from geowatch.analysis.planning.model import cv, peak
from geowatch.analysis.planning.planner import plan
from geowatch.keys.partitioners import murmur2_partition
from geowatch.routing import Entry, SaltedSet
from tests.support.traffic import (
    EMPTY,
    LONG_AGO,
    NOW,
    SECONDS,
    applied,
    attributed,
    city,
    city_cells,
    constraints,
    loads,
    routed,
)

HOT = city_cells()[0]
SHARES = [0.3, 0.06, 0.05, 0.05, 0.04]
EVENTS, LATER, COOLED = city(12_000, SHARES), city(12_000, SHARES, seed=2), city(12_000, seed=3)
FLEET = constraints(entity_field="vehicle_id")
HALF_WAY = NOW - timedelta(seconds=SECONDS / 2)


@pytest.fixture(scope="module")
def first():
    return plan(attributed(routed(EVENTS)), EMPTY, FLEET)


def without_entities(records):
    return [(partition, seen._replace(entity=None)) for partition, seen in records]


@pytest.mark.parametrize("partitioner", ["murmur2", "crc32"])
@pytest.mark.parametrize("router", [{}, {"version": 2}, {"grid": "geohash", "resolution": 5}])
def test_the_prediction_is_what_the_router_does(partitioner, router):
    options = {"mix": {partitioner: 1}, **router}
    made = plan(attributed(routed(EVENTS, **options)), EMPTY, FLEET)
    assert made.forecast.peak_before > 2 and made.forecast.peak_after <= 1.15
    assert made.forecast.rates_after == pytest.approx(
        loads(routed(EVENTS, applied(made), **options)) / SECONDS
    )
    assert {(entry.partitions, entry.partitioner) for entry in made.changes} == {(12, partitioner)}


def test_only_the_cell_too_large_to_move_is_divided_and_every_change_is_needed(first):
    assert [entry.cell for entry in first.changes if entry.kind != "move"] == [HOT]
    assert first.forecast.spread_share == pytest.approx(0.3, abs=0.02)
    for entry in first.changes:
        fewer = replace(first, changes=[other for other in first.changes if other != entry])
        assert peak(loads(routed(EVENTS, applied(fewer)))) > 1.15


def test_cells_that_collide_are_moved_not_divided():
    home = murmur2_partition(HOT.encode(), 12)
    shares = [0.03 if murmur2_partition(cell.encode(), 12) == home else 0.025 for cell in city_cells()[:36]]
    made = plan(attributed(routed(city(12_000, shares))), EMPTY, FLEET)
    assert made.changes and {entry.kind for entry in made.changes} == {"move"}
    assert made.forecast.spread_share == 0 and made.forecast.peak_after <= 1.15


def test_without_an_entity_a_split_keeps_more_order_than_salts():
    events = city(12_000, [0.12])
    made = plan(attributed(without_entities(routed(events))), EMPTY, constraints())
    assert [(entry.cell, entry.kind) for entry in made.changes] == [(HOT, "split")]
    assert made.forecast.rates_after == pytest.approx(loads(routed(events, applied(made))) / SECONDS)


def test_values_that_cannot_be_read_are_salted_by_event():
    events = [event._replace(entity=None) for event in EVENTS]
    made = plan(
        attributed([(n, SampledRecord(seen.key)) for n, seen in routed(events)]), EMPTY, constraints()
    )
    assert made.changes[0].kind == "entity"
    assert cv(loads(routed(events, applied(made)))) == pytest.approx(made.forecast.cv_after, abs=0.04)


def test_under_rekey_salts_are_placed_for_murmur2_whatever_the_producers_use():
    bare = routed(EVENTS, mix={"crc32": 1})
    made = plan(attributed(bare), EMPTY, constraints(entity_field="vehicle_id", rekeyed=True))
    rekeyed = routed(EVENTS, applied(made))
    written = [new if new[1].key != old[1].key else old for old, new in zip(bare, rekeyed, strict=True)]
    assert made.forecast.rates_after == pytest.approx(loads(written) / SECONDS)
    assert made.forecast.peak_after <= 1.15


@pytest.mark.parametrize(
    ("require", "entity_field", "kinds", "advice"),
    [
        ("cell", "vehicle_id", {"move"}, "resolution 8"),
        ("cell", None, {"move"}, 'require = "none"'),
        ("entity", None, {"move"}, "entity_field"),
        ("entity", "vehicle_id", {"move", "entity"}, ""),
    ],
)
def test_require_limits_the_kinds_of_change(require, entity_field, kinds, advice):
    made = plan(attributed(routed(EVENTS)), EMPTY, constraints(require=require, entity_field=entity_field))
    assert {entry.kind for entry in made.changes} <= kinds
    assert advice in " ".join(made.advice)
    assert (made.forecast.peak_after <= 1.15) == (not advice)


def test_the_target_and_the_number_of_changes_can_be_set():
    traffic = attributed(routed(EVENTS))
    assert not plan(traffic, EMPTY, constraints(target=6)).changes
    capped = plan(traffic, EMPTY, constraints(target=1.02, max_changes=1))
    assert [entry.cell for entry in capped.changes] == [HOT]
    assert "at most 1 change" in capped.advice[0]


@pytest.mark.parametrize("seed", range(5))
def test_chance_unevenness_gets_no_plan(seed):
    made = plan(attributed(routed(city(150, seed=seed))), EMPTY, FLEET)
    assert made.forecast.peak_before > 1.15 and not made.changes
    assert "sampling error" in made.summary


def test_a_followed_plan_is_left_alone(first):
    current = applied(first)
    again = plan(attributed(routed(LATER, current)), current, FLEET)
    assert (again.changes, again.removals, again.outcome) == ([], [], "even")
    assert again.forecast.spread_share == pytest.approx(0.3, abs=0.02)


@pytest.mark.parametrize("part", [0.25, 0.5, 1])
def test_a_window_of_old_and_new_keys_does_not_flap(first, part):
    cut = int(part * len(LATER))
    current = applied(first, when=NOW - timedelta(seconds=(1 - part) * SECONDS))
    traffic = attributed(routed(LATER[:cut]) + routed(LATER[cut:], current))
    again = plan(traffic, current, FLEET)
    assert cv(traffic.sample.rates) > 0.2 > again.forecast.cv_before
    assert (again.changes, again.removals) == ([], [])
    assert following(traffic, current)[HOT].state == ("unknown" if part == 1 else "full")
    assert ("too new to judge" in again.summary) == (part == 1)


def test_nothing_is_planned_on_top_of_a_set_that_nobody_follows(first):
    current, traffic = applied(first), attributed(routed(LATER))
    again = plan(traffic, current, FLEET)
    assert following(traffic, current)[HOT] == ("none", 0)
    assert not again.changes and not again.removals and again.forecast.cv_before > 0.5
    assert again.summary.startswith("No producer follows")


def test_nothing_is_planned_on_top_of_a_set_that_only_some_follow(first):
    current = applied(first)
    pairs = enumerate(zip(routed(LATER), routed(LATER, current), strict=True))
    traffic = attributed([pair[number % 5 > 1] for number, pair in pairs])
    assert following(traffic, current)[HOT] == ("partial", pytest.approx(0.6, abs=0.05))
    again = plan(traffic, current, FLEET)
    assert again.outcome == "waiting"
    assert not again.changes and again.summary.startswith("Only some producers")


def test_a_late_producer_counts_as_following_and_an_undo_is_judged_from_its_own_time(first):
    traffic = attributed(routed(LATER[:4000]) + routed(LATER[4000:], applied(first)))
    assert following(traffic, applied(first))[HOT].state == "full"
    undone = applied(first).model_copy(update={"restores": 1, "when": NOW})
    assert following(attributed(routed(LATER)), undone)[HOT].state == "unknown"


def test_a_new_crowd_is_planned_on_top_of_salted_traffic(first):
    current, events = applied(first), city(12_000, [0.24, 0.05, 0.04, 0.04, 0.03, 0.2], seed=4)
    made = plan(attributed(routed(events, current)), current, FLEET)
    assert city_cells()[5] in [entry.cell for entry in made.changes]
    assert made.forecast.rates_after == pytest.approx(loads(routed(events, applied(made, current))) / SECONDS)
    assert made.forecast.peak_after <= 1.15


def test_more_partitions_get_new_salts(first):
    current = applied(first)
    made = plan(attributed(routed(LATER, current, partitions=20), 20), current, FLEET)
    assert made.forecast.peak_after <= 1.15 < made.forecast.peak_before
    assert {entry.partitions for entry in made.changes} == {20}


def test_quiet_cells_lose_their_salts_unless_pinned_or_new(first):
    current = applied(first)
    traffic = attributed(routed(COOLED, current))
    roomy = constraints(entity_field="vehicle_id", target=1.6)
    assert set(plan(traffic, current, roomy).removals) == set(current.by_cell())
    assert not plan(traffic, applied(first, when=HALF_WAY), roomy).removals
    for until, kept in ((NOW + timedelta(hours=1), True), (LONG_AGO, False)):
        entries = tuple(entry.model_copy(update={"pinned_until": until}) for entry in current.entries)
        made = plan(traffic, current.model_copy(update={"entries": entries}), roomy)
        assert (not made.removals) == kept


def test_a_thin_sample_removes_nothing_that_it_may_have_missed():
    entry = Entry(topic="t", cell=city_cells(8)[0], by="entity", salts=(1,), when=LONG_AGO)
    current = SaltedSet(topic="t", version=1, entries=(entry,), when=LONG_AGO)
    assert not plan(attributed(routed(COOLED[:100])), current, FLEET).removals
    assert plan(attributed(routed(COOLED)), current, FLEET).removals == [entry.cell]


def test_a_pinned_entry_is_not_changed():
    entry = Entry(topic="t", cell=HOT, by="entity", salts=(1,), pinned_until=NOW + timedelta(days=1))
    current = SaltedSet(topic="t", version=1, entries=(entry,))
    made = plan(attributed(routed(EVENTS, current)), current, FLEET)
    assert HOT not in [entry.cell for entry in made.changes]
    assert "pinned until" in made.advice[0]


def test_just_after_a_removal_the_old_salts_count_as_gone(first):
    emptied = SaltedSet(topic="t", version=2, when=HALF_WAY)
    made = plan(attributed(routed(EVENTS[:6000], applied(first)) + routed(EVENTS[6000:])), emptied, FLEET)
    assert made.forecast.rates_before == pytest.approx(first.forecast.rates_before)


def test_salts_that_producers_add_by_themselves_count_as_seen(first):
    records = routed(EVENTS, applied(first))
    made = plan(attributed(records), SaltedSet(topic="t", version=2, when=HALF_WAY), FLEET)
    assert made.forecast.rates_before == pytest.approx(loads(records) / SECONDS)


def test_salts_are_not_shuffled_for_ever_when_producers_use_an_id_that_is_not_configured():
    events = city(12_000, [0.5], vehicles=4)
    current = applied(plan(attributed(without_entities(routed(events))), EMPTY, constraints()))
    entry = Entry(topic="t", cell=HOT, by="entity", salts=tuple(range(40)), when=LONG_AGO)
    current = current.model_copy(update={"entries": (entry,)})
    made = plan(attributed(without_entities(routed(events, current))), current, constraints())
    assert HOT not in [entry.cell for entry in made.changes]
    assert "entity_field" in made.advice[0]


def test_one_giant_entity_is_named_as_the_obstacle():
    events = [event._replace(entity="bus-0") if n % 2 else event for n, event in enumerate(city(9000, [0.6]))]
    strict = constraints(entity_field="vehicle_id", require="entity")
    made = plan(attributed(routed(events)), EMPTY, strict)
    assert "One vehicle_id in cell" in made.advice[0]
    again = plan(attributed(routed(events, applied(made))), applied(made), strict)
    assert (made.outcome, again.outcome) == ("changes", "cannot_help")
    assert not again.changes and again.summary.startswith("Salting cannot help")


def test_consumers_that_an_even_load_would_still_outrun_need_more_partitions():
    traffic = attributed(routed(EVENTS))
    mean = np.mean(traffic.sample.rates)
    assert (
        "too few partitions: 29 would do" in plan(traffic, EMPTY, constraints(capacity=mean / 2)).advice[-1]
    )
    assert not plan(traffic, EMPTY, constraints(capacity=mean * 2)).advice


@pytest.mark.parametrize(
    ("records", "partitions", "words"),
    [
        ([], 12, "Too little traffic"),
        (routed(EVENTS[:500], partitions=1), 1, "add partitions"),
        (
            [(murmur2_partition(b"bus123", 12), SampledRecord(b"bus123"))] * 500,
            12,
            "bus123 alone sends 12.0×",
        ),
        ([(0, SampledRecord(None))] * 500, 12, "has no key"),
        ([(n % 5, seen) for n, (_, seen) in enumerate(routed(EVENTS[:500]))], 12, "No known partitioner"),
    ],
)
def test_where_salting_cannot_help_nothing_is_predicted(records, partitions, words):
    made = plan(attributed(records, partitions), EMPTY, FLEET)
    assert (made.changes, made.forecast.cv_after, made.forecast.rates_after) == ([], None, [])
    assert words in " ".join([made.summary, *made.advice])
    assert made.outcome == ("cannot_help" if records else "waiting")


def test_a_plan_from_a_small_part_of_the_window_says_so():
    assert (
        "Wait for a more reliable plan"
        in plan(attributed(routed(EVENTS)), EMPTY, constraints(hold=10 * SECONDS)).advice[0]
    )
