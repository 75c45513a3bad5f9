"""The search for few changes, mostly moves, that bring every partition within a limit."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from geowatch.analysis.attribution.sample import Floats
from geowatch.analysis.planning.loads import SMALLEST_CELL, CellTraffic, PartitionLoads, SaltChoice
from geowatch.keys.salted import CHILDREN, MAX_SALTS, By, Require

_FEWEST_TRIED = 64
_PIECE = 0.2
"""Of the mean partition: small enough to fill the gaps that other cells leave."""


class Placed(NamedTuple):
    choice: SaltChoice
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


def place(demand: CellTraffic, load: Floats, by: By, count: int, separator: str = ":") -> Placed:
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
    return Placed(
        SaltChoice(by, tuple(salts), separator), footprint, peak, float(after @ after - load @ load)
    )


def move(demand: CellTraffic, load: Floats, separator: str = ":") -> Placed:
    return place(demand, load, "entity", 1, separator)


def spread(
    demand: CellTraffic, load: Floats, ways: Sequence[By], mean: float, limit: float, separator: str = ":"
) -> Placed | None:
    """The first way that stays within `limit`, else the most even; None if no way is open."""
    tried = []
    for by, count in _shapes(demand, ways, mean):
        tried.append(place(demand, load, by, count, separator))
        if tried[-1].peak <= limit:
            return tried[-1]
    return min(tried, key=lambda placed: placed.cost, default=None)


def _shapes(demand: CellTraffic, ways: Sequence[By], mean: float) -> Iterator[tuple[By, int]]:
    for by in ways:
        if by == "entity":
            count = max(4, math.ceil(demand.rate / (_PIECE * mean))) if mean else 4
            # Another count deals the entities afresh, which parts two busy ones that shared a salt.
            yield from ((by, some) for some in sorted({min(n, MAX_SALTS) for n in (count, 2 * count + 1)}))
        elif demand.can_split and demand.rate < CHILDREN * mean:
            yield by, CHILDREN


_ROUNDS = 3
_CELLS_TRIED = 6


def excess(load: Floats, limit: float) -> float:
    return float(np.maximum(load - limit, 0).sum())


class Search:
    """Cells that must be spread are lifted off, the rest are moved until they fit, and the lifted
    ones are then poured into the gaps. Last, every change that turns out needless is taken back.
    """

    def __init__(
        self,
        layout: PartitionLoads,
        limit: float,
        ways: Sequence[By],
        fixed: Collection[str],
        most_changes: int,
    ) -> None:
        self._layout = layout
        self._limit = limit
        self._ways = ways
        self._fixed = fixed
        self._most_changes = most_changes
        self._original: dict[str, Floats] = {}
        self._lifted: set[str] = set()
        self._spread: set[str] = set()
        self._choices: dict[str, SaltChoice] = {}

    def run(self) -> dict[str, SaltChoice]:
        """The changes, which are also made to the layout."""
        for _ in range(_ROUNDS):
            self._relieve()
            self._pour()
            self._polish()
            if self._layout.load.max() <= self._limit:
                break
        while self._prune():
            self._polish()
        return self._choices

    def _relieve(self) -> None:
        stuck = np.zeros(len(self._layout.load), bool)
        for _ in range(4 * self._most_changes + len(stuck)):
            load = np.where(stuck, 0, self._layout.load)
            worst = int(load.argmax())
            if load[worst] <= self._limit:
                return
            stuck[worst] = not self._relieve_one(worst)

    def _relieve_one(self, partition: int) -> bool:
        cells = [cell for cell in self._layout.tenants(partition) if self._may_change(cell)][:_CELLS_TRIED]
        if not cells:
            return False
        if self._ways and self._too_large(cells[0], partition, cells[1:]):
            return self._lift(cells[0])
        gain, cell, placed = max(map(self._best_move, cells), key=lambda found: found[0])
        if gain > 2 * (SMALLEST_CELL * self._layout.mean) ** 2:
            self._spread.discard(cell)
            self._set(cell, placed)
            return True
        return bool(self._ways) and self._lift(cells[0])

    def _may_change(self, cell: str) -> bool:
        return cell not in self._fixed and (
            cell in self._original or len(self._original) < self._most_changes
        )

    def _too_large(self, cell: str, partition: int, others: Sequence[str]) -> bool:
        """Whether the cell fits nowhere whole: not on the emptiest partition, nor here with `others` gone."""
        layout = self._layout
        if cell in self._spread:
            return False
        here = layout.load[partition] - sum(layout.footprint(other)[partition] for other in others)
        demand = layout.demand(cell)
        whole = demand.pieces("entity", 1).max()
        if whole > self._limit:
            return True
        return bool(here > self._limit and move(demand, layout.without(cell)).peak > self._limit)

    def _best_move(self, cell: str) -> tuple[float, str, Placed]:
        load, rest = self._layout.load, self._layout.without(cell)
        placed = move(self._layout.demand(cell), rest, self._separator(cell))
        return float(load @ load - rest @ rest) - placed.cost, cell, placed

    def _lift(self, cell: str) -> bool:
        self._original.setdefault(cell, self._layout.footprint(cell))
        self._lifted.add(cell)
        self._layout.put(cell, np.zeros(len(self._layout.load)))
        return True

    def _pour(self) -> None:
        for cell in self._by_rate(self._lifted):
            self._spread.add(cell)
            self._set(cell, self._placed_afresh(cell))
        self._lifted.clear()

    def _placed_afresh(self, cell: str) -> Placed:
        """A move wherever one fits, since it keeps the most order."""
        layout, separator = self._layout, self._separator(cell)
        demand, rest = layout.demand(cell), layout.without(cell)
        whole = move(demand, rest, separator)
        if cell not in self._spread or whole.peak <= self._limit:
            return whole
        apart = spread(demand, rest, self._ways, layout.mean, self._limit, separator)
        pays = apart is not None and apart.peak < whole.peak - SMALLEST_CELL * layout.mean
        return apart if apart and pays else whole

    def _polish(self) -> None:
        """Choose each change's salts again, now that the others are known."""
        layout = self._layout
        for cell in self._by_rate(self._choices):
            placed = self._placed_afresh(cell)
            if self._worth(layout.without(cell) + placed.footprint, placed.choice) < self._worth(
                layout.load, self._choices[cell]
            ):
                self._set(cell, placed)

    def _worth(self, load: Floats, choice: SaltChoice) -> tuple[float, bool, float]:
        """Lower is better."""
        return round(excess(load, self._limit) / self._layout.mean, 6), choice.spreads, float(load @ load)

    def _prune(self) -> bool:
        layout, pruned = self._layout, False
        smallest_first = self._by_rate(self._choices)[::-1]
        for cell in sorted(smallest_first, key=lambda one: not self._choices[one].spreads):
            undone = layout.without(cell) + self._original[cell]
            allowed = excess(layout.load, self._limit) + 1e-9 * layout.mean
            if excess(undone, self._limit) <= allowed and undone.max() <= max(layout.load.max(), self._limit):
                layout.put(cell, self._original.pop(cell))
                del self._choices[cell]
                pruned = True
        return pruned

    def _set(self, cell: str, placed: Placed) -> None:
        self._original.setdefault(cell, self._layout.footprint(cell))
        self._choices[cell] = placed.choice
        self._layout.put(cell, placed.footprint)

    def _separator(self, cell: str) -> str:
        entry = self._layout.entries.get(cell)
        return entry.separator if entry else ":"

    def _by_rate(self, cells: Collection[str]) -> list[str]:
        return sorted(cells, key=lambda cell: (-self._layout.demand(cell).rate, cell))
