"""Turns a topic's attribution into the API's cells, and into hot cells for the monitor."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from exporter.monitor.facts import HotCell, PartitionSample
from exporter.monitor.snapshot import WatchedTopic
from exporter.sampling.window import WindowContents
from geowatch.analysis.attribution.cells import Attribution, RateEstimates, attribute
from geowatch.analysis.attribution.detection import Mix
from geowatch.analysis.planning.advice import NO_PARTITIONER
from geowatch.api.cells import Cell, Cells, PartitionShare, TopKey
from geowatch.spatial.grids import GRIDS
from geowatch.spatial.places import Places
from geowatch.text import printable

MAX_KEYS = 100

_EARTH_KM2 = 510e6
_DIVISION = {"h3": (120, 7), "geohash": (1, 32), "s2": (6, 4), "quadkey": (1, 4)}
"""How many cells a grid starts with, and into how many each divides."""
_MIN_NOTED_SHARE = 0.01


@dataclass(frozen=True)
class TrafficView:
    """A topic and its sampled traffic at one moment. Another thread can safely work on it."""

    watched: WatchedTopic
    traffic: Attribution
    places: Places
    notes: tuple[str, ...] = ()
    """Why the sample is empty or out of date."""


def place_of(traffic: Attribution, cell: str, places: Places) -> str | None:
    """Name the cell's place. Return None if the text is not a cell of the topic's grid."""
    grid = GRIDS[traffic.grid or "h3"]
    size = grid.size_of(cell)
    if size is None:
        return None
    roots, children = _DIVISION[grid.name]
    return places.name(*grid.centre(cell), math.sqrt(_EARTH_KM2 / (roots * children**size) / math.pi))


def cells_of(view: TrafficView, limit: int, partition: int | None = None) -> Cells:
    traffic, places = view.traffic, view.places
    keys = traffic.by_key.busiest(min(limit, MAX_KEYS), partition) if traffic.by_key else []
    return Cells(
        topic=view.watched.topic.name,
        scheme=traffic.grid,
        source=traffic.source,
        resolution=traffic.size,
        partitioners=dict(traffic.mix) if traffic.mix else None,
        window_seconds=traffic.sample.seconds,
        sampled_records=len(traffic.sample),
        total_cells=len(traffic.cells),
        notes=[*view.notes, *_notes(traffic)],
        cells=[_cell(traffic, number, places) for number in traffic.by_cell.busiest(limit, partition)],
        keys=[_key(traffic, traffic.by_key, number) for number in keys if traffic.by_key],
    )


def _cell(traffic: Attribution, number: int, places: Places) -> Cell:
    cell, estimates, rates = traffic.cells[number], traffic.by_cell, traffic.sample.rates
    rate = estimates.rate[number]
    lat, lon = GRIDS[traffic.grid or "h3"].centre(cell)
    return Cell(
        cell=cell,
        rate=rate,
        margin=estimates.margin[number],
        share=min(rate / rates.sum(), 1),
        fair_shares=rate / rates.mean(),
        trend=estimates.trend(number),
        lat=lat,
        lon=lon,
        place=place_of(traffic, cell, places) or cell,
        salted_share=min(traffic.salted_rate[number] / rate, 1),
        partitions=_partitions(traffic, estimates, number),
    )


def _key(traffic: Attribution, estimates: RateEstimates, number: int) -> TopKey:
    key, rate = traffic.sample.keys[number], estimates.rate[number]
    return TopKey(
        key=None if key is None else printable(key),
        rate=rate,
        share=min(rate / traffic.sample.rates.sum(), 1),
        partitions=_partitions(traffic, estimates, number),
    )


def _partitions(traffic: Attribution, estimates: RateEstimates, number: int) -> list[PartitionShare]:
    return [
        PartitionShare(
            partition=partition,
            share=min(rate / estimates.rate[number], 1),
            of_partition=min(rate / traffic.sample.rates[partition], 1),
        )
        for partition, rate in estimates.partitions(number)
    ]


def _notes(traffic: Attribution) -> Iterator[str]:
    sample = traffic.sample
    if not len(sample):
        return
    if sample.unsampled_share > _MIN_NOTED_SHARE:
        yield f"{sample.unsampled_share:.0%} of the traffic is on partitions not sampled yet."
    nowhere = sample.weight[traffic.cell < 0].sum() / sample.rates.sum()
    if traffic.source is None:
        yield "The keys are not cells and the values hold no readable position, so only keys are listed."
    elif traffic.source == "payload":
        yield "The keys are not cells, so cells are taken from the events' positions."
    if traffic.source and nowhere > _MIN_NOTED_SHARE:
        lack = "a key that is not a cell" if traffic.source == "key" else "no readable position"
        yield f"{nowhere:.0%} of the traffic has {lack}, and counts for no cell."
    if traffic.mix is None and any(key is not None for key in sample.keys):
        yield NO_PARTITIONER


@dataclass(frozen=True)
class TopicAttribution:
    epoch: int
    traffic: Attribution
    top: Cells
    samples: dict[int, PartitionSample]
    """For the partitions that are busier than the mean."""


def configured_mix(watched: WatchedTopic) -> Mix | None:
    given = watched.stream.partitioner or watched.topic.partitioner
    shares = {given: 1.0} if isinstance(given, str) else given
    return {name: share / sum(shares.values()) for name, share in shares.items()} if shares else None


def attribute_topic(
    watched: WatchedTopic, contents: WindowContents, places: Places, top: int
) -> TopicAttribution:
    traffic = attribute(contents.sample(), watched.stream.grid, configured_mix(watched))
    rates = traffic.sample.rates
    hot = {
        partition: PartitionSample(cell=_hot_cell(traffic, places, number, min(rate / rates[partition], 1)))
        for partition, (number, rate) in traffic.by_cell.busiest_by_partition().items()
        if rates[partition] >= rates.mean()
    }
    return TopicAttribution(watched.epoch, traffic, cells_of(TrafficView(watched, traffic, places), top), hot)


def _hot_cell(traffic: Attribution, places: Places, number: int, share: float) -> HotCell:
    cell = traffic.cells[number]
    return HotCell(
        cell,
        place_of(traffic, cell, places) or cell,
        float(share),
        salted_share=float(min(traffic.salted_rate[number] / traffic.by_cell.rate[number], 1)),
        plan_helps=None if traffic.source == "key" and traffic.mix else False,
    )
