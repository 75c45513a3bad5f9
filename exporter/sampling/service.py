"""Samples the watched topics after each poll, and serves their cells and cell metrics."""

import asyncio
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from pydantic import Field

from exporter.http.route import ApiRequest, Empty, Route
from exporter.monitor.facts import Facts
from exporter.monitor.service import Monitor
from exporter.monitor.snapshot import Snapshot, WatchedTopic
from exporter.monitor.watchlist import Watchlist
from exporter.runtime.service import Service
from exporter.sampling.cells import TopicAttribution, TrafficView, attribute_topic, cells_of, configured_mix
from exporter.sampling.sampler import Sampler, Usage, partition_count
from exporter.sampling.window import WindowContents
from exporter.validator.supervisor.service import Validator
from geowatch.analysis.attribution.cells import Attribution, attribute
from geowatch.analysis.key_source import key_source
from geowatch.api.cells import Cells
from geowatch.api.model import Request
from geowatch.brokers import Broker, RequiredAccess
from geowatch.config.daemon import Config
from geowatch.errors import NotFound
from geowatch.spatial.places import Places
from geowatch.text import duration

MAX_CELL_SERIES = 500
"""The limit over all topics. Every topic's hottest cell comes before any topic's second."""
MAX_CELLS = 5000

_PAUSE_FACTOR = 20
"""Attribution waits this many times as long as it last took, so it uses a twentieth of a core at most."""
_MAX_PAUSE = 10


class CellsQuery(Request):
    limit: int = Field(default=50, ge=0)
    """At most 5,000 are given."""
    partition: int | None = Field(default=None, ge=0)
    by: Literal["records", "bytes"] = "records"
    """The rate that ranks the cells."""


class Sampling(Service):
    def __init__(
        self, config: Config, broker: Broker, monitor: Monitor, validator: Validator, facts: Facts
    ) -> None:
        super().__init__(config, broker)
        self._monitor = monitor
        self._validator = validator
        self._facts = facts
        self._sampler = Sampler(broker, config.sampler)
        self._attributions: dict[str, TopicAttribution] = {}
        self._known_places = Places()
        self._last: Snapshot | None = None
        self._next_attribution = 0.0

    async def run(self) -> None:
        while True:
            snapshot = self._monitor.snapshot
            if snapshot is None or not snapshot.outline.broker.up or snapshot is self._last:
                await self._monitor.next_poll()
                continue
            await self._sample(snapshot)
            if time.monotonic() >= self._next_attribution:
                await self._attribute(snapshot)

    async def reload(self, config: Config) -> None:
        self.config = config
        self._sampler.budget.settings = config.sampler

    def needs(self) -> Iterator[RequiredAccess]:
        watchlist = Watchlist(self.config)
        for topic in watchlist.named:
            if watchlist.streams(topic)[0].sample:
                yield RequiredAccess("naming hot cells", "topic", topic, "read", optional=True)

    def metrics(self) -> Iterator[Metric]:
        attributions = filter(None, map(self._current, self._attributions)) if self._monitor.fresh else ()
        yield from cell_metrics([attribution.top for attribution in attributions])
        yield from sampler_metrics(self.config.sampler.bytes_per_second, self._sampler.usage)

    def routes(self) -> Iterable[Route]:
        path, summary = "/topics/{topic}/cells", "The cells of a topic, hottest first"
        yield Route("GET", path, summary, self._get_cells, Cells, query=CellsQuery)

    @property
    def topics_with_cells(self) -> list[str]:
        return [
            topic for topic in self._attributions if (found := self._current(topic)) and found.traffic.cells
        ]

    def view(self, topic: str) -> TrafficView:
        """Return the topic's latest attribution, or an empty one. Raises unless the topic is watched."""
        watched = self._monitor.watched(topic)
        if attribution := self._current(topic):
            traffic = attribution.traffic
        else:
            empty = WindowContents(partition_count(watched), ()).sample()
            traffic = attribute(empty, watched.stream.grid, configured_mix(watched))
        reader, notes = self._sampler.readers.get(topic), tuple(self._notes(watched, traffic))
        layout, undecoded = (reader.layout, reader.problem) if reader else (None, None)
        return TrafficView(watched, traffic, self._places, notes, layout, undecoded)

    async def cells(
        self, topic: str, limit: int, partition: int | None = None, *, by_bytes: bool = False
    ) -> Cells:
        view = self.view(topic)
        if partition is not None and partition not in view.watched.topic.partitions:
            last = partition_count(view.watched) - 1
            raise NotFound(f"{topic} has no partition {partition}: its last is {last}.")
        return await asyncio.to_thread(cells_of, view, min(limit, MAX_CELLS), partition, by_bytes=by_bytes)

    async def _get_cells(self, call: ApiRequest[CellsQuery, Empty]) -> Cells:
        query = call.query
        return await self.cells(
            call.path["topic"], query.limit, query.partition, by_bytes=query.by == "bytes"
        )

    async def _sample(self, snapshot: Snapshot) -> None:
        seconds = snapshot.taken_at - self._last.taken_at if self._last else 0
        self._last = snapshot
        outage = seconds > self.config.sampler.window + 3 * self.config.monitor.interval
        self._sampler.watch(snapshot.topics, self.config, reset=outage)
        await self._sampler.sample(snapshot.logs, snapshot.outline.generated_at.timestamp(), seconds)

    async def _attribute(self, snapshot: Snapshot) -> None:
        windows = {topic: source.window.contents() for topic, source in self._sampler.sources.items()}
        places, top = self._places, self.config.sampler.metric_cells

        def attribute_all() -> tuple[dict[str, TopicAttribution], float]:
            began = time.thread_time()
            attributions = {
                name: attribute_topic(
                    snapshot.topics[name],
                    contents,
                    places,
                    top,
                    rekeyed=key_source(name, self.config.validator).rekeyed,
                )
                for name, contents in windows.items()
            }
            return attributions, time.thread_time() - began

        self._attributions, cost = await asyncio.to_thread(attribute_all)
        self._facts.samples = {topic.epoch: topic.samples for topic in self._attributions.values()}
        longest = min(_MAX_PAUSE, self.config.sampler.window / 6)
        self._next_attribution = time.monotonic() + min(_PAUSE_FACTOR * cost, longest)

    @property
    def _places(self) -> Places:
        if self._known_places.areas is not self._validator.areas:
            self._known_places = Places(self._validator.areas)
        return self._known_places

    def _current(self, topic: str) -> TopicAttribution | None:
        """Return the latest attribution, unless the topic was resized or recreated, or sampling is off."""
        attribution, snapshot = self._attributions.get(topic), self._monitor.snapshot
        watched = snapshot.topics.get(topic) if snapshot else None
        valid = attribution and watched and watched.epoch == attribution.epoch and watched.stream.sample
        return attribution if valid else None

    def _notes(self, watched: WatchedTopic, traffic: Attribution) -> Iterator[str]:
        source = self._sampler.sources.get(watched.topic.name)
        if not watched.stream.sample:
            yield "Sampling is off for this topic (sample = false), so no cell can be named."
        elif not self._monitor.fresh and self._last:
            age = duration(time.monotonic() - self._last.taken_at)
            yield f"The broker cannot be read: these figures are {age} old."
        elif source and source.problem:
            yield f"The topic cannot be sampled. {source.problem}"
        elif not len(traffic.sample) and traffic.sample.rates.any():
            yield "The sampler has not reached this topic yet: if that lasts, raise sampler.bytes_per_second."
        elif not len(traffic.sample):
            yield "No traffic to sample: only records that are being written now are read."


def cell_metrics(tops: Sequence[Cells]) -> Iterator[Metric]:
    rate = GaugeMetricFamily(
        "spatial_cell_rate",
        "Records a second in one of a topic's hottest cells, from samples.",
        labels=["topic", "cell", "place", "lat", "lon"],
    )
    byte_rate = GaugeMetricFamily(
        "spatial_cell_byte_rate", "Bytes a second in the cell, before compression.", labels=["topic", "cell"]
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
    for _, topic, cell in sorted(ranked, key=lambda row: (row[0], -row[2].rate))[:MAX_CELL_SERIES]:
        rate.add_metric([topic, cell.cell, cell.place, f"{cell.lat:.5f}", f"{cell.lon:.5f}"], cell.rate)
        byte_rate.add_metric([topic, cell.cell], cell.byte_rate or 0)
        share.add_metric([topic, cell.cell], cell.share)
        partition.add_metric([topic, cell.cell], cell.partitions[0].partition)
    for top in tops:
        for name, part in (top.partitioners or {}).items():
            partitioners.add_metric([top.topic, name], part)
    yield from (rate, byte_rate, share, partition, partitioners)


def sampler_metrics(budget: int, usage: Usage) -> Iterator[Metric]:
    yield GaugeMetricFamily(
        "geowatch_sampler_budget_bytes_per_second", "What the sampler may fetch, over all topics.", budget
    )
    yield CounterMetricFamily("geowatch_sampler_bytes", "Bytes fetched, whole batches included.", usage.bytes)
    yield CounterMetricFamily("geowatch_sampler_fetches", "Runs of records fetched.", usage.fetches)
    yield CounterMetricFamily("geowatch_sampler_records", "Records sampled.", usage.records)
    yield CounterMetricFamily("geowatch_sampler_errors", "Fetches that failed.", usage.errors)
