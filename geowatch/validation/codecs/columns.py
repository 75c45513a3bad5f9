"""The base of the fast paths for Avro and Protobuf, which read a whole batch with array operations.

Each step reads one field of all the records that have it. A record that is invalid, large or unusual is
skipped, and the reference path reads it.
"""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from geowatch.validation.codecs.codec import Columns

Ints = NDArray[np.int64]
Objects = NDArray[np.object_]

MAX_STEPS = 2000
MAX_ITEMS = 32
"""The most items in a list or a map. Each item takes a step for the whole batch."""
_MAX_RECORD_BYTES = 32 << 10
_MAX_COMPARED_BYTES = 32
_PADDING = bytes(_MAX_COMPARED_BYTES)


class ColumnReader:
    """In its methods, `rows` are indexes of records, and `at` are their offsets in the joined values."""

    def __init__(self, values: Sequence[bytes], start: int, paths: Collection[str]) -> None:
        self._paths = paths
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
        beyond_ascii = np.flatnonzero(self._high_bytes_before[ends] != self._high_bytes_before[starts])
        for row, text in zip(
            rows[beyond_ascii].tolist(), self._blobs(starts[beyond_ascii], ends[beyond_ascii]), strict=True
        ):
            try:
                text.decode()
            except UnicodeDecodeError:
                self._skipped[row] = True

    @cached_property
    def _high_bytes_before(self) -> NDArray[np.uint16]:
        """Counts that wrap around. No record is long enough for that to hide a difference."""
        counts = np.zeros(len(self._data) + 1, np.uint16)
        np.cumsum(self._bytes >> 7, dtype=np.uint16, out=counts[1:])
        return counts

    def _blobs(self, starts: Ints, ends: Ints) -> Objects:
        data = self._data
        blobs = [data[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]
        return np.fromiter(blobs, object, len(blobs))

    def _texts(self, starts: Ints, ends: Ints) -> Objects:
        """Decode strings. All that equal the middle one share one object: a CRS rarely varies."""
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
