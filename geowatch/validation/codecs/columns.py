"""The base of the fast paths for Avro and Protobuf, which read a whole batch with array operations.

Each step reads one field of all the records that have it. A record that is invalid, large or unusual is
skipped, and the reference path reads it.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from geowatch.validation.codecs.codec import Columns, Placeholder, WantedPaths

Ints = NDArray[np.int64]
Objects = NDArray[np.object_]

MAX_STEPS = 2000
MAX_ITEMS = 32
"""The most items in a list or a map. Each item takes a step for the whole batch."""
_MAX_RECORD_BYTES = 32 << 10
_MAX_COMPARED_BYTES = 32
_MAX_ASCII_TEST_BYTES = 64
_HIGH_BITS = np.array([int.from_bytes(b"\x80" * size) for size in range(9)], np.uint64)
"""Masks for the first 0 to 8 bytes of a word. ASCII has none of these bits."""
_PADDING = bytes(_MAX_COMPARED_BYTES)


class ColumnReader:
    """In its methods, `rows` are indexes of records, and `at` are their offsets in the joined values."""

    def __init__(self, values: Sequence[bytes], start: int, paths: WantedPaths) -> None:
        self._paths, self._presence_only = paths
        self._data = b"".join([*values, _PADDING])
        self._bytes = np.frombuffer(self._data, np.uint8)
        sizes = np.fromiter(map(len, values), np.int64, len(values))
        self._ends = np.cumsum(sizes)
        self._starts = self._ends - sizes + start
        self._skipped = sizes > _MAX_RECORD_BYTES
        self._columns: dict[str, Objects] = {}
        self._steps = 0

    def _result(self) -> Columns:
        for column in self._columns.values():
            column[self._skipped] = None
        return {path: column.tolist() for path, column in self._columns.items()}

    def _skip(self, rows: Ints) -> None:
        self._skipped[rows] = True

    def _store(self, path: str, rows: Ints, values: Any) -> None:
        """Store an array with a value for each row, or one value for all."""
        if path not in self._columns:
            self._columns[path] = np.empty(len(self._ends), object)
        self._columns[path][rows] = values

    def _store_pairs(self, path: str, rows: Ints, at: Ints) -> None:
        """Store two doubles as a complex number, which is much cheaper to make than a tuple."""
        self._store(path, rows, self._fixed("<c16", at))

    def _leads_inside(self, path: str | None) -> bool:
        """Return whether a wanted path continues inside the value at this path."""
        return path is not None and any(not path or other.startswith(f"{path}.") for other in self._paths)

    def _advance(self, rows: Ints, at: Ints, sizes: Ints | int) -> Ints:
        """Return new offsets. They never pass the end of their record."""
        invalid = (sizes < 0) | (sizes > self._ends[rows] - at)
        if invalid.any():
            self._skip(rows[invalid])
            sizes = np.where(invalid, 0, sizes)
        return at + sizes

    def _varints(self, rows: Ints, at: Ints) -> tuple[Ints, Ints]:
        """Return the 64 bits of each varint, and where it ends."""
        byte = self._bytes[at]
        numbers = (byte & 0x7F).astype(np.int64)
        longer = np.flatnonzero(byte > 0x7F)
        if not len(longer):
            return numbers, self._advance(rows, at, 1)
        sizes = np.ones(len(at), np.int64)
        for size in range(1, 10):
            byte = self._bytes[at[longer] + size]
            numbers[longer] |= (byte & 0x7F).astype(np.int64) << 7 * size
            sizes[longer] = size + 1
            # The tenth byte holds only the last bit.
            longer = longer[byte > (0x7F if size < 9 else 1)]
            if not len(longer):
                break
        self._skip(rows[longer])
        return numbers, self._advance(rows, at, sizes)

    def _fixed(self, dtype: str, at: Ints) -> NDArray[Any]:
        at_every_offset = np.ndarray(len(self._data) - len(_PADDING) + 1, dtype, self._data, strides=(1,))
        values: NDArray[Any] = at_every_offset[at]
        return values

    def _check_utf8(self, rows: Ints, starts: Ints, ends: Ints) -> None:
        """Test short strings for ASCII, eight bytes at a time. Only the others need to be decoded."""
        sizes = ends - starts
        unsure = sizes > _MAX_ASCII_TEST_BYTES
        for offset in range(0, min(sizes.max(), _MAX_ASCII_TEST_BYTES), 8):
            words = self._fixed("<u8", np.minimum(starts + offset, ends))
            unsure |= words & _HIGH_BITS[np.clip(sizes - offset, 0, 8)] != 0
        for row, text in zip(rows[unsure].tolist(), self._blobs(starts[unsure], ends[unsure]), strict=True):
            try:
                text.decode()
            except UnicodeDecodeError:
                self._skipped[row] = True

    def _blobs(self, starts: Ints, ends: Ints) -> Objects:
        data = self._data
        blobs = [data[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]
        return np.fromiter(blobs, object, len(blobs))

    def _texts(self, path: str, starts: Ints, ends: Ints) -> Objects:
        """Decode strings. All that equal the middle one share one object: a CRS rarely varies."""
        if path in self._presence_only:
            return np.where(ends > starts, np.array(Placeholder.TEXT, object), np.array("", object))
        data, texts = self._data, np.empty(len(starts), object)
        usual = data[starts[len(starts) // 2] : ends[len(starts) // 2]]
        is_usual = np.zeros(len(starts), bool)
        if 0 < len(usual) <= _MAX_COMPARED_BYTES:
            is_usual = (ends - starts == len(usual)) & (self._fixed(f"S{len(usual)}", starts) == usual)
            texts[is_usual] = np.array([usual.decode(errors="replace")], object)
        pairs = zip(starts[~is_usual].tolist(), ends[~is_usual].tolist(), strict=True)
        texts[~is_usual] = np.fromiter([data[a:b].decode("utf-8", "replace") for a, b in pairs], object)
        return texts


def unzigzag(numbers: Ints) -> Ints:
    return (numbers.view(np.uint64) >> np.uint64(1)).view(np.int64) ^ -(numbers & 1)
