"""Turns a topic's sampled records into what attribution needs, and detects their field paths."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from geowatch.analysis.attribution.sample import SampledRecord
from geowatch.brokers import Record
from geowatch.config.daemon import Config
from geowatch.config.fields import FieldPaths
from geowatch.config.monitor import StreamSettings
from geowatch.config.registry import RegistrySettings
from geowatch.config.rules import RuleSettings
from geowatch.errors import GeowatchError
from geowatch.feed.topic import DecodedRecords, decode_records
from geowatch.validation.codecs.decoder import Decoder
from geowatch.validation.detection import DecodedEvent, EventLayout, detect_layout
from geowatch.validation.fields import find, id_text
from geowatch.validation.position import position_of

USUAL_RESOLUTION = 7
_DETECT_AGAIN_SECONDS = 30


class ReadSettings(NamedTuple):
    """How a topic's records are read. Samples that were taken with different settings cannot be combined."""

    epoch: int
    own: FieldPaths
    defaults: RuleSettings
    entity_field: str | None
    resolution: int
    registry: RegistrySettings | None

    @classmethod
    def of(cls, config: Config, topic: str, stream: StreamSettings, epoch: int = 0) -> "ReadSettings":
        resolution = USUAL_RESOLUTION if stream.resolution is None else stream.resolution
        own = FieldPaths(**stream.own_settings)
        return cls(epoch, own, config.default_rules(topic), stream.entity_field, resolution, config.registry)


class RecordReader:
    """Reads the runs of one topic. A detected entity is only reported, since no producer need salt by it."""

    def __init__(self, settings: ReadSettings) -> None:
        self.settings = settings
        self._configured = settings.own.rules(settings.defaults)
        self._detected_from = 0
        self._detected_at = 0.0
        self.layout: EventLayout | None = None
        """None until an event has been decoded."""
        self.problem: str | None = None
        """Why the last run could not be decoded."""

    def __call__(self, records: Sequence[Record]) -> list[SampledRecord]:
        settings = self.settings
        try:
            decoder = Decoder(self.layout.rules if self.layout else self._configured, settings.registry)
        except GeowatchError as error:
            decoded = DecodedRecords([DecodedEvent(record.key, {}) for record in records], str(error))
        else:
            decoded = decode_records(records, decoder)
        self.problem, readable = decoded.problem, decoded.readable
        sampled = list(map(self._sampled, records, decoded.events))
        lost = not any(record.point for record in sampled)
        due = time.monotonic() > self._detected_at + _DETECT_AGAIN_SECONDS
        if len(readable) > self._detected_from or (readable and lost and due):
            self._detected_from, self._detected_at = len(readable), time.monotonic()
            self.layout = detect_layout(readable, settings.own, settings.defaults, settings.entity_field)
            return list(map(self._sampled, records, decoded.events))
        return sampled

    def _sampled(self, record: Record, event: DecodedEvent) -> SampledRecord:
        rules = self.layout.rules if self.layout else self._configured
        entity_field = self.settings.entity_field
        position = position_of(event.fields, rules) if event.fields else None
        headers = sum(len(name) + len(value or b"") for name, value in record.headers)
        return SampledRecord(
            record.key,
            (position[1], position[0]) if position else None,
            id_text(find(event.fields, entity_field)) if entity_field else None,
            len(record.key or b"") + len(record.value or b"") + headers,
            # The validator salts by the id at the configured path, not at a detected one.
            id_text(find(event.fields, self._configured.id_field)) is not None,
        )
