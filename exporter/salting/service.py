"""Keeps the salted sets, tells whether they are followed, and serves the routes that change them."""

import asyncio
import contextlib
import time
from collections.abc import Iterable, Iterator

from prometheus_client import Metric

from exporter.http.route import Route
from exporter.monitor.service import Monitor
from exporter.runtime.service import Service
from exporter.salting import adoption
from exporter.salting.costs import routing_note
from exporter.salting.editor import Editor
from exporter.salting.previews import Previews
from exporter.salting.routes import Routes
from exporter.salting.store import Store
from exporter.sampling.service import Sampling
from geowatch.analysis.lag.timeline import RATE_POLLS
from geowatch.api.salting import Adoption
from geowatch.brokers import Broker, RequiredAccess
from geowatch.config.daemon import Config
from geowatch.errors import NotFound, Unavailable
from geowatch.keys.salted import SaltedSet


class Salting(Service):
    def __init__(self, config: Config, broker: Broker, monitor: Monitor, traffic: Sampling) -> None:
        super().__init__(config, broker)
        self._monitor = monitor
        self._traffic = traffic
        self._store = Store(broker, config.salting)
        self._previews = Previews(config.validator, monitor, traffic, self._store)
        self._reports: list[Adoption] = []

    def known(self, topic: str) -> SaltedSet | None:
        """The set as last read, from memory; None until it has been read."""
        return self._store.known(topic)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._store.run())
            tasks.create_task(self._measure())

    async def reload(self, config: Config) -> None:
        await super().reload(config)
        self._store.reconfigure(config.salting)
        self._previews.validator = config.validator

    def metrics(self) -> Iterable[Metric]:
        topics = self._topics()
        sound = {topic: self.known(topic) is not None and not self._store.problem(topic) for topic in topics}
        return adoption.metrics([report for report in self._reports if report.topic in topics], sound)

    def routes(self) -> Iterable[Route]:
        editor = Editor(self.broker, self._store, self._previews)
        return Routes(self._monitor, self._traffic, self._store, self._previews, editor, self._report).all()

    def needs(self) -> Iterator[RequiredAccess]:
        topic = self.config.salting.topic
        yield RequiredAccess("salted set", "topic", topic, "read", optional=True)
        yield RequiredAccess("changing the salted set", "topic", topic, "write", optional=True)
        yield RequiredAccess("the first change to the salted set", "topic", topic, "create", optional=True)

    def _topics(self) -> set[str]:
        return set(self._monitor.snapshot.topics) if self._monitor.snapshot else set()

    async def _measure(self) -> None:
        while True:
            await self._monitor.next_poll()
            reports = []
            for salted in filter(None, map(self.known, sorted(self._topics()))):
                with contextlib.suppress(NotFound, Unavailable):
                    reports.append(await self._report(salted))
            self._reports = reports

    async def _report(self, salted: SaltedSet) -> Adoption:
        watched = self._monitor.watched(salted.topic)
        notes = [self._store.problem(salted.topic)]
        entries = []
        if salted.entries:
            notes.append(routing_note(salted.topic, self.config.validator))
            notes.append(
                adoption.settling_note(salted, RATE_POLLS * self.config.monitor.interval, time.time())
            )
            keys, count = await self._previews.keys(salted.topic), len(watched.topic.partitions)
            entries = [
                measured.model_copy(update={"flag": adoption.flag(measured.entry, count, keys)})
                for measured in await self._traffic.adoption(salted)
            ]
        return adoption.adoption(salted, entries, watched.state.skew_cv, list(filter(None, notes)))
