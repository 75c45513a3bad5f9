"""Measures how unevenly a topic's traffic is divided among its partitions."""

from typing import NamedTuple

import numpy as np

from geowatch.analysis.lag.arrays import Floats
from geowatch.api.state import SKEWED_CV, SKEWED_PEAK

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


def measure_skew(rates: Floats, counts: Floats) -> Skew | None:
    """Return None until every partition has a rate, and while `counts` holds too few records to tell."""
    if np.isnan(rates).any() or not rates.any():
        return None
    if not (counts.mean() >= ENOUGH_MEAN or counts.max() >= ENOUGH_PEAK):
        return None
    mean = rates.mean()
    return Skew(float(rates.std() / mean), float(rates.max() / mean))
