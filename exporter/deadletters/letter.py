"""One record of a dead-letter topic, understood."""

from dataclasses import dataclass
from datetime import UTC, datetime
from hashlib import blake2b
from typing import NamedTuple, Self

from exporter.deadletters.dialects import Explanation, explain
from exporter.validator.letters import PAYLOAD_OMITTED
from geowatch.brokers import Partition, Record
from geowatch.text import printable

NO_RULE = "(none)"
_YEAR_9999_MS = 253_370_764_800_000


class Identity(NamedTuple):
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
    def identity(self) -> Identity:
        """A letter that names no source stands for itself."""
        digest = blake2b(b"%d:" % len(self.record.key or b""), digest_size=8)
        stamp = self.header("source_timestamp") if self.pointer else None
        for part in (self.record.key, self.record.value, stamp):
            digest.update(part or b"")
        why = self.why
        if why.topic is None or why.partition is None or why.offset is None:
            return Identity(*self.partition, str(self.record.position), digest.hexdigest())
        return Identity(why.topic, why.partition, str(why.offset), digest.hexdigest())


def plausible(timestamp_ms: int | None) -> int | None:
    return timestamp_ms if timestamp_ms is not None and 0 <= timestamp_ms < _YEAR_9999_MS else None


def moment(timestamp_ms: int | None) -> datetime | None:
    return None if timestamp_ms is None else datetime.fromtimestamp(timestamp_ms / 1000, UTC)


def weight(record: Record) -> int:
    headers = sum(len(name) + len(value or b"") for name, value in record.headers)
    return len(record.key or b"") + len(record.value or b"") + headers
