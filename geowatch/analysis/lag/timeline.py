"""Keeps a topic's end offsets over time. They give its rates, and the time when an offset was written."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

RECENT_POLLS = 30
"""Each of these is kept. Older ones are thinned to `OLD_STEP` seconds apart, for `KEPT_SECONDS`."""
OLD_STEP = 60
KEPT_SECONDS = 3600
RATE_POLLS = 12
RATE_SECONDS = 31

Floats = NDArray[np.float64]


class Flow(NamedTuple):
    """What each partition took in lately; None until it has answered twice."""

    rates: list[float | None]
    counts: list[float | None]


class Bracket(NamedTuple):
    """A record's age in seconds, as far as the polls show it."""

    least: float
    most: float | None
    """None if the record is older than every poll."""
    likely: float | None


@dataclass(frozen=True)
class Timeline:
    times: Floats
    ends: Floats
    """A row for each time and a column for each partition; NaN where it did not answer."""

    @classmethod
    def empty(cls, partitions: int) -> Self:
        return cls(np.empty(0), np.empty((0, partitions)))

    def contradicts(self, ends: Sequence[int | None]) -> bool:
        """Whether an end has moved back, as it does when a topic is made again."""
        return bool((self.ends[-RECENT_POLLS:] > np.array(ends, dtype=float)).any())

    def extended(self, now: float, ends: Sequence[int | None]) -> "Timeline":
        keep = self.times >= now - KEPT_SECONDS
        keep[-RECENT_POLLS:] = True
        leaving = len(self.times) - RECENT_POLLS
        if leaving >= 0:
            crowded = leaving > 0 and self.times[leaving] - self.times[leaving - 1] < OLD_STEP
            keep[leaving] = not crowded and self.times[leaving] >= now - KEPT_SECONDS
        row = np.array([ends], dtype=float)
        return Timeline(np.append(self.times[keep], now), np.concatenate((self.ends[keep], row)))

    def flow(self) -> Flow:
        rows = int((self.times >= self.times[-1] - RATE_SECONDS).sum())
        rows = min(max(rows, 2), RATE_POLLS + 1)
        times, ends = self.times[-rows:], self.ends[-rows:]
        first = (~np.isnan(ends)).argmax(axis=0)
        seconds = times[-1] - times[first]
        seconds[seconds <= 0] = np.nan
        rates = (ends[-1] - ends[first, np.arange(ends.shape[1])]) / seconds
        return Flow(known(rates), known(np.round(rates * seconds)))

    def ages(self, columns: Sequence[int], offsets: Sequence[int]) -> list[Bracket]:
        """For one offset in each of these partitions, all of them below the latest end."""
        if not columns:
            return []
        ends, wanted, each = self.ends[:, columns], np.array(offsets, dtype=float), np.arange(len(columns))
        ago = self.times[-1] - self.times
        unwritten = ends <= wanted
        after = (ends > wanted).argmax(axis=0)
        before = len(ago) - 1 - unwritten[::-1].argmax(axis=0)
        most = np.where(unwritten.any(axis=0), ago[before], np.nan)
        written = np.maximum(ends[after, each] - ends[before, each], 1)
        # Records are taken to arrive evenly between two polls, each in the middle of its slot.
        part = (wanted - ends[before, each] + 0.5) / written
        likely = most - part * (most - ago[after])
        return list(map(Bracket, ago[after].tolist(), known(most), known(likely)))


def known(values: NDArray[np.floating]) -> list[float | None]:
    """None in place of NaN."""
    return [value if value == value else None for value in values.tolist()]
