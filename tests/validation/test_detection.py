"""Field paths are detected in events of other teams' shapes, and never guessed."""

import h3
import pytest

from geowatch.config.fields import FieldPaths
from geowatch.config.rules import RuleSettings
from geowatch.validation.detection import MAX_PATHS, DecodedEvent, detect_layout, field_paths, nearest_path

POINTS = [(30.2 + number / 100, -97.7 - number / 100) for number in range(20)]


def layout(shape, keyed=False, own=None, entity_field=None):
    events = [
        DecodedEvent(h3.latlng_to_cell(lat, lon, 8).encode() if keyed else None, shape(number, lat, lon))
        for number, (lat, lon) in enumerate(POINTS)
    ]
    return detect_layout(events, FieldPaths(**own or {}), RuleSettings(), entity_field)


def driver(number, lat, lon):
    return {"driver_id": f"d{number % 5}", "lat": lat, "lng": lon, "timestamp": 1_800_000_000_000 + number}


def trip(_, lat, lon):
    return {"pickup_lat": lat, "pickup_lng": lon, "dropoff_lat": lat + 1, "dropoff_lng": lon + 1}


def test_a_flat_event_gives_its_position_time_and_entity():
    found = layout(driver)
    assert (found.rules.place_fields, found.rules.ts_field) == (("lng", "lat"), "timestamp")
    assert list(found.notes()) == [
        "Found the position in lng and lat, the time in timestamp, the entity in driver_id.",
        'To keep each entity in order in a salted cell, set entity_field = "driver_id".',
    ]


@pytest.mark.parametrize(
    ("shape", "paths"),
    [
        (
            lambda _, lat, lon: {"vehicle": {"position": {"latitude": lat, "longitude": lon}}},
            ("vehicle.position.longitude", "vehicle.position.latitude"),
        ),
        (lambda _, lat, lon: {"gpsLat": lat, "gpsLon": lon}, ("gpsLon", "gpsLat")),
        (lambda _, lat, lon: {"after": {"where": f"POINT ({lon} {lat})"}, "op": "c"}, ("after.where",)),
        (lambda _, lat, lon: {"loc": {"type": "Point", "coordinates": [lon, lat]}}, ("loc",)),
        (lambda _, lat, lon: {"lat": lat, "lon": lon, "lat_err": 0.1, "lon_err": 0.2}, ("lon", "lat")),
    ],
)
def test_a_position_is_found(shape, paths):
    found = layout(shape)
    assert found.has("position") and found.rules.place_fields == paths


@pytest.mark.parametrize(
    "shape",
    [
        lambda *_: {"lat_err": 0.1, "lon_err": 0.2},
        lambda *_: {"lat": 3_350_000, "lon": 620_000},
        lambda *_: {"x": 0.3, "y": 0.5},
        lambda _, lat, lon: {"a": {"lat": lat}, "b": {"lon": lon}},
    ],
)
def test_what_only_looks_like_a_position_is_not_taken(shape):
    assert not layout(shape, keyed=True).has("position")


def test_two_readings_make_a_question():
    found = layout(trip)
    assert not found.has("position")
    (question,) = found.notes()
    assert 'lon_field = "pickup_lng" and lat_field = "pickup_lat"; or lon_field = "dropoff_lng"' in question
    both = layout(lambda *point: driver(*point) | {"vehicleId": 7})
    assert both.entity_field is None and len(both.candidates["entity"]) == 2


def test_keys_that_are_cells_decide():
    assert layout(trip, keyed=True).rules.place_fields == ("pickup_lng", "pickup_lat")
    assert layout(lambda _, lat, lon: {"x": lon, "y": lat}, keyed=True).rules.place_fields == ("x", "y")


def test_a_configured_path_is_never_replaced():
    found = layout(driver, own={"geometry_field": "absent"}, entity_field="car")
    assert (found.rules.place_fields, found.entity_field) == (("absent",), "car")
    assert found.detected.keys() == {"time"}


def test_an_id_that_repeats_is_not_the_events():
    assert layout(lambda number, *_: {"id": number}).rules.id_field == "id"
    assert not layout(lambda number, *_: {"id": number % 3}).has("id")


def test_paths_are_limited_and_the_nearest_is_suggested():
    paths = field_paths([DecodedEvent(None, {"driver_id": 1, **{f"f{n}": n for n in range(10_000)}})])
    assert len(paths) == MAX_PATHS
    assert (nearest_path("driverId", paths), nearest_path("zzz", paths)) == ("driver_id", None)
