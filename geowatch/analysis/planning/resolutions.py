"""Predicts the skew that keys at finer H3 resolutions would give."""

from collections.abc import Iterator

import numpy as np
from h3.api.basic_str import latlng_to_cell

from geowatch.analysis.attribution.cells import Attribution
from geowatch.analysis.attribution.detection import partitions_of
from geowatch.analysis.attribution.sample import sums
from geowatch.analysis.planning.model import cv, peak
from geowatch.api.plan import ResolutionPrediction

_FINEST = 15
_FINER = 2
_MIN_WITH_POSITION = 0.9
_RECORDS_A_PARTITION = 1000
"""More records would only cost time: with these, chance adds about 0.03 to the CV."""


def at_next_resolutions(traffic: Attribution) -> Iterator[ResolutionPrediction]:
    """Key the sampled positions as `key_resolution` does: by cell, with murmur2 and no salts.

    For a topic whose keys are not cells, the first resolution is the one at which its cells are listed.
    """
    sample = traffic.sample
    rows = np.flatnonzero(np.isfinite(sample.payloads["lat"]))
    placed = sample.weight[rows].sum() > _MIN_WITH_POSITION * sample.rates.sum()
    if traffic.grid != "h3" or traffic.size is None or not placed:
        return
    most = _RECORDS_A_PARTITION * sample.partitions
    if len(rows) > most:
        rows = np.random.default_rng(0).choice(rows, most, replace=False)
    points = list(
        zip(sample.payloads["lat"][rows].tolist(), sample.payloads["lon"][rows].tolist(), strict=True)
    )
    first = traffic.size + 1 if traffic.source == "key" else traffic.size
    for resolution in range(first, min(traffic.size + _FINER, _FINEST) + 1):
        cells, index = np.unique(
            [latlng_to_cell(*point, resolution) for point in points], return_inverse=True
        )
        homes = partitions_of((cell.encode() for cell in cells), ["murmur2"], sample.partitions)[:, 0]
        load = sums(homes[index], sample.weight[rows], sample.partitions)
        yield ResolutionPrediction(resolution=resolution, cv=cv(load) or 0, peak=peak(load) or 0)
