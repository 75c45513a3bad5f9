"""Turns a topic's sampled records into what attribution needs, and detects their field paths."""

import time
from collections.abc import Sequence

from geowatch.analysis.attribution.sample import SampledRecord
from geowatch.brokers import Record
from geowatch.config.fields import FieldPaths
from geowatch.config.rules import RuleSettings
from geowatch.feed.topic import decode_records
from geowatch.validation.detection import DecodedEvent, EventLayout, detect_layout
from geowatch.validation.fields import find, id_text
from geowatch.validation.position import position_of

_DETECT_AGAIN_SECONDS = 30


class RecordReader:
    """Reads the runs of one topic. A detected entity is only reported, since no producer need salt by it."""

    def __init__(self, paths: FieldPaths, defaults: RuleSettings, entity_field: str | None) -> None:
        self._paths, self._defaults, self._entity_field = paths, defaults, entity_field
        self._configured = paths.rules(defaults)
        self._detected_from = 0
        self._detected_at = 0.0
        self.layout: EventLayout | None = None
        """None until an event has been decoded."""
        self.problem: str | None = None
        """Why the last run could not be decoded."""

    def __call__(self, records: Sequence[Record]) -> list[SampledRecord]:
        decoded = decode_records(records, self.layout.rules if self.layout else self._configured)
        self.problem, readable = decoded.problem, decoded.readable
        sampled = list(map(self._sampled, records, decoded.events))
        lost = not any(record.point for record in sampled)
        due = time.monotonic() > self._detected_at + _DETECT_AGAIN_SECONDS
        if len(readable) > self._detected_from or (readable and lost and due):
            self._detected_from, self._detected_at = len(readable), time.monotonic()
            self.layout = detect_layout(readable, self._paths, self._defaults, self._entity_field)
            return list(map(self._sampled, records, decoded.events))
        return sampled

    def _sampled(self, record: Record, event: DecodedEvent) -> SampledRecord:
        rules = self.layout.rules if self.layout else self._configured
        position = position_of(event.fields, rules) if event.fields else None
        headers = sum(len(name) + len(value or b"") for name, value in record.headers)
        return SampledRecord(
            record.key,
            (position[1], position[0]) if position else None,
            id_text(find(event.fields, self._entity_field)) if self._entity_field else None,
            len(record.key or b"") + len(record.value or b"") + headers,
            # The validator salts by the id at the configured path, not at a detected one.
            id_text(find(event.fields, self._configured.id_field)) is not None,
        )
