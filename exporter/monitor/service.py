"""Polls the broker, judges each topic, and serves the results."""

import asyncio
import gc
import itertools
import logging
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
from prometheus_client import Metric

from exporter.http.route import ApiRequest, Empty, RawResponse, Route
from exporter.monitor.facts import Facts
from exporter.monitor.history import MAX_DETAILED_PARTITIONS
from exporter.monitor.lookups import MAX_LOOKUPS, Lookup, Lookups
from exporter.monitor.metrics import PollStats, daemon_metrics, pipeline_metrics, stream_metrics
from exporter.monitor.pipeline import PipelineTracker
from exporter.monitor.poller import Poll, PolledTopic, Poller
from exporter.monitor.snapshot import Snapshot, WatchedTopic
from exporter.monitor.topic import TopicTracker
from exporter.monitor.watchlist import Watchlist
from exporter.runtime.service import Service
from geowatch.analysis.lag.arrays import Floats
from geowatch.api.state import BrokerState, History, State, StateQuery
from geowatch.brokers import Broker, BrokerError, Partition, RequiredAccess, TopicLimits
from geowatch.config.daemon import Config
from geowatch.errors import NotFound, Unavailable
from geowatch.tasks import is_set_within
from geowatch.text import printable

log = logging.getLogger(__name__)

CALL_TIMEOUT = 5
"""Seconds that a poll waits for an optional answer. The first poll, which connects, waits longer."""
FIRST_CALL_TIMEOUT = 20
LONGEST_POLL = 60
RETRY_PAUSE = 5
YOUNG_OBJECTS = 20_000


class Monitor(Service):
    def __init__(self, config: Config, broker: Broker, facts: Facts | None = None) -> None:
        super().__init__(config, broker)
        self.snapshot: Snapshot | None = None
        """While the broker is down it keeps the last figures, with `outline.broker.up` false."""
        self._facts = facts or Facts()
        self.turned_at = time.monotonic()
        """When the last poll ended, whether or not the broker answered."""
        self._polled = asyncio.Event()
        self._reloaded = asyncio.Event()
        self._poller = Poller(broker, Watchlist(config))
        self._lookups = Lookups(broker)
        self._trackers: dict[str, TopicTracker] = {}
        self._epochs = itertools.count()
        self._stats = PollStats()
        self._pipeline = PipelineTracker()

    async def next_poll(self) -> None:
        """Wait until a poll ends, even a failed one."""
        await self._polled.wait()

    @property
    def fresh(self) -> bool:
        """Whether a recent poll reached the broker."""
        up = self.snapshot is not None and self.snapshot.outline.broker.up
        return up and time.monotonic() < self._fresh_until

    @property
    def _fresh_until(self) -> float:
        settings = self.config.monitor
        return self.turned_at + settings.interval + min(settings.stuck_after, LONGEST_POLL)

    def watched(self, topic: str) -> WatchedTopic:
        snapshot = self._latest()
        if topic in snapshot.topics:
            return snapshot.topics[topic]
        if not snapshot.outline.broker.up and Watchlist(self.config).streams(topic):
            raise Unavailable(f"The broker cannot be read. {snapshot.outline.broker.error}")
        raise NotFound(
            f"Topic {printable(topic, 80)} is not watched: `geowatch status` lists those that are."
        )

    def history(self, topic: str, partition: int | None) -> History:
        """Return the last hour of a topic, or of one of its partitions."""
        tracker = self._trackers.get(self.watched(topic).topic.name)
        if tracker is None:
            raise NotFound("The topic has just been deleted, or taken out of the config.")
        return tracker.history.series(partition)

    async def start(self) -> None:
        # A poll makes many objects, and none is in a cycle. Python's default would search them too often.
        gc.set_threshold(YOUNG_OBJECTS)

    async def run(self) -> None:
        while True:
            began = time.monotonic()
            self._reloaded.clear()
            await self.poll()
            interval = self.config.monitor.interval
            pause = interval if self.fresh else min(interval, RETRY_PAUSE)
            # Polls that overrun still leave the other services some of the time.
            await is_set_within(self._reloaded, max(began + pause - time.monotonic(), pause / 5))

    async def poll(self) -> None:
        began, was_up = time.monotonic(), self.snapshot and self.snapshot.outline.broker.up
        try:
            timeout = CALL_TIMEOUT if self._trackers else FIRST_CALL_TIMEOUT
            snapshot = await self._analyse(await self._poller.poll(timeout), timeout)
            if was_up is False:
                log.info("the broker answers again")
        except BrokerError as error:
            snapshot = self._marked_down(str(error))
            if was_up is not False:
                log.error("the broker cannot be read", extra={"error": str(error)})
        self.snapshot, self.turned_at = snapshot, time.monotonic()
        self._stats = self._stats.after(self.turned_at - began, snapshot.outline.broker.up)
        polled, self._polled = self._polled, asyncio.Event()
        polled.set()

    async def stop(self) -> None:
        await self._poller.close()
        await self._lookups.close()

    async def reload(self, config: Config) -> None:
        """Apply a config. What is known of the topics and groups that remain is kept."""
        self.config = config
        self._poller.watch(Watchlist(config))
        self._reloaded.set()

    def needs(self) -> Iterable[RequiredAccess]:
        return Watchlist(self.config).needs()

    def metrics(self) -> Iterable[Metric]:
        snapshot, fresh_until = self.snapshot, self._fresh_until
        yield from daemon_metrics(snapshot.outline if snapshot else None, self._stats, fresh_until)
        if snapshot is not None and snapshot.outline.broker.up:
            reports = [watched.report for watched in snapshot.topics.values()]
            yield from stream_metrics(reports, self.config.monitor.kafka_exporter_metrics, fresh_until)
            if snapshot.outline.pipeline is not None:
                yield from pipeline_metrics(snapshot.outline.pipeline, fresh_until)

    def routes(self) -> Iterable[Route]:
        yield Route(
            "GET", "/state", "Rates, skew, lag and verdicts", self._get_state, State, query=StateQuery
        )

    async def _get_state(self, request: ApiRequest[StateQuery, Empty]) -> RawResponse:
        snapshot = self._latest()
        if snapshot.outline.broker.up and not self.fresh:
            snapshot = self._marked_down("The exporter's poll has not ended: its log may say why.")
        return RawResponse(await snapshot.encode(request.query, time.monotonic() - snapshot.taken_at))

    def _latest(self) -> Snapshot:
        if self.snapshot is None:
            raise Unavailable("The first poll has not finished: try again in a few seconds.")
        return self.snapshot

    async def _analyse(self, poll: Poll, timeout: float) -> Snapshot:
        """Judge every topic. This yields after each one, so that a large cluster does not delay scrapes."""
        config = self.config
        self._trackers = {name: self._tracker(polled) for name, polled in poll.topics.items()}
        self._lookups.start_poll()
        head_lags: dict[str, Floats] = {}
        transactions: dict[Partition, int] = {}
        for name, tracker in self._trackers.items():
            lags = tracker.begin(poll, config)
            if len(lags) and config.monitor.lookup_bytes and name not in self._lookups.refusals:
                head_lags[name] = lags
            transactions |= tracker.long_transactions()
            await asyncio.sleep(0)
        lookups = list(self._largest_lookups(head_lags))
        await asyncio.gather(
            self._lookups.fetch_heads(lookups, config.monitor.lookup_bytes, timeout),
            self._lookups.name_transactions(transactions, timeout),
        )
        size = sum(len(polled.groups) * len(polled.topic.partitions) for polled in poll.topics.values())
        topics = {}
        for name, tracker in self._trackers.items():
            polled, report = poll.topics[name], tracker.finish(self._lookups)
            tracker.history.add(poll.taken_at, poll.wall_time, report, MAX_DETAILED_PARTITIONS / max(size, 1))
            limits = polled.limits or TopicLimits()
            topics[name] = WatchedTopic(polled.topic, polled.streams[0], limits, report, tracker.epoch)
            await asyncio.sleep(0)
        outline = State(
            generated_at=datetime.fromtimestamp(poll.wall_time, UTC),
            cluster=config.name,
            interval=config.monitor.interval,
            broker=self._broker_state(),
            notes=poll.notes,
            pipeline=self._pipeline.update(poll.taken_at, config, self._facts.validator),
            topics=[watched.outline for watched in topics.values()],
        )
        return Snapshot(poll.taken_at, outline, topics, poll.logs)

    def _largest_lookups(self, head_lags: Mapping[str, Floats]) -> Iterator[Lookup]:
        """Choose the head records to fetch, over all topics, largest lag first."""
        if not head_lags:
            return
        trackers = [self._trackers[name] for name in head_lags]
        starts = np.cumsum([0, *map(len, head_lags.values())])
        largest = np.argsort(-np.concatenate(list(head_lags.values())), kind="stable")[:MAX_LOOKUPS]
        topics = np.searchsorted(starts, largest, side="right") - 1
        for topic, index in zip(topics.tolist(), (largest - starts[topics]).tolist(), strict=True):
            if lookup := trackers[topic].lookup(index):
                yield lookup

    def _tracker(self, polled: PolledTopic) -> TopicTracker:
        name = polled.topic.name
        if (tracker := self._trackers.get(name)) is not None:
            if tracker.continues(polled):
                return tracker
            log.info("topic recreated or resized; its history starts again", extra={"topic": name})
        return TopicTracker(polled.topic, next(self._epochs), self._facts)

    def _marked_down(self, error: str) -> Snapshot:
        broker = self._broker_state(error)
        if self.snapshot is not None:
            return replace(self.snapshot, outline=self.snapshot.outline.model_copy(update={"broker": broker}))
        outline = State(
            generated_at=datetime.now(UTC),
            cluster=self.config.name,
            interval=self.config.monitor.interval,
            broker=broker,
            topics=[],
        )
        return Snapshot(time.monotonic(), outline, {}, {})

    def _broker_state(self, error: str | None = None) -> BrokerState:
        return BrokerState(up=error is None, kind=self.broker.kind, address=self.broker.address, error=error)
