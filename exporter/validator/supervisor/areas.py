"""Loads and reloads the areas. A guard refuses a layer that would reject many more events."""

import asyncio
import glob
import logging
import pickle
import random
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from geowatch.brokers import (
    Broker,
    BrokerDown,
    BrokerError,
    Denied,
    Partition,
    Record,
    Refused,
    Unsupported,
    Watermarks,
)
from geowatch.config.registry import RegistrySettings
from geowatch.config.rules import OUTSIDE
from geowatch.config.validator import ValidatorSettings
from geowatch.errors import BadInput, Conflict, GeowatchError
from geowatch.validation.areas.index import Areas
from geowatch.validation.checker import Checker
from geowatch.validation.layers import layer_file, load_areas

log = logging.getLogger(__name__)

SAMPLE_EVENTS = 6000
MAX_PARTITIONS = 64
MIN_NEWLY_REJECTED = 10
"""With fewer newly rejected events than this, the guard accepts a layer, whatever their share."""
Fingerprint = frozenset[tuple[str, int, int, int]]


class LayerComparison(NamedTuple):
    """How two layers compare on the latest events of one partition."""

    events: int
    newly_rejected: int
    """How many more events the new layer rejects. It is negative if the new layer rejects fewer."""
    median_ms: float
    latest_ms: float


def added_rejection_share(samples: Sequence[LayerComparison]) -> float:
    """Return the share of newly rejected traffic.

    Partitions are weighted by rate, so idle ones barely count.
    """
    if sum(max(0, sample.newly_rejected) for sample in samples) < MIN_NEWLY_REJECTED:
        return 0
    latest = max(sample.latest_ms for sample in samples)
    rates = [1 / (latest - sample.median_ms + 1000) for sample in samples]
    newly_rejected = sum(rate * sample.newly_rejected for rate, sample in zip(rates, samples, strict=True))
    return newly_rejected / sum(rate * sample.events for rate, sample in zip(rates, samples, strict=True))


async def compare_layers(broker: Broker, topic: str, new: Checker, old: Checker | None) -> float:
    """Return the share of traffic that is outside `new`, minus the share outside `old` if given."""
    known = await broker.topics([topic])
    watermarks = await broker.watermarks(known)
    if known and not watermarks:
        raise BrokerDown(f"No partition of {topic} answers.")
    written = [item for item in watermarks.items() if item[1].end_position > item[1].start_position]
    chosen = random.sample(written, min(len(written), MAX_PARTITIONS))
    samples = []
    for partition, marks in chosen:
        if records := await _read_latest(broker, partition, marks, SAMPLE_EVENTS // len(chosen)):
            samples.append(await asyncio.to_thread(_compare, records, new, old))
    return added_rejection_share(samples)


async def _read_latest(broker: Broker, partition: Partition, marks: Watermarks, count: int) -> list[Record]:
    try:
        return (await broker.read_back(partition, marks.start_position, marks.end_position, count)).records
    except (Refused, Unsupported):
        return []  # An unreadable batch says nothing about the layer.


def _compare(records: list[Record], new: Checker, old: Checker | None) -> LayerComparison:
    now = time.time() * 1000
    timestamps = [min(record.timestamp_ms or now, now) for record in records]
    newly_rejected = _count_outside(new, records) - (_count_outside(old, records) if old else 0)
    return LayerComparison(len(records), newly_rejected, statistics.median(timestamps), max(timestamps))


def _count_outside(checker: Checker, records: list[Record]) -> int:
    outcomes = checker.check([record.value for record in records], [record.headers for record in records])
    return sum(failure.rule == OUTSIDE for failure in outcomes.failures if failure)


class AreasVersion(NamedTuple):
    """The areas file as it was read at one time."""

    source: Path | None
    fingerprint: Fingerprint
    areas: Areas | None
    pickled: bytes
    read_at: float


NO_LAYER = AreasVersion(None, frozenset(), None, pickle.dumps(None), 0)


def read_areas_version(settings: ValidatorSettings | None) -> AreasVersion:
    """Read the areas file, or raise BadInput. This is slow: call it in a thread."""
    if settings is None or settings.areas is None:
        return NO_LAYER
    if settings.area_id is None:
        raise BadInput("validator.areas needs area_id: the property that identifies each area.")
    # Take the fingerprint first, so that a file that changes during the read is read again.
    seen = fingerprint(settings.areas)
    areas = load_areas(settings.areas, settings.area_id, settings.area_name)
    for warning in areas.warnings:
        log.warning("%s", warning)
    return AreasVersion(settings.areas, seen, areas, pickle.dumps(areas), time.monotonic())


def fingerprint(path: Path) -> Fingerprint:
    """Return a value that changes with the file, a Shapefile's other parts, or a GeoPackage's WAL file."""
    file = layer_file(path)[0]
    pattern = (
        f"{glob.escape(file.stem)}.*" if file.suffix.lower() == ".shp" else f"{glob.escape(file.name)}-wal"
    )
    try:
        stats = {part.name: part.stat() for part in (file, *file.parent.glob(pattern))}
    except OSError:
        return frozenset()
    return frozenset((name, stat.st_ino, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items())


class AreasReloader:
    """Holds the layer in use, and replaces it when the guard accepts a new one.

    After a restart there is no old layer to compare with, so the first layer must accept most of the latest
    events on the output topic.
    """

    def __init__(self, broker: Broker) -> None:
        self.version = NO_LAYER
        self.trusted = False
        """Whether the layer has passed the guard. No worker runs before that."""
        self.error: str | None = None
        self.failures = 0
        self._broker = broker
        self._refused: AreasVersion | None = None

    @property
    def refused(self) -> bool:
        return self._refused is not None

    def reset(self, version: AreasVersion) -> None:
        """Use `version` as the first layer, which has not yet passed the guard."""
        self.version, self.trusted, self.error, self._refused = version, False, None, None

    async def is_outdated(self, settings: ValidatorSettings) -> bool:
        """Whether to read the file again.

        A refused file must change first, or it could pass the guard at a time of low traffic.
        """
        if settings.areas is None:
            return False
        last_checked = self._refused or self.version
        if self.error is not None and not self.refused:
            return True
        return await asyncio.to_thread(fingerprint, settings.areas) != last_checked.fingerprint

    async def refresh(
        self,
        settings: ValidatorSettings,
        version: AreasVersion | None = None,
        *,
        force: bool = False,
        registry: RegistrySettings | None = None,
    ) -> None:
        """Switch to `version`, or by default to the current file. After any error the old layer stays."""
        try:
            version = version or await asyncio.to_thread(read_areas_version, settings)
            if not force:
                await self._check_guard(settings, version, registry)
        except GeowatchError as error:
            self.error = str(error)
            if isinstance(error, Conflict):
                self._refused = version
            elif self.trusted:  # A refused first layer stays refused after other failures.
                self._refused = None
            if self.trusted or not isinstance(error, BrokerError):
                self.failures += 1
            log.error("the areas were not loaded", extra={"error": self.error})
            raise
        self.version, self.trusted, self.error, self._refused = version, True, None, None
        if version.areas is not None:
            log.info("areas in use", extra={"source": str(version.source), "areas": len(version.areas)})

    async def _check_guard(
        self, settings: ValidatorSettings, version: AreasVersion, registry: RegistrySettings | None
    ) -> None:
        harmless = settings.shadow or not settings.workers or settings.areas_guard >= 1
        if version.areas is None or harmless or (self.trusted and version.pickled == self.version.pickled):
            return
        old = Checker(settings, self.version.areas, registry=registry) if self.trusted else None
        topic = settings.input_topic if self.trusted else settings.output_topic
        try:
            share = await compare_layers(
                self._broker, topic, Checker(settings, version.areas, registry=registry), old
            )
        except Denied as error:
            if self.trusted:
                raise
            log.warning("the areas are used without the guard's check", extra={"error": str(error)})
            return
        if share > settings.areas_guard:
            meanwhile = "The old layer stays in use" if self.trusted else "The workers wait"
            raise Conflict(
                f"{version.source} would reject {share:.0%} more of the latest events on {topic}. "
                f"{meanwhile}. Fix the file, or force a refresh: "
                'POST /api/v1/validator/areas with {"force": true}.'
            )
