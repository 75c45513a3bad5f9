"""Plans made on the first half of real files, scored on the second."""

import pytest

from geowatch.analysis.attribution.cells import attribute
from geowatch.analysis.planning.planner import plan
from geowatch.keys.partitioners import PARTITIONERS
from tests.bench.planner import HIGHEST_CV, MIXED, QUAKES, many_cells, planned, textbook
from tests.support.traffic import EMPTY, constraints

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("name", "resolution"), HIGHEST_CV)
@pytest.mark.parametrize("partitioner", PARTITIONERS)
def test_real_cities_are_evened_out(name, resolution, partitioner):
    score = planned(name, resolution, {partitioner: 1})
    assert score.cv <= HIGHEST_CV[name, resolution]
    if resolution == 7:
        assert score.spread <= textbook(name, resolution).spread


@pytest.mark.parametrize(("name", "resolution"), HIGHEST_CV)
def test_a_mix_of_partitioners_lands_near_its_prediction(name, resolution):
    score = planned(name, resolution, MIXED)
    assert score.changes and abs(score.cv - score.predicted) <= 0.1


@pytest.mark.parametrize("partitioner", PARTITIONERS)
def test_earthquakes_need_no_plan(partitioner):
    assert planned(QUAKES, 7, {partitioner: 1}).changes == 0


def test_fifty_thousand_cells_on_256_partitions():
    traffic = attribute(many_cells())
    made = plan(traffic, EMPTY, constraints(entity_field="vehicle_id"))
    assert len(traffic.cells) == 50_000
    assert made.forecast.peak_before > 10 and made.forecast.peak_after <= 1.15
    assert len(made.changes) < 100
