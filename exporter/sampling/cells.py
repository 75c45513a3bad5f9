"""Turns a topic's attribution into the API's cells, and into hot cells for the monitor."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from exporter.monitor.facts import HotCell, HotKey, PartitionSample
from exporter.monitor.snapshot import WatchedTopic
from exporter.sampling.window import WindowContents
from geowatch.analysis.attribution.cells import Attribution, RateEstimates, attribute
from geowatch.analysis.attribution.detection import Mix
from geowatch.analysis.planning.advice import NO_PARTITIONER
from geowatch.analysis.planning.loads import Hashing
from geowatch.api.cells import Cell, Cells, EventFields, PartitionShare, TopKey
from geowatch.spatial.grids import GRIDS
from geowatch.spatial.places import Places
from geowatch.text import printable
from geowatch.validation.detection import EventLayout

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
    layout: EventLayout | None = None
    undecoded: str | None = None
    """Why the values cannot be decoded."""

    @property
    def fields(self) -> EventFields | None:
        if (layout := self.layout) is None:
            return None
        return EventFields(
            position=list(layout.rules.place_fields) if layout.has("position") else [],
            time=layout.rules.ts_field if layout.has("time") else None,
            entity=layout.entity_field,
            detected=[role for role in layout.detected if role != "id"],
        )


def place_of(traffic: Attribution, cell: str, places: Places) -> str | None:
    """Name the cell's place. Return None if the text is not a cell of the topic's grid."""
    grid = GRIDS[traffic.grid or "h3"]
    size = grid.size_of(cell)
    if size is None:
        return None
    roots, children = _DIVISION[grid.name]
    return places.name(*grid.centre(cell), math.sqrt(_EARTH_KM2 / (roots * children**size) / math.pi))


def cells_of(view: TrafficView, limit: int, partition: int | None = None, *, by_bytes: bool = False) -> Cells:
    traffic, places = view.traffic, view.places
    ranked = traffic.in_bytes if by_bytes else traffic
    keys = ranked.by_key.busiest(min(limit, MAX_KEYS), partition) if ranked.by_key else []
    return Cells(
        topic=view.watched.topic.name,
        scheme=traffic.grid,
        source=traffic.source,
        resolution=traffic.size,
        partitioners=dict(traffic.mix) if traffic.mix else None,
        window_seconds=traffic.sample.seconds,
        sampled_records=len(traffic.sample),
        total_cells=len(traffic.cells),
        notes=[*view.notes, *_notes(traffic), *_field_notes(view)],
        fields=view.fields,
        cells=[_cell(traffic, number, places) for number in ranked.by_cell.busiest(limit, partition)],
        keys=[_key(traffic, number) for number in keys],
    )


def _cell(traffic: Attribution, number: int, places: Places) -> Cell:
    cell, estimates, rates = traffic.cells[number], traffic.by_cell, traffic.sample.rates
    rate, in_bytes = estimates.rate[number], traffic.in_bytes
    lat, lon = GRIDS[traffic.grid or "h3"].centre(cell)
    return Cell(
        cell=cell,
        rate=rate,
        margin=estimates.margin[number],
        share=min(rate / rates.sum(), 1),
        byte_rate=in_bytes.by_cell.rate[number],
        byte_share=min(in_bytes.by_cell.rate[number] / in_bytes.sample.rates.sum(), 1),
        fair_shares=rate / rates.mean(),
        trend=estimates.trend(number),
        lat=lat,
        lon=lon,
        place=place_of(traffic, cell, places) or cell,
        salted_share=min(traffic.salted_rate[number] / rate, 1),
        partitions=_partitions(traffic, estimates, in_bytes.by_cell, number),
    )


def _key(traffic: Attribution, number: int) -> TopKey:
    estimates, in_bytes = traffic.by_key, traffic.in_bytes.by_key
    assert estimates is not None and in_bytes is not None
    key, rate = traffic.sample.keys[number], estimates.rate[number]
    return TopKey(
        key=None if key is None else printable(key),
        rate=rate,
        share=min(rate / traffic.sample.rates.sum(), 1),
        byte_rate=in_bytes.rate[number],
        partitions=_partitions(traffic, estimates, in_bytes, number),
    )


def _partitions(
    traffic: Attribution, estimates: RateEstimates, in_bytes: RateEstimates, number: int
) -> list[PartitionShare]:
    byte_rates = dict(in_bytes.partitions(number))
    return [
        PartitionShare(
            partition=partition,
            share=min(rate / estimates.rate[number], 1),
            of_partition=min(rate / traffic.sample.rates[partition], 1),
            of_partition_bytes=min(byte_rates[partition] / traffic.in_bytes.sample.rates[partition], 1),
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


def _field_notes(view: TrafficView) -> Iterator[str]:
    if view.undecoded:
        yield view.undecoded
    elif view.layout:
        yield from view.layout.notes()


@dataclass(frozen=True)
class TopicAttribution:
    epoch: int
    traffic: Attribution
    top: Cells
    samples: dict[int, PartitionSample]


def configured_mix(watched: WatchedTopic) -> Mix | None:
    given = watched.stream.partitioner or watched.topic.partitioner
    shares = {given: 1.0} if isinstance(given, str) else given
    return {name: share / sum(shares.values()) for name, share in shares.items()} if shares else None


def attribute_topic(
    watched: WatchedTopic, contents: WindowContents, places: Places, top: int, *, rekeyed: bool
) -> TopicAttribution:
    traffic = attribute(contents.sample(), watched.stream.grid, configured_mix(watched))
    if hashing := Hashing.of(traffic, rekeyed):
        # The validator places salted keys, so they say nothing about the producers' partitioner.
        traffic = replace(traffic, mix=hashing.producers)
    top_cells = cells_of(TrafficView(watched, traffic, places), top)
    return TopicAttribution(watched.epoch, traffic, top_cells, _partition_samples(traffic, places))


def _partition_samples(traffic: Attribution, places: Places) -> dict[int, PartitionSample]:
    """Describe the sampled and the idle partitions. Of the others nothing is known."""
    sample = traffic.sample
    cells, byte_cells, keys = (
        _hot_cells(traffic, places),
        _hot_cells(traffic.in_bytes, places),
        _hot_keys(traffic),
    )
    known = (sample.rates == 0) | (np.bincount(sample.partition, minlength=sample.partitions) > 0)
    byte_rates = traffic.in_bytes.sample.rates.tolist()
    return {
        number: PartitionSample(
            byte_rates[number], cells.get(number), byte_cells.get(number), keys.get(number)
        )
        for number in np.flatnonzero(known).tolist()
    }


def _largest_shares(traffic: Attribution, estimates: RateEstimates) -> Iterator[tuple[int, int, float]]:
    """Yield each partition at or above the mean rate, with its busiest cell or key and that one's share."""
    rates = traffic.sample.rates
    mean = rates.mean()
    for partition, (number, rate) in estimates.busiest_by_partition().items():
        if rates[partition] >= mean:
            yield partition, number, float(min(rate / rates[partition], 1))


def _hot_cells(traffic: Attribution, places: Places) -> dict[int, HotCell]:
    return {
        partition: HotCell(
            traffic.cells[number],
            place_of(traffic, traffic.cells[number], places) or traffic.cells[number],
            share,
            salted_share=float(min(traffic.salted_rate[number] / traffic.by_cell.rate[number], 1)),
            plan_helps=None if traffic.source == "key" and traffic.mix else False,
        )
        for partition, number, share in _largest_shares(traffic, traffic.by_cell)
    }


def _hot_keys(traffic: Attribution) -> dict[int, HotKey]:
    return {
        partition: HotKey(printable(key, 80), share)
        for partition, number, share in (_largest_shares(traffic, traffic.by_key) if traffic.by_key else ())
        if (key := traffic.sample.keys[number]) is not None
    }
