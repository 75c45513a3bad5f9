"""The dead-letter service: its routes for browsing and replay, its polling, and its metrics."""

import asyncio
import contextlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from exporter.deadletters.browse.browser import Browser
from exporter.deadletters.browse.summary import RuleCounter
from exporter.deadletters.letter import LetterFilter, valid_timestamp
from exporter.deadletters.payloads import Payloads
from exporter.deadletters.ranges import read_watermarks, record_count
from exporter.deadletters.recheck import Recheck
from exporter.deadletters.repair.edits import to_wgs84
from exporter.deadletters.repair.repairer import Repairer
from exporter.deadletters.replay.job import Dismiss, LetterJob, Replay
from exporter.deadletters.replay.jobs import JobCounter, ReplayJobs
from exporter.deadletters.replay.ledger import Ledger
from exporter.deadletters.replay.report import Skip
from exporter.deadletters.replay.selection import LetterSelection
from exporter.deadletters.replay.triage import ReplayContext
from exporter.http.route import ApiRequest, Caller, Empty, RawResponse, Route
from exporter.monitor.service import Monitor
from exporter.runtime.service import Service
from exporter.validator.supervisor.service import Validator
from geowatch.api import deadletters as api
from geowatch.api.repairs import Reproject, changes_fields
from geowatch.brokers import Broker, BrokerError, Partition, RequiredAccess, Watermarks
from geowatch.config.daemon import Config
from geowatch.config.validator import DeadLetterTopicSettings
from geowatch.errors import NotFound
from geowatch.text import printable

_MAX_READS_PER_POLL = 16
_QUICK_SECONDS = 1
"""If a job ends within this time, the request that started it gets its result."""
_CANCEL_SECONDS = 5

PlainRequest = ApiRequest[Empty, Empty]


class TopicStats(NamedTuple):
    watermarks: Mapping[Partition, Watermarks]
    newest_ms: int | None


async def poll_stats(
    broker: Broker, names: Collection[str], earlier: Mapping[str, TopicStats]
) -> dict[str, TopicStats]:
    """Poll the topics whose partitions all answer. A partial sum would look like a counter reset."""
    topics = await broker.topics(names)
    all_marks = await broker.watermarks(list(topics))
    found = {}
    for name, topic in topics.items():
        marks = {partition: all_marks[partition] for partition in all_marks if partition.topic == name}
        if len(marks) == len(topic.partitions):
            found[name] = TopicStats(marks, await _newest(broker, marks, earlier.get(name)))
    return found


async def _newest(
    broker: Broker, watermarks: Mapping[Partition, Watermarks], earlier: TopicStats | None
) -> int | None:
    """Return the newest letter's time. Any partition that grew gives it to within one poll interval."""
    non_empty = {partition: marks for partition, marks in watermarks.items() if marks.end > marks.start}
    if not non_empty:
        return None
    times = []
    if earlier is not None:
        times.append(earlier.newest_ms)
        grown = [
            partition
            for partition, marks in non_empty.items()
            if partition not in earlier.watermarks or marks.end != earlier.watermarks[partition].end
        ]
        non_empty = {partition: non_empty[partition] for partition in grown[:_MAX_READS_PER_POLL]}
    with contextlib.suppress(BrokerError):
        for partition, marks in non_empty.items():
            fetched = await broker.read_back(partition, marks.start_position, marks.end_position, 1)
            times += [valid_timestamp(record.timestamp_ms) for record in fetched.records]
    return max(filter(None, times), default=None)


def metric_families(
    topics: Collection[str], polled: Mapping[str, TopicStats], jobs: ReplayJobs
) -> Iterator[Metric]:
    gauge = partial(GaugeMetricFamily, labels=["topic"])
    counter = partial(CounterMetricFamily, labels=["topic"])
    stored = gauge("spatial_dead_letters", "Records in the dead-letter topic.")
    written = counter("spatial_dead_letters_written", "Records ever written to it.")
    newest = gauge("spatial_dead_letters_newest_timestamp_seconds", "The time of its newest record.")
    sent = counter("spatial_dead_letter_replayed", "Letters that replays sent.")
    repaired = counter("spatial_dead_letter_repaired", "Letters that replays changed before they sent them.")
    dismissed = counter("spatial_dead_letter_dismissed", "Letters that were dismissed.")
    skipped = counter(
        "spatial_dead_letter_replay_skipped",
        "Letters that replays left, by cause.",
        labels=["topic", "cause"],
    )
    running = gauge("spatial_dead_letter_replays_running", "Replays in progress.")
    totals = jobs.totals()
    for topic in topics:
        if stats := polled.get(topic):
            stored.add_metric([topic], record_count(stats.watermarks))
            written.add_metric([topic], sum(marks.end for marks in stats.watermarks.values()))
            if stats.newest_ms is not None:
                newest.add_metric([topic], stats.newest_ms / 1000)
        sent.add_metric([topic], totals[topic, JobCounter.SENT])
        repaired.add_metric([topic], totals[topic, JobCounter.REPAIRED])
        dismissed.add_metric([topic], totals[topic, JobCounter.DISMISSED])
        for cause in Skip:
            skipped.add_metric([topic, cause.value], totals[topic, cause])
        running.add_metric([topic], jobs.sending(topic))
    families = (stored, written, newest, sent, repaired, dismissed, skipped, running)
    return (family for family in families if family.samples)


class DeadLetters(Service):
    def __init__(self, config: Config, broker: Broker, monitor: Monitor, validator: Validator) -> None:
        super().__init__(config, broker)
        self._monitor = monitor
        self._validator = validator
        self._ledger = Ledger(broker, config.dead_letters.ledger_topic)
        self._payloads = Payloads(config)
        self._jobs = ReplayJobs()
        self._counters: dict[str, RuleCounter] = {}
        self._stats: dict[str, TopicStats] = {}

    @property
    def _topics(self) -> dict[str, DeadLetterTopicSettings]:
        return self.config.dead_letters.all_topics(self.config.validator)

    @property
    def jobs(self) -> list[api.Job]:
        """The jobs of all topics, without anything that quotes an event."""
        return [_without_content(job) for topic in self._topics for job in self._jobs.on_topic(topic)]

    async def run(self) -> None:
        while True:
            if self._topics:
                try:
                    self._stats = await poll_stats(self.broker, list(self._topics), self._stats)
                except BrokerError:
                    self._stats = {}
                else:
                    await self._ledger.refresh()
            await asyncio.sleep(self.config.monitor.interval)

    async def stop(self) -> None:
        await self._jobs.stop()

    async def reload(self, config: Config) -> None:
        """Use new settings. A running job keeps the settings that it began with."""
        if config.dead_letters.ledger_topic != self._ledger.topic:
            self._ledger = Ledger(self.broker, config.dead_letters.ledger_topic)
        self.config, self._counters, self._payloads = config, {}, Payloads(config)

    def metrics(self) -> Iterable[Metric]:
        return metric_families(self._topics, self._stats, self._jobs)

    def needs(self) -> Iterator[RequiredAccess]:
        for settings in self._topics.values():
            yield RequiredAccess("browsing dead letters", "topic", settings.topic, "read", optional=True)
            for destination in settings.destinations:
                yield RequiredAccess("replay", "topic", destination, "write", optional=True)
        if any(settings.destinations for settings in self._topics.values()):
            for access in ("create", "read", "write"):
                yield RequiredAccess("the replay ledger", "topic", self._ledger.topic, access, optional=True)

    def routes(self) -> Iterable[Route]:
        records, export, replays, dismissals = (
            f"/dlq/{{topic}}/{name}" for name in ("records", "export", "replays", "dismissals")
        )
        position, job = "/{partition}/{offset}", replays + "/{id}"
        scan: dict[str, Any] = {"query": api.PageQuery, "costly": True}
        return [
            Route("GET", "/dlq", "The dead-letter topics", self._list, api.DeadLetterTopics),
            Route("GET", "/dlq/{topic}/summary", "Counts by rule", self._summary, api.Summary, costly=True),
            Route("GET", records, "Letters, newest first", self._page, api.Page, **scan),
            Route("GET", records + position, "One letter", self._detail, api.LetterDetail),
            Route("GET", export, "Whole letters", self._export, api.ExportPage, "payloads", **scan),
            Route("GET", export + position, "One whole letter", self._whole, api.ExportedLetter, "payloads"),
            Route("POST", replays, "Replay", self._replay, api.Job, "write", body=api.ReplayRequest),
            Route("POST", dismissals, "Dismiss", self._dismiss, api.Job, "write", body=api.DismissRequest),
            Route("GET", replays, "This exporter's replays and dismissals", self._replays, api.Jobs),
            Route("GET", job, "A job's progress", self._job, api.Job),
            Route("DELETE", job, "Cancel a job", self._cancel, api.Job, "write"),
        ]

    def _topic_settings(self, call: ApiRequest[Any, Any]) -> DeadLetterTopicSettings:
        settings = self._topics.get(call.path["topic"])
        if settings is None:
            name = printable(call.path["topic"], 80)
            raise NotFound(
                f"{name} is not a configured dead-letter topic: add it as [[dead_letters.topics]]."
            )
        return settings

    def _browser(self, call: ApiRequest[Any, Any]) -> Browser:
        topic, budget = self._topic_settings(call).topic, self.config.dead_letters.scan_records
        return Browser(self.broker, self._ledger, self._payloads, topic, call.caller, budget)

    async def _list(self, _: PlainRequest) -> api.DeadLetterTopics:
        counts = {name: record_count(stats.watermarks) for name, stats in self._stats.items()}
        topics = [
            api.DeadLetterTopic(topic=name, records=counts.get(name), destinations=list(topic.destinations))
            for name, topic in self._topics.items()
        ]
        return api.DeadLetterTopics(topics=topics)

    async def _summary(self, call: PlainRequest) -> api.Summary:
        topic = self._topic_settings(call).topic
        if topic not in self._counters:
            self._counters[topic] = RuleCounter(self.broker, topic, self.config.dead_letters.summary_records)
        return await self._counters[topic].summary()

    async def _page(self, call: ApiRequest[api.PageQuery, Empty]) -> api.Page:
        return await self._browser(call).page(call.query)

    async def _export(self, call: ApiRequest[api.PageQuery, Empty]) -> api.ExportPage:
        return await self._browser(call).export(call.query)

    async def _detail(self, call: PlainRequest) -> api.LetterDetail:
        return await self._browser(call).detail(call.path["partition"], call.path["offset"])

    async def _whole(self, call: PlainRequest) -> api.ExportedLetter:
        return await self._browser(call).export_one(call.path["partition"], call.path["offset"])

    async def _replay(self, call: ApiRequest[Empty, api.ReplayRequest]) -> RawResponse:
        request, repairs = call.body, call.body.repairs or ()
        if request.replacements or any(map(changes_fields, repairs)):
            # Otherwise a caller could find out the content, from which changes make an event valid.
            call.caller.require("payloads")
        for repair in repairs:
            if isinstance(repair, Reproject):
                await asyncio.to_thread(to_wgs84, repair.crs)
        return await self._start(
            Replay(*await self._job_inputs(call), request, call.caller.name), call.caller
        )

    async def _dismiss(self, call: ApiRequest[Empty, api.DismissRequest]) -> RawResponse:
        job = Dismiss(*await self._job_inputs(call), call.body, call.caller.name)
        return await self._start(job, call.caller)

    async def _job_inputs(
        self, call: ApiRequest[Empty, api.ReplayRequest] | ApiRequest[Empty, api.DismissRequest]
    ) -> tuple[ReplayContext, LetterSelection]:
        settings, request = self._topic_settings(call), call.body
        letter_filter = LetterFilter(request, call.caller, self._payloads.as_json)
        watermarks = await read_watermarks(self.broker, settings.topic)
        selection = LetterSelection(self.broker, settings.topic, watermarks, letter_filter, request.records)
        repairer = Repairer(self._payloads, Recheck(self.config.validator, self._validator.checker()))
        context = ReplayContext(
            self.broker, self._ledger, self._monitor, self.config.dead_letters, settings, repairer
        )
        return context, selection

    async def _start(self, started: LetterJob, caller: Caller) -> RawResponse:
        self._jobs.start(started)
        job = await self._jobs.wait(started.job.topic, started.job.id, _QUICK_SECONDS)
        return RawResponse(_visible(job, caller), status=202 if job.state == "running" else 200)

    async def _replays(self, call: PlainRequest) -> api.Jobs:
        jobs = self._jobs.on_topic(self._topic_settings(call).topic)
        return api.Jobs(jobs=[_visible(job, call.caller) for job in jobs])

    async def _job(self, call: PlainRequest) -> api.Job:
        return _visible(self._jobs.get(self._topic_settings(call).topic, call.path["id"]), call.caller)

    async def _cancel(self, call: PlainRequest) -> api.Job:
        topic = self._topic_settings(call).topic
        self._jobs.cancel(topic, call.path["id"])
        return _visible(await self._jobs.wait(topic, call.path["id"], _CANCEL_SECONDS), call.caller)


def _visible(job: api.Job, caller: Caller) -> api.Job:
    return job if "payloads" in caller.scopes else _without_content(job)


def _without_content(job: api.Job) -> api.Job:
    proposals = [proposal for proposal in job.proposals if not any(map(changes_fields, proposal.repairs))]
    return job.model_copy(update={"example": None, "unrepairable_reason": None, "proposals": proposals})
