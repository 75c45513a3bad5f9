"""Keeps the areas layer, and supervises the workers."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterable

from prometheus_client import Metric

from exporter.http.route import ApiRequest, Empty, Route
from exporter.monitor.watchlist import Watchlist
from exporter.runtime.service import Service
from exporter.validator.messages import WorkerConfig
from exporter.validator.supervisor.areas import AreasReloader, AreasVersion, read_areas_version
from exporter.validator.supervisor.pool import WorkerPool
from exporter.validator.supervisor.status import (
    MARK_SECONDS,
    CountHistory,
    validator_metrics,
    validator_state,
)
from geowatch.api.validator import Refresh, ValidatorState
from geowatch.brokers import Broker, BrokerSettings, RequiredAccess
from geowatch.config.daemon import Config
from geowatch.config.validator import ValidatorSettings
from geowatch.errors import GeowatchError, NotFound
from geowatch.validation.areas.index import Areas
from geowatch.validation.checker import Checker

log = logging.getLogger(__name__)

LOOK_SECONDS = 0.5


class Validator(Service):
    """Exists also without a `[validator]` section. A reload reads the areas again."""

    def __init__(self, config: Config, broker: Broker) -> None:
        super().__init__(config, broker)
        self._keeper = AreasReloader(broker)
        self._crew = WorkerPool()
        self._history = CountHistory()
        self._changing = asyncio.Lock()
        self._stopped = False

    @property
    def areas(self) -> Areas | None:
        """The layer in use, which also names places."""
        return self._keeper.edition.areas

    def checker(self) -> Checker | None:
        """Today's rules and areas, for one thread's use; None without a `[validator]` section."""
        return Checker(self.config.validator, self.areas) if self.config.validator else None

    async def start(self) -> None:
        self._keeper.begin_again(await asyncio.to_thread(read_areas_version, self.config.validator))

    async def run(self) -> None:
        async with asyncio.TaskGroup() as jobs:
            jobs.create_task(self._keep_history())
            jobs.create_task(self._keep_layer())

    async def stop(self) -> None:
        self._stopped = True
        await self._crew.follow(None)

    async def reload(self, config: Config) -> None:
        """An unreadable layer refuses the whole reload; one that the guard refuses only stays out."""
        edition = await asyncio.to_thread(read_areas_version, config.validator)
        async with self._changing:
            if _guarded_output(config) != _guarded_output(self.config):
                self._keeper.begin_again(edition)
            self.config = config
            with contextlib.suppress(GeowatchError):
                await self._refresh(edition)

    def metrics(self) -> Iterable[Metric]:
        settings = self.config.validator
        return validator_metrics(settings, self._crew, self._keeper) if settings else ()

    def routes(self) -> Iterable[Route]:
        yield Route(
            "GET", "/validator", "The validator's workers, rules and areas", self._get, ValidatorState
        )
        summary = "Read the areas again; with force, also if they would reject much more"
        yield Route(
            "POST",
            "/validator/areas",
            summary,
            self._post,
            ValidatorState,
            "write",
            body=Refresh,
            costly=True,
        )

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
        if settings.areas is not None:
            yield RequiredAccess(
                "the guard on the areas", "topic", settings.output_topic, "read", optional=True
            )

    async def _get(self, _: ApiRequest[Empty, Empty]) -> ValidatorState:
        return validator_state(self._settings(), self._crew, self._keeper, self._history)

    async def _post(self, call: ApiRequest[Empty, Refresh]) -> ValidatorState:
        if self._settings().areas is None:
            raise NotFound("The validator has no areas: set validator.areas and reload.")
        log.info("areas refresh asked for", extra={"who": call.caller.name, "force": call.body.force})
        async with self._changing:
            await self._refresh(force=call.body.force)
        # A replay often comes next, and must not meet the old layer in a worker.
        await self._crew.obeyed()
        return validator_state(self._settings(), self._crew, self._keeper, self._history)

    def _settings(self) -> ValidatorSettings:
        if self.config.validator is None:
            raise NotFound("This exporter has no validator: add a [validator] section to its config.")
        return self.config.validator

    async def _keep_history(self) -> None:
        while True:
            self._history.mark(self._crew)
            await asyncio.sleep(MARK_SECONDS)

    async def _keep_layer(self) -> None:
        keeper, looked = self._keeper, time.monotonic()
        while True:
            async with self._changing:
                with contextlib.suppress(GeowatchError):
                    settings = self._settings()
                    if not keeper.trusted and not keeper.refused:
                        await self._refresh(keeper.edition)
                    elif 0 < settings.areas_refresh <= time.monotonic() - looked:
                        looked = time.monotonic()
                        if await keeper.is_outdated(settings):
                            await self._refresh()
            await asyncio.sleep(LOOK_SECONDS)

    async def _refresh(self, edition: AreasVersion | None = None, *, force: bool = False) -> None:
        """The workers get today's settings whatever becomes of the layer."""
        try:
            if self.config.validator is not None:
                await self._keeper.refresh(self.config.validator, edition, force=force)
        finally:
            await self._crew.follow(self._orders())

    def _orders(self) -> WorkerConfig | None:
        config, settings = self.config, self.config.validator
        if settings is None or self._stopped or not self._keeper.trusted:
            return None
        entity_field = Watchlist(config).streams(settings.output_topic)[0].entity_field
        layer, log_style = self._keeper.edition.pickled, (config.log.level, config.log.format)
        return WorkerConfig(
            BrokerSettings.of(config), settings, config.salting.topic, entity_field, layer, log_style
        )


def _guarded_output(config: Config) -> str | None:
    """A layer that was let in while nothing was written here has yet to be tried."""
    settings = config.validator
    return settings.output_topic if settings and settings.workers and not settings.shadow else None
