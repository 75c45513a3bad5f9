"""One record of a dead-letter topic, understood."""

import json
import math
import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from hashlib import blake2b
from typing import NamedTuple, Self

from exporter.http.route import Caller
from geowatch.api.deadletters import Filter
from geowatch.brokers import Partition, Record
from geowatch.deadletters.reading import Explanation, explain
from geowatch.deadletters.writing import PAYLOAD_OMITTED
from geowatch.errors import BadInput
from geowatch.text import printable

NO_RULE = "(none)"
_YEAR_9999_MS = 253_370_764_800_000


class LetterId(NamedTuple):
    """The event that a letter is about: two letters of one event share it.

    The digest tells apart events that got the same position in a topic that was deleted and made again.
    """

    topic: str
    partition: int
    offset: str
    digest: str


@dataclass(frozen=True, slots=True)
class DeadLetter:
    partition: Partition
    record: Record
    why: Explanation

    @classmethod
    def of(cls, partition: Partition, record: Record) -> Self:
        return cls(partition, record, explain(record.headers))

    @property
    def rule(self) -> str:
        """As it is shown, counted and asked for."""
        return printable(self.why.rule) if self.why.rule else NO_RULE

    @property
    def timestamp_ms(self) -> int | None:
        return plausible(self.record.timestamp_ms)

    @property
    def pointer(self) -> bool:
        return self.why.writer == "geowatch" and any(
            name == PAYLOAD_OMITTED for name, _ in self.record.headers
        )

    @property
    def event_ms(self) -> int | None:
        """When the event was first written, where the letter tells; else when it failed."""
        stamp = self.header("source_timestamp") if self.why.writer == "geowatch" else None
        return plausible(int(stamp)) if stamp and stamp.isdigit() and len(stamp) < 19 else self.timestamp_ms

    def header(self, name: str) -> bytes | None:
        return dict(self.record.headers).get(name)

    @property
    def identity(self) -> LetterId:
        """A letter that names no source stands for itself."""
        digest = blake2b(b"%d:" % len(self.record.key or b""), digest_size=8)
        stamp = self.header("source_timestamp") if self.pointer else None
        for part in (self.record.key, self.record.value, stamp):
            digest.update(part or b"")
        why = self.why
        if why.topic is None or why.partition is None or why.offset is None:
            return LetterId(*self.partition, str(self.record.position), digest.hexdigest())
        return LetterId(why.topic, why.partition, str(why.offset), digest.hexdigest())


def plausible(timestamp_ms: int | None) -> int | None:
    return timestamp_ms if timestamp_ms is not None and 0 <= timestamp_ms < _YEAR_9999_MS else None


def moment(timestamp_ms: int | None) -> datetime | None:
    return None if timestamp_ms is None else datetime.fromtimestamp(timestamp_ms / 1000, UTC)


def weight(record: Record) -> int:
    headers = sum(len(name) + len(value or b"") for name, value in record.headers)
    return len(record.key or b"") + len(record.value or b"") + headers


_EPOCH = datetime.fromtimestamp(0, UTC)
_SALT = re.compile(r"[:#][0-9]+")


class LetterFilter:
    def __init__(self, wanted: Filter, caller: Caller) -> None:
        if wanted.key is not None or wanted.text:
            # A count of matches would give the content away, one guess at a time.
            caller.require("payloads")
        if wanted.since and wanted.until and wanted.since >= wanted.until:
            raise BadInput("since must be earlier than until.")
        self._rule, self._key = wanted.rule, wanted.key
        self.since_ms, self.until_ms = _milliseconds(wanted.since), _milliseconds(wanted.until)
        # In JSON the text may stand as typed or escaped.
        spellings = (wanted.text, json.dumps(wanted.text)[1:-1]) if wanted.text else ()
        self._needles = {spelling.casefold() for spelling in spellings}
        self._timed = bool(wanted.since or wanted.until)
        self.narrows = self._timed or bool(self._needles) or self._rule is not None or self._key is not None

    def passes(self, letter: DeadLetter) -> bool:
        return (
            (self._rule is None or self._has_rule(letter, self._rule))
            and (not self._timed or self._in_time(letter.timestamp_ms))
            and (self._key is None or _is_key(letter.record.key, self._key))
            and (not self._needles or self._has_text(letter))
        )

    def _has_rule(self, letter: DeadLetter, rule: str) -> bool:
        """An exception may be named with its package."""
        return letter.rule == rule or (letter.why.writer != "geowatch" and rule.endswith("." + letter.rule))

    def _in_time(self, timestamp_ms: int | None) -> bool:
        since = -math.inf if self.since_ms is None else self.since_ms
        until = math.inf if self.until_ms is None else self.until_ms
        return timestamp_ms is not None and since <= timestamp_ms < until

    def _has_text(self, letter: DeadLetter) -> bool:
        record = letter.record
        parts = (record.key, record.value, *(value for _, value in record.headers))
        text = b"\0".join(filter(None, parts)).decode(errors="replace").casefold()
        return any(needle in text for needle in self._needles)


def _is_key(key: bytes | None, wanted: str) -> bool:
    """A binary key is asked for as it is shown."""
    if key is None or len(key) > 4 * len(wanted) + 8:
        return False
    shown = printable(key)
    salted = shown.startswith(wanted) and _SALT.fullmatch(shown, len(wanted)) is not None
    return salted or wanted in (shown, key.decode(errors="replace"))


def _milliseconds(time: datetime | None) -> int | None:
    return None if time is None else (time - _EPOCH) // timedelta(milliseconds=1)
