"""A topic's window, attributed once and then read by many."""

from dataclasses import dataclass

from exporter.monitor.service import HotCell
from exporter.monitor.snapshot import WatchedTopic
from exporter.traffic.report import cells_of, place_of
from exporter.traffic.window import Contents
from geowatch.analysis.attribution.mix import Mix
from geowatch.analysis.attribution.traffic import Attribution, attribute
from geowatch.api.cells import Cells
from geowatch.places import Places


@dataclass(frozen=True)
class Reading:
    epoch: int
    traffic: Attribution
    top: Cells
    hot: dict[int, HotCell]
    """By partition, for those that are busier than the mean."""


def configured_mix(watched: WatchedTopic) -> Mix | None:
    given = watched.stream.partitioner or watched.topic.partitioner
    shares = {given: 1.0} if isinstance(given, str) else given
    return {name: share / sum(shares.values()) for name, share in shares.items()} if shares else None


def take_reading(watched: WatchedTopic, contents: Contents, places: Places, top: int) -> Reading:
    traffic = attribute(contents.sample(), watched.stream.grid, configured_mix(watched))
    rates = traffic.sample.rates
    hot = {
        partition: _hot_cell(traffic, places, number, min(rate / rates[partition], 1))
        for partition, (number, rate) in traffic.by_cell.leaders().items()
        if rates[partition] >= rates.mean()
    }
    return Reading(watched.epoch, traffic, cells_of(watched.topic.name, traffic, places, top), hot)


def _hot_cell(traffic: Attribution, places: Places, number: int, share: float) -> HotCell:
    cell = traffic.cells[number]
    return HotCell(
        cell,
        place_of(traffic, cell, places) or cell,
        float(share),
        salted_share=float(min(traffic.salted_rate[number] / traffic.by_cell.rate[number], 1)),
        plan_helps=None if traffic.source == "key" and traffic.mix else False,
    )
