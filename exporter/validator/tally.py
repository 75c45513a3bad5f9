"""What workers count. They report only what is new, so the sums outlive any worker."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import accumulate

LATENCY_BOUNDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 15, 60, 300, 1800, 7200, 86400)
"""In seconds; one more bucket holds the rest."""


@dataclass
class Tally:
    valid: int = 0
    rejections: Counter[str] = field(default_factory=Counter)
    warnings: Counter[str] = field(default_factory=Counter)
    partition_rejections: Counter[int] = field(default_factory=Counter)
    latencies: Counter[int] = field(default_factory=Counter)
    """By the index of the bucket."""
    latency_sum: float = 0
    rekeyed: int = 0
    pointers: int = 0
    delivery_errors: int = 0

    @property
    def rejected(self) -> int:
        return self.rejections.total()

    @property
    def events(self) -> int:
        return self.valid + self.rejected

    def reject(self, rule: str, partition: int) -> None:
        self.rejections[rule] += 1
        self.partition_rejections[partition] += 1

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(**{name: mine + getattr(other, name) for name, mine in vars(self).items()})

    def __sub__(self, other: "Tally") -> "Tally":
        return Tally(**{name: mine - getattr(other, name) for name, mine in vars(self).items()})

    def latencies_up_to(self) -> list[int]:
        """The count at or below each bound, and last the count of all."""
        return list(accumulate(self.latencies[index] for index in range(len(LATENCY_BOUNDS) + 1)))

    def latency(self, quantile: float) -> float | None:
        """Interpolated within its bucket, as Prometheus does; at most the last bound."""
        wanted = quantile * self.latencies.total()
        if not wanted:
            return None
        floor, below = 0.0, 0
        for bound, count in zip(LATENCY_BOUNDS, self.latencies_up_to(), strict=False):
            if count >= wanted:
                return floor + (bound - floor) * (wanted - below) / (count - below)
            floor, below = bound, count
        return floor
