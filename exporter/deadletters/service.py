"""Browses and replays the configured dead-letter topics."""

import asyncio
import contextlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from exporter.deadletters.browse.browser import Browser
from exporter.deadletters.browse.summary import RuleCounter
from exporter.deadletters.letter import LetterFilter, plausible
from exporter.deadletters.ranges import logs_of
from exporter.deadletters.replay.job import Replay, ReplayContext
from exporter.deadletters.replay.jobs import ReplayJobs
from exporter.deadletters.replay.ledger import Ledger
from exporter.deadletters.replay.report import Skip
from exporter.deadletters.replay.selection import Recheck, Selection
from exporter.http.route import ApiRequest, Empty, RawResponse, Route
from exporter.monitor.service import Monitor
from exporter.runtime.service import Service
from exporter.validator.supervisor.service import Validator
from geowatch.api import deadletters as api
from geowatch.brokers import Broker, BrokerError, Partition, RequiredAccess, Watermarks
from geowatch.config.daemon import Config
from geowatch.config.validator import DeadLetterTopicSettings
from geowatch.errors import NotFound
from geowatch.text import printable

_PEEKS_A_POLL = 16


@dataclass(frozen=True)
class Extent:
    logs: Mapping[Partition, Watermarks]
    newest_ms: int | None

    @property
    def records(self) -> int:
        return sum(log.end - log.start for log in self.logs.values())


async def extents(broker: Broker, names: Collection[str], earlier: Mapping[str, Extent]) -> dict[str, Extent]:
    """A topic with a silent partition is left out: a sum that dips would read as a counter's reset."""
    topics = await broker.topics(names)
    logs = await broker.watermarks(list(topics))
    found = {}
    for name, topic in topics.items():
        own = {partition: log for partition, log in logs.items() if partition.topic == name}
        if len(own) == len(topic.partitions):
            found[name] = Extent(own, await _newest(broker, own, earlier.get(name)))
    return found


async def _newest(broker: Broker, logs: Mapping[Partition, Watermarks], earlier: Extent | None) -> int | None:
    """Any partition that grew since the last poll gives the time to within a poll."""
    held = {partition: log for partition, log in logs.items() if log.end > log.start}
    if not held:
        return None
    times = []
    if earlier is not None:
        times.append(earlier.newest_ms)
        grown = [
            one for one, log in held.items() if one not in earlier.logs or log.end != earlier.logs[one].end
        ]
        held = {partition: held[partition] for partition in grown[:_PEEKS_A_POLL]}
    with contextlib.suppress(BrokerError):
        for partition, log in held.items():
            run = await broker.read_back(partition, log.start_position, log.end_position, 1)
            times += [plausible(record.timestamp_ms) for record in run.records]
    return max(filter(None, times), default=None)


def families(topics: Collection[str], known: Mapping[str, Extent], jobs: ReplayJobs) -> Iterator[Metric]:
    held = GaugeMetricFamily("spatial_dead_letters", "Records in the dead-letter topic.", labels=["topic"])
    written = CounterMetricFamily(
        "spatial_dead_letters_written", "Records ever written to it.", labels=["topic"]
    )
    newest = GaugeMetricFamily(
        "spatial_dead_letters_newest_timestamp_seconds", "The time of its newest record.", labels=["topic"]
    )
    sent = CounterMetricFamily("spatial_dead_letter_replayed", "Letters that replays sent.", labels=["topic"])
    skipped = CounterMetricFamily(
        "spatial_dead_letter_replay_skipped",
        "Letters that replays left, by cause.",
        labels=["topic", "cause"],
    )
    running = GaugeMetricFamily(
        "spatial_dead_letter_replays_running", "Replays in progress.", labels=["topic"]
    )
    totals = jobs.totals()
    for topic in topics:
        if extent := known.get(topic):
            held.add_metric([topic], extent.records)
            written.add_metric([topic], sum(log.end for log in extent.logs.values()))
            if extent.newest_ms is not None:
                newest.add_metric([topic], extent.newest_ms / 1000)
        sent.add_metric([topic], totals[topic, None])
        for cause in Skip:
            skipped.add_metric([topic, cause.value], totals[topic, cause])
        running.add_metric([topic], jobs.sending(topic))
    return (family for family in (held, written, newest, sent, skipped, running) if family.samples)


_QUICK_SECONDS = 1
"""A job that ends within this is answered with its result."""
_CANCEL_SECONDS = 5

Plain = ApiRequest[Empty, Empty]


class DeadLetters(Service):
    def __init__(self, config: Config, broker: Broker, monitor: Monitor, validator: Validator) -> None:
        super().__init__(config, broker)
        self._monitor = monitor
        self._validator = validator
        self._ledger = Ledger(broker, config.dead_letters.ledger_topic)
        self._jobs = ReplayJobs()
        self._tallies: dict[str, RuleCounter] = {}
        self._extents: dict[str, Extent] = {}

    @property
    def _topics(self) -> dict[str, DeadLetterTopicSettings]:
        return self.config.dead_letters.all_topics(self.config.validator)

    async def run(self) -> None:
        while True:
            if self._topics:
                try:
                    self._extents = await extents(self.broker, list(self._topics), self._extents)
                except BrokerError:
                    self._extents = {}
                else:
                    await self._ledger.refresh()
            await asyncio.sleep(self.config.monitor.interval)

    async def stop(self) -> None:
        await self._jobs.stop()

    async def reload(self, config: Config) -> None:
        """A job that runs keeps the settings it began with."""
        if config.dead_letters.ledger_topic != self._ledger.topic:
            self._ledger = Ledger(self.broker, config.dead_letters.ledger_topic)
        self.config, self._tallies = config, {}

    def metrics(self) -> Iterable[Metric]:
        return families(self._topics, self._extents, self._jobs)

    def needs(self) -> Iterator[RequiredAccess]:
        for own in self._topics.values():
            yield RequiredAccess("browsing dead letters", "topic", own.topic, "read", optional=True)
            for destination in own.destinations:
                yield RequiredAccess("replay", "topic", destination, "write", optional=True)
        if any(own.destinations for own in self._topics.values()):
            for access in ("create", "read", "write"):
                yield RequiredAccess("the replay ledger", "topic", self._ledger.topic, access, optional=True)

    def routes(self) -> Iterable[Route]:
        one, job = "{partition}/{offset}", "/dlq/{topic}/replays/{id}"
        scan: dict[str, Any] = {"query": api.PageQuery, "costly": True}
        return [
            Route("GET", "/dlq", "The dead-letter topics", self._list, api.DeadLetterTopics),
            Route("GET", "/dlq/{topic}/summary", "Counts by rule", self._summary, api.Summary, costly=True),
            Route("GET", "/dlq/{topic}/records", "Letters, newest first", self._page, api.Page, **scan),
            Route("GET", "/dlq/{topic}/records/" + one, "One letter", self._detail, api.LetterDetail),
            Route(
                "GET",
                "/dlq/{topic}/export",
                "Whole letters",
                self._export,
                api.ExportPage,
                "payloads",
                **scan,
            ),
            Route(
                "GET",
                "/dlq/{topic}/export/" + one,
                "One whole letter",
                self._whole,
                api.ExportedLetter,
                "payloads",
            ),
            Route(
                "POST",
                "/dlq/{topic}/replays",
                "Replay",
                self._replay,
                api.Job,
                "write",
                body=api.ReplayRequest,
            ),
            Route("GET", "/dlq/{topic}/replays", "This exporter's replays", self._replays, api.Jobs),
            Route("GET", job, "A replay's progress", self._job, api.Job),
            Route("DELETE", job, "Cancel a replay", self._cancel, api.Job, "write"),
        ]

    def _own(self, call: ApiRequest[Any, Any]) -> DeadLetterTopicSettings:
        own = self._topics.get(call.path["topic"])
        if own is None:
            name = printable(call.path["topic"], 80)
            raise NotFound(
                f"{name} is not a configured dead-letter topic: add it as [[dead_letters.topics]]."
            )
        return own

    def _browser(self, call: ApiRequest[Any, Any]) -> Browser:
        budget = self.config.dead_letters.scan_records
        return Browser(self.broker, self._ledger, self._own(call).topic, call.caller, budget)

    async def _list(self, _: Plain) -> api.DeadLetterTopics:
        held = {name: extent.records for name, extent in self._extents.items()}
        return api.DeadLetterTopics(
            topics=[
                api.DeadLetterTopic(topic=name, records=held.get(name), destinations=list(own.destinations))
                for name, own in self._topics.items()
            ]
        )

    async def _summary(self, call: Plain) -> api.Summary:
        topic = self._own(call).topic
        if topic not in self._tallies:
            self._tallies[topic] = RuleCounter(self.broker, topic, self.config.dead_letters.summary_records)
        return await self._tallies[topic].summary()

    async def _page(self, call: ApiRequest[api.PageQuery, Empty]) -> api.Page:
        return await self._browser(call).page(call.query)

    async def _export(self, call: ApiRequest[api.PageQuery, Empty]) -> api.ExportPage:
        return await self._browser(call).export(call.query)

    async def _detail(self, call: Plain) -> api.LetterDetail:
        return await self._browser(call).detail(call.path["partition"], call.path["offset"])

    async def _whole(self, call: Plain) -> api.ExportedLetter:
        return await self._browser(call).export_one(call.path["partition"], call.path["offset"])

    async def _replay(self, call: ApiRequest[Empty, api.ReplayRequest]) -> RawResponse:
        own, request, sieve = self._own(call), call.body, LetterFilter(call.body, call.caller)
        logs = await logs_of(self.broker, own.topic)
        selection = Selection(self.broker, own.topic, logs, sieve, request.records)
        recheck = Recheck(self.config.validator, self._validator.checker())
        around = ReplayContext(
            self.broker, self._ledger, self._monitor, self.config.dead_letters, own, recheck
        )
        replay = Replay(around, selection, request, call.caller.name)
        self._jobs.start(replay)
        job = await self._jobs.settled(own.topic, replay.job.id, _QUICK_SECONDS)
        return RawResponse(job, status=202 if job.state == "running" else 200)

    async def _replays(self, call: Plain) -> api.Jobs:
        return api.Jobs(jobs=self._jobs.of(self._own(call).topic))

    async def _job(self, call: Plain) -> api.Job:
        return self._jobs.get(self._own(call).topic, call.path["id"])

    async def _cancel(self, call: Plain) -> api.Job:
        topic = self._own(call).topic
        self._jobs.cancel(topic, call.path["id"])
        return await self._jobs.settled(topic, call.path["id"], _CANCEL_SECONDS)
