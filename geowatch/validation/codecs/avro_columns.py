"""The fast path for Avro: walks the schema once for a whole batch, with array operations.

Each step reads one field of all the records that have it. A record that is invalid, large or unusual is
skipped, and the reference path reads it.
"""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from geowatch.config.rules import RuleSettings
from geowatch.validation.codecs.avro_types import (
    FIXED_SIZES,
    FREE_VALUES,
    TIMESTAMPS,
    NamedTypes,
    is_time,
    kind_of,
    to_plain,
)
from geowatch.validation.codecs.codec import Columns, Placeholder

Ints = NDArray[np.int64]

_MAX_RECORD_BYTES = 32 << 10
_MAX_ITEMS = 32
"""The most items in an array or a map. Each item takes a step for the whole batch."""
_PADDING = bytes(16)
_NUMBER_TYPES = {"boolean": "u1", "float": "<f4", "double": "<f8"}


def read_columns(
    payloads: Sequence[bytes], root: Any, named: NamedTypes, paths: Collection[str], settings: RuleSettings
) -> Columns:
    reader = _ColumnReader(payloads, named, paths, settings)
    return reader.read(root)


class _ColumnReader:
    """In its methods, `rows` are indexes of records, and `at` are their offsets in the joined payloads."""

    def __init__(
        self, payloads: Sequence[bytes], named: NamedTypes, paths: Collection[str], settings: RuleSettings
    ) -> None:
        self._named, self._paths, self._max_depth = named, paths, settings.max_depth
        self._data = b"".join([*payloads, _PADDING])
        self._bytes = np.frombuffer(self._data, np.uint8)
        self._sizes = np.fromiter(map(len, payloads), np.int64, len(payloads))
        self._ends = np.cumsum(self._sizes)
        self._skipped = self._sizes > _MAX_RECORD_BYTES
        self._columns: Columns = {}
        self._steps = 0

    def read(self, root: Any) -> Columns:
        rows = np.flatnonzero(~self._skipped)
        ends = self._walk(root, rows, (self._ends - self._sizes)[rows], "", 1)
        self._skip(rows[ends != self._ends[rows]])
        for row in np.flatnonzero(self._skipped).tolist():
            for column in self._columns.values():
                column[row] = None
        return self._columns

    def _walk(self, schema: Any, rows: Ints, at: Ints, path: str | None, depth: int) -> Ints:
        """Read one value of each record, and return where it ends. Items of arrays and maps have no path."""
        kind, schema = kind_of(schema, self._named)
        # A step reads at most one value of a record, so no record can pass the reference path's limit.
        self._steps += 1
        is_container = kind in ("record", "error", "array", "map")
        if self._steps > FREE_VALUES or (is_container and depth > self._max_depth):
            self._skip(rows)
            return at
        if kind == "null" or not len(rows):
            return at
        if kind == "union":
            return self._union(schema, rows, at, path, depth)
        wanted = path if path in self._paths else None
        if not is_container:
            return self._scalar(kind, schema, rows, at, wanted)
        if wanted:
            self._store(wanted, rows, [Placeholder.OTHER] * len(rows))
        if kind == "array":
            if wanted and kind_of(schema["items"], self._named)[0] == "double":
                self._store_pairs(wanted, rows, at)
            return self._blocks(schema["items"], False, rows, at, depth)
        if kind == "map":
            if path is not None and any(other.startswith(f"{path}.") or not path for other in self._paths):
                self._skip(rows)
            return self._blocks(schema["values"], True, rows, at, depth)
        for field in schema["fields"]:
            inner = f"{path}.{field['name']}" if path else field["name"]
            at = self._walk(field["type"], rows, at, None if path is None else inner, depth + 1)
        return at

    def _union(self, branches: list[Any], rows: Ints, at: Ints, path: str | None, depth: int) -> Ints:
        indexes, at = self._indexes(rows, at, len(branches))
        for index in np.flatnonzero(np.bincount(indexes)[: len(branches)]).tolist():
            chosen = np.flatnonzero(indexes == index)
            at[chosen] = self._walk(branches[index], rows[chosen], at[chosen], path, depth)
        return at

    def _blocks(self, items: Any, has_keys: bool, rows: Ints, at: Ints, depth: int) -> Ints:
        """Pass over arrays or maps that have at most one block, as nearly all writers make them."""
        counts, at = self._longs(rows, at)
        self._skip(rows[(counts < 0) | (counts > _MAX_ITEMS)])
        counts[self._skipped[rows]] = 0
        for number in range(counts.max()):
            left = np.flatnonzero(counts > number)
            start = self._scalar("string", "string", rows[left], at[left], None) if has_keys else at[left]
            at[left] = self._walk(items, rows[left], start, None, depth + 1)
        filled = np.flatnonzero(counts)
        more, at[filled] = self._longs(rows[filled], at[filled])
        self._skip(rows[filled[more != 0]])
        return at

    def _scalar(self, kind: str, schema: Any, rows: Ints, at: Ints, path: str | None) -> Ints:
        values: list[Any] = []
        if kind in ("int", "long"):
            numbers, end = self._longs(rows, at)
            values = numbers.tolist() if path else values
        elif kind == "enum":
            indexes, end = self._indexes(rows, at, len(schema["symbols"]))
            symbols = [*schema["symbols"], None]
            values = [symbols[index] for index in indexes.tolist()] if path else values
        elif kind in FIXED_SIZES:
            end = self._advance(rows, at, FIXED_SIZES[kind])
            values = self._numbers(kind, at) if path else values
        else:
            sizes, at = (schema["size"], at) if kind == "fixed" else self._longs(rows, at)
            end = self._advance(rows, at, sizes)
            if kind == "string":
                values = self._strings(rows, at, end, keep=bool(path))
            elif path:
                values = _slices(self._data, at, end)
        if path:
            self._store(path, rows, _converted(values, schema))
        return end

    def _longs(self, rows: Ints, at: Ints) -> tuple[Ints, Ints]:
        """Read zigzag varints. Return them, and where they end."""
        byte = self._bytes[at]
        numbers, sizes = (byte & 0x7F).astype(np.uint64), np.ones(len(at), np.int64)
        longer = np.flatnonzero(byte > 0x7F)
        for size in range(1, 10):
            if not len(longer):
                break
            byte = self._bytes[at[longer] + size]
            numbers[longer] |= (byte & 0x7F).astype(np.uint64) << np.uint64(7 * size)
            sizes[longer] = size + 1
            # The tenth byte holds only the last bit.
            longer = longer[byte > (0x7F if size < 9 else 1)]
        self._skip(rows[longer])
        signed = (numbers >> np.uint64(1)).view(np.int64) ^ -(numbers & np.uint64(1)).view(np.int64)
        return signed, self._advance(rows, at, sizes)

    def _indexes(self, rows: Ints, at: Ints, choices: int) -> tuple[Ints, Ints]:
        """Read indexes of a union or an enum. An invalid one becomes `choices`."""
        indexes, at = self._longs(rows, at)
        invalid = (indexes < 0) | (indexes >= choices)
        self._skip(rows[invalid])
        indexes[invalid] = choices
        return indexes, at

    def _numbers(self, kind: str, at: Ints) -> list[Any]:
        size = FIXED_SIZES[kind]
        at_every_offset = np.ndarray(len(self._data) - size, _NUMBER_TYPES[kind], self._data, strides=(1,))
        numbers = at_every_offset[at]
        return list((numbers != 0 if kind == "boolean" else numbers).tolist())

    def _store_pairs(self, path: str, rows: Ints, at: Ints) -> None:
        """Store the arrays of exactly two doubles, such as the coordinates of a GeoJSON point."""
        counts, start = self._longs(rows, at)
        pairs = (counts == 2) & (self._ends[rows] - start > 16)
        xs, ys = self._numbers("double", start[pairs]), self._numbers("double", start[pairs] + 8)
        self._store(path, rows[pairs], list(zip(xs, ys, strict=True)))

    def _strings(self, rows: Ints, start: Ints, end: Ints, *, keep: bool) -> list[str]:
        """Check that strings are UTF-8, and return them if `keep`. Only those beyond ASCII are decoded."""
        texts = _slices(self._latin1, start, end) if keep else []
        for index in np.flatnonzero(self._non_ascii_before[end] != self._non_ascii_before[start]).tolist():
            try:
                text = self._data[start[index] : end[index]].decode()
            except UnicodeDecodeError:
                self._skipped[rows[index]] = True
            else:
                if keep:
                    texts[index] = text
        return texts

    @cached_property
    def _latin1(self) -> str:
        return self._data.decode("latin-1")

    @cached_property
    def _non_ascii_before(self) -> NDArray[np.uint16]:
        """Counts that wrap around. No string is long enough for that to hide a difference."""
        counts = np.zeros(len(self._data) + 1, np.uint16)
        np.cumsum(self._bytes >> 7, dtype=np.uint16, out=counts[1:])
        return counts

    def _advance(self, rows: Ints, at: Ints, sizes: Ints | int) -> Ints:
        """Return new offsets. They never pass the end of their record."""
        invalid = (sizes < 0) | (sizes > self._ends[rows] - at)
        if invalid.any():
            self._skip(rows[invalid])
            sizes = np.where(invalid, 0, sizes)
        return at + sizes

    def _skip(self, rows: Ints) -> None:
        self._skipped[rows] = True

    def _store(self, path: str, rows: Ints, values: list[Any]) -> None:
        if len(rows) == len(self._sizes):
            self._columns[path] = values
            return
        column = self._columns.setdefault(path, [None] * len(self._sizes))
        for row, value in zip(rows.tolist(), values, strict=True):
            column[row] = value


def _slices(source: Any, starts: Ints, ends: Ints) -> list[Any]:
    return [source[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]


def _converted(values: list[Any], schema: Any) -> list[Any]:
    """Apply a logical type. Bytes without one stay bytes."""
    meaning = schema.get("meaning") if type(schema) is dict else None
    if not meaning:
        return values
    if (per_second := TIMESTAMPS.get(meaning)) and schema["type"] in ("int", "long"):
        if is_time(min(values), per_second) and is_time(max(values), per_second):
            return [Placeholder.TIME] * len(values)
        return [Placeholder.TIME if is_time(value, per_second) else Placeholder.OTHER for value in values]
    plain = [to_plain(value, schema) for value in values]
    return [Placeholder.OTHER if type(value) is dict else value for value in plain]
