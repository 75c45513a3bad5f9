"""Which partitioners a topic's producers use, judged by where their keys were seen."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations

import numpy as np

from geowatch.analysis.attribution.sample import LONGEST_KEY, Floats, Ints, Sample, sums
from geowatch.routing.partitioners import PARTITIONERS

Mix = Mapping[str, float]
"""Each partitioner's share of the keyed traffic."""

_PAIRS_TRIED = 2000
_MOST_UNEXPLAINED = 0.05
_NEGLIGIBLE = 0.005


def homes(keys: Iterable[bytes], names: Iterable[str], partitions: int) -> Ints:
    """The partition of each key (rows) by each partitioner (columns)."""
    partitioners = [PARTITIONERS[name] for name in names]
    table = [partitioner(key, partitions) for key in keys for partitioner in partitioners]
    return np.array(table, int).reshape(-1, len(partitioners))


def detect_mix(sample: Sample, configured: Mix | None = None) -> Mix | None:
    """None where the keys were not seen where the partitioners would put them.

    A configured mix stands unless the sample contradicts it.
    """
    names = list(configured or PARTITIONERS)
    keys, seen_on, weight = _pairs(sample)
    if not keys:
        return configured
    fits = homes(keys, names, sample.partitions) == seen_on[:, None]

    def explained(columns: Sequence[int]) -> float:
        return float(weight[fits[:, columns].any(axis=1)].sum())

    best = explained(range(len(names)))
    if best < 1 - _MOST_UNEXPLAINED:
        return None
    if configured:
        return configured
    # Any partitioner is right by chance now and then, so the fewest that explain the traffic win.
    subsets = (list(some) for size in range(len(names)) for some in combinations(range(len(names)), size + 1))
    used = next(subset for subset in subsets if explained(subset) >= best - _NEGLIGIBLE)
    shares = likeliest_shares(fits[:, used].astype(float), weight)
    return {names[column]: float(share) for column, share in zip(used, shares, strict=True)}


def likeliest_shares(fits: Floats, weight: Floats) -> Floats:
    """Expectation-maximisation: a record that several partitioners explain is divided by their shares."""
    explained = fits.any(axis=1)
    fits, weight = fits[explained], weight[explained] / weight[explained].sum()
    shares = np.full(fits.shape[1], 1 / fits.shape[1])
    for _ in range(30):
        shares = shares * ((weight / (fits @ shares)) @ fits)
    return np.asarray(shares / shares.sum())


def _pairs(sample: Sample) -> tuple[list[bytes], Ints, Floats]:
    """Keys, the partitions they were seen on, and their shares; thinned by weight where there are many."""
    hashable = np.array([key is not None and len(key) <= LONGEST_KEY for key in sample.keys], bool)[
        sample.key
    ]
    if not hashable.any():
        return [], np.array([], int), np.array([])
    pair, weight = (sample.key * sample.partitions + sample.partition)[hashable], sample.weight[hashable]
    if len(sample.keys) > _PAIRS_TRIED:
        running = weight.cumsum()
        pair = pair[np.searchsorted(running, (np.arange(_PAIRS_TRIED) + 0.5) / _PAIRS_TRIED * running[-1])]
        weight = np.ones(_PAIRS_TRIED)
    pairs, index = np.unique(pair, return_inverse=True)
    keys = [sample.keys[number] or b"" for number in pairs // sample.partitions]
    return keys, pairs % sample.partitions, sums(index, weight) / weight.sum()
