"""The areas layer in use, and the terms on which another may replace it."""

import asyncio
import glob
import logging
import pickle
import time
from pathlib import Path
from typing import NamedTuple

from exporter.validator.guard import try_layer
from exporter.validator.settings import ValidatorSettings
from geowatch.brokers import Broker, BrokerError, Denied
from geowatch.errors import BadInput, Conflict, GeowatchError
from geowatch.validation.areas import Areas
from geowatch.validation.checker import Checker
from geowatch.validation.layers import layer_file, load_areas

log = logging.getLogger(__name__)

Fingerprint = frozenset[tuple[str, int, int, int]]


class Edition(NamedTuple):
    """One reading of the file."""

    source: Path | None
    fingerprint: Fingerprint
    areas: Areas | None
    pickled: bytes
    read_at: float


NO_LAYER = Edition(None, frozenset(), None, pickle.dumps(None), 0)


def read_edition(settings: ValidatorSettings | None) -> Edition:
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
    return Edition(settings.areas, seen, areas, pickle.dumps(areas), time.monotonic())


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


class LayerKeeper:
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
        self._refused: Edition | None = None

    @property
    def refused(self) -> bool:
        return self._refused is not None

    def begin_again(self, edition: Edition) -> None:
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
        self, settings: ValidatorSettings, edition: Edition | None = None, *, force: bool = False
    ) -> None:
        """Take up an edition, by default the file as it is now. On any error the old one stays."""
        try:
            edition = edition or await asyncio.to_thread(read_edition, settings)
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

    async def _vet(self, settings: ValidatorSettings, edition: Edition) -> None:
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
