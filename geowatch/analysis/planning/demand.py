"""Where one cell's traffic goes under a given choice of salts."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from h3.api.basic_int import latlng_to_cell

from geowatch.analysis.attribution.mix import Mix, homes
from geowatch.analysis.attribution.sample import NO_ENTITY, Floats, Ints, Mask, sums
from geowatch.analysis.attribution.traffic import Attribution
from geowatch.routing.keys import child_index, salt_key
from geowatch.routing.salted import CHILDREN, By, Entry, h3_resolution


class Choice(NamedTuple):
    by: By
    salts: tuple[int, ...]
    separator: str = ":"

    @classmethod
    def of(cls, entry: Entry) -> "Choice":
        return cls(entry.by, entry.salts, entry.separator)

    @property
    def spreads(self) -> bool:
        return len(set(self.salts)) > 1


@dataclass(frozen=True)
class Hashing:
    """Who turns keys into partitions."""

    producers: Mix
    rekeyed: bool = False
    """The validator writes the salted keys, by murmur2, whatever the producers use."""

    @property
    def salted(self) -> Mix:
        return {"murmur2": 1.0} if self.rekeyed else self.producers


class Demand:
    """A cell's sampled records, and any traffic expected on top. A *footprint* is a rate by partition."""

    def __init__(
        self, traffic: Attribution, hashing: Hashing, cell: str, expected: float = 0, rows: Ints | None = None
    ) -> None:
        self.cell = cell
        self.rows = traffic.rows(cell) if rows is None else rows
        self._traffic = traffic
        self._sample = traffic.sample
        self._hashing = hashing
        self._expected = expected
        self._weight = self._sample.weight[self.rows]
        self._tables: dict[str, Ints] = {}
        self.rate = float(self._weight.sum()) + expected

    def only(self, which: Mask) -> "Demand":
        return Demand(self._traffic, self._hashing, self.cell, rows=self.rows[which])

    @cached_property
    def prefix(self) -> str:
        usual = self._traffic.usual_key(self.cell)
        return usual.prefix if usual else ""

    @cached_property
    def seen(self) -> Floats:
        return sums(self._sample.partition[self.rows], self._weight, self._sample.partitions)

    def footprint(self, choice: Choice | None) -> Floats:
        """With None, under the bare key."""
        if choice is None:
            mix, keys = self._hashing.producers, [self._traffic.bare_key(self.cell)]
            pieces = self._shares.T @ self._weight + self._expected * np.array(list(mix.values()))
        else:
            mix = self._hashing.salted
            keys = [salt_key(self.cell, salt, choice.separator, self.prefix) for salt in choice.salts]
            pieces = self.pieces(choice.by, len(keys))
        count = self._sample.partitions
        return sums(homes(keys, mix, count).ravel(), pieces.ravel(), count)

    def pieces(self, by: By, count: int) -> Floats:
        """The rate that takes each of `count` salts (rows) through each partitioner (columns)."""
        entity = self._sample.payloads["entity"][self.rows]
        # An event without an entity is salted by its own id, so such traffic divides evenly.
        even = entity == NO_ENTITY if by == "entity" else np.zeros(len(entity), bool)
        index = entity % count if by == "entity" else self._children
        shares = np.ones((len(entity), 1)) if self._hashing.rekeyed else self._shares
        weights = shares * self._weight[:, None]
        pieces = np.stack([sums(index[~even], column[~even], count) for column in weights.T], axis=1)
        expected = self._expected * np.array(list(self._hashing.salted.values()))
        return pieces + (weights[even].sum(axis=0) + expected) / count  # type: ignore[no-any-return]

    def table(self, salts: int, separator: str) -> Ints:
        """The partition that each of the first salts (rows) has by each partitioner (columns)."""
        if len(self._tables.get(separator, ())) < salts:
            keys = (salt_key(self.cell, salt, separator, self.prefix) for salt in range(salts))
            self._tables[separator] = homes(keys, self._hashing.salted, self._sample.partitions)
        return self._tables[separator][:salts]

    @property
    def can_split(self) -> bool:
        placed = np.isfinite(self._sample.payloads["lat"][self.rows])
        return h3_resolution(self.cell) not in (None, 15) and self._weight[placed].sum() > 0.9 * self.rate

    @property
    def largest_entity(self) -> float:
        entity = self._sample.payloads["entity"][self.rows]
        known = entity != NO_ENTITY
        return float(sums(np.unique(entity[known], return_inverse=True)[1], self._weight[known], 1).max())

    @cached_property
    def _children(self) -> Ints:
        """An event without a point counts as being at the centre, as in the router."""
        resolution = h3_resolution(self.cell) or 0
        payloads = self._sample.payloads[self.rows]
        placed = np.isfinite(payloads["lat"])
        points = zip(payloads["lat"][placed].tolist(), payloads["lon"][placed].tolist(), strict=True)
        children = np.zeros(len(payloads), int)
        children[placed] = [
            child_index(latlng_to_cell(*point, resolution + 1), resolution) for point in points
        ]
        return children % CHILDREN

    @cached_property
    def _shares(self) -> Floats:
        """How likely each record (rows) is to have come through each partitioner (columns)."""
        mix = self._hashing.producers
        prior = np.array(list(mix.values()))
        if len(mix) == 1:
            return np.ones((len(self.rows), 1))
        numbers, index = np.unique(self._sample.key[self.rows], return_inverse=True)
        table = homes((self._sample.keys[n] or b"" for n in numbers), mix, self._sample.partitions)
        fits = table[index] == self._sample.partition[self.rows, None]
        likely = np.where(fits.any(axis=1, keepdims=True), fits * prior, prior)
        return likely / likely.sum(axis=1, keepdims=True)  # type: ignore[no-any-return]
