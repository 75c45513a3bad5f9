"""Searches for a few changes, mostly moves, that bring every partition within a limit."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from geowatch.analysis.attribution.sample import Floats
from geowatch.analysis.planning.loads import SMALLEST_CELL, CellTraffic, PartitionLoads, SaltChoice
from geowatch.keys.salted import CHILDREN, MAX_SALTS, By

_MIN_SALTS_TRIED = 64
_PIECE = 0.2
"""One salt's share of the mean partition load. It is small enough to fill the gaps that other cells leave."""


class Placed(NamedTuple):
    choice: SaltChoice
    cell_load: Floats
    peak: float
    """The busiest of the partitions that the cell then uses."""
    cost: float
    """What it adds to the sum of squared loads."""


def place(cell_traffic: CellTraffic, load: Floats, by: By, count: int, separator: str = ":") -> Placed:
    """Give each piece, largest first, the salt that leaves the load most even. `load` excludes the cell."""
    pieces = cell_traffic.pieces(by, count)
    # A salt has to suit every partitioner at once, so a mix needs more to choose from.
    table = cell_traffic.table(
        max(_MIN_SALTS_TRIED, min(4 * count, 4 * len(load))) * pieces.shape[1] ** 2, separator
    )
    together = (table[:, :, None] == table[:, None, :]).astype(float)
    after = load.copy()
    salts = [0] * count
    sizes = pieces.sum(axis=1)
    # A piece that the sample left empty may still get traffic, so empty pieces are placed apart too.
    idle = np.full(pieces.shape[1], max(cell_traffic.rate, load.mean(), 1e-6) / count / 10)
    reserved = np.zeros(len(load))
    for index in np.argsort(-sizes, kind="stable").tolist():
        piece = pieces[index] if sizes[index] else idle
        salts[index] = int(((2 * (after + reserved)[table] + together @ piece) @ piece).argmin())
        np.add.at(after if sizes[index] else reserved, table[salts[index]], piece)
    cell_load = np.maximum(after - load, 0)
    peak = float(after[cell_load > 0].max(initial=0))
    return Placed(
        SaltChoice(by, tuple(salts), separator), cell_load, peak, float(after @ after - load @ load)
    )


def move(cell_traffic: CellTraffic, load: Floats, separator: str = ":") -> Placed:
    return place(cell_traffic, load, "entity", 1, separator)


def spread(
    cell_traffic: CellTraffic,
    load: Floats,
    ways: Sequence[By],
    mean: float,
    limit: float,
    separator: str = ":",
) -> Placed | None:
    """Divide a cell in the first way within `limit`, else the most even. None if no way is allowed."""
    tried = []
    for by, count in _shapes(cell_traffic, ways, mean):
        tried.append(place(cell_traffic, load, by, count, separator))
        if tried[-1].peak <= limit:
            return tried[-1]
    return min(tried, key=lambda placed: placed.cost, default=None)


def _shapes(cell_traffic: CellTraffic, ways: Sequence[By], mean: float) -> Iterator[tuple[By, int]]:
    for by in ways:
        if by == "entity":
            count = max(4, math.ceil(cell_traffic.rate / (_PIECE * mean))) if mean else 4
            # A second count groups the entities differently, which can separate two busy ones.
            yield from ((by, some) for some in sorted({min(n, MAX_SALTS) for n in (count, 2 * count + 1)}))
        elif cell_traffic.can_split and cell_traffic.rate < CHILDREN * mean:
            yield by, CHILDREN


_ROUNDS = 3
_CELLS_TRIED = 6


def excess(load: Floats, limit: float) -> float:
    return float(np.maximum(load - limit, 0).sum())


class Search:
    """Sets aside the cells that are too large to move, and moves others until no partition is over the limit.

    It then divides the large cells among the partitions that have room, and drops every needless change.
    """

    def __init__(
        self,
        loads: PartitionLoads,
        limit: float,
        ways: Sequence[By],
        fixed: Collection[str],
        max_changes: int,
    ) -> None:
        self._loads = loads
        self._limit = limit
        self._ways = ways
        self._fixed = fixed
        self._max_changes = max_changes
        self._original: dict[str, Floats] = {}
        self._aside: set[str] = set()
        self._spread: set[str] = set()
        self._choices: dict[str, SaltChoice] = {}

    def run(self) -> dict[str, SaltChoice]:
        """Return the changes, which are also made to `loads`."""
        for _ in range(_ROUNDS):
            self._reduce_overload()
            self._place_aside()
            self._refine()
            if self._loads.load.max() <= self._limit:
                break
        while self._prune():
            self._refine()
        return self._choices

    def _reduce_overload(self) -> None:
        stuck = np.zeros(len(self._loads.load), bool)
        for _ in range(4 * self._max_changes + len(stuck)):
            load = np.where(stuck, 0, self._loads.load)
            worst = int(load.argmax())
            if load[worst] <= self._limit:
                return
            stuck[worst] = not self._reduce_partition(worst)

    def _reduce_partition(self, partition: int) -> bool:
        cells = [cell for cell in self._loads.cells_on(partition) if self._may_change(cell)][:_CELLS_TRIED]
        if not cells:
            return False
        if self._ways and self._too_large(cells[0], partition, cells[1:]):
            return self._set_aside(cells[0])
        gain, cell, placed = max(map(self._best_move, cells), key=lambda found: found[0])
        if gain > 2 * (SMALLEST_CELL * self._loads.mean) ** 2:
            self._spread.discard(cell)
            self._set(cell, placed)
            return True
        return bool(self._ways) and self._set_aside(cells[0])

    def _may_change(self, cell: str) -> bool:
        return cell not in self._fixed and (cell in self._original or len(self._original) < self._max_changes)

    def _too_large(self, cell: str, partition: int, others: Sequence[str]) -> bool:
        """Whether the cell fits nowhere whole: not on the emptiest partition, nor here with `others` gone."""
        loads = self._loads
        if cell in self._spread:
            return False
        here = loads.load[partition] - sum(loads.cell_load(other)[partition] for other in others)
        cell_traffic = loads.cell_traffic(cell)
        whole = cell_traffic.pieces("entity", 1).max()
        if whole > self._limit:
            return True
        return bool(here > self._limit and move(cell_traffic, loads.without(cell)).peak > self._limit)

    def _best_move(self, cell: str) -> tuple[float, str, Placed]:
        load, rest = self._loads.load, self._loads.without(cell)
        placed = move(self._loads.cell_traffic(cell), rest, self._separator(cell))
        return float(load @ load - rest @ rest) - placed.cost, cell, placed

    def _set_aside(self, cell: str) -> bool:
        self._original.setdefault(cell, self._loads.cell_load(cell))
        self._aside.add(cell)
        self._loads.put(cell, np.zeros(len(self._loads.load)))
        return True

    def _place_aside(self) -> None:
        for cell in self._by_rate(self._aside):
            self._spread.add(cell)
            self._set(cell, self._place_again(cell))
        self._aside.clear()

    def _place_again(self, cell: str) -> Placed:
        """Place the cell again. A move is preferred, since it keeps the most order."""
        loads, separator = self._loads, self._separator(cell)
        cell_traffic, rest = loads.cell_traffic(cell), loads.without(cell)
        whole = move(cell_traffic, rest, separator)
        if cell not in self._spread or whole.peak <= self._limit:
            return whole
        apart = spread(cell_traffic, rest, self._ways, loads.mean, self._limit, separator)
        helps = apart is not None and apart.peak < whole.peak - SMALLEST_CELL * loads.mean
        return apart if apart and helps else whole

    def _refine(self) -> None:
        """Choose each change's salts again, now that the others are known."""
        loads = self._loads
        for cell in self._by_rate(self._choices):
            placed = self._place_again(cell)
            if self._score(loads.without(cell) + placed.cell_load, placed.choice) < self._score(
                loads.load, self._choices[cell]
            ):
                self._set(cell, placed)

    def _score(self, load: Floats, choice: SaltChoice) -> tuple[float, bool, float]:
        """Score a choice. Lower is better."""
        return round(excess(load, self._limit) / self._loads.mean, 6), choice.spreads, float(load @ load)

    def _prune(self) -> bool:
        loads, pruned = self._loads, False
        smallest_first = self._by_rate(self._choices)[::-1]
        for cell in sorted(smallest_first, key=lambda cell: not self._choices[cell].spreads):
            undone = loads.without(cell) + self._original[cell]
            allowed = excess(loads.load, self._limit) + 1e-9 * loads.mean
            if excess(undone, self._limit) <= allowed and undone.max() <= max(loads.load.max(), self._limit):
                loads.put(cell, self._original.pop(cell))
                del self._choices[cell]
                pruned = True
        return pruned

    def _set(self, cell: str, placed: Placed) -> None:
        self._original.setdefault(cell, self._loads.cell_load(cell))
        self._choices[cell] = placed.choice
        self._loads.put(cell, placed.cell_load)

    def _separator(self, cell: str) -> str:
        entry = self._loads.entries.get(cell)
        return entry.separator if entry else ":"

    def _by_rate(self, cells: Collection[str]) -> list[str]:
        return sorted(cells, key=lambda cell: (-self._loads.cell_traffic(cell).rate, cell))
