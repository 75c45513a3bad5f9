import h3
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from geowatch.maps.features import cell_shape
from geowatch.spatial.grids import GRIDS


def test_a_cell_across_the_antimeridian_is_cut_in_two_small_pieces():
    shape = cell_shape(h3.cell_to_boundary("877eb5722ffffff"))
    assert sorted(round(piece.centroid.x) for piece in shape.geoms) == [-180, 180]
    assert shape.area < 0.001


@pytest.mark.parametrize("lat", [90, -90])
def test_a_cell_over_a_pole_covers_it(lat):
    shape = cell_shape(h3.cell_to_boundary(h3.latlng_to_cell(lat, 0, 3)))
    assert shape.covers(shapely.LineString([(-180, lat), (180, lat)]))
    assert shape.bounds[3] - shape.bounds[1] < 2


@given(
    st.sampled_from([("h3", 4), ("geohash", 4), ("s2", 8), ("quadkey", 9)]),
    st.floats(-80, 80),
    st.floats(-180, 180),
)
def test_every_grids_cell_is_a_small_valid_shape_around_its_centre(scheme, lat, lon):
    grid = GRIDS[scheme[0]]
    cell = grid.cell(lat, lon, scheme[1])
    shape = cell_shape(grid.outline(cell))
    assert shape.is_valid
    assert shape.area < 5
    assert shape.covers(shapely.Point(grid.centre(cell)[::-1]))
    assert all(piece.exterior.is_ccw for piece in shapely.get_parts(shape))
