"""Tracks the open transactions on a topic, and learns how long they usually stay open."""

import numpy as np

from geowatch.analysis.lag.arrays import Floats
from geowatch.analysis.lag.offsets import ASSUMED_COMMIT_INTERVAL, TRANSACTION_TIMEOUT

FEWEST_CLOSINGS = 2
"""The first transaction that is seen to end may have started before the first poll."""


class Transactions:
    def __init__(self, partitions: int) -> None:
        self.first_offset = np.full(partitions, np.nan)
        """Where the oldest open transaction of each partition starts. NaN if none is open."""
        self.open_for = np.full(partitions, np.nan)
        self.usual_seconds = 0.0
        """The longest that a transaction has lately stayed open. It is 0 if none was seen."""
        self._open_since = np.full(partitions, np.nan)
        self._stable = np.full(partitions, np.nan)
        self._closings = 0
        self._longest: list[tuple[float, float]] = []
        """Recent lengths with their times. The lengths fall, since a longer one replaces those before it."""

    def update(self, now: float, end: Floats, stable: Floats, stall_after: float) -> Floats:
        """Take in one poll. Return the stable ends, with the last known state where `stable` is NaN."""
        stable = np.where(np.isnan(stable), np.fmin(self.first_offset, end), stable)
        moved, is_open = stable > self._stable, stable < end
        self._closings += bool(moved.any())
        lengths = now - self._open_since[moved]
        memory = TRANSACTION_TIMEOUT * stall_after
        self._remember(now, float(lengths[lengths < memory].max(initial=0)), memory)
        self._open_since = np.where(is_open, np.where(moved, now, np.fmin(self._open_since, now)), np.nan)
        self._stable, self.first_offset = stable, np.where(is_open, stable, np.nan)
        self.open_for = now - self._open_since
        self.usual_seconds = self._longest[0][1]
        if self._closings < FEWEST_CLOSINGS and (self.usual_seconds or is_open.any()):
            self.usual_seconds = ASSUMED_COMMIT_INTERVAL * stall_after
        return stable

    def _remember(self, now: float, seconds: float, memory: float) -> None:
        longer = [(at, length) for at, length in self._longest if length > seconds and now - at < memory]
        self._longest = [*longer, (now, seconds)]
