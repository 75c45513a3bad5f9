"""Keeps verdicts from flapping, and keeps a short burst from raising an alarm."""

import numpy as np

from geowatch.analysis.lag.verdict import Finding, GroupFacts
from geowatch.api.state import Verdict

CONFIRMING_POLLS = 3
GROWTH_LASTS = 1 / 3
"""A backlog must grow for this part of `stall_after` before that is critical."""

_CRITICAL_GROWTH = ("skewed", "under_scaled")


class Confirmation:
    """Holds one group's verdict on one topic."""

    def __init__(self) -> None:
        self.verdict: Verdict = "unknown"
        self._doubts = 0
        self._growing_since: float | None = None
        self._first_backlog = self._peak_backlog = 0.0

    def confirm(self, now: float, finding: Finding, group: GroupFacts) -> Finding | None:
        """Return the finding to publish, or None if the previous one stays for now."""
        if finding.verdict not in _CRITICAL_GROWTH or self.verdict in _CRITICAL_GROWTH:
            self._growing_since = None
        elif (growing_for := self._unconfirmed_growth(now, group)) is not None:
            if self.verdict == "healthy" and growing_for < group.thresholds.stall_after:
                self._doubts += 1
                return None
            if self.verdict == "unknown" and growing_for < group.thresholds.stall_after:
                return Finding("unknown", "learning", finding.partitions)
            finding = Finding("behind", "backlog", finding.partitions)
        else:
            self._doubts = CONFIRMING_POLLS
        self._doubts += 1
        if self.verdict not in (finding.verdict, "unknown") and self._doubts < CONFIRMING_POLLS:
            return None
        self.verdict, self._doubts = finding.verdict, 0
        return finding

    def _unconfirmed_growth(self, now: float, group: GroupFacts) -> float | None:
        """Return for how long growth has been found, or None once it has lasted and reaches a new high.

        A trend takes several polls to turn, so it still shows growth for a while after a burst has ended.
        """
        backlog = float(np.nansum(group.signals.backlog[~group.figures.not_assigned]))
        if self._growing_since is None:
            self._growing_since, self._first_backlog, self._peak_backlog = now, backlog, backlog
        growing_for, self._peak_backlog = now - self._growing_since, max(self._peak_backlog, backlog)
        # A group that is losing records has a level backlog, because retention moves its commit.
        losing = (group.figures.retention_seconds < group.thresholds.behind_after).any()
        rising = losing or self._first_backlog < backlog == self._peak_backlog
        return None if rising and growing_for >= GROWTH_LASTS * group.thresholds.stall_after else growing_for
