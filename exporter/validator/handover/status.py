"""Reads the state of the handover from the validator's commits, and measures the effect of each change.

The commits hold the markers of every host's workers, so each exporter sees all input partitions.
"""

import asyncio
import logging
import math
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import replace
from typing import get_args

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily

from exporter.monitor.watchlist import Watchlist
from exporter.validator.handover.groups import ProtectedGroups, by_number, clock, input_lags
from exporter.validator.handover.overtaken import OvertakenMeter
from exporter.validator.handover.policy import HandoverPolicy
from exporter.validator.handover.protocol import GroupPositions, Marker, Phase
from exporter.validator.handover.versions import changed_cells, version_of
from geowatch.api.handover import Handover, PartitionHandover
from geowatch.brokers import Broker, Denied
from geowatch.config.daemon import Config
from geowatch.config.validator import ValidatorSettings
from geowatch.errors import GeowatchError
from geowatch.keys.salted import SaltedSet
from geowatch.routing.log import SaltedLog

log = logging.getLogger(__name__)

PREFIX = "spatial_validator_handover_"
INTERVAL_SECONDS = 1
MEASURING_INTERVAL_SECONDS = 0.5
MEASURED_GROUPS = 3
"""Only the groups that are furthest behind are measured, because each measurement reads the topic."""
KEPT_MEASUREMENTS = 30
STALE_SECONDS = 30


def partition_states(
    markers: Mapping[int, Marker], newest: SaltedSet, lags: Mapping[int, int], now: float
) -> list[PartitionHandover]:
    """Describe the unfinished handovers. One that its worker has not yet begun is `waiting`."""
    version, states = version_of(newest), []
    for partition, marker in sorted(markers.items()):
        if marker.phase is None and marker.version == version:
            continue
        since = marker.since if marker.phase else newest.when.timestamp() if newest.when else now
        state = PartitionHandover(
            partition=partition,
            phase=marker.phase or "waiting",
            version=marker.version.number,
            target=newest.version,
            seconds=max(0, now - since),
            held_records=lags.get(partition) if marker.phase in ("holding", "releasing") else None,
            awaited_group=marker.awaited.group if marker.awaited else None,
            awaited_partition=marker.awaited.partition if marker.awaited else None,
        )
        states.append(state)
    return states


class _Pipeline:
    """Follows the handover between one input topic and one output topic."""

    def __init__(self, broker: Broker, settings: ValidatorSettings, salted_topic: str) -> None:
        self._broker, self._settings = broker, settings
        self._log = SaltedLog(broker, salted_topic, only=settings.output_topic)
        self._groups = ProtectedGroups(broker, settings)
        self._salted: SaltedSet | None = None
        self._unmeasured: tuple[SaltedSet, SaltedSet] | None = None
        self._meters: deque[OvertakenMeter] = deque(maxlen=KEPT_MEASUREMENTS)
        self._switched = False

    @property
    def is_measuring(self) -> bool:
        return self._unmeasured is not None or any(not meter.result.final for meter in self._meters)

    async def read(self, policy: HandoverPolicy) -> Handover:
        source, group = self._settings.input_topic, self._settings.reading_group
        metadata = await self._broker.commit_metadata(group, source)
        markers = {
            partition: marker for partition, text in metadata.items() if (marker := Marker.decode(text))
        }
        newest, lags = await self._follow_set(), {}
        if any(marker.holding or marker.releasing for marker in markers.values()):
            commits = by_number(await self._broker.commits(group, [source]), source)
            lags = input_lags(by_number(await self._broker.watermarks([source]), source), commits)
        states = partition_states(markers, newest, lags, clock())
        is_newest = self._salted is not None and self._salted.version == newest.version
        self._switched = is_newest and all(state.version == newest.version for state in states)
        return Handover(
            version=newest.version,
            timeout_seconds=policy.timeout,
            partitions=states,
            overtaken=[meter.result for meter in self._meters],
        )

    async def measure(self, config: Config, policy: HandoverPolicy) -> None:
        """Measure the watched groups that are reading, whether or not they are protected."""
        switched, change, watched = self._switched, self._unmeasured, replace(policy, protect=None)
        progress, _ = await self._groups.read(watched, None, math.inf if change else -math.inf)
        # A newer version stops the meters. The groups may already have read events that took its routes.
        await self._follow_set()
        if change is not None and change is self._unmeasured:
            self._start_meters(config, progress, change)
            self._unmeasured = None
        for meter in [meter for meter in self._meters if not meter.result.final]:
            try:
                await meter.update(progress, switched)
            except Denied:
                meter.stop()

    async def _follow_set(self) -> SaltedSet:
        await self._log.catch_up()
        old, new = self._salted, self._log.current(self._settings.output_topic)
        if old is not None and old.version != new.version and changed_cells(old, new):
            self._unmeasured, self._switched = (old, new), False
            for meter in self._meters:
                meter.stop()
        self._salted = new
        return new

    def _start_meters(
        self, config: Config, progress: GroupPositions, change: tuple[SaltedSet, SaltedSet]
    ) -> None:
        def distance(group: str) -> int:
            return sum(
                progress.ends[number] - position for number, position in progress.groups[group].items()
            )

        rules = config.validator or self._settings
        entity_field = Watchlist(config).streams(self._settings.output_topic)[0].entity_field
        for group in sorted(progress.groups, key=distance)[-MEASURED_GROUPS:]:
            meter = OvertakenMeter(
                self._broker, group, progress.groups[group], change, rules, entity_field, config.registry
            )
            self._meters.appendleft(meter)


class HandoverWatcher:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._pipeline: _Pipeline | None = None
        self._names: tuple[str, ...] = ()
        self._state: Handover | None = None
        self._read_at = -math.inf

    @property
    def state(self) -> Handover | None:
        """None without `rekey`, and while the broker does not answer."""
        return self._state if clock() - self._read_at < STALE_SECONDS else None

    async def run(self, get_config: Callable[[], Config]) -> None:
        """A measurement reads records and can be slow, so it does not share a task with the state."""
        async with asyncio.TaskGroup() as jobs:
            jobs.create_task(_repeat(lambda: self._read(get_config()), INTERVAL_SECONDS, "read its state"))
            jobs.create_task(
                _repeat(lambda: self._measure(get_config()), MEASURING_INTERVAL_SECONDS, "measure order")
            )

    async def _read(self, config: Config) -> None:
        settings = config.validator
        if settings is None or settings.shadow or not settings.rekey:
            self._pipeline = self._state = None
            return
        names = settings.input_topic, settings.output_topic, settings.group, config.salting.topic
        if self._pipeline is None or names != self._names:
            self._pipeline, self._names = _Pipeline(self._broker, settings, config.salting.topic), names
        self._state, self._read_at = await self._pipeline.read(HandoverPolicy.of(config)), clock()

    async def _measure(self, config: Config) -> None:
        if self._pipeline is not None and self._pipeline.is_measuring:
            await self._pipeline.measure(config, HandoverPolicy.of(config))


def handover_metrics(state: Handover) -> Iterator[Metric]:
    text = "Input partitions whose handover is not finished, by phase."
    partitions = GaugeMetricFamily(f"{PREFIX}partitions", text, labels=["phase"])
    for phase in get_args(Phase):
        partitions.add_metric([phase], len(state.in_phase(phase)))
    yield partitions
    held = sum(partition.held_records or 0 for partition in state.partitions)
    yield GaugeMetricFamily(f"{PREFIX}held_records", "Input records that the handover delays.", held)
    longest = max((partition.seconds for partition in state.in_phase("holding")), default=0)
    yield GaugeMetricFamily(f"{PREFIX}seconds", "How long the longest current hold has lasted.", longest)


async def _repeat(step: Callable[[], Awaitable[None]], seconds: float, purpose: str) -> None:
    """Repeat a step until cancelled. Log only the first error of an outage."""
    task, failing = asyncio.current_task(), False
    # A client library may swallow a cancellation.
    while task is not None and not task.cancelling():
        try:
            await step()
            failing = False
        except GeowatchError as error:
            if not failing:
                log.warning("the handover cannot %s", purpose, extra={"error": str(error)})
            failing = True
        await asyncio.sleep(seconds)
