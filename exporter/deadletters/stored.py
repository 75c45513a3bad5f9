"""The records of the replay ledger."""

import msgspec

from exporter.deadletters.letter import Identity

FORMAT = 1


class _Entry(msgspec.Struct, tag_field="kind", kw_only=True, frozen=True):
    format: int = FORMAT
    job: str


class Sent(_Entry, tag="sent", frozen=True):
    """One batch that its destination acknowledged."""

    topic: str
    partition: int
    end: int | str
    """Where that partition of the dead-letter topic ended when the job began."""
    at_ms: int
    who: str
    letters: list[Identity]


class Claim(_Entry, tag="claim", frozen=True):
    """A job's place in the queue for a dead-letter topic, written again and again while it lives."""

    topic: str
    since: int | str | None = None
    """The ledger position of the job's first claim; None in that one."""


class Eviction(_Entry, tag="eviction", frozen=True):
    """Ends a silent job's claim, unless the claim was written again after `heard`."""

    heard: int | str


Entry = Sent | Claim | Eviction


class Newer(Exception):
    """The record is in a format that this release does not know."""


class _Version(msgspec.Struct):
    format: int


def claim_key(job: str) -> bytes:
    return f"claim/{job}".encode()


def eviction_key(job: str) -> bytes:
    return f"eviction/{job}".encode()


def encode(entry: Entry) -> bytes:
    return msgspec.json.encode(entry)


def decode(value: bytes) -> Entry | None:
    """None for what no geowatch wrote."""
    try:
        if msgspec.json.decode(value, type=_Version).format > FORMAT:
            raise Newer
        entry: Entry = msgspec.json.decode(value, type=Entry)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
    return entry
