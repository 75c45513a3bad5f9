"""Input made to exhaust a worker is refused before the work is done."""

import math
import struct

import pytest
import shapely

from geowatch.config.rules import RuleSettings
from geowatch.validation.checker import Checker
from tests.validation.samples import areas_of, event, judge, polygon, rule_of


def ring(count, radius=lambda _: 1):
    angles = [(2 * math.pi * step / count, radius(step)) for step in range(count)]
    positions = [(round(r * math.cos(angle), 6), round(r * math.sin(angle), 6)) for angle, r in angles]
    return [*positions, positions[0]]


def nested(depth):
    return event(extra=0).replace(b"0}", b"[" * depth + b"]" * depth + b"}")


def test_the_limits_are_inclusive():
    assert rule_of(event(), max_bytes=len(event())) is None
    assert rule_of(event(), max_bytes=len(event()) - 1) == "STR_LIMIT_001"
    assert rule_of(nested(99)) is None
    assert rule_of(nested(100)) == "STR_LIMIT_001"
    shape = shapely.Polygon(ring(9))
    for geometry in (shape.__geo_interface__, shape.wkt, shape.wkb_hex):
        assert rule_of(event(geometry=geometry), max_vertices=10) is None
        assert rule_of(event(geometry=geometry), max_vertices=9) == "STR_LIMIT_001"


def test_brackets_in_strings_and_side_by_side_are_not_nesting():
    assert rule_of(event(note='\\"[{' * 500, rows=[[1]] * 500)) is None


@pytest.mark.parametrize(
    ("value", "limit"),
    [
        (nested(200_000), "max_depth"),
        (b"[" * 500_000, "max_depth"),
        (event(geometry="GEOMETRYCOLLECTION(" * 40_000 + "POINT(1 2)" + ")" * 40_000), "max_depth"),
        (
            event(geometry=(struct.pack("<BII", 1, 7, 1) * 50_000 + shapely.Point(1, 2).wkb).hex()),
            "max_depth",
        ),
        (event(geometry='{"a":' * 50_000), "max_depth"),
        (event(geometry={"type": "MultiPoint", "coordinates": [[1, 2]] * 60_000}), "max_vertices"),
        (event(geometry=(struct.pack("<BII", 1, 3, 100_000) + bytes(400_000)).hex()), "max_vertices"),
        (event(geometry=polygon(ring(20_000, lambda step: 1 if step % 2 else 0.01))), "intricate"),
        (event(geometry={"type": "LineString", "coordinates": [[179, 1], [-179, 2]] * 500}), "antimeridian"),
    ],
    ids=lambda case: case if isinstance(case, str) else "",
)
def test_past_a_limit_the_reason_names_it(value, limit):
    rule, reason = judge(value).failure
    assert rule == "STR_LIMIT_001"
    assert limit in reason


def test_large_ordinary_shapes_are_valid():
    areas = areas_of(west=shapely.box(-2, -2, 0, 2), east=shapely.box(0, -2, 2, 2))
    coast = polygon(ring(20_000, lambda step: 1 + 0.05 * math.sin(step / 40)))
    track = {"type": "LineString", "coordinates": ring(5001)[:-1][::2] + ring(3001)[::1499] * 500}
    assert rule_of(event(geometry=coast), areas) is None
    assert rule_of(event(geometry=track), areas) is None


def test_the_deepest_allowed_collections_are_read():
    wkt = "GEOMETRYCOLLECTION(" * 198 + "LINESTRING(179 1,-179 1)" + ")" * 198
    for geometry in (wkt, shapely.from_wkt(wkt).wkb_hex):
        assert rule_of(event(geometry=geometry), max_depth=200) is None


def test_a_shape_that_geos_fails_on_rejects_only_its_own_event(monkeypatch):
    def give_up(_):
        raise shapely.errors.GEOSException("TopologyException: side location conflict")

    monkeypatch.setattr(shapely, "is_valid", give_up)
    outcomes = Checker(RuleSettings()).check([event(geometry="LINESTRING (1 2, 3 4)"), event()])
    assert [failure and failure.rule for failure in outcomes.failures] == ["STR_GEOM_003", None]
