"""The headers in which geowatch, Kafka Connect and Spring Kafka say why and whence."""

from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from geowatch.brokers import Headers
from geowatch.deadletters.writing import OWN_HEADERS, RETRY_COUNT, event_headers

REPLAYED_AT = "replayed_at"
CONNECT = "__connect.errors."
SPRING = "kafka_dlt-"

Writer = Literal["geowatch", "connect", "spring"]
Values = Mapping[str, bytes | None]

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
"""Headers that, written by their own tool, never quote the event. Messages and stack traces do."""
BINARY_NUMBERS = frozenset(f"{SPRING}original-{name}" for name in ("partition", "offset", "timestamp"))


class Explanation(NamedTuple):
    writer: Writer | None = None
    rule: str | None = None
    reason: str | None = None
    topic: str | None = None
    partition: int | None = None
    offset: int | str | None = None


def explain(headers: Headers) -> Explanation:
    """Tools append, so the last tool and the last of a repeated name tell the latest failure."""
    writer = next(filter(None, (writer_of(name) for name, _ in reversed(headers))), None)
    return _READERS[writer](dict(headers)) if writer else Explanation()


def writer_of(name: str) -> Writer | None:
    if name in OWN_HEADERS:
        # Every replay carries a retry count, and many events have a `reason` of their own.
        return None if name in (RETRY_COUNT, "reason") else "geowatch"
    return "connect" if name.startswith(CONNECT) else "spring" if name.startswith(SPRING) else None


def without_errors(headers: Headers, writer: Writer | None) -> list[tuple[str, bytes | None]]:
    """The event's own headers. Were the others sent along, they would pile up with each retry."""
    return [
        (name, value)
        for name, value in (event_headers(headers) if writer == "geowatch" else headers)
        if name not in (RETRY_COUNT, REPLAYED_AT) and not name.startswith((CONNECT, SPRING))
    ]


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
    """The outer exception is nearly always the same wrapper, so the cause makes the better rule."""
    return Explanation(
        "spring",
        _class_name(values.get(SPRING + "exception-cause-fqcn") or values.get(SPRING + "exception-fqcn")),
        _text(values.get(SPRING + "exception-message"), _REASON_BYTES),
        _text(values.get(SPRING + "original-topic"), _TOPIC_BYTES),
        _big_endian(values.get(SPRING + "original-partition"), 4),
        _big_endian(values.get(SPRING + "original-offset"), 8),
    )


_READERS: dict[Writer, Callable[[Values], Explanation]] = {
    "geowatch": _geowatch,
    "connect": _connect,
    "spring": _spring,
}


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
