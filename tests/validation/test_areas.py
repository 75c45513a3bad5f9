"""Loading layers, and finding the area of a point."""

import gzip
import json
import pickle
import sys
import zipfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import h3
import numpy as np
import pyogrio.raw
import pyproj
import pytest
import shapely

from geowatch.config.rules import RuleSettings
from geowatch.errors import BadInput
from geowatch.feed.reader import read_events
from geowatch.validation.checker import Checker
from geowatch.validation.layers import load_areas
from tests.support.machine import data
from tests.validation.samples import areas_of, point, polygon, town

SQUARE = shapely.box(-74, 40, -73, 41)


def collection(*features, **members):
    listed = [{"type": "Feature", "properties": own, "geometry": geometry} for own, geometry in features]
    return {"type": "FeatureCollection", "features": listed, **members}


@pytest.fixture
def layer(tmp_path):
    def load(*features, **members):
        (tmp_path / "layer.geojson").write_text(json.dumps(collection(*features, **members)))
        return load_areas(tmp_path / "layer.geojson", "id")

    return load


def ids_at(areas, *points):
    return [areas.ids[index] if index >= 0 else None for index in areas.locate(*zip(*points, strict=True))]


def searched(areas, lons, lats):
    """The smallest area that holds each point, by asking every one."""
    found = np.full(len(lons), -1)
    for index in np.argsort(shapely.area(areas.geometries), kind="stable")[::-1]:
        found[shapely.intersects_xy(areas.geometries[index], lons, lats)] = index
    return found


def test_the_taxi_pickups_give_the_known_outcomes():
    areas = load_areas(data("areas/nyc_taxi_zones.geojson"), "OBJECTID")
    values = [event.value for event in read_events(data("events/nyc_taxi_pickups.csv.gz"))]
    outcomes = Checker(RuleSettings(), areas).check(values)
    assert Counter(failure and failure.rule for failure in outcomes.failures) == {
        None: 19_815,
        "STR_AOI_001": 185,
    }
    assert outcomes.area_ids == [
        (*areas.ids, None)[at] for at in searched(areas, outcomes.lons, outcomes.lats)
    ]
    assert areas.names[areas.ids.index("161")] == "Midtown Center"


@pytest.mark.parametrize(
    ("file", "id_property", "warning"),
    [
        ("nyc_boroughs", "name", "1 area invalid, and repaired: Queens."),
        ("ne_110m_countries", "ADM0_A3", "1 area invalid, and repaired: SDN."),
        ("nyc_taxi_zones", "LocationID", "with an id that another has too"),
    ],
)
def test_real_layers_load_with_a_warning_and_the_grid_agrees_with_a_search(file, id_property, warning):
    areas = load_areas(data(f"areas/{file}.geojson"), id_property)
    assert [warning in told for told in areas.warnings] == [True]
    assert shapely.is_valid(areas.geometries).all()
    chance = np.random.default_rng(1)
    vertices = chance.choice(shapely.get_coordinates(areas.geometries), 6000)
    vertices = vertices[np.abs(vertices[:, 0]) < 179]
    reach = np.ptp(vertices, axis=0) * chance.choice([0, 1e-4, 1e-2, 0.2], (len(vertices), 1))
    lons, lats = (vertices + chance.normal(size=vertices.shape) * reach).T
    assert (areas.locate(lons, lats) == searched(areas, lons, lats)).all()


@pytest.mark.parametrize("seed", range(6))
def test_the_grid_agrees_with_a_search_on_overlapping_and_scattered_areas(seed):
    chance = np.random.default_rng(seed)
    middles = chance.choice([[0, 0], [100, 50], [-70, -30]], 25) + chance.normal(size=(25, 2))
    hulls = [
        shapely.multipoints(middle + chance.normal(size=(5, 2)).round(seed)).convex_hull for middle in middles
    ]
    shapes = [hull - hull.centroid.buffer(0.1) for hull in hulls if hull.area]
    areas = areas_of(**{str(number): shape for number, shape in enumerate(shapes)})
    lons, lats = (chance.choice(middles, 5000) + chance.normal(size=(5000, 2))).T
    assert (areas.locate(lons, lats) == searched(areas, lons, lats)).all()


def test_of_overlapping_areas_the_smallest_wins_and_then_the_first():
    assert ids_at(town(), (2.2, 3.2), (3, 2), (np.nan, 2), (np.inf, 2)) == ["park", "west", None, None]
    assert ids_at(areas_of(b=SQUARE, a=SQUARE), (-73.5, 40.5)) == ["b"]


def test_a_layer_can_be_shared_by_threads_and_sent_to_a_process():
    areas = pickle.loads(pickle.dumps(town()))
    lons, lats = np.random.default_rng(1).uniform(0, 7, (2, 20_000))
    with ThreadPoolExecutor(4) as threads:
        answers = list(threads.map(lambda _: areas.locate(lons, lats), range(8)))
    assert (np.array(answers) == searched(areas, lons, lats)).all()


def test_an_area_across_the_antimeridian_goes_the_short_way_round(layer):
    cell = "877eb5722ffffff"
    lat, lon = h3.cell_to_latlng(cell)
    areas = layer(({"id": cell}, polygon([(x, y) for y, x in h3.cell_to_boundary(cell)])))
    assert ids_at(areas, (lon, lat), (180, lat), (-180, lat), (0, lat), (170, lat)) == [cell] * 3 + [None] * 2
    assert "antimeridian" in areas.warnings[0]


def test_the_whole_world_a_polar_cap_and_longitudes_past_180_are_understood(layer):
    areas = layer(
        ({"id": "world"}, shapely.box(-180, -90, 180, 90).__geo_interface__),
        ({"id": "arctic"}, polygon([(0, 80), (120, 80), (-120, 80), (0, 80)])),
        ({"id": "pacific"}, shapely.box(170, 0, 190, 5).__geo_interface__),
    )
    assert ids_at(areas, (0, 0), (-170, 85), (10, 85), (-175, 1)) == ["world", "arctic", "arctic", "pacific"]


def test_what_can_be_repaired_is_and_the_rest_is_left_out_with_a_warning(layer):
    bow_tie = polygon([(0, 0), (2, 2, 9), (2, 0), (0, 2, 9, 9)])
    areas = layer(({"id": 7.0, "Zone_Name": "Bow"}, bow_tie), ({"id": "depot"}, point(1, 2)), (None, None))
    assert (areas.ids, areas.names) == (("7",), ("Bow",))
    assert ids_at(areas, (0.2, 1), (1.8, 1), (1, 0.2)) == ["7", "7", None]
    assert "repaired: 7" in areas.warnings[0]
    assert "left out: depot, feature 3" in areas.warnings[1]


TEXT = json.dumps(collection(({"id": "Zürich"}, SQUARE.__geo_interface__)), ensure_ascii=False, indent=1)
FEATURE = json.dumps({"type": "Feature", "id": "Zürich", "geometry": SQUARE.__geo_interface__})


@pytest.mark.parametrize(
    "content",
    [
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        gzip.compress(TEXT.encode(), mtime=0),
        FEATURE.encode(),
        f"\x1e{FEATURE}\n\n\x1e{FEATURE}\n".encode(),
    ],
    ids=["mark", "utf-16", "gzip", "feature", "sequence"],
)
def test_geojson_as_people_save_it(tmp_path, content):
    (tmp_path / "zones.json").write_bytes(content)
    assert ids_at(load_areas(tmp_path / "zones.json", "id"), (-73.5, 40.5)) == ["Zürich"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "line 1"),
        (TEXT.encode()[:150], "not GeoJSON"),
        (TEXT.encode("cp1252"), "not UTF-8"),
        (b"[" * 100_000, "nests too deeply"),
        (b'{"type": "Topology"}', "not a GeoJSON FeatureCollection"),
        (json.dumps(collection()).encode(), "no polygon"),
        (TEXT.replace('"id"', '"ID"').encode(), "It has: ID"),
        (TEXT.replace('"Zürich"', "null").encode(), "feature 1 has no id"),
        (TEXT.replace("41.0", "4100000").encode(), "not in degrees"),
        (TEXT.replace("41.0", "NaN").encode(), "feature 1"),
        (TEXT.replace("coordinates", "points").encode(), "feature 1 has no readable geometry"),
    ],
    ids=lambda case: case if isinstance(case, str) else "",
)
def test_a_layer_that_cannot_be_used_names_the_cause(tmp_path, content, cause):
    (tmp_path / "zones.json").write_bytes(content)
    with pytest.raises(BadInput, match=cause):
        load_areas(tmp_path / "zones.json", "id")


def in_feet():
    project = pyproj.Transformer.from_crs(4326, 2263, always_xy=True).transform
    return shapely.transform(SQUARE, project, interleaved=False)


def write_gis(path, **options):
    fields = [np.array([7]), np.array(["Harbour"], object)]
    shapes = shapely.to_wkb([in_feet()])
    pyogrio.raw.write(
        path, shapes, fields, ["id", "name"], crs="EPSG:2263", geometry_type="Polygon", **options
    )


@pytest.mark.parametrize("name", ["zones.gpkg", "zones.shp", "zones.fgb", "zones.geojson"])
def test_gis_formats_in_another_crs(tmp_path, name):
    write_gis(tmp_path / name)
    areas = load_areas(tmp_path / name, "id")
    assert (areas.ids, areas.names) == (("7",), ("Harbour",))
    assert shapely.hausdorff_distance(areas.geometries[0], SQUARE) < 1e-6


@pytest.mark.parametrize("folder", ["", "city zones/"])
def test_a_zipped_shapefile_is_found_with_or_without_its_folder(tmp_path, folder):
    write_gis(tmp_path / "zones.shp")
    with zipfile.ZipFile(tmp_path / "city.zip", "w") as archive:
        archive.writestr(f"__MACOSX/{folder}._zones.shp", "")
        for part in tmp_path.glob("zones.*"):
            archive.write(part, folder + part.name)
    assert shapely.hausdorff_distance(load_areas(tmp_path / "city.zip", "id").geometries[0], SQUARE) < 1e-6


def test_a_shapefile_that_is_cut_off_or_short_of_a_part_is_refused(tmp_path):
    path = tmp_path / "zones.shp"
    write_gis(path)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(BadInput, match="cut off"):
        load_areas(path, "id")
    path.with_suffix(".dbf").unlink()
    with pytest.raises(BadInput, match=r"needs zones\.dbf"):
        load_areas(path, "id")


def test_one_layer_of_several_is_named_after_a_hash(tmp_path):
    for name in ("zones", "depots"):
        write_gis(tmp_path / "city.gpkg", layer=name)
    with pytest.raises(BadInput, match="zones, depots"):
        load_areas(tmp_path / "city.gpkg", "id")
    assert load_areas(tmp_path / "city.gpkg#depots", "fid").ids == ("1",)


def test_a_damaged_file_a_lost_projection_and_a_missing_extra_are_explained(tmp_path, monkeypatch):
    (tmp_path / "bad.gpkg").write_bytes(b"not a database")
    write_gis(tmp_path / "zones.shp")
    (tmp_path / "zones.prj").unlink()
    for name, cause in (
        ("bad.gpkg", "Cannot read"),
        ("none.gpkg", "No such file"),
        ("zones.shp", "not in degrees"),
    ):
        with pytest.raises(BadInput, match=cause):
            load_areas(tmp_path / name, "id")
    monkeypatch.setitem(sys.modules, "pyogrio", None)
    with pytest.raises(BadInput, match=r"geowatch-streams\[gis\]"):
        load_areas(tmp_path / "zones.shp", "id")


def test_an_area_that_is_smaller_than_one_tile_is_found():
    dot = areas_of(dot=shapely.Point(2, 2).buffer(1e-6, quad_segs=5000))
    assert dot.locate([2, 2.1], [2, 2]).tolist() == [0, -1]
