"""Browses and replays the configured dead-letter topics."""

import asyncio
from collections.abc import Iterable, Iterator
from typing import Any

from prometheus_client import Metric

from exporter.config import Config
from exporter.deadletters import metrics
from exporter.deadletters.browsing import Browser
from exporter.deadletters.filters import Sieve
from exporter.deadletters.jobs import Jobs
from exporter.deadletters.ledger import Ledger
from exporter.deadletters.recheck import Recheck
from exporter.deadletters.replay import Replay, Surroundings
from exporter.deadletters.selection import Selection
from exporter.deadletters.settings import TopicSettings
from exporter.deadletters.spans import logs_of
from exporter.deadletters.summary import Tally
from exporter.http.route import Answer, Call, Nothing, Route
from exporter.monitor.service import Monitor
from exporter.service import Service
from exporter.validator.service import Validator
from geowatch.api import deadletters as api
from geowatch.brokers import Broker, BrokerError, Need
from geowatch.errors import NotFound
from geowatch.text import printable

_QUICK_SECONDS = 1
"""A job that ends within this is answered with its result."""
_CANCEL_SECONDS = 5

Plain = Call[Nothing, Nothing]


class DeadLetters(Service):
    def __init__(self, config: Config, broker: Broker, monitor: Monitor, validator: Validator) -> None:
        super().__init__(config, broker)
        self._monitor = monitor
        self._validator = validator
        self._ledger = Ledger(broker, config.dead_letters.ledger_topic)
        self._jobs = Jobs()
        self._tallies: dict[str, Tally] = {}
        self._extents: dict[str, metrics.Extent] = {}

    @property
    def _topics(self) -> dict[str, TopicSettings]:
        return self.config.dead_letters.all_topics(self.config.validator)

    async def run(self) -> None:
        while True:
            if self._topics:
                try:
                    self._extents = await metrics.extents(self.broker, list(self._topics), self._extents)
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
        return metrics.families(self._topics, self._extents, self._jobs)

    def needs(self) -> Iterator[Need]:
        for own in self._topics.values():
            yield Need("browsing dead letters", "topic", own.topic, "read", optional=True)
            for destination in own.destinations:
                yield Need("replay", "topic", destination, "write", optional=True)
        if any(own.destinations for own in self._topics.values()):
            for access in ("create", "read", "write"):
                yield Need("the replay ledger", "topic", self._ledger.topic, access, optional=True)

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

    def _own(self, call: Call[Any, Any]) -> TopicSettings:
        own = self._topics.get(call.path["topic"])
        if own is None:
            name = printable(call.path["topic"], 80)
            raise NotFound(
                f"{name} is not a configured dead-letter topic: add it as [[dead_letters.topics]]."
            )
        return own

    def _browser(self, call: Call[Any, Any]) -> Browser:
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
            self._tallies[topic] = Tally(self.broker, topic, self.config.dead_letters.summary_records)
        return await self._tallies[topic].summary()

    async def _page(self, call: Call[api.PageQuery, Nothing]) -> api.Page:
        return await self._browser(call).page(call.query)

    async def _export(self, call: Call[api.PageQuery, Nothing]) -> api.ExportPage:
        return await self._browser(call).export(call.query)

    async def _detail(self, call: Plain) -> api.LetterDetail:
        return await self._browser(call).detail(call.path["partition"], call.path["offset"])

    async def _whole(self, call: Plain) -> api.ExportedLetter:
        return await self._browser(call).export_one(call.path["partition"], call.path["offset"])

    async def _replay(self, call: Call[Nothing, api.ReplayRequest]) -> Answer:
        own, request, sieve = self._own(call), call.body, Sieve(call.body, call.caller)
        logs = await logs_of(self.broker, own.topic)
        selection = Selection(self.broker, own.topic, logs, sieve, request.records)
        recheck = Recheck(self.config.validator, self._validator.checker())
        around = Surroundings(
            self.broker, self._ledger, self._monitor, self.config.dead_letters, own, recheck
        )
        replay = Replay(around, selection, request, call.caller.name)
        self._jobs.start(replay)
        job = await self._jobs.settled(own.topic, replay.job.id, _QUICK_SECONDS)
        return Answer(job, status=202 if job.state == "running" else 200)

    async def _replays(self, call: Plain) -> api.Jobs:
        return api.Jobs(jobs=self._jobs.of(self._own(call).topic))

    async def _job(self, call: Plain) -> api.Job:
        return self._jobs.get(self._own(call).topic, call.path["id"])

    async def _cancel(self, call: Plain) -> api.Job:
        topic = self._own(call).topic
        self._jobs.cancel(topic, call.path["id"])
        return await self._jobs.settled(topic, call.path["id"], _CANCEL_SECONDS)
