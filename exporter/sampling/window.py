"""Keeps one topic's recent polls, and the runs that were sampled between them."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from geowatch.analysis.attribution.sample import Fetch, Ints, Sample, pool
from geowatch.brokers import Watermarks


class PollInterval(NamedTuple):
    """What was written to a partition between two polls."""

    earlier: Watermarks
    later: Watermarks
    since: float

    @property
    def written(self) -> int:
        return self.later.end - self.earlier.end


@dataclass(frozen=True)
class _Span:
    since: float
    """On the wall clock, to compare with the time of a change to the salted set."""
    seconds: float
    written: Ints
    fetches: list[Fetch] = field(default_factory=list)


@dataclass(frozen=True)
class WindowContents:
    """A window as it stood at one moment, for another thread to work on."""

    partitions: int
    spans: tuple[_Span, ...]

    def sample(self) -> Sample:
        seconds = sum(span.seconds for span in self.spans)
        written = sum((span.written for span in self.spans), np.zeros(self.partitions))
        fetches = [fetch for span in self.spans for fetch in span.fetches]
        return pool(fetches, written / (seconds or 1), self.spans[0].since if self.spans else 0, seconds)


class Window:
    def __init__(self, partitions: int) -> None:
        self._spans: deque[_Span] = deque()
        self._seconds = 0.0
        self._watermarks: dict[int, tuple[Watermarks, float]] = {}
        self._unsampled = np.zeros(partitions, int)
        """Records written to each partition since it was last sampled."""
        self._written = np.zeros(partitions, int)

    def advance(
        self, logs: Mapping[int, Watermarks], now: float, seconds: float, length: float
    ) -> dict[int, PollInterval]:
        """Add a poll made at the wall time `now`, `seconds` after the last; keep `length` seconds."""
        first = not self._watermarks
        intervals = {}
        written = np.zeros_like(self._written)
        for number, log in logs.items():
            earlier, since = self._watermarks.get(number, (log, now))
            self._watermarks[number] = (log, now)
            if log.end > earlier.end:
                intervals[number] = PollInterval(earlier, log, since)
                written[number] = log.end - earlier.end
        if not first:
            self._append(_Span(now - seconds, seconds, written), length)
        return intervals

    def _append(self, span: _Span, length: float) -> None:
        if not self._written.any():
            # Drop the idle time before traffic began, which would make its rates too low.
            self._spans.clear()
            self._seconds = 0
        self._spans.append(span)
        self._seconds += span.seconds
        self._written += span.written
        while len(self._spans) > 1 and self._seconds - self._spans[0].seconds >= length:
            oldest = self._spans.popleft()
            self._seconds -= oldest.seconds
            self._written -= oldest.written
        self._unsampled = np.minimum(self._unsampled + span.written, self._written)

    def unsampled(self, partition: int) -> int:
        """Count the records that the partition's next fetches represent."""
        return int(self._unsampled[partition])

    def add(self, partition: int, fetches: list[Fetch]) -> None:
        """Add runs from the latest poll interval."""
        self._spans[-1].fetches.extend(fetches)
        self._unsampled[partition] = 0

    def contents(self) -> WindowContents:
        return WindowContents(len(self._written), tuple(self._spans))
