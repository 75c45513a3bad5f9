"""Writes a dead letter: the source record's key and value, with UTF-8 headers for the reason and source."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from geowatch import __version__
from geowatch.brokers import Headers, ProducerRecord, Record
from geowatch.brokers.types import why_unread

FORMAT = "1"
CONSUMER_VERSION = f"geowatch/{__version__}"
MAX_REASON_CHARS = 500
WORKER_DIED = "STR_WORKER_001"
"""The rule id of an event that two workers crashed or hung on. The daemon must never check it."""

RETRY_COUNT = "retry_count"
REPLAYED_AT = "replayed_at"
REPAIRED_BY = "repaired_by"
"""Marks an event that a replay changed. It lists the repairs, separated by commas."""
PAYLOAD_OMITTED = "payload_omitted"
"""Marks a letter that only points at its source. It holds the size of that value, or `unknown`."""
OWN_HEADERS = frozenset(
    {
        "rule",
        "reason",
        "consumer_version",
        "source_topic",
        "source_partition",
        "source_offset",
        "source_timestamp",
        "letter_format",
        RETRY_COUNT,
        PAYLOAD_OMITTED,
    }
)
SHADOWED = "geowatch.original."
"""The prefix for an event's own header whose name a letter also uses."""


class SourcePosition(NamedTuple):
    topic: str
    partition: int
    offset: str
    """The offset as the broker's own tools write it."""


def letter(record: Record, source: SourcePosition, rule: str, reason: str) -> ProducerRecord:
    """Make a record's letter. It gets a new timestamp, so that an old event's letter does not expire."""
    headers = [*_copied_headers(record.headers), *_explanation(record, source, rule, reason)]
    return ProducerRecord(record.key, record.value, headers)


def pointer(record: Record, source: SourcePosition, rule: str, reason: str) -> ProducerRecord:
    """Make a letter without the key, value and headers, for when the broker refuses the full letter."""
    omitted = (PAYLOAD_OMITTED, b"unknown" if why_unread(record) else b"%d" % len(record.value or b""))
    key = f"{source.topic}/{source.partition}/{source.offset}".encode()
    return ProducerRecord(key, b"", [*_explanation(record, source, rule, reason), omitted])


def retry_count(headers: Headers) -> int:
    """Return how often the event has been replayed. An unreadable count is 0."""
    count = dict(headers).get(RETRY_COUNT) or b""
    return int(count) if count.isdigit() and len(count) < 10 else 0


def event_headers(letter_headers: Headers) -> list[tuple[str, bytes | None]]:
    """Return the headers that the event had, without `retry_count`."""
    return [(name.removeprefix(SHADOWED), value) for name, value in letter_headers if name not in OWN_HEADERS]


def replay_headers(letter_headers: Headers, now: datetime) -> Headers:
    """Return the headers that a replay adds to the event of a letter."""
    replayed_at = now.astimezone(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
    return [(RETRY_COUNT, b"%d" % (retry_count(letter_headers) + 1)), (REPLAYED_AT, replayed_at.encode())]


def marked_as_repaired(headers: Headers, repairs: Sequence[str]) -> Headers:
    """Return an event's headers with these repairs added to any earlier ones."""
    if not repairs:
        return headers
    names = filter(None, [dict(headers).get(REPAIRED_BY), *map(str.encode, repairs)])
    return [*(header for header in headers if header[0] != REPAIRED_BY), (REPAIRED_BY, b",".join(names))]


def _copied_headers(headers: Headers) -> Headers:
    """Return the event's headers for a letter. If it is a replayed letter, drop the old explanation."""
    if not headers:
        return ()
    if any(name == "letter_format" for name, _ in headers):
        headers = event_headers(headers)
    return [
        (SHADOWED + name if name in OWN_HEADERS or name.startswith(SHADOWED) else name, value)
        for name, value in headers
        if name != RETRY_COUNT
    ]


def _explanation(record: Record, source: SourcePosition, rule: str, reason: str) -> Headers:
    fields = {
        "rule": rule,
        "reason": reason[:MAX_REASON_CHARS],
        "consumer_version": CONSUMER_VERSION,
        "source_topic": source.topic,
        "source_partition": source.partition,
        "source_offset": source.offset,
        "source_timestamp": record.timestamp_ms,
        RETRY_COUNT: retry_count(record.headers),
        "letter_format": FORMAT,
    }
    return [(name, str(text).encode(errors="replace")) for name, text in fields.items() if text is not None]
