"""The hottest cells, and what the sampler costs."""

from collections.abc import Iterator, Sequence

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from exporter.traffic.sampler import Usage
from geowatch.api.cells import Cells

MOST_CELLS = 500
"""Over all topics. Each keeps its hottest cell before any keeps its second."""


def cell_metrics(tops: Sequence[Cells]) -> Iterator[Metric]:
    rate = GaugeMetricFamily(
        "spatial_cell_rate",
        "Records a second in one of a topic's hottest cells, from samples.",
        labels=["topic", "cell", "place", "lat", "lon"],
    )
    share = GaugeMetricFamily(
        "spatial_cell_share", "The cell's part of its topic's traffic.", labels=["topic", "cell"]
    )
    partition = GaugeMetricFamily(
        "spatial_cell_partition",
        "The partition that gets most of the cell's traffic.",
        labels=["topic", "cell"],
    )
    partitioners = GaugeMetricFamily(
        "spatial_partitioner_share",
        "The part of the topic's keyed traffic that a partitioner places.",
        labels=["topic", "partitioner"],
    )
    ranked = [(rank, top.topic, cell) for top in tops for rank, cell in enumerate(top.cells)]
    for _, topic, cell in sorted(ranked, key=lambda one: (one[0], -one[2].rate))[:MOST_CELLS]:
        rate.add_metric([topic, cell.cell, cell.place, f"{cell.lat:.5f}", f"{cell.lon:.5f}"], cell.rate)
        share.add_metric([topic, cell.cell], cell.share)
        partition.add_metric([topic, cell.cell], cell.partitions[0].partition)
    for top in tops:
        for name, part in (top.partitioners or {}).items():
            partitioners.add_metric([top.topic, name], part)
    yield from (rate, share, partition, partitioners)


def sampler_metrics(budget: int, usage: Usage) -> Iterator[Metric]:
    yield GaugeMetricFamily(
        "geowatch_sampler_budget_bytes_per_second", "What the sampler may fetch, over all topics.", budget
    )
    yield CounterMetricFamily("geowatch_sampler_bytes", "Bytes fetched, whole batches included.", usage.bytes)
    yield CounterMetricFamily("geowatch_sampler_fetches", "Runs of records fetched.", usage.fetches)
    yield CounterMetricFamily("geowatch_sampler_records", "Records sampled.", usage.records)
    yield CounterMetricFamily("geowatch_sampler_errors", "Fetches that failed.", usage.errors)
