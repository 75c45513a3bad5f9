"""A dead letter with its parsed headers, and the LetterFilter that browsing and replay share."""

import asyncio
import json
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from hashlib import blake2b
from typing import NamedTuple, Self

from exporter.http.route import Caller
from geowatch.api.deadletters import Filter
from geowatch.brokers import Partition, Record
from geowatch.deadletters import reading
from geowatch.deadletters.writing import WORKER_DIED
from geowatch.errors import BadInput
from geowatch.keys.spelling import CellKey, read_key
from geowatch.text import printable

NO_RULE = "(none)"
_EPOCH = datetime.fromtimestamp(0, UTC)
_SALT = re.compile(r"[:#][0-9]+")
_YEAR_9999_MS = 253_370_764_800_000


class LetterId(NamedTuple):
    """Identifies the event of a letter. Two letters of one event have the same id.

    The digest tells apart events that got the same position in a topic that was deleted and recreated.
    """

    topic: str
    partition: int
    offset: str
    digest: str


@dataclass(frozen=True, slots=True)
class DeadLetter:
    partition: Partition
    record: Record
    why: reading.Explanation

    @classmethod
    def of(cls, partition: Partition, record: Record) -> Self:
        return cls(partition, record, reading.explain(record.headers))

    @property
    def rule(self) -> str:
        """The rule as it is shown, counted and filtered."""
        return printable(self.why.rule) if self.why.rule else NO_RULE

    @property
    def timestamp_ms(self) -> int | None:
        return valid_timestamp(self.record.timestamp_ms)

    @property
    def pointer(self) -> bool:
        return reading.is_pointer(self.record.headers)

    @property
    def stopped_workers(self) -> bool:
        """Whether checking this event crashed or hung the validator. The daemon must never decode it."""
        return self.why.rule == WORKER_DIED

    @property
    def event_ms(self) -> int | None:
        """The event's timestamp if the letter has it, else the time of the failure."""
        source_ms = reading.source_timestamp_ms(self.record.headers)
        return self.timestamp_ms if source_ms is None else valid_timestamp(source_ms)

    @property
    def identity(self) -> LetterId:
        """The id of the event. If the letter names no source, its own position is used."""
        digest = blake2b(b"%d:" % len(self.record.key or b""), digest_size=8)
        stamp = reading.source_timestamp(self.record.headers) if self.pointer else None
        for part in (self.record.key, self.record.value, stamp):
            digest.update(part or b"")
        why = self.why
        if why.topic is None or why.partition is None or why.offset is None:
            return LetterId(*self.partition, str(self.record.position), digest.hexdigest())
        return LetterId(why.topic, why.partition, str(why.offset), digest.hexdigest())


def valid_timestamp(timestamp_ms: int | None) -> int | None:
    return timestamp_ms if timestamp_ms is not None and 0 <= timestamp_ms < _YEAR_9999_MS else None


def to_datetime(timestamp_ms: int | None) -> datetime | None:
    return None if timestamp_ms is None else datetime.fromtimestamp(timestamp_ms / 1000, UTC)


def record_bytes(record: Record) -> int:
    headers = sum(len(name) + len(value or b"") for name, value in record.headers)
    return len(record.key or b"") + len(record.value or b"") + headers


class LetterFilter:
    def __init__(self, query: Filter, caller: Caller, as_json: Callable[[DeadLetter], bytes | None]) -> None:
        """`as_json` decodes an Avro or Protobuf value, so that its text and numbers can be searched."""
        if query.key is not None or query.text:
            # Otherwise a caller could find out the content by guessing and counting the matches.
            caller.require("payloads")
        if query.since and query.until and query.since >= query.until:
            raise BadInput("since must be earlier than until.")
        self._as_json = as_json
        self._rule, self._key = query.rule, query.key
        self._cell = read_key(query.key.encode(errors="replace"), "h3") if query.key else None
        self.since_ms, self.until_ms = _milliseconds(query.since), _milliseconds(query.until)
        # In JSON the text can appear as typed, or escaped.
        spellings = (query.text, json.dumps(query.text)[1:-1]) if query.text else ()
        self._search_texts = {spelling.casefold() for spelling in spellings}
        self._has_time_range = bool(query.since or query.until)
        self.is_active = (
            self._has_time_range
            or bool(self._search_texts)
            or self._rule is not None
            or self._key is not None
        )

    async def select(self, letters: Sequence[DeadLetter]) -> list[DeadLetter]:
        """Return the letters that match. A search may wait for the schema registry, so it uses a thread."""
        matching = filter(self._matches, letters)
        return await asyncio.to_thread(list, matching) if self._search_texts else list(matching)

    def _matches(self, letter: DeadLetter) -> bool:
        return (
            (self._rule is None or self._has_rule(letter, self._rule))
            and (not self._has_time_range or self._in_time(letter.timestamp_ms))
            and (self._key is None or self._has_key(letter.record.key, self._key))
            and (not self._search_texts or self._has_text(letter))
        )

    def _has_rule(self, letter: DeadLetter, rule: str) -> bool:
        """Another tool's rule is an exception class, which the filter may name with its package."""
        return letter.rule == rule or (letter.why.writer != "geowatch" and rule.endswith("." + letter.rule))

    def _has_key(self, key: bytes | None, query: str) -> bool:
        return _is_key(key, query) if self._cell is None else _is_cell(key, self._cell)

    def _in_time(self, timestamp_ms: int | None) -> bool:
        since = -math.inf if self.since_ms is None else self.since_ms
        until = math.inf if self.until_ms is None else self.until_ms
        return timestamp_ms is not None and since <= timestamp_ms < until

    def _has_text(self, letter: DeadLetter) -> bool:
        record = letter.record
        parts = (record.key, self._as_json(letter) or record.value, *(value for _, value in record.headers))
        text = b"\0".join(filter(None, parts)).decode(errors="replace").casefold()
        return any(search_text in text for search_text in self._search_texts)


def key_text(key: bytes, limit: int | None = None) -> str:
    """Return a key as it is shown. An H3 cell of 8 bytes is shown as the cell's id."""
    cell_key = read_key(key, "h3")
    if cell_key is None or cell_key.spelling != "bytes":
        return printable(key, limit)
    salt = "" if cell_key.salt is None else f"{cell_key.separator}{cell_key.salt}"
    return cell_key.prefix + cell_key.cell + salt


def _is_key(key: bytes | None, query: str) -> bool:
    """Match a key as it is shown, with or without a salt."""
    if key is None or len(key) > 4 * len(query) + 8:
        return False
    shown = printable(key)
    salted = shown.startswith(query) and _SALT.fullmatch(shown, len(query)) is not None
    return salted or query in (shown, key.decode(errors="replace"))


def _is_cell(key: bytes | None, wanted: CellKey) -> bool:
    """Match a cell in any spelling. A salt or a version prefix must match only if the filter has one."""
    found = read_key(key, "h3")
    return (
        found is not None
        and found.cell == wanted.cell
        and wanted.prefix in ("", found.prefix)
        and (wanted.salt is None or (wanted.separator, wanted.salt) == (found.separator, found.salt))
    )


def _milliseconds(time: datetime | None) -> int | None:
    return None if time is None else (time - _EPOCH) // timedelta(milliseconds=1)
