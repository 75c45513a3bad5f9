"""Measures how unevenly a topic's traffic is divided among its partitions."""

import math
from collections.abc import Sequence
from typing import NamedTuple

SKEWED_CV = 0.5
SKEWED_PEAK = 2.0

# Chance alone gives a CV of one over the root of the mean count: 0.2 at this mean.
ENOUGH_MEAN = 25
# Among partitions that average less, chance never gives one so many.
ENOUGH_PEAK = 100


class Skew(NamedTuple):
    cv: float
    """The population standard deviation of the rates, over their mean."""
    peak_ratio: float
    """The busiest partition's rate, over the mean."""

    def exceeds(self, part: float = 1) -> bool:
        """Whether either figure is above this part of its threshold."""
        return self.cv > SKEWED_CV * part or self.peak_ratio > SKEWED_PEAK * part


def measure_skew(rates: Sequence[float | None], counts: Sequence[float | None]) -> Skew | None:
    """None until every partition has a rate, and where the records behind the rates are too few."""
    measured = [rate for rate in rates if rate is not None]
    records = [count for count in counts if count is not None]
    if not measured or len(measured) < len(rates):
        return None
    if sum(records) < ENOUGH_MEAN * len(records) and max(records) < ENOUGH_PEAK:
        return None
    mean = sum(measured) / len(measured)
    deviation = math.sqrt(sum((rate - mean) ** 2 for rate in measured) / len(measured))
    return Skew(deviation / mean, max(measured) / mean)
