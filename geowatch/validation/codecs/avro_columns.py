"""The fast path for Avro: walks the schema once for a whole batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from geowatch.config.rules import RuleSettings
from geowatch.validation.codecs.avro_types import (
    FIXED_SIZES,
    TIMESTAMPS,
    NamedTypes,
    is_time,
    kind_of,
    to_plain,
)
from geowatch.validation.codecs.codec import Columns, Placeholder, WantedPaths
from geowatch.validation.codecs.columns import MAX_ITEMS, MAX_STEPS, ColumnReader, Ints, unzigzag

_NUMBER_TYPES = {"boolean": "?", "float": "<f4", "double": "<f8"}


class AvroColumnReader(ColumnReader):
    def __init__(
        self,
        values: Sequence[bytes],
        start: int,
        paths: WantedPaths,
        named: NamedTypes,
        limits: RuleSettings,
    ) -> None:
        super().__init__(values, start, paths)
        self._named, self._max_depth = named, limits.max_depth

    def read(self, root: Any) -> Columns:
        rows = np.flatnonzero(~self._skipped)
        ends = self._walk(root, rows, self._starts[rows], "", 1)
        self._skip(rows[ends != self._ends[rows]])
        return self._result()

    def _walk(self, schema: Any, rows: Ints, at: Ints, path: str | None, depth: int) -> Ints:
        """Read one value of each record, and return where it ends. Items of arrays and maps have no path."""
        kind, schema = kind_of(schema, self._named)
        is_container = kind in ("record", "error", "array", "map")
        # A step reads at most one value of a record, so no record can pass the reference path's limit.
        self._steps += 1
        if self._steps > MAX_STEPS or (is_container and depth > self._max_depth):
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
            self._store(wanted, rows, Placeholder.OTHER)
        if kind == "array":
            if wanted and kind_of(schema["items"], self._named)[0] == "double":
                counts, start = self._longs(rows, at)
                self._store_pairs(wanted, rows[counts == 2], start[counts == 2])
            return self._blocks(schema["items"], rows, at, depth, has_keys=False)
        if kind == "map":
            if self._leads_inside(path):
                self._skip(rows)
            return self._blocks(schema["values"], rows, at, depth, has_keys=True)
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

    def _blocks(self, items: Any, rows: Ints, at: Ints, depth: int, *, has_keys: bool) -> Ints:
        """Pass over arrays or maps that have at most one block, as nearly all writers make them."""
        counts, at = self._longs(rows, at)
        self._skip(rows[(counts < 0) | (counts > MAX_ITEMS)])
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
        values: Any = None
        if kind in ("int", "long"):
            values, end = self._longs(rows, at)
        elif kind == "enum":
            indexes, end = self._indexes(rows, at, len(schema["symbols"]))
            values = np.array([*schema["symbols"], None], object)[indexes] if path else None
        elif kind in FIXED_SIZES:
            end = self._advance(rows, at, FIXED_SIZES[kind])
            values = self._fixed(_NUMBER_TYPES[kind], at) if path else None
        else:
            sizes, at = (schema["size"], at) if kind == "fixed" else self._longs(rows, at)
            end = self._advance(rows, at, sizes)
            if kind == "string":
                self._check_utf8(rows, at, end)
            if path:
                values = self._texts(path, at, end) if kind == "string" else self._blobs(at, end)
        if path:
            self._store(path, rows, _converted(values, schema))
        return end

    def _longs(self, rows: Ints, at: Ints) -> tuple[Ints, Ints]:
        numbers, end = self._varints(rows, at)
        return unzigzag(numbers), end

    def _indexes(self, rows: Ints, at: Ints, choices: int) -> tuple[Ints, Ints]:
        """Read indexes of a union or an enum. An invalid one becomes `choices`."""
        indexes, at = self._longs(rows, at)
        invalid = (indexes < 0) | (indexes >= choices)
        self._skip(rows[invalid])
        indexes[invalid] = choices
        return indexes, at


def _converted(values: Any, schema: Any) -> Any:
    """Apply a logical type. Bytes without one stay bytes."""
    meaning = schema.get("meaning") if type(schema) is dict else None
    if not meaning:
        return values
    per_second = TIMESTAMPS.get(meaning)
    if per_second and schema["type"] in ("int", "long"):
        return np.array([Placeholder.OTHER, Placeholder.TIME])[is_time(values, per_second).astype(int)]
    plain = (to_plain(value, schema) for value in values.tolist())
    return np.fromiter((Placeholder.OTHER if type(value) is dict else value for value in plain), object)
