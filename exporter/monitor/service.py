"""Polls the broker into snapshots."""

import asyncio
import gc
import itertools
import logging
import time
from collections.abc import Iterable
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial

from prometheus_client import Metric

from exporter.http.route import ApiRequest, Empty, Route
from exporter.monitor.facts import Facts, PartitionSample
from exporter.monitor.lookups import LookupKey, Lookups
from exporter.monitor.metrics import PollStats, daemon_metrics, stream_metrics
from exporter.monitor.poller import Poll, PolledTopic, Poller
from exporter.monitor.remedy import choose_remedy
from exporter.monitor.snapshot import Snapshot, WatchedTopic
from exporter.monitor.topic import TopicTracker
from exporter.monitor.watchlist import Watchlist
from exporter.runtime.service import Service
from geowatch.analysis.lag.progress import Timing
from geowatch.analysis.lag.summary import Remedy
from geowatch.api.model import Request
from geowatch.api.state import BrokerState, History, State
from geowatch.brokers import Broker, BrokerError, RequiredAccess, TopicLimits
from geowatch.config.daemon import Config
from geowatch.errors import NotFound, Unavailable
from geowatch.tasks import is_set_within
from geowatch.text import printable

log = logging.getLogger(__name__)

PATIENCE = 5
"""Seconds that a poll waits for an inessential answer. A first one, on new connections, waits longer."""
FIRST_PATIENCE = 20
LONGEST_POLL = 60
RETRY_PAUSE = 5
YOUNG_OBJECTS = 20_000


class HistoryQuery(Request):
    partition: int | None = None


class Monitor(Service):
    def __init__(self, config: Config, broker: Broker, facts: Facts | None = None) -> None:
        super().__init__(config, broker)
        self.snapshot: Snapshot | None = None
        """While the broker is down it keeps the last figures, with `state.broker.up` false."""
        self._facts = facts or Facts()
        self.turned_at = time.monotonic()
        """When the poll loop last came round, whether or not the broker answered."""
        self._polled = asyncio.Event()
        self._reloaded = asyncio.Event()
        self._surveyor = Poller(broker, Watchlist(config))
        self._lookups = Lookups(broker)
        self._trackers: dict[str, TopicTracker] = {}
        self._epochs = itertools.count()
        self._stats = PollStats()

    async def next_poll(self) -> None:
        """Returns after each poll, a failed one too."""
        await self._polled.wait()

    @property
    def fresh(self) -> bool:
        """Whether a recent poll reached the broker."""
        up = self.snapshot is not None and self.snapshot.state.broker.up
        return up and time.monotonic() < self._fresh_until

    @property
    def _fresh_until(self) -> float:
        settings = self.config.monitor
        return self.turned_at + settings.interval + min(settings.stuck_after, LONGEST_POLL)

    def watched(self, topic: str) -> WatchedTopic:
        snapshot = self._latest()
        if topic in snapshot.topics:
            return snapshot.topics[topic]
        if not snapshot.state.broker.up and Watchlist(self.config).streams(topic):
            raise Unavailable(f"The broker cannot be read. {snapshot.state.broker.error}")
        raise NotFound(
            f"Topic {printable(topic, 80)} is not watched: `geowatch status` lists those that are."
        )

    async def start(self) -> None:
        # A poll replaces a dozen objects for each partition, none in a cycle. At Python's default
        # threshold, looking for cycles among them takes a third of a large poll.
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
        began, was_up = time.monotonic(), self.snapshot and self.snapshot.state.broker.up
        try:
            patience = PATIENCE if self._trackers else FIRST_PATIENCE
            snapshot = await self._analyse(await self._surveyor.survey(patience), patience)
            if was_up is False:
                log.info("the broker answers again")
        except BrokerError as error:
            snapshot = self._marked_down(str(error))
            if was_up is not False:
                log.error("the broker cannot be read", extra={"error": str(error)})
        self.snapshot, self.turned_at = snapshot, time.monotonic()
        self._stats = self._stats.after(self.turned_at - began, snapshot.state.broker.up)
        polled, self._polled = self._polled, asyncio.Event()
        polled.set()

    async def stop(self) -> None:
        await self._surveyor.close()
        await self._lookups.close()

    async def reload(self, config: Config) -> None:
        """What is known of the topics and groups that stay is kept."""
        self.config = config
        self._surveyor.watch(Watchlist(config))
        self._reloaded.set()

    def needs(self) -> Iterable[RequiredAccess]:
        return Watchlist(self.config).needs()

    def metrics(self) -> Iterable[Metric]:
        state = self.snapshot.state if self.snapshot else None
        yield from daemon_metrics(state, self._stats, self._fresh_until)
        if state is not None and state.broker.up:
            yield from stream_metrics(state, self.config.monitor.kafka_exporter_metrics, self._fresh_until)

    def routes(self) -> Iterable[Route]:
        yield Route("GET", "/state", "Rates, skew, lag and verdicts", self._get_state, State)
        path = "/topics/{topic}/history"
        yield Route("GET", path, "The last hour of a topic", self._get_history, History, query=HistoryQuery)

    async def _get_state(self, _: ApiRequest[Empty, Empty]) -> State:
        snapshot = self._latest()
        if snapshot.state.broker.up and not self.fresh:
            snapshot = self._marked_down("The exporter's poll has not come back: its log may say why.")
        return snapshot.state.model_copy(update={"age_seconds": time.monotonic() - snapshot.taken_at})

    async def _get_history(self, call: ApiRequest[HistoryQuery, Empty]) -> History:
        tracker = self._trackers.get(self.watched(call.path["topic"]).topic.name)
        if tracker is None:
            raise NotFound("The topic has just been deleted, or taken out of the config.")
        return tracker.chronicle.history(call.query.partition)

    def _latest(self) -> Snapshot:
        if self.snapshot is None:
            raise Unavailable("The first poll has not finished: try again in a few seconds.")
        return self.snapshot

    async def _analyse(self, survey: Poll, patience: float) -> Snapshot:
        """Gives way after each topic, so that a large cluster does not hold up scrapes."""
        settings = self.config.monitor
        timing = Timing(settings.interval, settings.stall_after, settings.behind_after)
        self._trackers = {name: self._tracker(one) for name, one in survey.topics.items()}
        doubts: dict[LookupKey, int] = {}
        for tracker in self._trackers.values():
            doubts.update(tracker.observe(survey, timing))
            await asyncio.sleep(0)
        spots = self._lookups.choose(doubts, survey.logs)
        looked_at = {spot.partition.topic for spot in spots}
        # The topics that need no look are judged while the broker fetches for the others.
        _, topics = await asyncio.gather(
            self._lookups.look(spots, survey.logs, settings.lookup_bytes, patience),
            self._conclude(survey, survey.topics.keys() - looked_at),
        )
        topics = dict(sorted((topics | await self._conclude(survey, looked_at)).items()))
        state = State(
            generated_at=datetime.fromtimestamp(survey.wall_time, UTC),
            interval=settings.interval,
            broker=self._broker_state(),
            notes=survey.notes,
            topics=[one.state for one in topics.values()],
        )
        return Snapshot(survey.taken_at, state, topics, survey.logs)

    async def _conclude(self, survey: Poll, names: Iterable[str]) -> dict[str, WatchedTopic]:
        topics = {}
        for name in names:
            one, tracker = survey.topics[name], self._trackers[name]
            found = tracker.conclude(self._lookups, partial(self._remedy, one, tracker.epoch))
            topics[name] = WatchedTopic(
                one.topic, one.streams[0], one.limits or TopicLimits(), found, tracker.epoch
            )
            await asyncio.sleep(0)
        return topics

    def _tracker(self, survey: PolledTopic) -> TopicTracker:
        tracker = self._trackers.get(survey.topic.name)
        if tracker is not None and tracker.continues(survey):
            return tracker
        if tracker is not None:
            self._lookups.forget(survey.topic.name)
            log.info(
                "topic made again or resized; its history starts afresh", extra={"topic": survey.topic.name}
            )
        return TopicTracker(survey.topic, next(self._epochs))

    def _remedy(self, polled: PolledTopic, epoch: int, number: int) -> Remedy:
        hot = (
            self._facts.samples.get(epoch, {}).get(number, PartitionSample()).cell
            if polled.streams[0].sample
            else None
        )
        return choose_remedy(polled, hot, self._facts.salted.get(polled.topic.name, ()))

    def _marked_down(self, error: str) -> Snapshot:
        broker = self._broker_state(error)
        if self.snapshot is not None:
            return replace(self.snapshot, state=self.snapshot.state.model_copy(update={"broker": broker}))
        state = State(
            generated_at=datetime.now(UTC), interval=self.config.monitor.interval, broker=broker, topics=[]
        )
        return Snapshot(time.monotonic(), state, {}, {})

    def _broker_state(self, error: str | None = None) -> BrokerState:
        return BrokerState(up=error is None, kind=self.broker.kind, address=self.broker.address, error=error)
