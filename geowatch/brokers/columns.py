"""Holds many records as columns, which is faster than one object for each record."""

from array import array
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, MutableSequence, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from geowatch.brokers.types import Batch, ProducerRecord, Record

NO_TIMESTAMP = ANY_PARTITION = -(2**63)
"""These stand for None in a column of integers."""

HeaderList = list[tuple[str, bytes | None]] | None
"""confluent-kafka gives and takes headers in this form."""


class PartitionSpan(NamedTuple):
    """Consecutive rows that hold records of one partition."""

    partition: int
    rows: slice
    positions: Sequence[int]


@dataclass(slots=True)
class PolledColumns:
    """The records of one poll, one in each row. A partition's spans are in the order of its positions."""

    spans: list[PartitionSpan] = field(default_factory=list)
    timestamps: MutableSequence[int] = field(default_factory=list)
    keys: list[bytes | None] = field(default_factory=list)
    values: list[bytes | None] = field(default_factory=list)
    headers: list[HeaderList] = field(default_factory=list)

    @classmethod
    def of(cls, batches: Iterable[Batch]) -> Self:
        polled = cls()
        for batch in batches:
            polled.add_records(*batch)
        return polled

    def __len__(self) -> int:
        return len(self.values)

    def add(
        self,
        partition: int,
        positions: Sequence[int],
        timestamps: Iterable[int],
        keys: Iterable[bytes | None],
        values: Iterable[bytes | None],
        headers: Iterable[HeaderList],
    ) -> None:
        if positions:
            self.spans.append(
                PartitionSpan(partition, slice(len(self), len(self) + len(positions)), positions)
            )
            self.timestamps.extend(timestamps)
            self.keys += keys
            self.values += values
            self.headers += headers

    def add_records(self, partition: int, records: Sequence[Record]) -> None:
        self.add(
            partition,
            [record.position for record in records],
            [_to_column(record.timestamp_ms) for record in records],
            [record.key for record in records],
            [record.value for record in records],
            [list(record.headers) or None for record in records],
        )

    def record(self, row: int) -> tuple[int, Record]:
        """Return a row's partition and its record."""
        partition, rows, positions = self.spans[bisect_right(self.spans, row, key=_first_row) - 1]
        timestamp, headers = _from_column(self.timestamps[row]), self.headers[row] or ()
        return partition, Record(
            positions[row - rows.start], timestamp, self.keys[row], self.values[row], headers
        )

    def batches(self) -> list[Batch]:
        found: defaultdict[int, list[Record]] = defaultdict(list)
        for partition, rows, positions in self.spans:
            timestamps, headers = map(_from_column, self.timestamps[rows]), self.headers[rows]
            columns = (
                positions,
                timestamps,
                self.keys[rows],
                self.values[rows],
                [own or () for own in headers],
            )
            found[partition] += map(Record, *columns)
        return [Batch(*batch) for batch in found.items()]

    def counts(self) -> Counter[int]:
        """Count the records of each partition."""
        counts: Counter[int] = Counter()
        for partition, _, positions in self.spans:
            counts[partition] += len(positions)
        return counts

    def positions(self, partition: int) -> list[int]:
        return [position for span in self.spans if span.partition == partition for position in span.positions]

    def position_ranges(self) -> dict[int, range]:
        """Return each partition's range from its first position to its last, with any gaps."""
        ranges: dict[int, range] = {}
        for partition, _, positions in self.spans:
            ranges[partition] = range(ranges.get(partition, positions)[0], positions[-1] + 1)
        return ranges

    def head(self, counts: Mapping[int, int]) -> Self:
        """Keep each partition's first records. A partition that is not in `counts` keeps none."""
        if counts == self.counts():
            return self
        kept, left = type(self)(), Counter(counts)
        for partition, rows, positions in self.spans:
            positions = positions[: left[partition]]
            left[partition] -= len(positions)
            rows = slice(rows.start, rows.start + len(positions))
            columns = self.timestamps[rows], self.keys[rows], self.values[rows], self.headers[rows]
            kept.add(partition, positions, *columns)
        return kept


@dataclass(slots=True)
class ProducerColumns:
    """Records to write, one in each row."""

    keys: list[bytes | None]
    values: Sequence[bytes | None]
    headers: list[HeaderList]
    timestamps: Sequence[int]
    partitions: "array[int]"
    skipped: Collection[int] = ()
    """The rows that are not written. Leaving them in place saves a copy of each column."""

    @classmethod
    def of(cls, records: Sequence[ProducerRecord]) -> Self:
        return cls(
            [record.key for record in records],
            [record.value for record in records],
            [list(record.headers) or None for record in records],
            [_to_column(record.timestamp_ms) for record in records],
            array(
                "q", [ANY_PARTITION if record.partition is None else record.partition for record in records]
            ),
        )

    def __len__(self) -> int:
        return len(self.values)

    def records(self) -> Iterator[tuple[int, ProducerRecord]]:
        """Yield each row that is not skipped, with its record."""
        columns = zip(self.keys, self.values, self.headers, self.timestamps, self.partitions, strict=True)
        for row, (key, value, headers, timestamp, partition) in enumerate(columns):
            if row not in self.skipped:
                chosen = None if partition == ANY_PARTITION else partition
                yield row, ProducerRecord(key, value, headers or (), _from_column(timestamp), chosen)


def _first_row(span: PartitionSpan) -> int:
    return int(span.rows.start)


def _to_column(timestamp: int | None) -> int:
    return NO_TIMESTAMP if timestamp is None else timestamp


def _from_column(timestamp: int) -> int | None:
    return None if timestamp == NO_TIMESTAMP else timestamp
