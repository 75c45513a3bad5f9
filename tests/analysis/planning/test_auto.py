"""When `auto_salt` acts, holds back and stops, on simulated time."""

from datetime import UTC, datetime

import pytest

from geowatch.config.salting import PlannerSettings
from geowatch.routing import Entry
from tests.support.playback import Playback
from tests.support.traffic import START, city, city_cells, crowd, routed

pytestmark = pytest.mark.slow

CELLS = city_cells()
REST = 150


CALM, FIRST, SECOND = crowd(), crowd(0), crowd(9)


def playback(budget=3, **options):
    return Playback(
        **{"headroom": 2.5, "settings": PlannerSettings(auto_rest=REST, auto_budget=budget)} | options
    )


def held_for(played):
    return {decision.reason for _, decision in played.actions("hold")}


def test_skew_alone_is_left_alone():
    played = playback(headroom=6).play(FIRST, 150)
    assert (played.decisions, played.current.version) == ([], 0)


def test_a_crowd_is_salted_once_and_its_entries_are_removed_slowly_after_it_has_left():
    played = playback().play(FIRST, 300)
    [(seconds, decision)] = played.actions("apply", "remove", "stop")
    assert 30 < seconds <= 60 and "dispatch needs" in decision.why and not played.lag.any()
    played.play(SECOND, 120)
    assert {CELLS[0], CELLS[9]} <= played.current.by_cell().keys()
    entries = len(played.current.entries)
    removals = played.play(city(1500), 540).actions("remove")
    assert len(removals) >= 2 and removals[1][0] - removals[0][0] >= REST
    assert len(removals[0][1].result.removals) <= entries / 4 + 1
    assert not played.actions("stop")


def test_once_the_capacity_is_known_it_acts_before_there_is_any_lag():
    played = playback(headroom=4, sampled_a_poll=1500).play(crowd(0, 0.45), 135)
    assert len(played.actions("apply")) == 1 and not played.lag.any()
    played.worst_lag = 0
    played.play(crowd(9, 0.26), 135)
    assert (len(played.actions("apply")), played.worst_lag) == (2, 0)


def test_a_brief_overload_changes_nothing():
    played = playback(settings=PlannerSettings(auto_after=90)).play(FIRST, 45).play(CALM, 120)
    assert (held_for(played), played.current.version) == ({"too_short"}, 0)


def test_an_even_load_that_is_too_high_is_not_salted():
    by_partition = {partition: event for event, (partition, _) in zip(CALM, routed(CALM), strict=True)}
    played = playback(headroom=0.7).play(list(by_partition.values()), 90)
    assert "even" in held_for(played) and played.current.version == 0


def test_a_thin_sample_is_not_acted_on():
    played = playback(sampled_a_poll=60).play(FIRST, 120)
    assert "thin_sample" in held_for(played) and played.current.version == 0


def test_it_waits_while_the_validator_is_late():
    played = playback(validator_late=True).play(FIRST, 90)
    assert "validator_late" in held_for(played) and played.current.version == 0


def test_it_waits_while_another_group_is_stuck():
    played = playback(stuck_groups=("billing",)).play(FIRST, 90)
    assert "group_stuck" in held_for(played) and played.current.version == 0


def test_it_waits_after_a_persons_change():
    played = playback()
    played.store([Entry(topic="t", cell=CELLS[500], by="entity", salts=(1,))])
    [(seconds, _)] = played.play(FIRST, 210).actions("apply")
    assert "person" in held_for(played) and seconds >= REST


def test_it_keeps_within_require():
    played = playback(require="cell", headroom=3).play(crowd(0, 0.24), 150)
    assert played.current.entries and {entry.kind for entry in played.current.entries} == {"move"}


def test_it_moves_no_more_than_its_budget():
    played = playback(budget=0.4).play(FIRST, 180).play(SECOND, 180)
    assert len(played.actions("apply")) == 1 and "budget" in held_for(played)
    assert 0.2 < played.moved <= 0.4


def test_a_changed_cell_rests():
    played = playback(settings=PlannerSettings(auto_rest=400)).play(FIRST, 120)
    [(first, decision)] = played.actions("apply")
    played.play(crowd(0, 0.5, vehicles=3), 240)
    assert decision.result.changes[0].cell == CELLS[0]
    times = [
        past.when - START
        for past in played.play(crowd(0, 0.5, vehicles=3), 180).past
        if CELLS[0] in past.cells
    ]
    assert times[-1] == first and times[-2] >= first + 400


def test_a_pin_is_honoured_until_it_expires():
    played = playback()
    until = datetime.fromtimestamp(played.now + 300, UTC)
    played.store([Entry(topic="t", cell=CELLS[1000], by="entity", salts=(1, 2), pinned_until=until)])
    [(seconds, decision)] = played.play(CALM, 510).actions("remove")
    assert seconds >= 300 + REST and decision.result.removals == [CELLS[1000]]


def test_it_stops_when_its_change_is_not_followed_and_adds_no_other():
    played = playback(followed=False).play(FIRST, 240)
    [(_, stop)] = played.actions("stop")
    assert "Version 1 missed its prediction" in stop.why and "not all events" in stop.why
    assert "not_followed" in held_for(played) and played.current.version == 1


def test_it_stops_when_the_events_do_not_land_as_planned():
    played = playback().play(FIRST, 60)
    played.sees_entities = False
    [(_, stop)] = played.play(crowd(0, vehicles=1), 90).actions("stop")
    assert "do not arrive on the planned partitions" in stop.why


def test_it_stops_when_the_backlog_outlasts_its_prediction():
    played = playback().play(FIRST, 60)
    played.headroom = 1.2
    played.lag *= 20
    [(_, stop)] = played.play(FIRST, 300).actions("stop")
    assert "dispatch is still behind" in stop.why
