"""Array types and helpers for lag. A table has a row for each group and a column for each partition.

NaN means unknown. Offsets are doubles, which are exact up to 2**53.
"""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Flags = NDArray[np.bool_]
Indexes = NDArray[np.intp]


class GroupArrays:
    """State that is kept between polls. Every attribute is an array with a row for each group."""

    def __init__(self, groups: int, partitions: int) -> None:
        raise NotImplementedError

    def with_rows(self, old_rows: Indexes, partitions: int) -> Self:
        """Return the state for a new list of groups. `old_rows` has their old rows, or -1 if new."""
        result, kept = type(self)(len(old_rows), partitions), old_rows >= 0
        for name, array in vars(result).items():
            array[kept] = getattr(self, name)[old_rows[kept]]
        return result


def push(recent: Floats, where: Flags, values: Floats | float) -> None:
    """Append a value to each chosen series and drop its oldest. The series run along the last axis."""
    chosen = recent[where]
    chosen[:, :-1] = chosen[:, 1:]
    chosen[:, -1] = values[where] if isinstance(values, np.ndarray) else values
    recent[where] = chosen


def divide(dividend: Floats, divisor: Floats) -> Floats:
    """Divide, with NaN where the divisor is not positive."""
    return dividend / np.where(divisor > 0, divisor, np.nan)


def total(values: Floats) -> float | None:
    """Add up the known values. Return None if there is none."""
    present = values[values == values]
    return float(present.sum()) if len(present) else None


def optional(value: float) -> float | None:
    return float(value) if value == value else None


def optionals(values: Floats) -> list[float | None]:
    return [value if value == value else None for value in values.tolist()]


def optional_ints(values: Floats) -> list[int | None]:
    return [round(value) if value == value else None for value in values.tolist()]
