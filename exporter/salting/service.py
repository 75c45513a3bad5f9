"""Keeps the salted sets, tells whether they are followed, and serves the routes that change them."""

import asyncio
import contextlib
import hashlib
import logging
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from prometheus_client import Metric

from exporter.http.route import ApiRequest, Empty, RawResponse, Route
from exporter.monitor.facts import Facts
from exporter.monitor.service import Monitor
from exporter.monitor.snapshot import WatchedTopic
from exporter.runtime.service import Service
from exporter.salting import adoption, history
from exporter.salting.auto import AutoSalting
from exporter.salting.editor import Editor
from exporter.salting.locate import locate
from exporter.salting.meters import ProducerMeters
from exporter.salting.plans import Plans, entity_field
from exporter.salting.results import Results
from exporter.salting.store import Store
from exporter.sampling.cells import TrafficView
from exporter.sampling.service import Sampling
from exporter.validator.supervisor.service import Validator
from geowatch.analysis.key_source import key_source
from geowatch.analysis.lag.timeline import RATE_POLLS
from geowatch.api.model import Reason, Request
from geowatch.api.plan import Plan, PlanQuery
from geowatch.api.salting import (
    Adoption,
    AutoSalt,
    AutoSwitch,
    Changes,
    Location,
    Promotion,
    Proposal,
    Salted,
    Spot,
    Undo,
)
from geowatch.brokers import Broker, RequiredAccess
from geowatch.config.daemon import Config
from geowatch.errors import GeowatchError, NotFound, Unavailable
from geowatch.keys.salted import SaltedSet
from geowatch.keys.stored import StoredSet

logger = logging.getLogger(__name__)

_TOPIC = "/topics/{topic}"
_CELL = _TOPIC + "/salted/{cell}"


class Why(Request):
    why: Reason | None = None


class Salting(Service):
    def __init__(
        self,
        config: Config,
        broker: Broker,
        monitor: Monitor,
        validator: Validator,
        sampling: Sampling,
        facts: Facts,
    ) -> None:
        super().__init__(config, broker)
        self._monitor = monitor
        self._sampling = sampling
        self._facts = facts
        self._store = Store(broker, config.salting)
        self._plans = Plans(config, sampling, self._store, validator)
        self._editor = Editor(broker, self._store, self._plans)
        self._auto = AutoSalting(self._store, self._plans, self._editor)
        self._results = Results(datetime.now(UTC))
        self._meters = ProducerMeters(broker)
        self._reports: list[Adoption] = []

    @property
    def adoptions(self) -> Sequence[Adoption]:
        """Each topic's report from the last poll."""
        return self._reports

    def known(self, topic: str) -> SaltedSet | None:
        """Return the set as last read, from memory; None until it has been read."""
        return self._store.known(topic)

    def versions(self, topic: str) -> list[StoredSet]:
        """Return the set's stored versions, newest first."""
        return self._store.log.sets.history(topic)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._store.run())
            tasks.create_task(self._measure())
            tasks.create_task(self._count_overtaken())
            tasks.create_task(self._salt_automatically())

    async def reload(self, config: Config) -> None:
        await super().reload(config)
        self._store.reconfigure(config.salting)
        self._plans.config = config

    def metrics(self) -> Iterable[Metric]:
        topics = self._topics()
        readable = {
            topic: self.known(topic) is not None and not self._store.problem(topic) for topic in topics
        }
        yield from adoption.metrics([report for report in self._reports if report.topic in topics], readable)
        yield from self._auto.metrics(topics)

    def routes(self) -> list[Route]:
        def read(name: str, summary: str, handler: Any, reply: Any, **more: Any) -> Route:
            return Route("GET", f"{_TOPIC}/{name}", summary, handler, reply, **more)

        def write(method: Any, path: str, summary: str, handler: Any, **more: Any) -> Route:
            return Route(method, path, summary, handler, Salted, scope="write", **more)

        return [
            read("salted", "The salted set, with an ETag", self._salted, Salted),
            read("changes", "Who changed the salted set, when and why", self._changes, Changes, costly=True),
            read("adoption", "Whether producers follow the salted set", self._adoption, Adoption),
            read("locate", "A point's cell, key, partition and lag", self._locate, Location, query=Spot),
            read(
                "plan", "The changes that would even it out", self._plan, Plan, query=PlanQuery, costly=True
            ),
            Route(
                "POST",
                f"{_TOPIC}/preview",
                "Predict changes",
                self._preview,
                Plan,
                body=Proposal,
                costly=True,
            ),
            write("POST", f"{_TOPIC}/plan", "Apply a plan, unless it is stale", self._apply, body=Plan),
            write("PUT", _CELL, "Salt a cell", self._promote, body=Promotion),
            write("DELETE", _CELL, "Give a cell its bare key again", self._demote, query=Why),
            write("POST", f"{_TOPIC}/undo", "Take back the last change", self._undo, body=Undo),
            Route(
                "POST",
                f"{_TOPIC}/auto",
                "Switch auto_salt off or on, for all exporters",
                self._switch_auto,
                AutoSalt,
                scope="write",
                body=AutoSwitch,
            ),
        ]

    def needs(self) -> Iterator[RequiredAccess]:
        topic = self.config.salting.topic
        if any(stream.auto_salt is True for stream in self.config.streams):
            yield RequiredAccess("auto_salt", "topic", topic, "write")
        yield RequiredAccess("salted set", "topic", topic, "read", optional=True)
        yield RequiredAccess("changing the salted set", "topic", topic, "write", optional=True)
        yield RequiredAccess("the first change to the salted set", "topic", topic, "create", optional=True)

    def _topics(self) -> Mapping[str, WatchedTopic]:
        return self._monitor.snapshot.topics if self._monitor.snapshot else {}

    async def _measure(self) -> None:
        while True:
            await self._monitor.next_poll()
            reports = []
            for salted in filter(None, map(self.known, sorted(self._topics()))):
                self._publish(salted)
                with contextlib.suppress(NotFound, Unavailable):
                    self._time_recovery(salted)
                    reports.append(await self._report(salted))
            self._reports = reports
            self._results.keep_only(self._topics())

    def _time_recovery(self, salted: SaltedSet) -> None:
        if self._monitor.fresh and self._results.is_open(salted):
            groups = self._plans.backlogs(self._monitor.watched(salted.topic))
            self._results.observe(salted, datetime.now(UTC), groups, self._plans.is_handing_over(salted))

    async def _count_overtaken(self) -> None:
        while True:
            await self._monitor.next_poll()
            self._meters.keep_only(self._topics())
            for report in self._reports:
                salted = self.known(report.topic)
                if salted is None or key_source(report.topic, self.config.validator).rekeyed:
                    continue
                switched = report.version == salted.version and report.state in ("full", "idle")
                # After an error, the next poll continues from the same positions.
                with contextlib.suppress(GeowatchError):
                    view = self._sampling.view(report.topic)
                    await self._meters.update(view, salted, self.config.registry, switched=switched)

    async def _salt_automatically(self) -> None:
        failures: dict[str, str] = {}
        while True:
            await self._monitor.next_poll()
            topics = [topic for topic, watched in self._topics().items() if watched.stream.auto_salt]
            self._auto.keep_only(topics)
            for topic in topics:
                if not self._monitor.fresh or (salted := self.known(topic)) is None:
                    continue
                try:
                    await self._auto.step(self._sampling.view(topic), salted)
                    failures.pop(topic, None)
                except GeowatchError as error:
                    if failures.get(topic) != str(error):
                        logger.warning("auto_salt cannot act", extra={"topic": topic, "error": str(error)})
                    failures[topic] = str(error)

    def _publish(self, salted: SaltedSet) -> None:
        self._facts.salted[salted.topic] = frozenset(salted.by_cell())

    async def _report(self, salted: SaltedSet) -> Adoption:
        topic, view = salted.topic, self._sampling.view(salted.topic)
        source, handover = key_source(topic, self.config.validator), self._plans.handover_status(topic)
        notes = [self._store.problem(topic)]
        entries = []
        if salted.entries:
            notes.append(adoption.routing_note(topic, source))
            notes.append(
                adoption.settling_note(salted, RATE_POLLS * self.config.monitor.interval, time.time())
            )
            entries = await asyncio.to_thread(adoption.measure, view, salted, source.rekeyed)
        return Adoption(
            topic=topic,
            version=salted.version,
            state=adoption.overall(entries),
            summary=(handover and handover.summary) or adoption.summary(entries, source.rekeyed),
            predicted_cv=salted.predicted_cv,
            measured_cv=view.watched.outline.skew_cv,
            entries=entries,
            notes=list(filter(None, notes)),
            entities_in_order=not entries or entity_field(view) is not None,
            result=self._results.report(
                salted, handover.overtaken if handover else self._meters.results(topic)
            ),
            handover=handover,
            auto=self._auto.status(view.watched),
        )

    def _view(self, call: ApiRequest[Any, Any]) -> TrafficView:
        return self._sampling.view(call.path["topic"])

    async def _current(self, call: ApiRequest[Any, Any]) -> SaltedSet:
        return await self._store.current(self._monitor.watched(call.path["topic"]).topic.name)

    async def _salted(self, call: ApiRequest[Empty, Empty]) -> RawResponse:
        return self._answer(await self._current(call))

    async def _changes(self, call: ApiRequest[Empty, Empty]) -> Changes:
        topic = (await self._current(call)).topic
        changes = await asyncio.to_thread(history.changes, self.versions(topic))
        return Changes(topic=topic, changes=changes, decisions=self._auto.decisions(topic))

    async def _adoption(self, call: ApiRequest[Empty, Empty]) -> Adoption:
        return await self._report(await self._current(call))

    async def _locate(self, call: ApiRequest[Spot, Empty]) -> Location:
        view = self._view(call)
        source = key_source(view.watched.topic.name, self.config.validator)
        sets = [await self._store.current(topic) for topic in source.salted_sets]
        return await asyncio.to_thread(locate, call.query, view, sets, source.rekeyed)

    async def _plan(self, call: ApiRequest[PlanQuery, Empty]) -> Plan:
        current = await self._current(call)
        return await self._plans.best(self._view(call), current, call.query)

    async def _preview(self, call: ApiRequest[Empty, Proposal]) -> Plan:
        current = await self._current(call)
        return await self._plans.preview(self._view(call), current, call.body)

    async def _apply(self, call: ApiRequest[Empty, Plan]) -> RawResponse:
        return self._answer(await self._editor.apply(self._view(call), call.body, call.caller.name))

    async def _promote(self, call: ApiRequest[Empty, Promotion]) -> RawResponse:
        view, proposal = self._view(call), Proposal(promote={call.path["cell"]: call.body})
        return self._answer(await self._editor.change(view, proposal, call.caller.name, call.body.why))

    async def _demote(self, call: ApiRequest[Why, Empty]) -> RawResponse:
        view, proposal = self._view(call), Proposal(demote=[call.path["cell"]])
        return self._answer(await self._editor.change(view, proposal, call.caller.name, call.query.why))

    async def _undo(self, call: ApiRequest[Empty, Undo]) -> RawResponse:
        return self._answer(await self._editor.undo(self._view(call), call.body, call.caller.name))

    async def _switch_auto(self, call: ApiRequest[Empty, AutoSwitch]) -> AutoSalt:
        return await self._auto.switch(self._monitor.watched(call.path["topic"]), call.body, call.caller.name)

    def _answer(self, salted: SaltedSet) -> RawResponse:
        """Publish the set, so that the next poll's summary knows of a change, and reply with it."""
        self._publish(salted)
        body = Salted(
            topic=salted.topic, version=salted.version, entries=list(salted.entries), when=salted.when
        )
        # The ETag covers the time too, since a recreated topic can use a version number again.
        stamp = hashlib.sha256(str(salted.when).encode()).hexdigest()[:12]
        return RawResponse(body, etag=f"{salted.version}-{stamp}")
