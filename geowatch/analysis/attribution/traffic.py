"""A sample, read as cells."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from geowatch.analysis.attribution.grids import detect_grid
from geowatch.analysis.attribution.mix import Mix, detect_mix
from geowatch.analysis.attribution.sample import NO_CELL, Floats, Ints, Sample, sums
from geowatch.analysis.attribution.spelling import CellKey, read_key, spell
from geowatch.analysis.attribution.tally import Tally, tally
from geowatch.routing.grids import GRIDS

_KEYS_FOR_A_SPELLING = 200


@dataclass(frozen=True)
class Attribution:
    sample: Sample
    source: Literal["key", "payload"] | None
    grid: str | None
    cells: list[str]
    cell: Ints
    """Each record's index into `cells`, or -1."""
    cell_keys: list[CellKey | None]
    """The sample's keys, read; empty unless keys are cells."""
    by_cell: Tally
    by_key: Tally | None
    """Where keys are not cells."""
    mix: Mix | None

    @cached_property
    def numbers(self) -> dict[str, int]:
        return {cell: number for number, cell in enumerate(self.cells)}

    @cached_property
    def salted_rate(self) -> Floats:
        """By cell."""
        if not self.cell_keys:
            return np.zeros(len(self.cells))
        salted = np.array([key is not None and key.salt is not None for key in self.cell_keys])[
            self.sample.key
        ]
        return sums(self.cell[salted], self.sample.weight[salted], len(self.cells))

    @cached_property
    def size(self) -> int | None:
        """The cell size that carries the most traffic."""
        rates: dict[int | None, float] = {}
        for cell in self.by_cell.busiest(_KEYS_FOR_A_SPELLING):
            size = GRIDS[self.grid or "h3"].size_of(self.cells[cell])
            rates[size] = rates.get(size, 0) + self.by_cell.rate[cell]
        return max(rates, key=rates.__getitem__, default=None)

    @cached_property
    def _by_cell_order(self) -> tuple[Ints, Ints]:
        order = np.argsort(self.cell, kind="stable")
        return order, np.searchsorted(self.cell[order], np.arange(len(self.cells) + 1))

    def rows(self, cell: str) -> Ints:
        """The cell's records; none for a cell that was not seen."""
        order, starts = self._by_cell_order
        number = self.numbers.get(cell)
        return order[:0] if number is None else order[starts[number] : starts[number + 1]]

    def rate(self, cell: str) -> float:
        return float(self.by_cell.rate[self.numbers[cell]]) if cell in self.numbers else 0.0

    def rehashed(self, partitions: int) -> "Attribution":
        """The same traffic on a topic of another size, written by murmur2."""
        return attribute(self.sample.rehashed(partitions), self.grid if self.source == "key" else "none")

    def usual_key(self, cell: str) -> CellKey | None:
        """A key that shows the prefix and spelling of this cell's producers, else of the topic's."""
        if not self.cell_keys:
            return None
        rows = self.rows(cell)
        for some in (self.sample.key[rows], self.sample.key):
            numbers: list[int] = some[:: len(some) // _KEYS_FOR_A_SPELLING + 1].tolist()
            keys = (self.cell_keys[number] for number in numbers)
            if bare := Counter(key for key in keys if key and key.salt is None):
                return bare.most_common(1)[0][0]
        return next(filter(None, self.cell_keys), None)

    def bare_key(self, cell: str) -> bytes:
        usual = self.usual_key(cell)
        if usual is None:
            return cell.encode()
        known = GRIDS[self.grid or "h3"].size_of(cell) is not None
        return spell(cell, usual.spelling if known else "plain", usual.prefix)


def attribute(sample: Sample, grid: str | None = None, partitioners: Mix | None = None) -> Attribution:
    """`grid` and `partitioners` are detected unless given. The grid `none` says that keys are not cells."""
    grid = grid or detect_grid(sample)
    mix = detect_mix(sample, partitioners)
    cell_keys = [read_key(key, grid) for key in sample.keys] if grid in GRIDS and grid else []
    if any(cell_keys):
        numbers: dict[str, int] = {}
        of_key = [numbers.setdefault(key.cell, len(numbers)) if key else -1 for key in cell_keys]
        cell = np.array(of_key, int)[sample.key]
        by_cell = tally(sample, cell, len(numbers))
        return Attribution(sample, "key", grid, list(numbers), cell, cell_keys, by_cell, None, mix)
    cells, cell = _payload_cells(sample)
    by_cell, by_key = tally(sample, cell, len(cells)), tally(sample, sample.key, len(sample.keys))
    if not cells:
        return Attribution(sample, None, None, cells, cell, [], by_cell, by_key, mix)
    return Attribution(sample, "payload", "h3", cells, cell, [], by_cell, by_key, mix)


def _payload_cells(sample: Sample) -> tuple[list[str], Ints]:
    placed = sample.payloads["cell"] != NO_CELL
    numbers, index = np.unique(sample.payloads["cell"][placed], return_inverse=True)
    cell = np.full(len(sample), -1)
    cell[placed] = index
    return [f"{number:x}" for number in numbers.tolist()], cell
