"""Holds a group's commits as arrays, so that thousands of groups cost little to read and to judge.

This is apart from `types`, because producers import that through `geowatch.routing`, which loads no numpy.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from geowatch.brokers.types import Commit, Partition

UNKNOWN = -1

Integers = NDArray[np.int64]


class CommitArrays(NamedTuple):
    """One group's commits on one topic. Each array has an item for each partition that has a commit."""

    partitions: Integers
    """The partition numbers, in any order."""
    offsets: Integers
    """The offset of the first unfinished record. UNKNOWN if the broker cannot count it."""
    positions: NDArray[Any]
    """The position of that record, or a lower one. Python integers where positions can exceed 64 bits."""
    lags: Integers | None = None
    """For a share group only: the broker's count of unfinished records, or UNKNOWN.

    A share group finishes records in any order, and the broker stores its offset late. So this is often
    less than the distance from the offset to the end.
    """
    lost: Integers | None = None
    """The running total of records that were deleted before the group read them, if the broker can tell."""

    @classmethod
    def of(cls, commits: Mapping[int, Commit], lost: Mapping[int, int] | None = None) -> Self:
        """Make the arrays from values by partition number."""
        return cls(
            np.array(list(commits), np.int64),
            np.array([UNKNOWN if c.offset is None else c.offset for c in commits.values()], np.int64),
            np.array([commit.position for commit in commits.values()], object),
            lost=None if lost is None else np.array([lost[number] for number in commits], np.int64),
        )


def to_arrays(
    commits: Mapping[Partition, Commit], lost: Mapping[Partition, int] | None = None
) -> dict[str, CommitArrays]:
    """Convert one group's commits to arrays by topic."""
    by_topic: dict[str, dict[int, Commit]] = {}
    for (topic, number), commit in commits.items():
        by_topic.setdefault(topic, {})[number] = commit
    return {
        topic: CommitArrays.of(found, None if lost is None else {n: lost[Partition(topic, n)] for n in found})
        for topic, found in by_topic.items()
    }


def from_arrays(by_topic: Mapping[str, CommitArrays]) -> dict[Partition, Commit]:
    """Convert one group's arrays to a commit for each partition."""
    return {
        Partition(topic, number): Commit(None if offset == UNKNOWN else offset, position)
        for topic, arrays in by_topic.items()
        for number, offset, position in zip(
            arrays.partitions.tolist(), arrays.offsets.tolist(), arrays.positions.tolist(), strict=True
        )
    }
