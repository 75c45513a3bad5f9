"""Stand-ins for records that a relay cannot read, so that each still gets an outcome."""

from geowatch.brokers.types import Record

_WHY = "geowatch.unread"


def unread(position: int, why: str) -> Record:
    return Record(position, None, None, None, [(_WHY, why.encode())])


def why_unread(record: Record) -> str | None:
    if record.value is not None:
        return None
    return (dict(record.headers).get(_WHY) or b"").decode(errors="replace") or None
