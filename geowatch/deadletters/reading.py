"""Reads the headers in which geowatch, Kafka Connect and Spring Kafka give a letter's reason and source."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from geowatch.brokers import Headers, Record
from geowatch.config.rules import LIMIT
from geowatch.deadletters.writing import OWN_HEADERS, PAYLOAD_OMITTED, REPLAYED_AT, RETRY_COUNT, event_headers

CONNECT = "__connect.errors."
SPRING = "kafka_dlt-"

Writer = Literal["geowatch", "connect", "spring"]
Values = Mapping[str, bytes | None]

_LIMIT_SETTINGS = ("max_bytes", "max_depth", "max_vertices")
_RULE_BYTES = 200
_REASON_BYTES = 4000
_TOPIC_BYTES = 1000
_CONNECT_PLAIN = ("topic", "partition", "offset", "connector.name", "task.id", "stage", "class.name")
_SPRING_PLAIN = ("topic", "partition", "offset", "timestamp", "timestamp-type", "consumer-group")
WITHOUT_CONTENT = frozenset(
    {
        *(OWN_HEADERS - {"reason"}),
        REPLAYED_AT,
        *(CONNECT + name for name in (*_CONNECT_PLAIN, "exception.class.name")),
        *(f"{SPRING}original-{name}" for name in _SPRING_PLAIN),
        *(f"{SPRING}exception-{name}" for name in ("fqcn", "cause-fqcn")),
    }
)
"""Headers in which their own tool never quotes the event. Messages and stack traces can quote it."""
_BINARY_NUMBERS = frozenset(f"{SPRING}original-{name}" for name in ("partition", "offset", "timestamp"))


class Explanation(NamedTuple):
    writer: Writer | None = None
    rule: str | None = None
    reason: str | None = None
    topic: str | None = None
    partition: int | None = None
    offset: int | str | None = None


def explain(headers: Headers) -> Explanation:
    """Read the latest failure. Tools append headers, so the last tool and a name's last value count."""
    writer = _last_writer(headers)
    readers = {"geowatch": _geowatch, "connect": _connect, "spring": _spring}
    return readers[writer](dict(headers)) if writer else Explanation()


def exceeded_setting(explanation: Explanation) -> str | None:
    """Return the rule setting that the event exceeded, or None for any other failure or limit.

    This is part of letter format 1: such a letter has the rule STR_LIMIT_001, and its reason ends with the
    setting's name in parentheses. The reason for a topic's limit or a fixed limit never ends like that.
    """
    if explanation.writer != "geowatch" or explanation.rule != LIMIT:
        return None
    return next((name for name in _LIMIT_SETTINGS if (explanation.reason or "").endswith(f"({name})")), None)


def is_pointer(headers: Headers) -> bool:
    return PAYLOAD_OMITTED in dict(headers) and _last_writer(headers) == "geowatch"


def points_at(headers: Headers, record: Record) -> bool:
    """Whether the record has the size and the timestamp that a pointer's headers give."""
    same_size = dict(headers).get(PAYLOAD_OMITTED) == b"%d" % len(record.value or b"")
    return same_size and source_timestamp(headers) in (None, str(record.timestamp_ms).encode())


def source_timestamp(headers: Headers) -> bytes | None:
    return dict(headers).get("source_timestamp") if _last_writer(headers) == "geowatch" else None


def source_timestamp_ms(headers: Headers) -> int | None:
    stamp = source_timestamp(headers)
    return _decimal(stamp) if stamp and len(stamp) < 19 else None


def without_content(headers: Headers) -> Headers:
    """Return the headers that cannot quote the event. Another tool's names may be the event's own."""
    writers = (_last_writer(headers), None)
    return [
        (name, value) for name, value in headers if name in WITHOUT_CONTENT and _writer_of(name) in writers
    ]


def decode_number(name: str, value: bytes) -> bytes:
    """Turn one of Spring's binary numbers into decimal text. Any other value is returned as it is."""
    is_number = name in _BINARY_NUMBERS and len(value) in (4, 8)
    return b"%d" % int.from_bytes(value, signed=True) if is_number else value


def without_errors(headers: Headers, writer: Writer | None) -> list[tuple[str, bytes | None]]:
    """Return the event's own headers. Error headers would otherwise grow with each retry."""
    return [
        (name, value)
        for name, value in (event_headers(headers) if writer == "geowatch" else headers)
        if name not in (RETRY_COUNT, REPLAYED_AT) and not name.startswith((CONNECT, SPRING))
    ]


def _last_writer(headers: Headers) -> Writer | None:
    return next(filter(None, (_writer_of(name) for name, _ in reversed(headers))), None)


def _writer_of(name: str) -> Writer | None:
    if name in OWN_HEADERS:
        # Every replay carries a retry count, and many events have a `reason` of their own.
        return None if name in (RETRY_COUNT, "reason") else "geowatch"
    return "connect" if name.startswith(CONNECT) else "spring" if name.startswith(SPRING) else None


def _geowatch(values: Values) -> Explanation:
    return Explanation(
        "geowatch",
        _text(values.get("rule"), _RULE_BYTES),
        _text(values.get("reason"), _REASON_BYTES),
        _text(values.get("source_topic"), _TOPIC_BYTES),
        _decimal(values.get("source_partition")),
        _offset(values.get("source_offset")),
    )


def _connect(values: Values) -> Explanation:
    stage = _text(values.get(CONNECT + "stage"), _RULE_BYTES)
    message = _text(values.get(CONNECT + "exception.message"), _REASON_BYTES)
    return Explanation(
        "connect",
        _class_name(values.get(CONNECT + "exception.class.name")) or stage,
        ": ".join(filter(None, (stage, message))) or None,
        _text(values.get(CONNECT + "topic"), _TOPIC_BYTES),
        _decimal(values.get(CONNECT + "partition")),
        _offset(values.get(CONNECT + "offset")),
    )


def _spring(values: Values) -> Explanation:
    """The rule is the exception's cause, because the outer exception is nearly always the same wrapper."""
    return Explanation(
        "spring",
        _class_name(values.get(SPRING + "exception-cause-fqcn") or values.get(SPRING + "exception-fqcn")),
        _text(values.get(SPRING + "exception-message"), _REASON_BYTES),
        _text(values.get(SPRING + "original-topic"), _TOPIC_BYTES),
        _big_endian(values.get(SPRING + "original-partition"), 4),
        _big_endian(values.get(SPRING + "original-offset"), 8),
    )


def _text(value: bytes | None, limit: int) -> str | None:
    return value[:limit].decode(errors="backslashreplace") if value else None


def _class_name(value: bytes | None) -> str | None:
    return _text(value and value.rpartition(b".")[2], _RULE_BYTES)


def _decimal(value: bytes | None) -> int | None:
    return int(value) if value and len(value) < 20 and value.isdigit() else None


def _offset(value: bytes | None) -> int | str | None:
    number = _decimal(value)
    return _text(value, 50) if number is None else number


def _big_endian(value: bytes | None, size: int) -> int | None:
    return int.from_bytes(value) if value and len(value) == size and value[0] < 0x80 else None
