"""Keeps verdicts from flapping, and keeps a short burst from raising an alarm."""

import numpy as np

from geowatch.analysis.lag.arrays import Floats
from geowatch.analysis.lag.verdict import Diagnosis, GroupFacts
from geowatch.api.state import Verdict

CONFIRMING_POLLS = 3
GROWTH_LASTS = 1 / 3
"""A backlog must grow for this part of `stall_after` before anything is blamed for it."""
GROWTH_POLLS = 12
"""The backlog must then be at its highest of this many polls."""

_GROWTH = ("skewed", "under_scaled", "slow_consumer")


class Confirmation:
    """Holds one group's verdict on one topic."""

    def __init__(self) -> None:
        self.verdict: Verdict = "unknown"
        self._doubts = 0
        self._growing_since = 0.0
        self._backlogs: list[Floats] = []
        """The backlogs at the polls that found growth, while it is not yet confirmed."""

    def confirm(self, now: float, finding: Diagnosis, group: GroupFacts) -> Diagnosis | None:
        """Return the finding to publish, or None if the previous one stays for now."""
        if self.verdict in _GROWTH and finding.cause == "commit_overdue":
            return None  # A restart does not end an overload. If no commit comes, a stall follows.
        self._doubts += 1
        if finding.verdict not in _GROWTH or self.verdict in _GROWTH:
            self._backlogs = []
        elif self._growth_lasts(now, finding, group):
            self._doubts = CONFIRMING_POLLS
        else:
            recent = now - self._growing_since < group.thresholds.stall_after
            if recent and self.verdict == "healthy":
                return None
            if recent and self.verdict == "unknown":
                return Diagnosis("unknown", "learning", finding.partitions)
            finding = Diagnosis("behind", "backlog", finding.partitions)
        if self.verdict not in (finding.verdict, "unknown") and self._doubts < CONFIRMING_POLLS:
            return None
        self.verdict, self._doubts = finding.verdict, 0
        return finding

    def _growth_lasts(self, now: float, finding: Diagnosis, group: GroupFacts) -> bool:
        """A trend takes several polls to turn, so it still shows growth after a burst has ended."""
        if not self._backlogs:
            self._growing_since = now
        self._backlogs = [*self._backlogs[1 - GROWTH_POLLS :], group.signals.backlog.copy()]
        if now - self._growing_since < GROWTH_LASTS * group.thresholds.stall_after:
            return False
        totals = np.nansum(np.array(self._backlogs)[:, finding.partitions], axis=1, dtype=float)
        # A group that is losing records has a level backlog, because retention moves its commit.
        losing = group.figures.retention_seconds[finding.partitions] < group.thresholds.behind_after
        return bool(totals[0] < totals[-1] == totals.max() or losing.any())
