"""Repairs the events of a replay and checks them again. It may ask the registry, so it runs in a thread."""

import codecs
import copy
from base64 import b64decode
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import islice
from typing import Any

import h3
import msgspec

from exporter.deadletters.payloads import Payloads
from exporter.deadletters.recheck import Checked, Recheck, ReplayRecord
from exporter.deadletters.repair.coordinates import CannotRepair, first_position
from exporter.deadletters.repair.edits import apply_repairs
from geowatch.api.deadletters import Offset, Replacement
from geowatch.api.repairs import FieldChange, Repair, RepairExample, changes_fields
from geowatch.config.rules import RuleSettings
from geowatch.keys.spelling import read_key, spell
from geowatch.text import printable
from geowatch.validation.codecs.json import parse
from geowatch.validation.rules import InvalidEvent, in_range

REPLACED = "replace"
"""The name of the repair that a client makes by sending the new value."""

_EXAMPLE_CHARS = 2000
_CHANGE_CHARS = 200
_MAX_CHANGES = 20

# A float would round the digits of fields that the repair does not touch.
_decode_exactly = msgspec.json.Decoder(float_hook=Decimal).decode
_encode_exactly = msgspec.json.Encoder(decimal_format="number").encode


@dataclass(frozen=True)
class Repairer:
    payloads: Payloads
    recheck: Recheck

    def repair_and_check(self, records: Sequence[ReplayRecord], repairs: Sequence[Repair]) -> list[Checked]:
        """Return one result for each record. An event that is valid where it is, is never moved."""
        field_repairs = list(filter(changes_fields, repairs))
        results = self._attempt(records, field_repairs)
        if len(field_repairs) < len(repairs):
            invalid = [index for index, result in enumerate(results) if not result.is_known_valid]
            moved = self._attempt([records[index] for index in invalid], repairs)
            for index, result in zip(invalid, moved, strict=True):
                unmoved = results[index].record if result.status == "invalid" else None
                results[index] = result._replace(unmoved=unmoved)
        return results

    def _attempt(self, records: Sequence[ReplayRecord], repairs: Sequence[Repair]) -> list[Checked]:
        results: dict[int, Checked] = {}
        repaired: dict[int, ReplayRecord] = {}
        for index, record in enumerate(records):
            try:
                repaired[index] = self._repaired(record, repairs) if repairs else record
            except CannotRepair as error:
                results[index] = Checked(record, "unrepairable", str(error))
        results |= zip(repaired, self.recheck(list(repaired.values())), strict=True)
        return [results[index] for index in range(len(records))]

    def _repaired(self, record: ReplayRecord, repairs: Sequence[Repair]) -> ReplayRecord:
        rules, event = self.payloads.rules(record.letter), self.decode(record)
        key, before = record.event.key, copy.deepcopy(event)
        applied = apply_repairs(event, repairs, rules)
        if event == before:
            return record
        if not all(map(changes_fields, repairs)):
            unmoved = copy.deepcopy(before)
            apply_repairs(unmoved, list(filter(changes_fields, repairs)), rules)
            key = _key_after_move(key, unmoved, event, rules)
        return record.changed(key, self._encode(record, event), applied)

    def replaced(self, record: ReplayRecord, replacement: Replacement) -> ReplayRecord:
        """Give the record the client's value. Raise `CannotRepair` if its schema cannot hold that."""
        if replacement.decoded is None:
            value = b64decode(replacement.value_base64 or "")
        else:
            try:
                event = parse(
                    replacement.decoded.encode(errors="replace"), self.payloads.rules(record.letter)
                )
            except InvalidEvent as error:
                raise CannotRepair(error.failure.reason) from None
            value = self._encode(record, event)
        return record if value == record.event.value else record.changed(record.event.key, value, [REPLACED])

    def decode(self, record: ReplayRecord, *, exact: bool = True) -> dict[str, Any]:
        """Return the event as plain data, or raise `CannotRepair`. With `exact`, JSON gives decimals."""
        if record.letter.stopped_workers:
            raise CannotRepair("reading this event stopped the validator's workers")
        decoder, value, headers = (
            self.payloads.decoder(record.letter),
            record.event.value,
            record.event.headers,
        )
        try:
            event = decoder.decode(value, headers)
            if exact and value and (start := decoder.json_start(value, headers)) is not None:
                event = _decode_exactly(value[start:].removeprefix(codecs.BOM_UTF8))
        except InvalidEvent as error:
            raise CannotRepair(error.failure.reason) from None
        except (ValueError, ArithmeticError):
            raise CannotRepair("the event holds a number or text that cannot be written again") from None
        if not isinstance(event, dict):
            raise CannotRepair("the event is not an object")
        return event

    def _encode(self, record: ReplayRecord, event: Any) -> bytes:
        decoder, value, headers = (
            self.payloads.decoder(record.letter),
            record.event.value,
            record.event.headers,
        )
        try:
            start = decoder.json_start(value, headers) if value else 0
            if start is None:
                return decoder.encode(event, value or b"", headers)
            return (value or b"")[:start] + _encode_exactly(event)
        except InvalidEvent as error:
            raise CannotRepair(error.failure.reason) from None
        except UnicodeError:
            raise CannotRepair("the event holds text that is not valid Unicode") from None

    def example(self, result: Checked, offset: Offset) -> RepairExample:
        """Show a repaired record's event before and after."""
        record = result.record
        texts, events = [], []
        for version in (record._replace(event=record.original or record.event), record):
            try:
                events.append(self.decode(version))
                texts.append(_encode_exactly(events[-1]))
            except CannotRepair:
                texts.append(version.event.value or b"")
        changes = list(islice(_changes(events[0], events[1], ""), _MAX_CHANGES)) if len(events) == 2 else []
        if record.original and record.key_changed:
            old, new = (printable(event.key or b"") for event in (record.original, record.event))
            changes.append(FieldChange(path="(key)", before=old, after=new))
        before, after = (printable(text, _EXAMPLE_CHARS) for text in texts)
        return RepairExample(
            partition=record.letter.partition.number,
            offset=offset,
            before=before,
            after=after,
            changes=changes,
            still_fails=result.reason,
        )


def _changes(before: Any, after: Any, path: str) -> Iterator[FieldChange]:
    if isinstance(before, dict) and isinstance(after, dict):
        for name in before | after:
            yield from _changes(
                before.get(name, ...), after.get(name, ...), f"{path}.{name}" if path else name
            )
        return
    old, new = (None if value is ... else _encode_exactly(value) for value in (before, after))
    if old != new:
        shown = [None if text is None else printable(text, _CHANGE_CHARS) for text in (old, new)]
        yield FieldChange(path=printable(path, _CHANGE_CHARS), before=shown[0], after=shown[1])


def _key_after_move(
    key: bytes | None, before: dict[str, Any], after: dict[str, Any], rules: RuleSettings
) -> bytes | None:
    """Return the new position's cell, if the producer made the key from the wrong position. Else keep it."""
    cell_key = read_key(key, "h3")
    old, new = (first_position(event, rules) if cell_key else None for event in (before, after))
    if cell_key is None or old is None or new is None or not in_range(*new):
        return key
    try:
        old_cell, new_cell = (h3.latlng_to_cell(lat, lon, cell_key.size) for lon, lat in (old, new))
    except h3.H3BaseException:
        return key
    if old_cell != cell_key.cell or new_cell == old_cell:
        return key
    return spell(new_cell, cell_key.spelling, cell_key.prefix)
