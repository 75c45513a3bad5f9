"""Plans that know the backlog, and their predictions against a simulation of every event."""

import math
from collections import deque

import numpy as np
import pytest

from geowatch.analysis.attribution.sample import SampledRecord
from geowatch.analysis.planning.backlog import GroupBacklog
from geowatch.analysis.planning.model import cv, peak
from geowatch.analysis.planning.planner import plan
from geowatch.analysis.planning.preview import RequestedChanges, preview
from geowatch.analysis.planning.recovery import ValidatorInput
from geowatch.analysis.planning.resolutions import at_next_resolutions
from geowatch.api.state import Evidence, GroupState, PartitionLag
from geowatch.keys.partitioners import murmur2_partition
from tests.support.traffic import (
    EMPTY,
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
EVENTS = city(12_000, [0.25, *[0.0125] * 56], vehicles=100)
BARE = routed(EVENTS)
RATE = len(EVENTS) // SECONDS
CAPACITY = 25
LATE = murmur2_partition(HOT.encode(), 12)
BACKLOG = 2000


def group(lag=BACKLOG, capacity=CAPACITY, **fields):
    lags = np.where(np.arange(12) == LATE, float(lag), 0)
    return GroupBacklog("dispatch", lags, np.arange(12), np.full(12, float(capacity)), **fields)


def fleet(*groups, **changes):
    groups = groups or [group()]
    return constraints(**{"entity_field": "id", "groups": groups, "source": ValidatorInput(12)} | changes)


def simulate(salted, ordered):
    """Queue every event, second by second. Return the time to recover and the events read out of order."""
    after, stream = routed(EVENTS, salted), range(len(EVENTS))
    old = [index for index in stream if BARE[index][0] == LATE][-BACKLOG:]
    queues = [deque() for _ in range(12)]
    queues[LATE].extend((index - len(EVENTS), index) for index in old)
    held, fence, newest, overtaken = [], BACKLOG if ordered else 0, {}, 0
    for second in range(1000):
        arrivals = [(number, number % len(EVENTS)) for number in range(second * RATE, (second + 1) * RATE)]
        if fence > 0:
            held += [event for event in arrivals if BARE[event[1]][0] == LATE]
            arrivals = [event for event in arrivals if BARE[event[1]][0] != LATE]
        else:
            arrivals, held = held + arrivals, []
        for event in arrivals:
            queues[after[event[1]][0]].append(event)
        fence -= CAPACITY
        for _ in range(CAPACITY):
            for number, index in (queue.popleft() for queue in queues if queue):
                sequence = BARE[index][1].key, EVENTS[index].entity
                overtaken += number < newest.get(sequence, -math.inf)
                newest[sequence] = max(number, newest.get(sequence, -math.inf))
        if not held and max(map(len, queues)) < CAPACITY:
            return second, overtaken
    return math.inf, overtaken


@pytest.fixture(scope="module")
def unaware():
    return plan(attributed(BARE), EMPTY, fleet(spare_late=False))


@pytest.mark.parametrize("handover", ["ordered", "immediate"])
def test_a_plan_recovers_sooner_than_one_that_ignores_the_backlog_and_as_predicted(unaware, handover):
    made = plan(attributed(BARE), EMPTY, fleet(handover=handover))
    predicted = made.effect.recoveries[handover]
    seconds, overtaken = simulate(applied(made), handover == "ordered")
    assert seconds <= simulate(applied(unaware), False)[0] / (1 if handover == "ordered" else 2)
    assert predicted.seconds == pytest.approx(seconds, rel=0.15)
    assert predicted.overtaken == pytest.approx(overtaken, rel=0.15)
    assert (overtaken == 0) == (made.spared == []) == (handover == "ordered")
    assert made.forecast.peak_after <= 1.15


def test_a_short_backlog_is_not_worth_more_changes(unaware):
    assert plan(attributed(BARE), EMPTY, fleet(group(lag=80))).changes == unaware.changes


def test_a_spared_partition_stays_spared_while_it_is_late():
    current = applied(plan(attributed(BARE), EMPTY, fleet()))
    again = plan(attributed(routed(EVENTS, current)), current, fleet(group(lag=BACKLOG / 2)))
    assert (again.changes, again.removals) == ([], [])


def test_the_other_partitions_are_not_overloaded_to_spare_one():
    made = plan(attributed(BARE), EMPTY, fleet(group(capacity=19.5)))
    assert made.changes and max(made.forecast.rates_after) < 19.5


def test_a_group_that_is_too_slow_for_the_whole_topic_does_not_decide_the_salts():
    hopeless = GroupBacklog("archive", np.full(12, 1e6), np.arange(12), np.full(12, 3.0))
    made = plan(attributed(BARE), EMPTY, fleet(group(), hopeless))
    assert made.spared == [LATE]
    recovery = made.effect.recoveries["immediate"]
    assert (recovery.seconds, recovery.slowest_group) == (math.inf, "archive")


def test_an_ordered_handover_keeps_order_only_for_the_groups_that_it_waits_for(unaware):
    requested = RequestedChanges(unaware.changes)
    effect = preview(attributed(BARE), EMPTY, fleet(group(protected=False)), requested).effect
    assert effect.recoveries["ordered"].overtaken == effect.recoveries["immediate"].overtaken > 0
    moved = np.mean(
        [old[0] != new[0] for old, new in zip(BARE, routed(EVENTS, applied(unaware)), strict=True)]
    )
    assert effect.moved_share == pytest.approx(moved)


def test_under_key_resolution_all_traffic_is_held(unaware):
    def seconds(source):
        made = preview(attributed(BARE), EMPTY, fleet(source=source), RequestedChanges(unaware.changes))
        return made.effect.recoveries["ordered"].seconds

    everything = BACKLOG / (CAPACITY - max(unaware.forecast.rates_after))
    assert seconds(ValidatorInput(12)) < seconds(ValidatorInput(12, False)) == pytest.approx(everything)


def test_a_backlog_is_the_lag_beyond_the_commit_interval_and_members_share_their_capacity():
    rows = [
        PartitionLag(partition=0, committed=0, lag=900, lag_seconds=90, owner="a"),
        PartitionLag(partition=1, committed=0, lag=200, lag_seconds=20, owner="a", consume_rate=10),
        PartitionLag(partition=2, committed=0, lag=700, lag_seconds=90, owner="b", ignored="no_commit"),
        PartitionLag(partition=3, committed=0, lag=0, lag_seconds=0, owner="c", consume_rate=80),
    ]
    fields = {"group": "g", "verdict": "skewed", "summary": "", "lag": 1800, "partitions": rows}
    state = GroupState(**fields, capacity=50, evidence=Evidence(commit_interval=30))
    shared = GroupBacklog.of(state, 4, usual_wait=3)
    assert (shared.lag.tolist(), shared.capacity.tolist()) == ([900, 0, 0, 0], [50, 50, 80])
    rates = np.array([10.0, 10, 0, 70])
    assert shared.recovery_seconds(rates) == 30
    apart = GroupBacklog.of(state.model_copy(update={"partition_capacity": 100}), 4, usual_wait=3)
    assert apart.recovery_seconds(rates) == 10


def test_bytes_are_evened_out_where_the_records_are_even_already():
    events = city(12_000, [0.03])

    def sized(records):
        return [
            (n, seen._replace(size=9000 if seen.key.startswith(HOT.encode()) else 100)) for n, seen in records
        ]

    traffic = attributed(sized(routed(events)))
    made = plan(traffic, EMPTY, constraints(entity_field="id", balance="bytes"))
    after = attributed(sized(routed(events, applied(made))))
    assert made.in_bytes.peak_before > 8 and peak(after.in_bytes.sample.rates) <= 1.15
    assert made.in_bytes.rates_after == pytest.approx(after.in_bytes.sample.rates)
    assert made.forecast.rates_after == pytest.approx(after.sample.rates)
    assert "the mean in bytes" in made.summary


def test_under_rekey_events_with_no_id_are_not_salted_by_entity():
    events = [event._replace(entity="") for event in city(12_000, [0.3])]
    records = [(n, seen._replace(entity=None, has_id=False)) for n, seen in routed(events)]
    made = plan(attributed(records), EMPTY, constraints(rekeyed=True))
    assert made.changes[0].kind == "split"
    assert made.forecast.rates_after == pytest.approx(loads(routed(events, applied(made))) / SECONDS)


def test_under_rekey_a_removed_cell_goes_where_the_producers_partitioner_puts_it(unaware):
    current, bare = applied(unaware), routed(EVENTS, mix={"crc32": 1})
    pairs = zip(bare, routed(EVENTS, current), strict=True)
    traffic = attributed([new if new[1].key != old[1].key else old for old, new in pairs])
    made = preview(
        traffic, current, constraints(rekeyed=True), RequestedChanges(removals=list(current.by_cell()))
    )
    assert made.forecast.rates_after == pytest.approx(loads(bare) / SECONDS)


def test_more_partitions_are_not_advised_for_a_burst_that_has_ended():
    def advice(sustained_rate):
        return plan(attributed(BARE), EMPTY, constraints(capacity=10, sustained_rate=sustained_rate)).advice

    assert "24 would do" in advice(RATE)[-1]
    assert not any("too few partitions" in line for line in advice(RATE / 2))


@pytest.mark.parametrize(("keyed_by_cell", "resolutions"), [(True, [8, 9]), (False, [7, 8, 9])])
def test_the_skew_at_the_next_resolutions_is_what_such_keys_give(keyed_by_cell, resolutions):
    records = (
        BARE if keyed_by_cell else [(n % 12, seen._replace(key=None)) for n, (_, seen) in enumerate(BARE)]
    )
    predictions = list(at_next_resolutions(attributed(records)))
    assert [prediction.resolution for prediction in predictions] == resolutions
    for prediction in predictions:
        rekeyed = loads(routed(EVENTS, resolution=prediction.resolution))
        assert (prediction.cv, prediction.peak) == pytest.approx((cv(rekeyed), peak(rekeyed)))
    assert not list(at_next_resolutions(attributed([(n, SampledRecord(seen.key)) for n, seen in BARE])))
