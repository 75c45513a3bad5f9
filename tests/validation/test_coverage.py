"""Lines and polygons on large layers: the work follows the areas near the shape."""

import numpy as np
import pytest
import shapely

from geowatch.config.rules import RuleSettings
from geowatch.validation.areas import coverage
from geowatch.validation.areas.index import Areas
from geowatch.validation.checker import Checker
from tests.validation.samples import event, rule_of


def squares(count, width):
    """Return squares in rows of 250, with a corner at every 0.01° from (10, 10)."""
    rows, columns = np.divmod(np.arange(count), 250)
    lons, lats = 10 + columns / 100, 10 + rows / 100
    return shapely.box(lons, lats, lons + width, lats + width)


def layer(polygons):
    ids = list(map(str, range(len(polygons))))
    return Areas(ids, ids, polygons)


@pytest.fixture(scope="module")
def geofences():
    return layer(squares(50_000, 0.005))


@pytest.fixture(scope="module")
def tiles():
    return layer(squares(2500, 0.01))


@pytest.fixture
def grown(monkeypatch):
    """Collect the polygons that are grown for a union, which is the slow step."""
    buffer, polygons = shapely.buffer, []

    def collecting(geometries, *args, **options):
        polygons.extend(shapely.get_parts(geometries))
        return buffer(geometries, *args, **options)

    monkeypatch.setattr(shapely, "buffer", collecting)
    return polygons


@pytest.mark.slow
@pytest.mark.parametrize(
    ("geometry", "rule"),
    [
        ("LINESTRING (10.001 10.001, 10.004 10.004)", None),
        ("LINESTRING (10.001 10.001, 10.007 10.001)", "STR_AOI_001"),
        ("LINESTRING (10.001 10.001, 10.011 10.001)", "STR_AOI_001"),
        ("LINESTRING (10.001 10.001, 11.901 11.901)", "STR_AOI_001"),
        (shapely.box(10.001, 10.001, 12.401, 11.901).wkt, "STR_AOI_001"),
    ],
)
def test_among_50_000_geofences_a_shape_that_leaves_its_own_joins_at_most_its_neighbours(
    geofences, grown, geometry, rule
):
    assert rule_of(event(geometry=geometry), geofences) == rule
    assert len(grown) <= 2


def test_a_shape_joins_only_the_polygons_that_it_meets(tiles, grown):
    assert rule_of(event(geometry="LINESTRING (10.005 10.004, 10.095 10.094)"), tiles) is None
    assert 10 <= len(grown) <= 19


def test_the_polygons_of_one_area_are_joined_as_those_of_many(grown):
    polygons = [shapely.multipolygons(squares(2500, 0.005)), shapely.box(10.005, 10, 10.01, 10.005)]
    assert rule_of(event(geometry="LINESTRING (10.001 10.001, 10.014 10.001)"), layer(polygons)) is None
    assert len(grown) == 3


@pytest.mark.parametrize("limit", ["MAX_JOINED_POLYGONS", "MAX_JOINED_VERTICES", "MAX_PAIRS"])
def test_a_shape_that_meets_too_many_areas_is_refused_before_they_are_joined(
    tiles, grown, limit, monkeypatch
):
    monkeypatch.setattr(coverage, limit, 50)
    assert rule_of(event(geometry=shapely.box(10.005, 10.005, 11, 10.09).wkt), tiles) == "STR_LIMIT_001"
    assert not grown


def test_outcomes_agree_with_a_union_of_the_whole_layer():
    chance = np.random.default_rng(1)
    polygons = shapely.get_parts(
        shapely.voronoi_polygons(shapely.multipoints(chance.uniform(1, 9, (150, 2))))
    )
    polygons = polygons[chance.random(len(polygons)) < 0.85]
    paths = chance.uniform(1, 9, (300, 1, 2)) + chance.normal(0, 0.5, (300, 3, 2))
    shapes = [*shapely.linestrings(paths[:150]), *shapely.polygons(paths[150:])]
    outcomes = Checker(RuleSettings(), layer(polygons)).check([event(geometry=shape.wkt) for shape in shapes])
    expected = shapely.covers(shapely.union_all(polygons), shapes).tolist()
    assert [failure is None for failure in outcomes.failures] == expected
    assert 50 < sum(expected) < 250


def test_each_slow_shape_is_a_step_of_its_own(tiles):
    values = [event(geometry="LINESTRING (10.005 10.005, 10.5 10.005)")] * 5
    assert len(list(Checker(RuleSettings(), tiles).in_steps(values))) > len(values)
