"""What was replayed, and who is replaying: a compacted topic that every exporter follows."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import NamedTuple

import msgspec
import numpy as np

from exporter.deadletters.letter import LetterId
from geowatch.brokers import (
    Broker,
    BrokerDown,
    BrokerError,
    NoSuchTopic,
    Partition,
    ProducerRecord,
    Record,
    Watermarks,
)
from geowatch.errors import Conflict

_LOOSE = 50_000


class LetterIdSet:
    def __init__(self) -> None:
        self._sorted = np.empty(0, np.int64)
        self._loose: set[int] = set()

    def add(self, identity: LetterId) -> None:
        self._loose.add(_mark(identity))
        if len(self._loose) >= _LOOSE:
            fresh = np.sort(np.fromiter(self._loose, np.int64))
            self._sorted = np.insert(self._sorted, self._sorted.searchsorted(fresh), fresh)
            self._loose = set()

    def __contains__(self, identity: LetterId) -> bool:
        mark = _mark(identity)
        if mark in self._loose:
            return True
        index = self._sorted.searchsorted(mark)
        return bool(index < len(self._sorted) and self._sorted[index] == mark)


def _mark(identity: LetterId) -> int:
    return int.from_bytes(blake2b(repr(tuple(identity)).encode(), digest_size=8).digest(), signed=True)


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
    letters: list[LetterId]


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


_REFRESH_SECONDS = 10
_PATIENCE_SECONDS = 20
_PAUSE = 0.1
_TOMBSTONES_A_JOB = 5000


class QueuedJob(NamedTuple):
    """A job in the queue."""

    job: str
    topic: str
    since: int
    position: int
    heard_at: float
    """When this process read the latest claim, on its own monotonic clock: no other clock is trusted."""


class _Batch(NamedTuple):
    partition: Partition
    end: int
    at_ms: int


@dataclass
class _Contents:
    identity: str | None = None
    position: int = 0
    marks: defaultdict[str, LetterIdSet] = field(default_factory=lambda: defaultdict(LetterIdSet))
    batches: dict[bytes, _Batch] = field(default_factory=dict)
    places: dict[bytes, QueuedJob] = field(default_factory=dict)
    ended: set[bytes] = field(default_factory=set)
    """Claims that were withdrawn or evicted. A late renewal does not bring one back."""
    newer_format: bool = False


class Ledger:
    def __init__(self, broker: Broker, topic: str) -> None:
        self.topic = topic
        self._broker, self._partition = broker, Partition(topic, 0)
        self._contents = _Contents()
        self._current = False
        self._exists = False
        self._lock = asyncio.Lock()

    def has(self, topic: str, identity: LetterId) -> bool:
        """As of the last read."""
        return identity in self._contents.marks[topic]

    def replayed(self, topic: str, identity: LetterId) -> bool | None:
        """None while the ledger cannot be read to its end."""
        if self.has(topic, identity):
            return True
        return False if self._current and not self._contents.newer_format else None

    def queue(self, topic: str) -> list[QueuedJob]:
        """The first may send."""
        places = (place for place in self._contents.places.values() if place.topic == topic)
        return sorted(places, key=lambda place: place.since)

    async def refresh(self) -> None:
        """For browsing, which goes on without the ledger."""
        with contextlib.suppress(BrokerError, TimeoutError):
            async with asyncio.timeout(_REFRESH_SECONDS):
                await self._catch_up()

    async def read(self) -> None:
        """For replaying, which must not."""
        await self._read_until(lambda: True)

    async def create(self) -> None:
        await self.read()
        if not self._exists:
            await self._broker.create_topic(self.topic, 1, compacted=True)
            await self._read_until(lambda: self._exists)

    async def expires(self) -> bool:
        """As a ledger does that was made by hand, or by the broker itself, with the usual retention."""
        with contextlib.suppress(BrokerError):
            limits = (await self._broker.limits([self.topic])).get(self.topic) if self._exists else None
            return limits is not None and bool(limits.deletes)
        return False

    async def append(self, entries: Sequence[tuple[bytes, Entry | None]]) -> int:
        """The last one's position, once it has been read back. None deletes a key."""
        records = [
            ProducerRecord(key, encode(entry) if entry else None, partition=0) for key, entry in entries
        ]
        position = (await self._broker.write(self.topic, records))[-1].position
        await self._read_until(lambda: self._exists and self._contents.position > position)
        return position

    async def forget_expired(self, logs: Mapping[Partition, Watermarks], days: float) -> None:
        """A batch is remembered while its letters exist, and in any case for `days`."""
        before_ms = (time.time() - days * 86400) * 1000
        keys = [
            key
            for key, (partition, end, at_ms) in self._contents.batches.items()
            if at_ms < before_ms and partition in logs and logs[partition].start_position >= end
        ]
        if keys:
            await self.append([(key, None) for key in keys[:_TOMBSTONES_A_JOB]])

    async def _read_until(self, seen: Callable[[], bool]) -> None:
        """Patient, since a topic that has just been made takes a moment to find its leader."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            trouble = "Check the broker."
            try:
                await self._catch_up()
            except (NoSuchTopic, BrokerDown) as error:
                trouble = str(error)
            else:
                if self._contents.newer_format:
                    raise Conflict(
                        f"A newer geowatch has written to {self.topic}: upgrade this one to replay."
                    )
                if seen():
                    return
            if time.monotonic() > deadline:
                raise BrokerDown(f"The replay ledger {self.topic} cannot be read. {trouble}")
            await asyncio.sleep(_PAUSE)

    async def _catch_up(self) -> None:
        async with self._lock:
            try:
                await self._follow()
            except BaseException:
                self._current = False
                raise
            self._current = True

    async def _follow(self) -> None:
        topic = (await self._broker.topics([self.topic])).get(self.topic)
        self._exists = topic is not None
        if topic is None:
            # What is known is kept: a topic can be out of sight for a moment.
            return
        log = (await self._broker.watermarks([self.topic])).get(self._partition)
        if log is None:
            raise BrokerDown("Its partition does not answer.")
        remade = len({topic.identity, self._contents.identity} - {None}) > 1
        if remade or log.end_position < self._contents.position:
            self._contents, self._current = _Contents(), False
        contents = self._contents
        contents.identity = topic.identity or contents.identity
        while contents.position < log.end_position:
            run = await self._broker.read(self._partition, contents.position, max_bytes=256 << 10)
            if run.next_position <= contents.position:
                raise BrokerDown("It ends earlier than the broker says.")
            for record in run.records:
                with contextlib.suppress(ValueError):
                    self._apply(record)
            contents.position = run.next_position

    def _apply(self, record: Record) -> None:
        contents, key, parse = self._contents, record.key or b"", self._broker.parse_position
        if record.value is None:
            contents.batches.pop(key, None)
            if contents.places.pop(key, None):
                contents.ended.add(key)
            return
        try:
            entry = decode(record.value)
        except Newer:
            contents.newer_format = True
            return
        if isinstance(entry, Sent):
            for identity in entry.letters:
                contents.marks[entry.topic].add(identity)
            contents.batches[key] = _Batch(
                Partition(entry.topic, entry.partition), parse(entry.end), entry.at_ms
            )
        elif isinstance(entry, Claim) and key not in contents.ended:
            since = record.position if entry.since is None else parse(entry.since)
            contents.places[key] = QueuedJob(entry.job, entry.topic, since, record.position, time.monotonic())
        elif isinstance(entry, Eviction):
            place = contents.places.get(claim := claim_key(entry.job))
            if place is not None and place.position == parse(entry.heard):
                del contents.places[claim]
                contents.ended.add(claim)
