"""Encodes the salted set as a record, and decides which of several records is the current set."""

import contextlib
import json
import re
import secrets
from dataclasses import dataclass
from functools import cached_property

import msgspec
from pydantic import ValidationError

from geowatch.errors import BadInput
from geowatch.keys.salted import SaltedSet

FORMAT = 1
DEFAULT_TOPIC = "geowatch.salted"
MAX_RECORD_BYTES = 900_000
"""Leaves room below Kafka's default limit of about 1 MB."""

_KEY = re.compile(rb"(.+)/([0-9]{1,15})/[0-9a-z]+")


def encode(salted: SaltedSet) -> tuple[bytes, bytes]:
    """Return the key and value of the set's record.

    Two writers of the same version get different keys. Otherwise compaction would keep the losing record.
    """
    fields = {"format": FORMAT, **salted.model_dump(mode="json", exclude_none=True)}
    value = json.dumps(fields, separators=(",", ":")).encode()
    if len(value) > MAX_RECORD_BYTES:
        raise BadInput(
            f"The salted set of {salted.topic} would take {len(value):,} bytes, and the limit is "
            f"{MAX_RECORD_BYTES:,}. Remove cells that are no longer hot, or key at a finer resolution."
        )
    return f"{salted.topic}/{salted.version}/{secrets.token_hex(8)}".encode(), value


class _CommonFields(msgspec.Struct):
    """The fields that every format, also a future one, must have."""

    format: int
    topic: str
    version: int


@dataclass(frozen=True)
class StoredSet:
    """One record. If its value gives no topic and version, they come from its key, or are None."""

    position: int
    key: bytes | None
    value: bytes
    format: int | None = None
    topic: str | None = None
    version: int | None = None

    @classmethod
    def read(cls, position: int, key: bytes | None, value: bytes) -> "StoredSet":
        with contextlib.suppress(ValueError, RecursionError, msgspec.DecodeError):
            common = msgspec.json.decode(value, type=_CommonFields)
            if 0 < common.version < 10**15:
                return cls(position, key, value, common.format, common.topic, common.version)
        if match := _KEY.fullmatch(key or b""):
            return cls(position, key, value, None, match[1].decode(errors="replace"), int(match[2]))
        return cls(position, key, value)

    @property
    def newer_format(self) -> bool:
        return self.format is not None and self.format > FORMAT

    @cached_property
    def readable(self) -> bool:
        return self.parse() is not None

    def parse(self) -> SaltedSet | None:
        """Parse the set. It is not cached: hundreds of parsed versions would need too much memory."""
        if self.format != FORMAT:
            return None
        try:
            salted = SaltedSet.model_validate_json(self.value)
        except ValidationError:
            return None
        return salted if "entries" in salted.model_fields_set else None


class StoredSets:
    """The live records of the set's topic, as compaction would leave them."""

    def __init__(self, only: str | None = None) -> None:
        """With `only`, records for other topics are dropped."""
        self._only = only
        self._records: dict[bytes | int, StoredSet] = {}

    def add(self, position: int, key: bytes | None, value: bytes | None) -> None:
        """Records must come in the order of their positions."""
        slot = position if key is None else key
        self._records.pop(slot, None)
        if value is not None:
            stored = StoredSet.read(position, key, value)
            if self._only is None or stored.topic == self._only:
                self._records[slot] = stored

    def forget_before(self, position: int) -> bool:
        """Drop the records that the topic no longer holds, and return whether there were any."""
        gone = [slot for slot, stored in self._records.items() if stored.position < position]
        for slot in gone:
            del self._records[slot]
        return bool(gone)

    def topics(self) -> set[str]:
        return {stored.topic for stored in self._records.values() if stored.topic is not None}

    def ranked(self, topic: str | None) -> list[StoredSet]:
        """Sort a topic's records: highest version first, then earliest. None selects those with no topic."""
        records = [stored for stored in self._records.values() if stored.topic == topic]
        return sorted(records, key=lambda stored: (-(stored.version or 0), stored.position))

    def winner(self, topic: str) -> StoredSet | None:
        return next((stored for stored in self.ranked(topic) if stored.readable), None)

    def unread(self, topic: str) -> list[StoredSet]:
        """Return the records that rank above the winner, but that this release cannot read."""
        ranked = self.ranked(topic)
        winner = self.winner(topic)
        return ranked if winner is None else ranked[: ranked.index(winner)]

    def history(self, topic: str) -> list[StoredSet]:
        """Return the records that won when they were written, newest first, readable or not."""
        won: list[StoredSet] = []
        for stored in self.ranked(topic):
            if won and won[-1].version == stored.version:
                if won[-1].readable:
                    continue
                won.pop()
            won.append(stored)
        return won
