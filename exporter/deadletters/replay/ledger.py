"""The replay ledger: a compacted topic that tells every exporter what was replayed or dismissed."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Any, NamedTuple

import msgspec
import numpy as np

from exporter.deadletters.letter import DeadLetter, LetterId, to_datetime, valid_timestamp
from geowatch.api.deadletters import Dismissal
from geowatch.brokers import Broker, BrokerError, Partition, Record, Watermarks
from geowatch.brokers.compacted import CompactedLog
from geowatch.errors import Conflict
from geowatch.text import printable

FORMAT = 1
"""Raise this only for a change that older exporters cannot ignore: they then refuse to replay."""
_MAX_UNSORTED = 50_000
_REFRESH_SECONDS = 10
_MAX_TOMBSTONES_PER_JOB = 5000


class LetterIdSet:
    """A set that needs 8 bytes for each id. It keeps hashes, and merges new ones into a sorted array."""

    def __init__(self) -> None:
        self._sorted = np.empty(0, np.int64)
        self._unsorted: set[int] = set()

    def add(self, identity: LetterId) -> None:
        self._unsorted.add(_hash(identity))
        if len(self._unsorted) >= _MAX_UNSORTED:
            added = np.sort(np.fromiter(self._unsorted, np.int64))
            self._sorted = np.insert(self._sorted, self._sorted.searchsorted(added), added)
            self._unsorted = set()

    def __contains__(self, identity: LetterId) -> bool:
        hashed = _hash(identity)
        if hashed in self._unsorted:
            return True
        index = self._sorted.searchsorted(hashed)
        return bool(index < len(self._sorted) and self._sorted[index] == hashed)


def _hash(identity: LetterId) -> int:
    return int.from_bytes(blake2b(repr(tuple(identity)).encode(), digest_size=8).digest(), signed=True)


class _EntryBase(msgspec.Struct, tag_field="kind", kw_only=True, frozen=True):
    format: int = FORMAT
    job: str


class _BatchEntry(_EntryBase, frozen=True):
    topic: str
    partition: int
    end: int | str
    """The end of that partition of the dead-letter topic when the job began."""
    at_ms: int
    who: str
    letters: list[LetterId]


class Sent(_BatchEntry, tag="sent", frozen=True):
    """Records one batch that its destination acknowledged."""

    repairs: list[dict[str, Any]] | msgspec.UnsetType = msgspec.UNSET
    """The repairs that the job was asked to make."""
    repaired: dict[int, str] | msgspec.UnsetType = msgspec.UNSET
    """The repairs that changed an event, by the index of its letter in `letters`."""


class Dismissed(_BatchEntry, tag="dismissed", frozen=True):
    """Records letters that need no replay. A release that does not know this kind ignores the record."""

    why: str


class Claim(_EntryBase, tag="claim", frozen=True):
    """Puts a job in the queue for a dead-letter topic's lease. The job renews it while it runs."""

    topic: str
    since: int | str | None = None
    """The ledger position of the job's first claim. It is None in the first claim."""


class Eviction(_EntryBase, tag="eviction", frozen=True):
    """Ends an expired claim, unless the claim was renewed after the ledger position `heard`."""

    heard: int | str


LedgerEntry = Sent | Dismissed | Claim | Eviction


class NewerFormat(Exception):
    """The record is in a format that this release does not know."""


class _FormatField(msgspec.Struct):
    format: int


def claim_key(job: str) -> bytes:
    return f"claim/{job}".encode()


def eviction_key(job: str) -> bytes:
    return f"eviction/{job}".encode()


def encode(entry: LedgerEntry) -> bytes:
    return msgspec.json.encode(entry)


def decode(value: bytes) -> LedgerEntry | None:
    """Return the entry, or None for a value that geowatch did not write."""
    try:
        if msgspec.json.decode(value, type=_FormatField).format > FORMAT:
            raise NewerFormat
        entry: LedgerEntry = msgspec.json.decode(value, type=LedgerEntry)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
    return entry


class QueuedJob(NamedTuple):
    job: str
    topic: str
    since: int
    position: int
    renewed_at: float
    """When this process read the latest claim, by its own monotonic clock. Other clocks may be wrong."""


class _SentBatch(NamedTuple):
    partition: Partition
    end: int
    at_ms: int


class _Dismissals:
    """The dismissed letters of one topic."""

    def __init__(self) -> None:
        self._all = LetterIdSet()
        self._jobs: dict[str, tuple[Dismissal, LetterIdSet]] = {}

    def add(self, entry: Dismissed) -> None:
        if entry.job not in self._jobs:
            at = to_datetime(valid_timestamp(entry.at_ms))
            dismissal = Dismissal(who=printable(entry.who, 200), at=at, why=printable(entry.why, 500))
            self._jobs[entry.job] = dismissal, LetterIdSet()
        for identity in entry.letters:
            self._all.add(identity)
            self._jobs[entry.job][1].add(identity)

    def find(self, identity: LetterId) -> Dismissal | None:
        if not self._jobs or identity not in self._all:
            return None
        return next(dismissal for dismissal, letters in reversed(self._jobs.values()) if identity in letters)


@dataclass
class _LedgerState:
    dismissed: defaultdict[str, _Dismissals] = field(default_factory=lambda: defaultdict(_Dismissals))
    replayed: defaultdict[str, LetterIdSet] = field(default_factory=lambda: defaultdict(LetterIdSet))
    batches: dict[bytes, _SentBatch] = field(default_factory=dict)
    claims: dict[bytes, QueuedJob] = field(default_factory=dict)
    ended: set[bytes] = field(default_factory=set)
    """Claims that were withdrawn or evicted. A late renewal does not bring one back."""
    newer_format: bool = False


class Ledger(CompactedLog):
    atomic = False
    fetch_bytes = 256 << 10
    retry_seconds = 20

    def __init__(self, broker: Broker, topic: str) -> None:
        super().__init__(broker, topic)
        self._state = _LedgerState()
        self._deleted: list[_LedgerState] = []
        """What earlier topics of this name held. It still prevents repeats, until the exporter stops."""

    def has(self, topic: str, identity: LetterId) -> bool:
        """Whether the letter was replayed, according to the last read."""
        return any(identity in state.replayed[topic] for state in (self._state, *self._deleted))

    def lost_replays(self, topic: str, letters: Sequence[DeadLetter]) -> list[DeadLetter]:
        """Return the letters of whose replay only this process knows, as the ledger's topic was deleted."""
        if self.exists and not self._deleted:
            return []
        on_record = self._state.replayed[topic] if self.exists else LetterIdSet()
        return [
            letter
            for letter in letters
            if self.has(topic, letter.identity) and letter.identity not in on_record
        ]

    def dismissal(self, topic: str, identity: LetterId) -> Dismissal | None:
        found = (state.dismissed[topic].find(identity) for state in (self._state, *self._deleted))
        return next(filter(None, found), None)

    def replayed(self, topic: str, identity: LetterId) -> bool | None:
        """Like `has`, but return None instead of False while the ledger cannot be read to its end."""
        if self.has(topic, identity):
            return True
        return False if self.up_to_date and not self._state.newer_format else None

    def queue(self, topic: str) -> list[QueuedJob]:
        """Return the jobs that claim the topic, oldest claim first. The first job holds the lease."""
        claims = (queued for queued in self._state.claims.values() if queued.topic == topic)
        return sorted(claims, key=lambda queued: queued.since)

    async def refresh(self) -> None:
        """Try to catch up, and ignore a failure. Browsing works without the ledger."""
        with contextlib.suppress(BrokerError, TimeoutError):
            async with asyncio.timeout(_REFRESH_SECONDS):
                await self.catch_up()

    async def forget_expired(self, watermarks: Mapping[Partition, Watermarks], days: float) -> None:
        """Delete the batches that are older than `days` and whose letters no longer exist."""
        before_ms = (time.time() - days * 86400) * 1000
        keys = [
            key
            for key, (partition, end, at_ms) in self._state.batches.items()
            if at_ms < before_ms and partition in watermarks and watermarks[partition].start_position >= end
        ]
        if keys:
            await self.append([(key, None) for key in keys[:_MAX_TOMBSTONES_PER_JOB]])

    def _is_usable(self) -> bool:
        """A replay needs the whole ledger. With only a part of it, it would send letters twice."""
        if self.up_to_date and self._state.newer_format:
            raise Conflict(f"A newer geowatch has written to {self.topic}: upgrade this one to replay.")
        return self.up_to_date

    def _apply(self, records: Sequence[Record], start_position: int, recreated: bool) -> None:
        if recreated:
            self._deleted.append(self._state)
            self._state = _LedgerState()
        for record in records:
            with contextlib.suppress(ValueError):
                self._apply_record(record)

    def _apply_record(self, record: Record) -> None:
        state, key, parse = self._state, record.key or b"", self._broker.parse_position
        if record.value is None:
            state.batches.pop(key, None)
            if state.claims.pop(key, None):
                state.ended.add(key)
            return
        try:
            entry = decode(record.value)
        except NewerFormat:
            state.newer_format = True
            return
        if isinstance(entry, Sent | Dismissed):
            if isinstance(entry, Dismissed):
                state.dismissed[entry.topic].add(entry)
            else:
                for identity in entry.letters:
                    state.replayed[entry.topic].add(identity)
            state.batches[key] = _SentBatch(
                Partition(entry.topic, entry.partition), parse(entry.end), entry.at_ms
            )
        elif isinstance(entry, Claim) and key not in state.ended:
            since = record.position if entry.since is None else parse(entry.since)
            state.claims[key] = QueuedJob(entry.job, entry.topic, since, record.position, time.monotonic())
        elif isinstance(entry, Eviction):
            queued = state.claims.get(claim := claim_key(entry.job))
            if queued is not None and queued.position == parse(entry.heard):
                del state.claims[claim]
                state.ended.add(claim)
