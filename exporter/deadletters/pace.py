"""How fast a replay sends: at its rate, and slower while the destination's lag grows."""

from dataclasses import dataclass, field

MAX_BATCH = 100
"""The most that a crash can make a later replay send again."""
_SLOWEST = 1 / 64


@dataclass
class Pace:
    limit: float
    tolerance: int
    """A group's lag may rise this far above its lowest since the job began."""
    share: float = 1
    _last: dict[str, int] = field(default_factory=dict)
    _lowest: dict[str, int] = field(default_factory=dict)

    @property
    def rate(self) -> float:
        return self.limit * self.share

    @property
    def batch(self) -> int:
        return max(1, min(MAX_BATCH, int(self.rate / 4)))

    def observe(self, lags: dict[str, int]) -> None:
        """Take one poll's lag of each group that reads a destination."""
        growing = any(
            lag > self._last[group] and lag > self._lowest[group] + self.tolerance
            for group, lag in lags.items()
            if group in self._last
        )
        if lags:
            self.share = max(self.share / 2, _SLOWEST) if growing else min(self.share * 1.5, 1)
        self._last |= lags
        self._lowest |= {group: min(lag, self._lowest.get(group, lag)) for group, lag in lags.items()}
