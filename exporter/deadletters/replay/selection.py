"""Reads the letters that a job covers, oldest first in each partition."""

from collections import defaultdict
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import NamedTuple

from exporter.deadletters.letter import DeadLetter, LetterFilter, record_bytes
from exporter.deadletters.ranges import filtered_range, parse_offset, positions, read_watermarks, record_count
from geowatch.api.deadletters import Position
from geowatch.brokers import Broker, Partition, Watermarks
from geowatch.errors import Unavailable

_READ_BYTES = 512 << 10
_MIN_CHUNK_LETTERS = 200


class Chunk(NamedTuple):
    letters: list[DeadLetter]
    scanned: int
    missing: int = 0
    """How many of the chosen positions hold no letter."""
    expired: int = 0
    """How many letters were deleted after the job began, and before it could read them."""


class _Fetch(NamedTuple):
    letters: list[DeadLetter]
    next_position: int
    expired: int


class LetterSelection:
    """Reads the letters of a job. It stops at the job's first watermarks, so a replay cannot loop."""

    def __init__(
        self,
        broker: Broker,
        topic: str,
        watermarks: Mapping[Partition, Watermarks],
        letter_filter: LetterFilter,
        chosen: Sequence[Position] | None,
    ) -> None:
        self._broker, self._filter = broker, letter_filter
        self.watermarks = watermarks
        self.filtered = letter_filter.is_active
        self._is_whole_topic = chosen is None
        self._chosen: defaultdict[Partition, set[int]] = defaultdict(set)
        for position in chosen or ():
            self._chosen[Partition(topic, position.partition)].add(parse_offset(broker, position.offset))
        self.total = record_count(watermarks) if chosen is None else sum(map(len, self._chosen.values()))

    async def chunks(self) -> AsyncIterator[Chunk]:
        if self._is_whole_topic:
            # Every range is fixed first. A later lookup would hide the letters that expire in between.
            readers = [
                self._read_all(partition, await filtered_range(self._broker, partition, marks, self._filter))
                for partition, marks in self.watermarks.items()
            ]
        else:
            readers = [self._read_chosen(partition) for partition in sorted(self._chosen)]
        for reader in readers:
            async for chunk in reader:
                yield chunk._replace(letters=await self._filter.select(chunk.letters))

    async def _read_all(self, partition: Partition, bounds: range) -> AsyncIterator[Chunk]:
        """Join small fetches, because each chunk costs a check, a write and a ledger entry."""
        marks = self.watermarks[partition]
        position, passed = bounds.start, 0
        while position < bounds.stop:
            letters: list[DeadLetter] = []
            size = expired = 0
            while position < bounds.stop and len(letters) < _MIN_CHUNK_LETTERS and size < _READ_BYTES // 4:
                unread = range(position, bounds.stop)
                more, position, deleted = await self._read(partition, unread, marks.start + passed)
                letters += more
                expired += deleted
                passed += len(more) + deleted
                size += sum(record_bytes(letter.record) for letter in more)
            yield Chunk(letters, len(letters) + expired, expired=expired)
        yield Chunk([], max(marks.end - marks.start - passed, 0))

    async def _read_chosen(self, partition: Partition) -> AsyncIterator[Chunk]:
        chosen = self._chosen[partition]
        stored = positions(self.watermarks.get(partition, Watermarks(0, 0, 0, 0)))
        wanted = sorted((position for position in chosen if position in stored), reverse=True)
        yield Chunk([], len(chosen) - len(wanted), len(chosen) - len(wanted))
        while wanted:
            letters, reached, _ = await self._read(partition, range(wanted[-1], wanted[0] + 1), 0)
            found, passed = [letter for letter in letters if letter.record.position in chosen], 0
            while wanted and wanted[-1] < reached:
                wanted.pop()
                passed += 1
            yield Chunk(found, passed, passed - len(found))

    async def _read(self, partition: Partition, unread: range, offset: int) -> _Fetch:
        """Read the first letters of a range. `offset` counts the partition's records before its start."""
        fetched = await self._broker.read(partition, unread.start, max_bytes=_READ_BYTES)
        letters = [
            DeadLetter.of(partition, record) for record in fetched.records if record.position in unread
        ]
        position, expired = fetched.next_position, 0
        # A broker passes over deleted records silently, as it does over any other gap.
        if not letters or letters[0].record.position > unread.start:
            now = (await read_watermarks(self._broker, partition.topic)).get(partition)
            if now is not None and now.start_position > unread.start:
                expired = _expired(self.watermarks[partition], now, unread, offset, letters)
                position = position if letters else max(position, now.start_position)
        if position <= unread.start:
            raise Unavailable(
                f"Partition {partition.number} of {partition.topic} ends early: "
                "a transaction may be open on it. Run the job again for what is left."
            )
        return _Fetch(letters, position, expired)


def _expired(began: Watermarks, now: Watermarks, unread: range, offset: int, read: list[DeadLetter]) -> int:
    """Count the records that were deleted from the start of `unread`, before the letters that were read."""
    if now.start == now.start_position:
        return min(now.start, read[0].record.position if read else unread.stop) - unread.start
    # Positions are not offsets on this broker, so only the records that were passed give the offset.
    read_in_time = sum(letter.record.position < now.start_position for letter in read)
    return max(min(now.start, began.end) - offset - read_in_time, 0)
