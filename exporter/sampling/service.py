"""Samples the watched topics, and answers what their traffic is made of and how to even it out."""

import asyncio
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from pydantic import Field

from exporter.http.route import ApiRequest, Empty, Route
from exporter.monitor.service import HotCell, Monitor
from exporter.monitor.snapshot import Snapshot, WatchedTopic
from exporter.monitor.watchlist import Watchlist
from exporter.runtime.service import Service
from exporter.sampling.cells import (
    TopicAttribution,
    adoption_of,
    attribute_topic,
    cells_of,
    configured_mix,
    with_places,
)
from exporter.sampling.sampler import SampledTopics, Sampler, Usage, partition_count
from exporter.sampling.window import WindowContents
from exporter.validator.supervisor.service import Validator
from geowatch.analysis.attribution.cells import Attribution, attribute
from geowatch.analysis.planning import planner
from geowatch.analysis.planning.constraints import Constraints
from geowatch.analysis.planning.preview import RequestedChanges, preview
from geowatch.api.cells import Cells
from geowatch.api.model import Request
from geowatch.api.plan import Plan
from geowatch.api.salting import Crowd, EntryAdoption, Promotion
from geowatch.brokers import Broker, Partition, RequiredAccess
from geowatch.config.daemon import Config
from geowatch.config.rules import RuleSettings
from geowatch.errors import NotFound
from geowatch.keys.salted import Entry, Require, SaltedSet
from geowatch.spatial.places import Places
from geowatch.text import duration

MOST_CELL_SERIES = 500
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
    for _, topic, cell in sorted(ranked, key=lambda one: (one[0], -one[2].rate))[:MOST_CELL_SERIES]:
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


MOST_CELLS = 5000

_REST = 20
"""Attribution waits this many times as long as it last took, so it uses a twentieth of a core at most."""
_LONGEST_REST = 10


class CellsQuery(Request):
    limit: int = Field(default=50, ge=0)
    """At most 5,000 are given."""
    partition: int | None = Field(default=None, ge=0)


class Sampling(Service):
    def __init__(self, config: Config, broker: Broker, monitor: Monitor, validator: Validator) -> None:
        super().__init__(config, broker)
        self._monitor = monitor
        self._validator = validator
        self._sampler = Sampler(broker, config.sampler)
        self._roster = SampledTopics(self._sampler)
        self._readings: dict[str, TopicAttribution] = {}
        self._known_places = Places()
        self._last: Snapshot | None = None
        self._next_reading = 0.0

    async def run(self) -> None:
        while True:
            snapshot = self._monitor.snapshot
            if snapshot is None or not snapshot.state.broker.up or snapshot is self._last:
                await self._monitor.next_poll()
                continue
            await self._sample(snapshot)
            if time.monotonic() >= self._next_reading:
                await self._read(snapshot)

    async def reload(self, config: Config) -> None:
        self.config = config
        self._sampler.budget.settings = config.sampler

    def needs(self) -> Iterator[RequiredAccess]:
        watchlist = Watchlist(self.config)
        for topic in watchlist.named:
            if watchlist.streams(topic)[0].sample:
                yield RequiredAccess("naming hot cells", "topic", topic, "read", optional=True)

    def metrics(self) -> Iterator[Metric]:
        readings = filter(None, map(self._current, self._readings)) if self._monitor.fresh else ()
        yield from cell_metrics([reading.top for reading in readings])
        yield from sampler_metrics(self.config.sampler.bytes_per_second, self._sampler.usage)

    def routes(self) -> Iterable[Route]:
        path, summary = "/topics/{topic}/cells", "The cells behind a topic's traffic, hottest first"
        yield Route("GET", path, summary, self._get_cells, Cells, query=CellsQuery)

    def hot_cell(self, partition: Partition) -> HotCell | None:
        """From memory, quickly."""
        reading = self._current(partition.topic)
        return reading.hot.get(partition.number) if reading else None

    def place(self, lat: float, lon: float) -> str:
        return self._places.name(lat, lon)

    def bare_key(self, topic: str, cell: str) -> bytes:
        """The cell as the topic's producers spell it, prefix included."""
        return self._traffic(self._monitor.watched(topic)).bare_key(cell)

    async def cells(self, topic: str, limit: int, partition: int | None = None) -> Cells:
        watched = self._monitor.watched(topic)
        if partition is not None and partition not in watched.topic.partitions:
            raise NotFound(
                f"{topic} has no partition {partition}: its last is {partition_count(watched) - 1}."
            )
        traffic, limit = self._traffic(watched), min(limit, MOST_CELLS)
        cells = await asyncio.to_thread(cells_of, topic, traffic, self._places, limit, partition)
        return cells.model_copy(update={"notes": [*self._notes(watched, traffic), *cells.notes]})

    async def plan(self, current: SaltedSet, require: Require | None = None) -> Plan:
        """Leaves `groups`, `costs` and `downstream` to the caller, as `preview` does."""
        watched = self._monitor.watched(current.topic)
        traffic, terms, places = self._traffic(watched), self._terms(watched, require), self._places
        plan = await asyncio.to_thread(
            lambda: with_places(planner.plan(traffic, current, terms), traffic, places)
        )
        return plan.model_copy(update={"advice": [*self._notes(watched, traffic), *plan.advice]})

    async def preview(
        self,
        current: SaltedSet,
        *,
        entries: Sequence[Entry] = (),
        promote: Mapping[str, Promotion] | None = None,
        removals: Sequence[str] = (),
        crowd: Crowd | None = None,
        partitions: int | None = None,
    ) -> Plan:
        """Predict `entries` as given, with salts chosen for `promote` and `crowd`.

        `partitions` predicts for a topic of that size that gets the same keys.
        """
        watched = self._monitor.watched(current.topic)
        traffic, terms, places = self._traffic(watched), self._terms(watched), self._places
        wishes = RequestedChanges(entries, promote or {}, removals, crowd, watched.stream.resolution)

        def predict() -> Plan:
            sized = traffic.rehashed(partitions) if partitions else traffic
            return with_places(preview(sized, current, terms, wishes), traffic, places)

        return await asyncio.to_thread(predict)

    async def adoption(self, current: SaltedSet) -> list[EntryAdoption]:
        """Measured on traffic since each entry's `when`. Leaves `flag` to the caller."""
        traffic = self._traffic(self._monitor.watched(current.topic))
        return await asyncio.to_thread(adoption_of, traffic, current, self._places)

    async def _get_cells(self, call: ApiRequest[CellsQuery, Empty]) -> Cells:
        return await self.cells(call.path["topic"], call.query.limit, call.query.partition)

    async def _sample(self, snapshot: Snapshot) -> None:
        seconds = snapshot.taken_at - self._last.taken_at if self._last else 0
        self._last = snapshot
        outage = seconds > self.config.sampler.window + 3 * self.config.monitor.interval
        self._roster.update(snapshot.topics, self.config.validator or RuleSettings(), afresh=outage)
        await self._sampler.turn(snapshot.logs, snapshot.state.generated_at.timestamp(), seconds)

    async def _read(self, snapshot: Snapshot) -> None:
        windows = {topic: source.window.contents() for topic, source in self._sampler.sources.items()}
        places, top = self._places, self.config.sampler.metric_cells

        def read_all() -> tuple[dict[str, TopicAttribution], float]:
            began = time.thread_time()
            readings = {
                name: attribute_topic(snapshot.topics[name], one, places, top)
                for name, one in windows.items()
            }
            return readings, time.thread_time() - began

        self._readings, cost = await asyncio.to_thread(read_all)
        longest = min(_LONGEST_REST, self.config.sampler.window / 6)
        self._next_reading = time.monotonic() + min(_REST * cost, longest)

    @property
    def _places(self) -> Places:
        if self._known_places.areas is not self._validator.areas:
            self._known_places = Places(self._validator.areas)
        return self._known_places

    def _current(self, topic: str) -> TopicAttribution | None:
        """None also where the topic has since been resized, made again or left unsampled."""
        reading, snapshot = self._readings.get(topic), self._monitor.snapshot
        watched = snapshot.topics.get(topic) if snapshot else None
        return (
            reading
            if reading and watched and watched.epoch == reading.epoch and watched.stream.sample
            else None
        )

    def _traffic(self, watched: WatchedTopic) -> Attribution:
        if reading := self._current(watched.topic.name):
            return reading.traffic
        return attribute(
            WindowContents(partition_count(watched), ()).sample(),
            watched.stream.grid,
            configured_mix(watched),
        )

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

    def _terms(self, watched: WatchedTopic, require: Require | None = None) -> Constraints:
        settings, validator = self.config.planner, self.config.validator
        return Constraints(
            now=datetime.now(UTC),
            target=settings.target,
            require=require or watched.stream.require or settings.require,
            entity_field=watched.stream.entity_field,
            rekeyed=bool(validator and validator.rekey and validator.output_topic == watched.topic.name),
            max_changes=settings.max_changes,
            hold=self.config.sampler.window,
            capacity=_capacity(watched),
        )


def _capacity(watched: WatchedTopic) -> float | None:
    """A consumer that falls behind on a partition shows how much it can take. The slowest group decides."""
    shown = [
        max((one.consume_rate or 0 for one in group.partitions if one.falling_behind), default=0)
        for group in watched.state.groups
        if group.verdict in ("skewed", "under_scaled")
    ]
    return min(filter(None, shown), default=None)
