"""Reads the headers in which geowatch and other tools give a letter's reason and source."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from geowatch.brokers import Headers, Record
from geowatch.config.rules import LIMIT
from geowatch.deadletters.writing import OWN_HEADERS, PAYLOAD_OMITTED, REPLAYED_AT, RETRY_COUNT, event_headers

Writer = Literal["geowatch", "connect", "spring", "spring_retry", "streams", "smallrye"]

_LIMIT_SETTINGS = ("max_bytes", "max_depth", "max_vertices")
_RULE_BYTES = 200
_REASON_BYTES = 4000
_TOPIC_BYTES = 1000
_POSITION = ("topic", "partition", "offset")


class HeaderFormat(NamedTuple):
    """The names of the headers that another tool adds to a dead letter."""

    prefixes: tuple[str, ...]
    """Every header that starts with one of these belongs to the tool."""
    source: str
    """The prefix of the source's `topic`, `partition` and `offset`."""
    rule: tuple[str, ...]
    """Headers that hold an exception class. The first that is present gives the rule."""
    reason: tuple[str, ...]
    """Headers that are joined to give the reason."""
    plain: tuple[str, ...] = ()
    """Headers, besides the source, in which the tool never quotes the event."""
    binary: bool = False
    """Whether the source's numbers are big-endian bytes, and not text."""
    first_source: bool = False
    """Whether the first of repeated source headers counts. The later ones name retry topics."""


def _named(prefix: str, *names: str) -> tuple[str, ...]:
    return tuple(prefix + name for name in names)


def _spring(prefix: str, *prefixes: str, first_source: bool = False) -> HeaderFormat:
    """The rule is the exception's cause, because the outer exception is nearly always the same wrapper."""
    classes = _named(f"{prefix}exception-", "cause-fqcn", "fqcn")
    return HeaderFormat(
        prefixes,
        source=f"{prefix}original-",
        rule=classes,
        reason=(f"{prefix}exception-message",),
        plain=(*classes, *_named(f"{prefix}original-", "timestamp", "timestamp-type")),
        binary=True,
        first_source=first_source,
    )


_CONNECT, _STREAMS, _SMALLRYE = "__connect.errors.", "__streams.errors.", "dead-letter-"
_SPRING_GROUP = "kafka_dlt-original-consumer-group"
"""Both of Spring's formats use this name, so it does not show which of them wrote a letter."""

FORMATS: Mapping[Writer, HeaderFormat] = {
    "connect": HeaderFormat(
        (_CONNECT,),
        source=_CONNECT,
        rule=_named(_CONNECT, "exception.class.name", "stage"),
        reason=_named(_CONNECT, "stage", "exception.message"),
        plain=_named(_CONNECT, "connector.name", "task.id", "stage", "class.name", "exception.class.name"),
    ),
    "spring": _spring("kafka_dlt-", "kafka_dlt-"),
    "spring_retry": _spring(
        "kafka_",
        *_named("kafka_", "original-", "exception-", "key-exception-"),
        "retry_topic-",
        first_source=True,
    ),
    "streams": HeaderFormat(
        (_STREAMS,), source=_STREAMS, rule=(_STREAMS + "exception",), reason=(_STREAMS + "message",)
    ),
    "smallrye": HeaderFormat(
        _named(_SMALLRYE, *_POSITION, "reason", "cause", "exception-class-name"),
        source=_SMALLRYE,
        rule=(_SMALLRYE + "exception-class-name",),
        reason=_named(_SMALLRYE, "reason", "cause"),
        plain=_named(_SMALLRYE, "exception-class-name", "cause-class-name"),
    ),
}
_OTHER_TOOLS = tuple(prefix for names in FORMATS.values() for prefix in names.prefixes)

WITHOUT_CONTENT = frozenset(
    {
        *(OWN_HEADERS - {"reason"}),
        REPLAYED_AT,
        _SPRING_GROUP,
        *(name for names in FORMATS.values() for name in (*_named(names.source, *_POSITION), *names.plain)),
    }
)
"""Headers in which their own tool never quotes the event. Messages and stack traces can quote it."""
_BINARY_NUMBERS = frozenset(
    name
    for names in FORMATS.values()
    if names.binary
    for name in _named(names.source, "partition", "offset", "timestamp")
)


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
    if writer is None:
        return Explanation()
    return _geowatch(dict(headers)) if writer == "geowatch" else _other_tool(writer, headers)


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
    # A stored pointer can hold -1, which is Kafka's value for no timestamp.
    timestamp = -1 if record.timestamp_ms is None else record.timestamp_ms
    return same_size and source_timestamp(headers) in (None, b"%d" % timestamp)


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
        if name not in (RETRY_COUNT, REPLAYED_AT) and not name.startswith(_OTHER_TOOLS)
    ]


def _last_writer(headers: Headers) -> Writer | None:
    return next(filter(None, (_writer_of(name) for name, _ in reversed(headers))), None)


def _writer_of(name: str) -> Writer | None:
    if name in OWN_HEADERS:
        # Every replay carries a retry count, and many events have a `reason` of their own.
        return None if name in (RETRY_COUNT, "reason") else "geowatch"
    if name == _SPRING_GROUP or not name.startswith(_OTHER_TOOLS):
        return None
    return next(writer for writer, names in FORMATS.items() if name.startswith(names.prefixes))


def _geowatch(values: Mapping[str, bytes | None]) -> Explanation:
    return Explanation(
        "geowatch",
        _text(values.get("rule"), _RULE_BYTES),
        _text(values.get("reason"), _REASON_BYTES),
        _text(values.get("source_topic"), _TOPIC_BYTES),
        _decimal(values.get("source_partition")),
        _offset(values.get("source_offset")),
    )


def _other_tool(writer: Writer, headers: Headers) -> Explanation:
    names, values = FORMATS[writer], dict(headers)
    source = dict(reversed(headers)) if names.first_source else values
    topic, partition, offset = map(source.get, _named(names.source, *_POSITION))
    return Explanation(
        writer,
        next(filter(None, (_class_name(values.get(name)) for name in names.rule)), None),
        ": ".join(filter(None, (_text(values.get(name), _REASON_BYTES) for name in names.reason))) or None,
        _text(topic, _TOPIC_BYTES),
        _big_endian(partition, 4) if names.binary else _decimal(partition),
        _big_endian(offset, 8) if names.binary else _offset(offset),
    )


def _text(value: bytes | None, limit: int) -> str | None:
    return value[:limit].decode(errors="backslashreplace") if value else None


def _class_name(value: bytes | None) -> str | None:
    """Remove the package, and the message that Kafka Streams can put after a colon."""
    return _text(value and value.partition(b":")[0].rpartition(b".")[2], _RULE_BYTES)


def _decimal(value: bytes | None) -> int | None:
    return int(value) if value and len(value) < 20 and value.isdigit() else None


def _offset(value: bytes | None) -> int | str | None:
    number = _decimal(value)
    return _text(value, 50) if number is None else number


def _big_endian(value: bytes | None, size: int) -> int | None:
    return int.from_bytes(value) if value and len(value) == size and value[0] < 0x80 else None
