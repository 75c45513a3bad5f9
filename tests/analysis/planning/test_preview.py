"""Changes that a person asks for."""

from datetime import timedelta

import h3
import pytest
from pydantic import ValidationError

from geowatch.analysis.attribution.sample import SampledRecord
from geowatch.analysis.planning.preview import RequestedChanges, preview
from geowatch.api.salting import Crowd, Promotion
from geowatch.errors import BadInput, Conflict, Unavailable
from geowatch.keys.partitioners import crc32_partition
from geowatch.keys.salted import entry_keys
from geowatch.routing import Entry
from tests.support.traffic import (
    EMPTY,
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

HOT, WARM = city_cells()[:2]
EVENTS = city(8000, [0.3, 0.02])
TRAFFIC = attributed(routed(EVENTS))
FLEET = constraints(entity_field="vehicle_id")
STADIUM = (51.556, -0.2796)
ENTRY = Entry(topic="t", cell=HOT, by="entity", salts=(0, 1, 2, 3), separator="#")


def rates(salted, partitions=12):
    return pytest.approx(loads(routed(EVENTS, salted, partitions=partitions), partitions) / SECONDS)


@pytest.mark.parametrize(
    ("cell", "how", "kind"),
    [
        (HOT, Promotion(), "entity"),
        (WARM, Promotion(), "move"),
        (WARM, Promotion(by="entity"), "entity"),
        (HOT, Promotion(by="child"), "split"),
        (HOT, Promotion(salts=[7]), "move"),
        (HOT, Promotion(by="child", salts=[0, 1, 2, 0, 1, 2, 5]), "split"),
    ],
)
def test_salting_a_cell_is_predicted_as_the_router_would_route_it(cell, how, kind):
    made = preview(TRAFFIC, EMPTY, FLEET, RequestedChanges(promote={cell: how}))
    assert [(entry.cell, entry.kind) for entry in made.changes] == [(cell, kind)]
    assert made.forecast.rates_after == rates(applied(made))
    assert how.salts in (None, list(made.changes[0].salts))


def test_given_entries_and_removals_are_replayed():
    made = preview(TRAFFIC, EMPTY, FLEET, RequestedChanges(entries=[ENTRY]))
    current = applied(made)
    assert made.changes == [ENTRY] and made.forecast.rates_after == rates(current)
    undone = preview(attributed(routed(EVENTS, current)), current, FLEET, RequestedChanges(removals=[HOT]))
    assert undone.forecast.rates_before == rates(current) and undone.forecast.rates_after == rates(EMPTY)
    assert undone.forecast.spread_share == 0


def test_pinning_a_salted_cell_keeps_its_keys():
    current = applied(preview(TRAFFIC, EMPTY, FLEET, RequestedChanges(entries=[ENTRY])))
    until = NOW + timedelta(hours=3)
    [pinned] = preview(
        TRAFFIC, current, FLEET, RequestedChanges(promote={HOT: Promotion(pinned_until=until)})
    ).changes
    assert pinned.routes_like(ENTRY) and pinned.pinned_until == until


def test_the_same_keys_on_a_topic_of_another_size():
    made = preview(TRAFFIC.rehashed(5), EMPTY, FLEET, RequestedChanges(entries=[ENTRY]))
    assert made.forecast.rates_before == rates(EMPTY, 5) and made.forecast.rates_after == rates(
        applied(made), 5
    )


def test_a_cold_cell_is_divided_over_several_partitions_with_its_pin():
    cell, until = h3.latlng_to_cell(*STADIUM, 7), NOW + timedelta(hours=3)
    traffic = attributed([], partitioners={"crc32": 1})
    made = preview(
        traffic, EMPTY, FLEET, RequestedChanges(promote={cell: Promotion(pinned_until=until, why="match")})
    )
    (entry,) = made.changes
    assert (entry.pinned_until, entry.why, made.forecast.cv_after, made.advice) == (until, "match", None, [])
    assert len({crc32_partition(key, 12) for key in entry_keys(entry)}) == 4


@pytest.mark.parametrize("ring", [0, 1])
def test_an_expected_crowd_is_placed_before_it_comes(ring):
    calm, until = attributed(routed(city(8000))), NOW + timedelta(hours=3)
    crowd = Crowd(lat=STADIUM[0], lon=STADIUM[1], ring=ring, rate=200, pinned_until=until)
    made = preview(calm, EMPTY, FLEET, RequestedChanges(crowd=crowd))
    assert {entry.cell for entry in made.changes} == set(h3.grid_disk(h3.latlng_to_cell(*STADIUM, 7), ring))
    assert {entry.pinned_until for entry in made.changes} == {until}
    assert sum(made.forecast.rates_after) == pytest.approx(calm.sample.rates.sum() + 200)
    assert made.forecast.peak_after <= 1.2 and made.forecast.peak_before > 1.4


def test_a_crowd_on_an_idle_topic_needs_the_resolution():
    crowd = Crowd(lat=STADIUM[0], lon=STADIUM[1], rate=200)
    with pytest.raises(Unavailable, match="resolution"):
        preview(attributed([]), EMPTY, FLEET, RequestedChanges(crowd=crowd))
    made = preview(attributed([]), EMPTY, FLEET, RequestedChanges(crowd=crowd, resolution=8))
    assert made.changes[0].cell == h3.latlng_to_cell(*STADIUM, 8) and made.forecast.peak_after <= 1.15
    assert "murmur2" in made.advice[0]


def test_rings_need_h3():
    traffic = attributed(routed(EVENTS[:500], grid="geohash", resolution=5))
    with pytest.raises(BadInput, match="Rings need H3"):
        preview(traffic, EMPTY, FLEET, RequestedChanges(crowd=Crowd(lat=0, lon=0, ring=1, rate=5)))


def test_salts_that_make_no_entry_are_refused():
    with pytest.raises(ValidationError, match="7 salts"):
        preview(TRAFFIC, EMPTY, FLEET, RequestedChanges(promote={HOT: Promotion(by="child", salts=[1, 2])}))


@pytest.mark.parametrize("key", [HOT.encode(), b"bus123"])
def test_where_nothing_can_be_predicted_salts_must_be_given(key):
    traffic = attributed([(n % 12, SampledRecord(key, STADIUM)) for n in range(500)])
    with pytest.raises(Conflict, match="Salts cannot be chosen"):
        preview(traffic, EMPTY, FLEET, RequestedChanges(promote={HOT: Promotion()}))
    made = preview(traffic, EMPTY, FLEET, RequestedChanges(promote={HOT: Promotion(salts=[1, 2])}))
    assert (made.changes[0].salts, made.forecast.cv_after) == ((1, 2), None)
