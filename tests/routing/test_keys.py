import json
import math
import pickle
import subprocess
import sys
from datetime import UTC, datetime

import h3
import pytest
import s2sphere
from aiokafka.partitioner import murmur2 as aiokafka_murmur2
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError
from shapely import Point, Polygon

from geowatch.errors import BadInput
from geowatch.keys.partitioners import murmur2
from geowatch.keys.salted import salted_key
from geowatch.keys.spelling import split_prefix
from geowatch.routing import Entry, Router, SaltedSet, Shards, window_key
from geowatch.spatial.grids import GRIDS

CELL = "872a100d2ffffff"
LAT, LON = h3.cell_to_latlng(CELL)
lats, lons = st.floats(-90, 90), st.floats(-180, 180)


def salted(**fields):
    entry = Entry(**{"topic": "t", "cell": CELL, "by": "entity", "salts": (4, 9, 11), **fields})
    return SaltedSet(topic="t", version=1, entries=(entry,))


@given(st.binary(max_size=80))
def test_murmur2_is_aiokafkas(data):
    assert murmur2(data) == aiokafka_murmur2(data)


@given(lats, lons, st.integers(0, 30))
def test_s2_tokens_and_centres_are_the_reference_librarys(lat, lon, level):
    reference = s2sphere.CellId.from_lat_lng(s2sphere.LatLng.from_degrees(lat, lon)).parent(level)
    token = GRIDS["s2"].cell(lat, lon, level)
    assert token == reference.to_token()
    centre = s2sphere.LatLng.from_degrees(*GRIDS["s2"].centre(token))
    assert centre.get_distance(reference.to_lat_lng()).degrees < 1e-6


@pytest.mark.parametrize(
    ("grid", "lat", "lon", "cell"),
    [
        ("geohash", 57.64911, 10.40744, "u4pruydqqvj"),
        ("geohash", 42.605, -5.603, "ezs42"),
        ("geohash", 90, 180, "zzzz"),
        ("geohash", -90, -180, "0000"),
        ("quadkey", -55, -22, "213"),
        ("quadkey", 90, -180, "000"),
        ("quadkey", -90, 180, "333"),
    ],
)
def test_known_cells(grid, lat, lon, cell):
    assert Router(len(cell), grid=grid).key(lat, lon) == cell.encode()


@pytest.mark.parametrize("name", GRIDS)
@given(lat=lats, lon=lons, data=st.data())
def test_a_cells_centre_is_in_the_cell(name, lat, lon, data):
    grid = GRIDS[name]
    size = data.draw(st.sampled_from(grid.sizes))
    cell = grid.cell(lat, lon, size)
    assert grid.size_of(cell) == size
    assert grid.cell(*grid.centre(cell), size) == cell


@pytest.mark.parametrize(("name", "size"), [("h3", 7), ("geohash", 5), ("s2", 12), ("quadkey", 13)])
@pytest.mark.parametrize(("lat", "lon"), [(40.75, -73.98), (-33.86, 151.2), (64.1, -21.9), (-77.8, 166.7)])
def test_an_outline_goes_counter_clockwise_round_the_point(name, size, lat, lon):
    grid = GRIDS[name]
    shape = Polygon([corner[::-1] for corner in grid.outline(grid.cell(lat, lon, size))])
    assert shape.exterior.is_ccw
    assert shape.contains(Point(lon, lat))
    assert shape.area < 0.01


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("h3", "882a100d6ffffff"),
        ("h3", CELL + "\n"),
        ("geohash", "dra"),
        ("s2", "89c2"),
        ("s2", "c1"),
        ("quadkey", "04"),
    ],
)
def test_lookalikes_are_not_cells(name, text):
    assert GRIDS[name].size_of(text) is None
    assert GRIDS[name].size_of("") is None


@pytest.mark.parametrize(
    ("lat", "lon"), [(95, 0), (0, 181), (4975000, -8235000), (math.nan, 0), (0, math.inf)]
)
def test_a_point_out_of_range_is_refused(lat, lon):
    with pytest.raises(BadInput, match="latitude"):
        Router(7).key(lat, lon)


@pytest.mark.parametrize(
    "options", [{"resolution": 16}, {"resolution": 7.0}, {"grid": "mgrs"}, {"version": -1}]
)
def test_a_router_refuses_what_it_cannot_make(options):
    with pytest.raises(BadInput):
        Router(**{"resolution": 7, **options})


def test_an_entity_keeps_its_key_however_its_id_is_typed_and_outranks_the_event_id():
    router = Router(7, salted())
    for number in range(30):
        keys = {router.key(LAT, LON, id_, event_id="x") for id_ in (number, str(number), b"%d" % number)}
        assert keys == {router.key(LAT, LON, event_id=number)}
    assert {router.key(LAT, LON, n) for n in range(30)} == {f"{CELL}:{n}".encode() for n in (4, 9, 11)}


def test_an_update_changes_only_the_listed_cell_and_can_be_taken_back():
    router = Router(7, salted(cell=CELL.upper(), salts=(5,)), version=3)
    assert router.key(LAT, LON) == f"v3:{CELL}:5".encode()
    assert split_prefix(router.key(0, 0)) == ("v3:", h3.latlng_to_cell(0, 0, 7).encode())
    router.update(SaltedSet(topic="t"))
    assert router.key(LAT, LON) == f"v3:{CELL}".encode()


@given(st.floats(-0.01, 0.01), st.floats(-0.01, 0.01), st.text(), st.sampled_from(["entity", "child"]))
def test_the_router_gives_the_keys_that_the_planner_replays(north, east, entity, by):
    current = salted(by=by, salts=tuple(range(7)))
    point = LAT + north / 2, LON + east / 2
    replayed = salted_key(current.entries[0], entity, h3.latlng_to_cell(*point, 8))
    assert Router(7, current).key(*point, entity) == replayed


def test_a_split_refuses_a_cell_that_is_not_finer():
    with pytest.raises(BadInput, match="resolution 8"):
        Router(7, salted(by="child", salts=tuple(range(7)))).key_for_cell(CELL, fine=CELL)


def test_a_router_can_be_sent_to_another_process():
    router = Router(5, salted(cell="dr5ru"), grid="geohash")
    assert pickle.loads(pickle.dumps(router)).key(40.76, -73.98, "a") == router.key(40.76, -73.98, "a")


@pytest.mark.parametrize(
    "fields",
    [
        {"salts": ()},
        {"salts": (-1,)},
        {"salts": (True,)},
        {"salts": tuple(range(1025))},
        {"cell": "a:b"},
        {"separator": ""},
        {"topic": "another"},
        {"by": "child"},
        {"by": "child", "salts": (1,) * 7, "cell": "dr5ru"},
        {"by": "child", "salts": (1,) * 7, "cell": h3.latlng_to_cell(0, 0, 15)},
    ],
    ids=lambda fields: json.dumps(fields)[:40],
)
def test_an_entry_that_could_not_be_followed_is_refused(fields):
    with pytest.raises(ValidationError):
        salted(**fields)


def test_a_windowed_key_changes_only_with_the_window():
    assert window_key("bus", 1200, 300) == window_key("bus", 1499.9, 300) == b"bus@1200"
    assert window_key(7, 1500, 300, version=2) == b"v2:7@1500"
    noon = datetime(2030, 1, 1, 12)
    assert window_key("bus", noon, 60) == window_key("bus", noon.replace(tzinfo=UTC), 60)
    with pytest.raises(BadInput):
        window_key("bus", math.nan, 60)


def test_shards_are_chosen_as_kafka_chooses_partitions():
    assert Shards("rides", 12).entry(CELL.encode(), "{}") == ("rides:8", {"key": CELL.encode(), "data": "{}"})


@pytest.mark.parametrize(
    ("statement", "unwanted"),
    [
        ("import geowatch.keys.partitioners", "pydantic h3 geowatch.brokers"),
        ("from geowatch.routing import Router, Follower", "aiokafka redis aiohttp shapely textual numpy"),
    ],
)
def test_imports_are_light(statement, unwanted):
    code = f"{statement}; import sys; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not set(loaded.split()) & set(unwanted.split())
