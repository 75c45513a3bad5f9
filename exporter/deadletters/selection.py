"""The letters that a replay covers, oldest first within each partition, so that a key's order holds."""

from collections import defaultdict
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import NamedTuple

from exporter.deadletters.filters import Sieve
from exporter.deadletters.letter import DeadLetter, weight
from exporter.deadletters.spans import narrowed, position_of
from geowatch.api.deadletters import Position
from geowatch.brokers import Broker, Log, Partition
from geowatch.errors import Unavailable

_READ_BYTES = 512 << 10
_FEWEST_LETTERS = 200


class Chunk(NamedTuple):
    letters: list[DeadLetter]
    scanned: int
    missing: int = 0
    """Chosen positions that hold no letter."""


class Selection:
    """`logs` were read when the job began, so it never meets the letters that it causes itself."""

    def __init__(
        self,
        broker: Broker,
        topic: str,
        logs: Mapping[Partition, Log],
        sieve: Sieve,
        chosen: Sequence[Position] | None,
    ) -> None:
        self._broker, self._sieve = broker, sieve
        self.logs = logs
        self._chosen: defaultdict[Partition, set[int]] | None = None
        self.total = sum(log.end - log.start for log in logs.values())
        if chosen is not None:
            self._chosen = defaultdict(set)
            for one in chosen:
                self._chosen[Partition(topic, one.partition)].add(position_of(broker, one.offset))
            self.total = sum(map(len, self._chosen.values()))

    async def chunks(self) -> AsyncIterator[Chunk]:
        for partition in self.logs if self._chosen is None else sorted(self._chosen):
            own = (
                self._all(partition)
                if self._chosen is None
                else self._some(partition, self._chosen[partition])
            )
            async for chunk in own:
                yield chunk._replace(letters=list(filter(self._sieve.passes, chunk.letters)))

    async def _all(self, partition: Partition) -> AsyncIterator[Chunk]:
        log = self.logs[partition]
        position, end = await narrowed(self._broker, partition, log, self._sieve)
        unscanned = log.end - log.start
        while position < end:
            letters, position = await self._gather(partition, position, end)
            unscanned -= len(letters)
            yield Chunk(letters, len(letters))
        yield Chunk([], max(unscanned, 0))

    async def _some(self, partition: Partition, chosen: set[int]) -> AsyncIterator[Chunk]:
        log = self.logs.get(partition, Log(0, 0, 0, 0))
        wanted = sorted((one for one in chosen if log.start_position <= one < log.end_position), reverse=True)
        yield Chunk([], len(chosen) - len(wanted), len(chosen) - len(wanted))
        while wanted:
            letters, reached = await self._read(partition, wanted[-1], wanted[0] + 1)
            found, passed = [letter for letter in letters if letter.record.position in chosen], 0
            while wanted and wanted[-1] < reached:
                wanted.pop()
                passed += 1
            yield Chunk(found, passed, passed - len(found))

    async def _gather(self, partition: Partition, position: int, end: int) -> tuple[list[DeadLetter], int]:
        """A broker may give one small batch a read, and each chunk costs a check, a write and a record."""
        letters: list[DeadLetter] = []
        size = 0
        while position < end and len(letters) < _FEWEST_LETTERS and size < _READ_BYTES // 4:
            more, position = await self._read(partition, position, end)
            letters += more
            size += sum(weight(letter.record) for letter in more)
        return letters, position

    async def _read(self, partition: Partition, position: int, end: int) -> tuple[list[DeadLetter], int]:
        run = await self._broker.read(partition, position, max_bytes=_READ_BYTES)
        if run.next_position <= position:
            raise Unavailable(
                f"Partition {partition.number} of {partition.topic} ends early: "
                "a transaction may be open on it. Run the replay again for what is left."
            )
        letters = [DeadLetter.of(partition, record) for record in run.records if record.position < end]
        return letters, run.next_position
