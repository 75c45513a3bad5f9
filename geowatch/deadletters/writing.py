"""The dead letter: the source record's key and bytes, with UTF-8 headers that say why and whence."""

from typing import NamedTuple

from geowatch import __version__
from geowatch.brokers import Headers, ProducerRecord, Record
from geowatch.brokers.types import why_unread

FORMAT = "1"
CONSUMER_VERSION = f"geowatch/{__version__}"
MAX_REASON_CHARS = 500

RETRY_COUNT = "retry_count"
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
"""Goes before the name of an event's own header where a letter uses that name too."""


class SourcePosition(NamedTuple):
    topic: str
    partition: int
    offset: str
    """As the broker's own tools write it."""


def letter(record: Record, source: SourcePosition, rule: str, reason: str) -> ProducerRecord:
    """It is stamped with the time of writing, so that an old event's letter does not expire at once."""
    headers = [*_kept(record.headers), *_explanation(record, source, rule, reason)]
    return ProducerRecord(record.key, record.value, headers)


def pointer(record: Record, source: SourcePosition, rule: str, reason: str) -> ProducerRecord:
    """For a record whose letter the broker will not take. It holds nothing that the producer chose."""
    omitted = (PAYLOAD_OMITTED, b"unknown" if why_unread(record) else b"%d" % len(record.value or b""))
    key = f"{source.topic}/{source.partition}/{source.offset}".encode()
    return ProducerRecord(key, b"", [*_explanation(record, source, rule, reason), omitted])


def retry_count(headers: Headers) -> int:
    """How often the event has been replayed; an unreadable count is none."""
    count = dict(headers).get(RETRY_COUNT) or b""
    return int(count) if count.isdigit() and len(count) < 10 else 0


def event_headers(letter_headers: Headers) -> list[tuple[str, bytes | None]]:
    """The headers that the event had, for a replay, which adds `retry_count`."""
    return [(name.removeprefix(SHADOWED), value) for name, value in letter_headers if name not in OWN_HEADERS]


def _kept(headers: Headers) -> Headers:
    """A letter that another tool replayed whole loses its old explanation, so none pile up."""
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
