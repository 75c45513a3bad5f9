"""The daemon's validator service: it keeps the areas up to date and supervises the workers."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterable

from prometheus_client import Metric

from exporter.http.route import ApiRequest, Empty, Route
from exporter.monitor.facts import Facts
from exporter.monitor.watchlist import Watchlist
from exporter.runtime.service import Service
from exporter.validator.handover.policy import HandoverPolicy
from exporter.validator.handover.status import HandoverWatcher, handover_metrics
from exporter.validator.messages import WorkerConfig
from exporter.validator.supervisor.areas import AreasReloader, AreasVersion, read_areas_version
from exporter.validator.supervisor.pool import WorkerPool
from exporter.validator.supervisor.status import (
    SNAPSHOT_SECONDS,
    CountHistory,
    validator_facts,
    validator_metrics,
    validator_state,
)
from geowatch.api.handover import Handover
from geowatch.api.validator import Refresh, ValidatorState
from geowatch.brokers import Broker, BrokerSettings, RequiredAccess
from geowatch.config.daemon import Config
from geowatch.config.validator import ValidatorSettings
from geowatch.errors import GeowatchError, NotFound
from geowatch.validation.areas.index import Areas
from geowatch.validation.checker import Checker

log = logging.getLogger(__name__)

AREAS_CHECK_SECONDS = 0.5


class Validator(Service):
    """Runs the workers, if the config has a `[validator]` section. A reload reads the areas again."""

    def __init__(self, config: Config, broker: Broker, facts: Facts | None = None) -> None:
        super().__init__(config, broker)
        self._facts = facts or Facts()
        self._reloader = AreasReloader(broker)
        self._pool = WorkerPool()
        self._history = CountHistory()
        self._handover = HandoverWatcher(broker)
        self._lock = asyncio.Lock()
        self._stopped = False

    @property
    def areas(self) -> Areas | None:
        """The layer in use. It also gives places their names."""
        return self._reloader.version.areas

    @property
    def handover(self) -> Handover | None:
        """The state of the handover on all hosts. None without `rekey`, and while the broker is silent."""
        return self._handover.state

    def checker(self) -> Checker | None:
        """Make a checker with the current rules and areas, for one thread. None without `[validator]`."""
        settings = self.config.validator
        return Checker(settings, self.areas, registry=self.config.registry) if settings else None

    async def start(self) -> None:
        self._reloader.reset(await asyncio.to_thread(read_areas_version, self.config.validator))

    async def run(self) -> None:
        async with asyncio.TaskGroup() as jobs:
            jobs.create_task(self._record_counts())
            jobs.create_task(self._watch_areas())
            jobs.create_task(self._handover.run(lambda: self.config))

    async def stop(self) -> None:
        self._stopped = True
        await self._pool.apply_config(None)

    async def reload(self, config: Config) -> None:
        """Apply a config.

        An unreadable layer fails the reload; after a refusal by the guard, the rest applies.
        """
        version = await asyncio.to_thread(read_areas_version, config.validator)
        async with self._lock:
            if _guarded_output(config) != _guarded_output(self.config):
                self._reloader.reset(version)
            self.config = config
            with contextlib.suppress(GeowatchError):
                await self._refresh(version)

    def metrics(self) -> Iterable[Metric]:
        if settings := self.config.validator:
            yield from validator_metrics(settings, self._pool, self._reloader)
            if handover := self._handover.state:
                yield from handover_metrics(handover)

    def routes(self) -> Iterable[Route]:
        summary = "The validator's workers, rules and areas"
        yield Route("GET", "/validator", summary, self._get_state, ValidatorState)
        summary = "Reload the areas. With force, accept them even if they would reject many more events"
        path, handler = "/validator/areas", self._post_areas
        yield Route("POST", path, summary, handler, ValidatorState, "write", body=Refresh, costly=True)

    def needs(self) -> Iterable[RequiredAccess]:
        settings = self.config.validator
        if settings is None or not settings.workers:
            return
        yield RequiredAccess("validator", "topic", settings.input_topic, "read")
        yield RequiredAccess("validator", "group", settings.reading_group, "read")
        if settings.shadow:
            return
        yield RequiredAccess("validator", "topic", settings.output_topic, "write")
        yield RequiredAccess("validator", "topic", settings.dlq_topic, "write")
        if settings.rekey:
            for group in HandoverPolicy.of(self.config).protect or ():
                yield RequiredAccess("the ordered handover", "group", group, "describe")
            feature = "the handover's count of overtaken events"
            yield RequiredAccess(feature, "topic", settings.output_topic, "read", optional=True)
        if settings.exactly_once and self.config.kafka is not None:
            yield RequiredAccess("exactly_once", "transactional_id", settings.group, "write")
        if settings.areas is not None:
            yield RequiredAccess(
                "the guard on the areas", "topic", settings.output_topic, "read", optional=True
            )

    async def _get_state(self, _: ApiRequest[Empty, Empty]) -> ValidatorState:
        return self._state()

    async def _post_areas(self, request: ApiRequest[Empty, Refresh]) -> ValidatorState:
        if self._settings().areas is None:
            raise NotFound("The validator has no areas: set validator.areas and reload.")
        log.info("areas refresh requested", extra={"who": request.caller.name, "force": request.body.force})
        async with self._lock:
            await self._refresh(force=request.body.force)
        # A replay often follows. No worker may validate its events with the old layer.
        await self._pool.wait_until_applied()
        return self._state()

    def _state(self) -> ValidatorState:
        return validator_state(self._settings(), self._pool, self._reloader, self._history, self.handover)

    def _settings(self) -> ValidatorSettings:
        if self.config.validator is None:
            raise NotFound("This exporter has no validator: add a [validator] section to its config.")
        return self.config.validator

    async def _record_counts(self) -> None:
        while True:
            self._history.record(self._pool)
            has_workers = self.config.validator is not None and self.config.validator.workers > 0
            self._facts.validator = (
                validator_facts(self._pool, self._reloader, self._history, self.handover)
                if has_workers
                else None
            )
            await asyncio.sleep(SNAPSHOT_SECONDS)

    async def _watch_areas(self) -> None:
        reloader, checked_at = self._reloader, time.monotonic()
        while True:
            async with self._lock:
                with contextlib.suppress(GeowatchError):
                    settings = self._settings()
                    if not reloader.trusted and not reloader.refused:
                        await self._refresh(reloader.version)
                    elif 0 < settings.areas_refresh <= time.monotonic() - checked_at:
                        checked_at = time.monotonic()
                        if await reloader.is_outdated(settings):
                            await self._refresh()
            await asyncio.sleep(AREAS_CHECK_SECONDS)

    async def _refresh(self, version: AreasVersion | None = None, *, force: bool = False) -> None:
        """Reload the areas. The workers get the current settings even if that fails."""
        try:
            if self.config.validator is not None:
                await self._reloader.refresh(
                    self.config.validator, version, force=force, registry=self.config.registry
                )
        finally:
            await self._pool.apply_config(self._worker_config())

    def _worker_config(self) -> WorkerConfig | None:
        config, settings = self.config, self.config.validator
        if settings is None or self._stopped or not self._reloader.trusted:
            return None
        entity_field = Watchlist(config).streams(settings.output_topic)[0].entity_field
        layer, log_style = self._reloader.version.pickled, (config.log.level, config.log.format)
        broker, handover = BrokerSettings.of(config), HandoverPolicy.of(config)
        return WorkerConfig(
            broker,
            settings,
            config.salting.topic,
            entity_field,
            layer,
            log_style,
            handover=handover,
            registry=config.registry,
        )


def _guarded_output(config: Config) -> str | None:
    """Return the topic that the workers write to. When it changes, the guard must check the layer again."""
    settings = config.validator
    return settings.output_topic if settings and settings.workers and not settings.shadow else None
