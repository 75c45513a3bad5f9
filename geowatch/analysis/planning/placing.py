"""Salt numbers, chosen for the partitions that they hash to."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from geowatch.analysis.attribution.sample import Floats
from geowatch.analysis.planning.demand import Choice, Demand
from geowatch.api.plan import Require
from geowatch.routing.salted import CHILDREN, MAX_SALTS, By

_FEWEST_TRIED = 64
_PIECE = 0.2
"""Of the mean partition: small enough to fill the gaps that other cells leave."""


class Placed(NamedTuple):
    choice: Choice
    footprint: Floats
    peak: float
    """The busiest of the partitions that the cell then uses."""
    cost: float
    """What it adds to the sum of squared loads."""


def ways_to_spread(require: Require, has_entity: bool) -> tuple[By, ...]:
    """Those that keep the required order, the one that keeps most first.

    A split lets a vehicle's events cross sub-areas out of order, and entity salts with no entity keep none.
    """
    if require == "cell":
        return ()
    if require == "entity":
        return ("entity",) if has_entity else ()
    return ("entity", "child") if has_entity else ("child", "entity")


def place(demand: Demand, load: Floats, by: By, count: int, separator: str = ":") -> Placed:
    """Each piece, largest first, takes the salt that leaves the load most even. `load` lacks the cell."""
    pieces = demand.pieces(by, count)
    # A salt has to suit every partitioner at once, so a mix needs more to choose from.
    table = demand.table(max(_FEWEST_TRIED, min(4 * count, 4 * len(load))) * pieces.shape[1] ** 2, separator)
    together = (table[:, :, None] == table[:, None, :]).astype(float)
    after = load.copy()
    salts = [0] * count
    sizes = pieces.sum(axis=1)
    # A piece that the sample left empty may yet carry something, so the empty ones are spread too.
    idle = np.full(pieces.shape[1], max(demand.rate, load.mean(), 1e-6) / count / 10)
    reserved = np.zeros(len(load))
    for index in np.argsort(-sizes, kind="stable").tolist():
        piece = pieces[index] if sizes[index] else idle
        salts[index] = int(((2 * (after + reserved)[table] + together @ piece) @ piece).argmin())
        np.add.at(after if sizes[index] else reserved, table[salts[index]], piece)
    footprint = np.maximum(after - load, 0)
    peak = float(after[footprint > 0].max(initial=0))
    return Placed(Choice(by, tuple(salts), separator), footprint, peak, float(after @ after - load @ load))


def move(demand: Demand, load: Floats, separator: str = ":") -> Placed:
    return place(demand, load, "entity", 1, separator)


def spread(
    demand: Demand, load: Floats, ways: Sequence[By], mean: float, limit: float, separator: str = ":"
) -> Placed | None:
    """The first way that stays within `limit`, else the most even; None if no way is open."""
    tried = []
    for by, count in _shapes(demand, ways, mean):
        tried.append(place(demand, load, by, count, separator))
        if tried[-1].peak <= limit:
            return tried[-1]
    return min(tried, key=lambda placed: placed.cost, default=None)


def _shapes(demand: Demand, ways: Sequence[By], mean: float) -> Iterator[tuple[By, int]]:
    for by in ways:
        if by == "entity":
            count = max(4, math.ceil(demand.rate / (_PIECE * mean))) if mean else 4
            # Another count deals the entities afresh, which parts two busy ones that shared a salt.
            yield from ((by, some) for some in sorted({min(n, MAX_SALTS) for n in (count, 2 * count + 1)}))
        elif demand.can_split and demand.rate < CHILDREN * mean:
            yield by, CHILDREN
