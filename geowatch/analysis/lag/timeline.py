"""Keeps a topic's end offsets over time. They give its rates, and the time when an offset was written."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from geowatch.analysis.lag.arrays import Floats, divide

RECENT_POLLS = 30
"""Each of these is kept. Older ones are thinned to `OLD_STEP` seconds apart, for `KEPT_SECONDS`."""
OLD_STEP = 60
KEPT_SECONDS = 3600
RATE_POLLS = 12
RATE_SECONDS = 31


class Flow(NamedTuple):
    """What each partition received lately. It is unknown until the partition has answered twice."""

    rates: Floats
    counts: Floats


class AgeRange(NamedTuple):
    """The ages of records in seconds, as far as the polls show them."""

    least: Floats
    most: Floats
    """NaN if the record is older than every poll."""
    likely: Floats


@dataclass(frozen=True)
class Timeline:
    times: Floats
    ends: Floats
    """A row for each time and a column for each partition."""

    @classmethod
    def empty(cls, partitions: int) -> Self:
        return cls(np.empty(0), np.empty((0, partitions)))

    def contradicts(self, ends: Floats) -> bool:
        """Whether an end has moved back, as it does when a topic is created again."""
        return bool((self.ends[-RECENT_POLLS:] > ends).any())

    def extended(self, now: float, ends: Floats) -> "Timeline":
        keep = self.times >= now - KEPT_SECONDS
        keep[-RECENT_POLLS:] = True
        leaving = len(self.times) - RECENT_POLLS
        if leaving >= 0:
            crowded = leaving > 0 and self.times[leaving] - self.times[leaving - 1] < OLD_STEP
            keep[leaving] = not crowded and self.times[leaving] >= now - KEPT_SECONDS
        return Timeline(np.append(self.times[keep], now), np.concatenate((self.ends[keep], ends[None])))

    def flow(self) -> Flow:
        rows = self._rate_rows()
        times, ends = self.times[-rows:], self.ends[-rows:]
        first = (~np.isnan(ends)).argmax(axis=0)
        seconds = times[-1] - times[first]
        rates = divide(ends[-1] - ends[first, np.arange(ends.shape[1])], seconds)
        return Flow(rates, np.round(rates * seconds))

    def sustained_share(self) -> float:
        """Return the part of the topic's rate that still arrived in the last third of the rate's period."""
        rows = self._rate_rows()
        times, ends = self.times[-rows:], self.ends[-rows:]
        written = ends[:, ~np.isnan(ends).any(axis=0)].sum(axis=1)
        if len(times) < 3 or written[-1] == written[0] or times[-1] == times[-2]:
            return 1
        late = -1 - max((len(times) - 1) // 3, 1)
        whole_rate = (written[-1] - written[0]) / (times[-1] - times[0])
        return min(float((written[-1] - written[late]) / (times[-1] - times[late]) / whole_rate), 1)

    def ages(self, offsets: Floats) -> AgeRange:
        """Date a table of offsets. For an offset that is not yet written, `most` is not above `least`."""
        ends, columns, wanted = self.ends.T, np.arange(self.ends.shape[1]), offsets[..., None]
        ago = self.times[-1] - self.times
        after = (ends > wanted).argmax(axis=-1)
        unwritten = ends[:, ::-1] <= wanted
        before = len(ago) - 1 - unwritten.argmax(axis=-1)
        end_before = ends[columns, before]
        most = np.where(end_before <= offsets, ago[before], np.nan)
        # Records are assumed to arrive evenly between two polls, each in the middle of its slot.
        part = (offsets - end_before + 0.5) / np.maximum(ends[columns, after] - end_before, 1)
        return AgeRange(ago[after], most, most - part * (most - ago[after]))

    def _rate_rows(self) -> int:
        return min(max(int((self.times >= self.times[-1] - RATE_SECONDS).sum()), 2), RATE_POLLS + 1)
