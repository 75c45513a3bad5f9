"""Releases held events as fast as the consumers read them, so that no output partition gets a backlog."""

import math
from collections import Counter, deque
from collections.abc import Iterable, Mapping
from typing import NamedTuple

LAG_SECONDS = 2
"""The release keeps at most this much work waiting on an output partition, at the group's best speed."""
MIN_LAG_RECORDS = 100
"""The lag that is always allowed, since an idle consumer has not shown how fast it can read."""
MIN_SPEED = 1.1
"""The release is at least this much faster than the input arrives, so that it always ends."""
_ROOM_SHARE = 0.5
"""One step takes only part of the room, because other input partitions may be released too."""
_RATE_SECONDS = 1


class ReadRate:
    """Estimates from its commits how fast a group reads one partition."""

    def __init__(self) -> None:
        self._commits: deque[tuple[float, int]] = deque()

    def record(self, now: float, offset: int) -> None:
        commits = self._commits
        if commits and offset < commits[-1][1]:
            commits.clear()
        if not commits or offset > commits[-1][1]:
            commits.append((now, offset))
        while len(commits) > 2 and commits[-1][0] - commits[1][0] >= _RATE_SECONDS:
            commits.popleft()

    @property
    def per_second(self) -> float:
        (first_time, first), (last_time, last) = self._commits[0], self._commits[-1]
        return (last - first) / (last_time - first_time) if last_time > first_time else 0

    def lag(self, now: float, end: int) -> float:
        """Estimate the unread records. After a commit, a group is assumed to read on for one interval."""
        (first_time, _), (last_time, last) = self._commits[0], self._commits[-1]
        return end - last - self.per_second * min(now - last_time, last_time - first_time)


def rooms(rates: Mapping[int, ReadRate], ends: Mapping[int, int], now: float) -> dict[int, float]:
    """Return how many more records a group can take on each partition. It is negative on a late one.

    The group's fastest partition shows what it can do. Usually it has just read a backlog there.
    """
    capacity = max((rates[partition].per_second for partition in ends), default=0)
    allowed = max(MIN_LAG_RECORDS, LAG_SECONDS * capacity)
    return {partition: allowed - rates[partition].lag(now, end) for partition, end in ends.items()}


class ReleaseInputs(NamedTuple):
    """What the release of every input partition depends on, as numbers of records."""

    started: float
    room: Mapping[int, float]
    """By output partition. One that no protected group reads is left out."""
    input_ends: Mapping[int, int]
    input_lags: Mapping[int, int]


class Pacer:
    """Decides how many records of one input partition may be written now."""

    def __init__(self, partition: int, now: float) -> None:
        self._partition = partition
        self._destinations: Counter[int | None] = Counter()
        self._for_room = float(MIN_LAG_RECORDS)
        self._for_arrivals = 0.0
        self._input_end: int | None = None
        self._valid_after = self._had_room_at = now
        self._caught_up = False

    @property
    def allowance(self) -> int:
        return int(max(self._for_room, self._for_arrivals))

    def is_finished(self, now: float, timeout: float) -> bool:
        """Whether nothing is left to release, or the consumers have made no room for `timeout` seconds."""
        return self._caught_up or now - self._had_room_at > timeout

    def spend(self, destinations: Iterable[int | None]) -> None:
        """Note the output partition of each record that is about to be written."""
        counts = Counter(destinations)
        self._destinations += counts
        self._for_room = max(0, self._for_room - counts.total())
        self._for_arrivals = max(0, self._for_arrivals - counts.total())
        self._valid_after = math.inf

    def update(self, load: ReleaseInputs | None, now: float) -> None:
        """Renew the allowance. Call it only while no write is in flight."""
        self._valid_after = min(self._valid_after, now)
        if load is None or load.started <= self._valid_after:
            return  # It may not show the last write.
        self._valid_after = load.started
        end = load.input_ends.get(self._partition, self._input_end)
        if end is not None and self._input_end is not None:
            self._for_arrivals += MIN_SPEED * max(0, end - self._input_end)
        self._input_end = end
        lag = load.input_lags.get(self._partition)
        if self._destinations:
            self._for_room = self._fitting(load.room, math.inf if lag is None else lag)
        if self._for_room >= 1:
            self._had_room_at = now
        self._caught_up = lag is not None and lag <= max(self.allowance, MIN_LAG_RECORDS)

    def _fitting(self, room: Mapping[int, float], waiting: float) -> float:
        """Return how many records fit, if they are divided among the partitions like those before them."""
        total = self._destinations.total()
        limits = [
            _ROOM_SHARE * room[partition] * total / count
            for partition, count in self._destinations.items()
            if partition is not None and partition in room
        ]
        return max(0, min([*limits, waiting, 2.0**53]))
