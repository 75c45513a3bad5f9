"""Rates, margins, trends and partitioners from a sample."""

import numpy as np
import pytest

from geowatch.analysis.attribution.cells import attribute
from geowatch.analysis.attribution.sample import SampledRecord, fetch_of, pool
from geowatch.keys.partitioners import PARTITIONERS
from tests.support.traffic import attributed, city, city_cells, routed

A, B = city_cells()[:2]
EVENTS = city(6000, [0.2, 0.1])


def sampled(runs, rates):
    """`runs` are `(partition, cells)`."""
    fetches = [fetch_of(n, 0, 1, [SampledRecord(cell.encode()) for cell in cells], 7) for n, cells in runs]
    return attribute(pool(fetches, np.array(rates, float), 0, 60))


def test_records_are_weighted_by_their_partitions_true_rate():
    traffic = sampled([(0, [A] * 5), (1, [B] * 60), (1, [A] * 30 + [B] * 30)], [900, 100, 50])
    assert (traffic.rate(A), traffic.rate(B)) == pytest.approx((925, 75))
    assert traffic.by_cell.partitions(0) == [(0, pytest.approx(900)), (1, pytest.approx(25))]
    assert traffic.by_cell.busiest(5, partition=1) == [1, 0]
    assert traffic.by_cell.busiest_by_partition() == {0: (0, pytest.approx(900)), 1: (1, pytest.approx(75))}
    assert traffic.sample.unsampled_share == pytest.approx(50 / 1050)


def test_margins_count_fetches_not_records():
    mixed = sampled([(0, [A, B] * 32)] * 20, [1000])
    batched = sampled([(0, [A] * 64), (0, [B] * 64)] * 10, [1000])
    assert mixed.rate(A) == pytest.approx(batched.rate(A))
    assert mixed.by_cell.margin[0] < 30
    assert 200 < batched.by_cell.margin[0] < 400


@pytest.mark.parametrize("fetches", [1, 3])
def test_a_few_fetches_that_agree_prove_little(fetches):
    assert sampled([(0, [A] * 64)] * fetches, [1000]).by_cell.margin[0] > 500


def test_trends():
    traffic = attributed(routed(city(6000, [0.02, 0.2, 0.1]) + city(6000, [0.2, 0.02, 0.1], seed=2)))
    trends = [traffic.by_cell.trend(traffic.numbers[cell]) for cell in city_cells()[:3]]
    assert trends == ["rising", "falling", "steady"]
    assert sampled([(0, [A])], [1]).by_cell.trend(0) is None


@pytest.mark.parametrize("name", PARTITIONERS)
@pytest.mark.parametrize("partitions", [3, 12, 256])
def test_each_partitioner_is_detected(name, partitions):
    records = routed(EVENTS[:1500], mix={name: 1}, partitions=partitions)
    assert attributed(records, partitions).mix == {name: 1}


@pytest.mark.parametrize(
    "mix", [{"murmur2": 0.6, "crc32": 0.4}, {"murmur2": 0.2, "crc32": 0.3, "fnv1a": 0.5}]
)
def test_a_mix_is_detected_with_its_shares(mix):
    assert attributed(routed(EVENTS, mix=mix)).mix == pytest.approx(mix, abs=0.04)


@pytest.mark.parametrize("partitions", [2, 12])
def test_round_robin_matches_no_partitioner_and_is_still_attributed(partitions):
    traffic = attributed([(n % partitions, seen) for n, (_, seen) in enumerate(routed(EVENTS))], partitions)
    assert traffic.mix is None
    assert len(traffic.by_cell.partitions(traffic.numbers[A])) == partitions


def test_a_configured_partitioner_is_kept_unless_the_sample_contradicts_it():
    records = routed(EVENTS, mix={"crc32": 1})
    assert attributed([], partitioners={"fnv1a": 1}).mix == {"fnv1a": 1}
    assert attributed(records, partitioners={"crc32": 1}).mix == {"crc32": 1}
    assert attributed(records, partitioners={"fnv1a": 1}).mix is None
