"""Letters as the API gives them: text that is harmless and short, and content only with the right scope."""

from base64 import b64encode

from exporter.deadletters import payloads
from exporter.deadletters.dialects import BINARY_NUMBERS, WITHOUT_CONTENT, writer_of
from exporter.deadletters.letter import DeadLetter, moment
from exporter.validator.letters import retry_count
from geowatch.api.deadletters import ExportedLetter, Letter, LetterDetail, Offset, Source
from geowatch.brokers import Record
from geowatch.text import printable
from geowatch.validation.rules import RULES

MAX_HEADERS = 100
_LINE_CHARS = 500
_HEADER_CHARS = 2000


def listed(letter: DeadLetter, offset: Offset, replayed: bool | None, *, content: bool) -> Letter:
    record, why = letter.record, letter.why
    reason = why.reason if content else RULES.get(letter.rule)
    source = Source(
        topic=why.topic and printable(why.topic, _LINE_CHARS),
        partition=why.partition,
        offset=printable(why.offset) if isinstance(why.offset, str) else why.offset,
    )
    return Letter(
        partition=letter.partition.number,
        offset=offset,
        time=moment(letter.timestamp_ms),
        rule=letter.rule if why.rule else None,
        reason=reason and printable(reason, _LINE_CHARS),
        replayed=replayed,
        key=printable(record.key, _LINE_CHARS) if content and record.key is not None else None,
        size=len(record.value or b""),
        retry_count=retry_count(record.headers),
        source=source if why.topic else None,
        pointer=letter.pointer,
    )


def detailed(letter: DeadLetter, line: Letter, *, content: bool) -> LetterDetail:
    headers, value = letter.record.headers, letter.record.value
    if not content:
        writer = letter.why.writer
        headers = [
            pair for pair in headers if pair[0] in WITHOUT_CONTENT and writer_of(pair[0]) in (writer, None)
        ]
    shown = payloads.show(value) if content and value is not None and not letter.pointer else None
    return LetterDetail(
        **dict(line),
        # The last ones explain the latest failure.
        headers=[
            (printable(name, _LINE_CHARS), _header(name, data)) for name, data in headers[-MAX_HEADERS:]
        ],
        payload=shown.text if shown else None,
        payload_format=shown.format if shown else None,
        truncated=len(headers) > MAX_HEADERS or (shown is not None and shown.truncated),
        withheld=not content,
    )


def exported(record: Record, line: Letter) -> ExportedLetter:
    headers = [
        (name.encode(errors="backslashreplace").decode(), _base64(value)) for name, value in record.headers
    ]
    return ExportedLetter(
        **dict(line),
        key_base64=_base64(record.key),
        value_base64=_base64(record.value),
        headers_base64=headers,
    )


def _header(name: str, value: bytes | None) -> str | None:
    if value is not None and name in BINARY_NUMBERS and len(value) in (4, 8):
        return str(int.from_bytes(value, signed=True))
    return None if value is None else printable(value, _HEADER_CHARS)


def _base64(data: bytes | None) -> str | None:
    return None if data is None else b64encode(data).decode()
