"""Measures whether producers follow the salted set, on the traffic since each change."""

from datetime import datetime
from typing import NamedTuple

import numpy as np

from geowatch.analysis.attribution.cells import Attribution
from geowatch.analysis.attribution.sample import Floats, Ints, Mask, Sample
from geowatch.api.salting import AdoptionState
from geowatch.keys.salted import Entry, SaltedSet

GRACE = 2
"""Seconds that producers are given to apply a change."""

_MIN_RECORDS = 5
_ENOUGH_RECORDS = 50
_ENOUGH_FETCHES = 8
_RECORDS_TO_CALL_IDLE = 200
_TOLERANCE = 0.02


class Following(NamedTuple):
    state: AdoptionState
    share: float | None

    @property
    def is_ignored(self) -> bool:
        """Whether some producer is seen not to follow."""
        return self.state in ("none", "partial")


def in_force_since(current: SaltedSet, entry: Entry | None = None) -> float:
    """Return when producers should follow, in Unix time. Restored entries count from the undo."""
    when: datetime | None = current.when
    if entry is not None and entry.when is not None and current.restores is None:
        when = entry.when
    return when.timestamp() + GRACE if when else -np.inf


def carries_salt(traffic: Attribution, rows: Ints, entry: Entry | None = None) -> Mask:
    """Which records have one of the entry's salts; with no entry, any salt."""
    numbers, index = np.unique(traffic.sample.key[rows], return_inverse=True)
    keys = [traffic.cell_keys[number] for number in numbers]
    if entry is None:
        return np.array([key is not None and key.salt is not None for key in keys], bool)[index]
    wanted = {(entry.separator, salt) for salt in entry.salts}
    return np.array([key is not None and (key.separator, key.salt) in wanted for key in keys], bool)[index]


def following(traffic: Attribution, current: SaltedSet) -> dict[str, Following]:
    if traffic.source != "key":
        return dict.fromkeys(current.by_cell(), Following("unknown", None))
    times = np.sort(traffic.sample.since)
    return {
        entry.cell: _judge(traffic, entry, in_force_since(current, entry), times) for entry in current.entries
    }


def _judge(traffic: Attribution, entry: Entry, since: float, times: Floats) -> Following:
    sample = traffic.sample
    rows = traffic.rows(entry.cell)
    rows = rows[sample.since[rows] >= since]
    if len(rows) < _MIN_RECORDS:
        fresh = len(times) - np.searchsorted(times, since)
        return Following("idle" if fresh >= _RECORDS_TO_CALL_IDLE else "unknown", None)
    rows = _latest(sample, rows)
    share = float(np.average(carries_salt(traffic, rows, entry), weights=sample.weight[rows]))
    return Following("full" if is_full(share) else "none" if share <= _TOLERANCE else "partial", share)


def is_full(salted_share: float) -> bool:
    return salted_share >= 1 - _TOLERANCE


def _latest(sample: Sample, rows: Ints) -> Ints:
    """Keep the last quarter or half if that is enough, so that a late producer soon counts as following."""
    for part in (0.75, 0.5):
        later = rows[sample.since[rows] >= np.quantile(sample.since[rows], part)]
        if len(later) >= _ENOUGH_RECORDS and len(np.unique(sample.fetch[later])) >= _ENOUGH_FETCHES:
            return later
    return rows
