"""The areas layer in use, and the terms on which another may replace it."""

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
from geowatch.config.rules import OUTSIDE
from geowatch.config.validator import ValidatorSettings
from geowatch.errors import BadInput, Conflict, GeowatchError
from geowatch.validation.areas.index import Areas
from geowatch.validation.checker import Checker
from geowatch.validation.layers import layer_file, load_areas

SAMPLE_EVENTS = 6000
MAX_PARTITIONS = 64
MIN_EVIDENCE = 10
"""So few newly rejected events are no reason to refuse a layer, whatever their share."""


class Trial(NamedTuple):
    """One partition's latest events."""

    events: int
    lost: int
    """How many more of them the new layer rejects; negative where it rejects fewer."""
    middle_ms: float
    latest_ms: float


def added_share(trials: Sequence[Trial]) -> float:
    """Partitions count by their pace, so that one which fell idle long ago has next to no say."""
    if sum(max(0, trial.lost) for trial in trials) < MIN_EVIDENCE:
        return 0
    latest = max(trial.latest_ms for trial in trials)
    paces = [1 / (latest - trial.middle_ms + 1000) for trial in trials]
    lost = sum(pace * trial.lost for pace, trial in zip(paces, trials, strict=True))
    return lost / sum(pace * trial.events for pace, trial in zip(paces, trials, strict=True))


async def try_layer(broker: Broker, topic: str, new: Checker, old: Checker | None) -> float:
    """The added share of the topic's traffic that `new` finds outside; with no `old`, the whole share."""
    known = await broker.topics([topic])
    logs = await broker.watermarks(known)
    if known and not logs:
        raise BrokerDown(f"No partition of {topic} answers.")
    written = [(partition, log) for partition, log in logs.items() if log.end_position > log.start_position]
    chosen = random.sample(written, min(len(written), MAX_PARTITIONS))
    trials = []
    for partition, log in chosen:
        if records := await _latest(broker, partition, log, SAMPLE_EVENTS // len(chosen)):
            trials.append(await asyncio.to_thread(_trial, records, new, old))
    return added_share(trials)


async def _latest(broker: Broker, partition: Partition, log: Watermarks, count: int) -> list[Record]:
    try:
        return (await broker.read_back(partition, log.start_position, log.end_position, count)).records
    except (Refused, Unsupported):
        return []  # An unreadable batch says nothing about the layer.


def _trial(records: list[Record], new: Checker, old: Checker | None) -> Trial:
    values = [record.value for record in records]
    now = time.time() * 1000
    stamps = [min(record.timestamp_ms or now, now) for record in records]
    lost = _outside(new, values) - (_outside(old, values) if old else 0)
    return Trial(len(records), lost, statistics.median(stamps), max(stamps))


def _outside(checker: Checker, values: list[bytes | None]) -> int:
    return sum(failure.rule == OUTSIDE for failure in checker.check(values).failures if failure)


log = logging.getLogger(__name__)

Fingerprint = frozenset[tuple[str, int, int, int]]


class AreasVersion(NamedTuple):
    """One reading of the file."""

    source: Path | None
    fingerprint: Fingerprint
    areas: Areas | None
    pickled: bytes
    read_at: float


NO_LAYER = AreasVersion(None, frozenset(), None, pickle.dumps(None), 0)


def read_areas_version(settings: ValidatorSettings | None) -> AreasVersion:
    """Slow: call it in a thread. Raises BadInput."""
    if settings is None or settings.areas is None:
        return NO_LAYER
    if settings.area_id is None:
        raise BadInput("validator.areas needs area_id: the property that identifies each area.")
    # Taken first, so that a file that changes while it is read will be read again.
    seen = fingerprint(settings.areas)
    areas = load_areas(settings.areas, settings.area_id, settings.area_name)
    for warning in areas.warnings:
        log.warning("%s", warning)
    return AreasVersion(settings.areas, seen, areas, pickle.dumps(areas), time.monotonic())


def fingerprint(path: Path) -> Fingerprint:
    """Changes with the file, or with those that belong to it: a Shapefile's parts, a GeoPackage's log."""
    file = layer_file(path)[0]
    pattern = (
        f"{glob.escape(file.stem)}.*" if file.suffix.lower() == ".shp" else f"{glob.escape(file.name)}-wal"
    )
    try:
        stats = {each.name: each.stat() for each in (file, *file.parent.glob(pattern))}
    except OSError:
        return frozenset()
    return frozenset((name, each.st_ino, each.st_size, each.st_mtime_ns) for name, each in stats.items())


class AreasReloader:
    """After a restart no earlier layer is left to compare with, but its work is: the output topic.

    So a first layer is trusted only once it accepts most of what was last passed on.
    """

    def __init__(self, broker: Broker) -> None:
        self.edition = NO_LAYER
        self.trusted = False
        """Until then no worker runs."""
        self.error: str | None = None
        self.failures = 0
        self._broker = broker
        self._refused: AreasVersion | None = None

    @property
    def refused(self) -> bool:
        return self._refused is not None

    def begin_again(self, edition: AreasVersion) -> None:
        """Make this the first layer, which is yet to be trusted."""
        self.edition, self.trusted, self.error, self._refused = edition, False, None, None

    async def is_outdated(self, settings: ValidatorSettings) -> bool:
        """A refused file stays refused until it changes: a lull in the traffic must not let it in."""
        if settings.areas is None:
            return False
        judged = self._refused or self.edition
        if self.error is not None and not self.refused:
            return True
        return await asyncio.to_thread(fingerprint, settings.areas) != judged.fingerprint

    async def refresh(
        self, settings: ValidatorSettings, edition: AreasVersion | None = None, *, force: bool = False
    ) -> None:
        """Take up an edition, by default the file as it is now. On any error the old one stays."""
        try:
            edition = edition or await asyncio.to_thread(read_areas_version, settings)
            if not force:
                await self._vet(settings, edition)
        except GeowatchError as error:
            self.error = str(error)
            if isinstance(error, Conflict):
                self._refused = edition
            elif self.trusted:  # A first layer that was refused stays so through later failures.
                self._refused = None
            if self.trusted or not isinstance(error, BrokerError):
                self.failures += 1
            log.error("the areas were not taken up", extra={"error": self.error})
            raise
        self.edition, self.trusted, self.error, self._refused = edition, True, None, None
        if edition.areas is not None:
            log.info("areas in use", extra={"source": str(edition.source), "areas": len(edition.areas)})

    async def _vet(self, settings: ValidatorSettings, edition: AreasVersion) -> None:
        harmless = settings.shadow or not settings.workers or settings.areas_guard >= 1
        if edition.areas is None or harmless or (self.trusted and edition.pickled == self.edition.pickled):
            return
        old = Checker(settings, self.edition.areas) if self.trusted else None
        topic = settings.input_topic if self.trusted else settings.output_topic
        try:
            share = await try_layer(self._broker, topic, Checker(settings, edition.areas), old)
        except Denied as error:
            if self.trusted:
                raise
            log.warning("the areas are used untried", extra={"error": str(error)})
            return
        if share > settings.areas_guard:
            meanwhile = "The old layer stays in use" if self.trusted else "The workers wait"
            raise Conflict(
                f"{edition.source} would reject {share:.0%} more of the latest events on {topic}. "
                f"{meanwhile}. Mend the file, or force a refresh: "
                'POST /api/v1/validator/areas with {"force": true}.'
            )
