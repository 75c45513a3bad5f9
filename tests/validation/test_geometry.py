"""Every encoding, and every way in which a geometry can be wrong."""

import base64
import json
import math
import struct

import pytest
import shapely

from tests.validation.samples import areas_of, event, judge, point, polygon, rule_of, town

SHAPES = [
    "POINT (1 2)",
    "POINT Z (1 2 30)",
    "LINESTRING (1 2, 1.5 2.5)",
    "POLYGON ((1 2, 1 3, 2 2, 1 2))",
    "MULTIPOINT ((1 2), (2 2))",
    "MULTILINESTRING ((1 2, 2 2), (1 3, 1.5 3))",
    "MULTIPOLYGON (((1 2, 2 2, 1 3, 1 2)), ((2 1, 2.5 1, 2.5 1.5, 2 1)))",
    "GEOMETRYCOLLECTION (POINT (1 2), LINESTRING (1 2, 2 2))",
]


def ewkb(shape, srid=4326, **options):
    return shapely.to_wkb(shapely.set_srid(shape, srid), include_srid=True, **options)


def b64(data):
    return base64.b64encode(data).decode()


ENCODINGS = {
    "GeoJSON": lambda shape: json.loads(shapely.to_geojson(shape)),
    "GeoJSON as text": shapely.to_geojson,
    "Feature": lambda shape: {"type": "Feature", "properties": None, "geometry": shape.__geo_interface__},
    "WKT": lambda shape: shape.wkt,
    "lower-case WKT": lambda shape: shape.wkt.lower().replace(" (", "("),
    "EWKT": lambda shape: f"SRID=4326;{shape.wkt}",
    "hex WKB": lambda shape: shape.wkb_hex,
    "big-endian ISO WKB": lambda shape: shapely.to_wkb(shape, hex=True, byte_order=0, flavor="iso").lower(),
    "bytea": lambda shape: "\\x" + shape.wkb_hex,
    "hex EWKB": lambda shape: ewkb(shape, hex=True),
    "base64 WKB": lambda shape: b64(shape.wkb),
    "base64 EWKB": lambda shape: b64(ewkb(shape)),
    "Debezium": lambda shape: {"wkb": b64(shape.wkb), "srid": 4326},
    "Debezium without an SRID": lambda shape: {"wkb": b64(ewkb(shape)), "srid": None},
    "MySQL": lambda shape: (struct.pack("<I", 4326) + shapely.force_2d(shape).wkb).hex(),
    "MySQL with SRID 0": lambda shape: b64(bytes(4) + shapely.force_2d(shape).wkb),
}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_type_is_read_the_same_in_every_encoding(encoding):
    areas = town()
    for shape in shapely.from_wkt(SHAPES):
        outcome = judge(event(geometry=ENCODINGS[encoding](shape)), areas)
        assert (outcome.failure, outcome.area_id) == (None, "west"), shape
        assert outcome.position == shape.point_on_surface().coords[0][:2]


@pytest.mark.parametrize(
    "geometry",
    [
        point(1, 2, 3, 4),
        "POINT M (1 2 3)",
        "POINTM(1 2 3)",
        "POINT ZM (1 2 3 4)",
        "POINT(1e0 +2.)",
        shapely.to_wkb(shapely.from_wkt("LINESTRING ZM (1 2 3 4, 2 2 3 4)"), hex=True, flavor="iso"),
        polygon([(1, 2), (2, 2, 9), (1, 3), (1, 2, 5)]),
        polygon([(1, 2), (1, 3), (2, 2), (1, 2)]),
        "GEOMETRYCOLLECTION (POINT Z (1 2 3), POINT (1 2), POINT EMPTY)",
        point(180, -90),
    ],
)
def test_heights_measures_and_either_winding_are_valid(geometry):
    assert rule_of(event(geometry=geometry)) is None


@pytest.mark.parametrize(
    "geometry",
    [
        ewkb(shapely.Point(1, 2), 3857, hex=True),
        b64(ewkb(shapely.Point(1, 2), 3857)),
        "SRID=3857;POINT(1 2)",
        {"wkb": b64(shapely.Point(1, 2).wkb), "srid": 3857},
        (struct.pack("<I", 3857) + shapely.Point(1, 2).wkb).hex(),
        point(1, 2) | {"crs": {"type": "name", "properties": {"name": "EPSG:3857"}}},
    ],
)
def test_an_embedded_srid_must_be_wgs84_too(geometry):
    rule, reason = judge(event(geometry=geometry)).failure
    assert rule == "STR_CRS_001"
    assert "3857" in reason


@pytest.mark.parametrize(
    "geometry",
    [
        point(181, 0),
        point(0, -90.0001),
        point(10**400, 0),
        "POINT (NaN 2)",
        "POINT (nan nan)",
        "POINT Z (1 2 NaN)",
        "POINT Z (1 2 1e999)",
        "LINESTRING (1 2, -inf 3)",
        struct.pack("<BI2d", 1, 1, math.nan, 2).hex(),
        struct.pack("<BI3d", 1, 1001, 1, 2, math.inf).hex(),
        struct.pack("<BII4d", 1, 2, 2, 1, 2, 3, math.nan).hex(),
        polygon([(0, 0), (9, 0), (0, 9), (0, 0)], [(1, 1), (200, 1), (1, 2), (1, 1)]),
        "GEOMETRYCOLLECTION (POINT (1 2), POINT (1 95))",
    ],
)
def test_any_ordinate_out_of_range_or_not_finite_is_rejected(geometry):
    assert rule_of(event(geometry=geometry)) == "STR_RANGE_001"


@pytest.mark.parametrize("coordinates", [b"[1e999, 2]", b"[1, 2, -1e999]", b"[" + b"9" * 5000 + b", 2]"])
def test_a_number_too_large_for_a_float_is_out_of_range(coordinates):
    assert rule_of(event().replace(b"[1, 2]", coordinates)) == "STR_RANGE_001"


@pytest.mark.parametrize(
    "geometry",
    [
        point("1", "2"),
        point(True, False),
        point(1, None),
        point(1),
        point(1, 2, "high"),
        point([1, 2]),
        polygon([(0, 0), (1, 0), (1, 1), (0, 1)]),
        {"type": "LinearRing", "coordinates": [[0, 0], [1, 0], [1, 1], [0, 0]]},
        {"type": "point", "coordinates": [1, 2]},
        {"type": ["Point"], "coordinates": [1, 2]},
        {"coordinates": [1, 2]},
        {"type": "LineString", "coordinates": [[1, 2]]},
        {"type": "FeatureCollection", "features": []},
        {"wkb": "POINT (1 2)"},
        {"wkb": 5},
        {},
        "",
        "Main Street",
        "{not json",
        "POINT (1)",
        "POINT (1 2) and more",
        "POINT (1 2)\x00",
        "POINT (0x10 2)",
        "POLYGON ((0 0, 1 0, 1 1, 0 1))",
        "LINEARRING (0 0, 1 0, 1 1, 0 0)",
        "CIRCULARSTRING (0 0, 1 1, 2 0)",
        shapely.Point(1, 2).wkb_hex[:-2],
        shapely.Point(1, 2).wkb_hex + "00",
        struct.pack("<BII", 1, 2, 2**32 - 1).hex(),
        struct.pack("<BII", 1, 7, 2**32 - 1).hex(),
    ],
)
def test_unreadable_geometry(geometry):
    assert rule_of(event(geometry=geometry)) == "STR_GEOM_001"


@pytest.mark.parametrize(
    "geometry",
    [
        "POINT EMPTY",
        "GEOMETRYCOLLECTION (POLYGON EMPTY)",
        shapely.Point().wkb_hex,
        shapely.Polygon().wkb_hex,
        point(),
        polygon(),
        {"type": "GeometryCollection", "geometries": []},
        {"type": "Feature", "properties": {}, "geometry": None},
    ],
)
def test_empty_geometry(geometry):
    assert rule_of(event(geometry=geometry)) == "STR_GEOM_002"


def test_invalid_geometry_gets_the_reason_of_geos():
    bow_tie = event(geometry="POLYGON ((1 2, 2 3, 2 2, 1 3, 1 2))")
    assert judge(bow_tie).failure == ("STR_GEOM_003", "the geometry is invalid: Self-intersection[1.5 2.5]")
    assert judge(bow_tie, town(), rules={"STR_GEOM_003": "warn"}).area_id == "west"


@pytest.mark.parametrize(
    ("geometry", "looks_like"),
    [
        (point(40.9, 10.5), "swapped"),
        (point(40, -120), "swapped"),
        (point(0, 0), "GPS"),
        (point(-8e6, 4e6), "metres"),
    ],
)
def test_the_reason_says_what_the_mistake_looks_like(geometry, looks_like):
    assert looks_like in judge(event(geometry=geometry), town()).failure.reason


def test_a_point_that_is_simply_elsewhere_gets_no_such_hint():
    assert (
        judge(event(geometry=point(50, 60)), town()).failure.reason
        == "no operating area covers lon 50, lat 60"
    )


def test_the_boundary_is_inside_also_where_it_slopes():
    areas = town()
    for step in range(101):
        assert judge(event(geometry=point(10 + 3 * step / 100, 40 + step / 100)), areas).area_id == "slope"
    assert rule_of(event(geometry=point(11.5, 40.5 - 1e-7)), areas) == "STR_AOI_001"
    assert rule_of(event(geometry="LINESTRING (10.3 40.1, 12.1 40.7)"), areas) is None


@pytest.mark.parametrize(
    ("geometry", "rule"),
    [
        ("LINESTRING (1 2, 5 2)", None),
        ("POLYGON ((1 1, 5 1, 5 4, 1 1))", None),
        ("MULTIPOINT (1 2, 10.5 40.9)", None),
        ("LINESTRING (1 2, 10.5 40.9)", "STR_AOI_001"),
        ("POLYGON ((1 2, 6.001 2, 1 3, 1 2))", "STR_AOI_001"),
        ("GEOMETRYCOLLECTION (POLYGON ((1 2, 2 2, 1 3, 1 2)), POINT (50 50))", "STR_AOI_001"),
    ],
)
@pytest.mark.parametrize("cached_vertices", [0, 1000], ids=["full cache", "empty cache"])
def test_a_shape_may_span_adjoining_areas_but_must_lie_wholly_in_them(
    geometry, rule, cached_vertices, monkeypatch
):
    monkeypatch.setattr("geowatch.validation.areas.coverage._MAX_CACHED_VERTICES", cached_vertices)
    assert rule_of(event(geometry=geometry), town()) == rule


def test_a_sliver_between_areas_is_no_gap_but_a_hole_is():
    line = event(geometry="LINESTRING (0.2 0.5, 1.8 0.5)")
    assert rule_of(line, areas_of(a=shapely.box(0, 0, 1, 1), b=shapely.box(1 + 1e-7, 0, 2, 1))) is None
    ring = areas_of(ring=shapely.box(0, 0, 2, 1) - shapely.box(0.9, 0.4, 1.1, 0.6))
    assert rule_of(line, ring) == "STR_AOI_001"


@pytest.mark.parametrize(
    ("geometry", "rule"),
    [
        ("LINESTRING (179 1, -179 2)", None),
        ("LINESTRING (179 1, 180 1, -180 1, -179 2)", None),
        ("POLYGON ((179 1, -179 1, -178 2, -179 3, 179 3, 179.5 2, 179 1))", None),
        ("POLYGON ((178 1, -178 1, -178 4, 178 4, 178 1), (-179 2, -179 3, 179 3, -179 2))", None),
        ("POINT (-180 1)", None),
        ("LINESTRING (179 1, -160 2)", "STR_AOI_001"),
        ("LINESTRING (179 1, 0 1, -179 2)", "STR_AOI_001"),
    ],
)
def test_shapes_go_the_short_way_round_the_antimeridian(geometry, rule):
    pacific = areas_of(west=shapely.box(170, 0, 180, 5), east=shapely.box(-180, 0, -170, 5))
    outcome = judge(event(geometry=geometry), pacific)
    assert (outcome.failure and outcome.failure.rule) == rule
    assert rule or 170 <= abs(outcome.position[0]) <= 180


def test_a_failure_says_whether_the_axes_look_swapped():
    failures = [
        judge(event(geometry=point(*at)), town()).failure
        for at in [(40.9, 11), (40, 120), (50, 50), (40, 91)]
    ]
    assert [failure.axes_look_swapped for failure in failures] == [True, True, False, False]
