"""Predicts how long the groups need to recover after a change, and how many events they read out of order."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from geowatch.analysis.attribution.detection import partitions_of
from geowatch.analysis.attribution.sample import Floats, Ints, sums
from geowatch.analysis.planning.backlog import GroupBacklog
from geowatch.analysis.planning.loads import PartitionLoads, SaltChoice
from geowatch.keys.salted import CHILDREN, HandoverMode
from geowatch.keys.spelling import spell

Choices = Mapping[str, SaltChoice | None]
"""The new salts of each changed cell. None gives a cell its bare key."""


class ValidatorInput(NamedTuple):
    """The topic whose partitions an ordered handover holds."""

    partitions: int
    keyed_by_cell: bool = True
    """False under `key_resolution`, where any input partition can have events of any cell."""


@dataclass(frozen=True)
class Recovery:
    """The prediction for one kind of handover. None means that a late group's capacity is unknown."""

    seconds: float | None
    """Infinite if some lag would keep growing."""
    slowest_group: str | None
    overtaken: int | None
    """The events that a group reads after a newer one. The group with the most decides."""
    hold_seconds: float | None = 0


class Rerouting:
    """The sampled records' partitions before and after a change."""

    def __init__(self, loads: PartitionLoads, choices: Choices, *, by_entity: bool) -> None:
        """`loads` is the load before the change. `by_entity` says that only each entity's order counts."""
        self._loads, self._sample, self._by_entity = loads, loads.traffic.sample, by_entity
        self._choices = choices
        self.before = loads.record_partitions
        self.after = self.before.copy()
        changed = loads.copy()
        for cell, choice in choices.items():
            cell_traffic = loads.cell_traffic(cell)
            self.after[cell_traffic.rows] = cell_traffic.record_partitions(choice)
            changed.route(cell, choice)
        self.rates = changed.load
        """By partition, after the change."""

    @property
    def moved_share(self) -> float | None:
        weight = self._sample.weight
        return float(np.average(self.before != self.after, weights=weight)) if len(weight) else None

    def recovery(
        self, groups: Sequence[GroupBacklog], mode: HandoverMode, source: ValidatorInput | None
    ) -> Recovery:
        held = np.zeros(len(self._sample))
        if mode == "ordered" and source is not None:
            waits = [group.waits for group in groups if group.protected]
            known = [wait for wait in waits if wait is not None]
            if len(known) < len(waits):
                return Recovery(None, None, 0 if len(waits) == len(groups) else None, None)
            if known and np.any(known):
                held = self._hold_seconds(np.max(known, axis=0), source)
        holds, longest = list(self._holds(held)), float(held.max(initial=0))
        times = {group.group: group.recovery_seconds(self.rates, holds) for group in groups}
        counts = [self._overtaken(group, held) for group in groups]
        overtaken = None if None in counts else max(filter(None, counts), default=0)
        if not times or None in times.values():
            return Recovery(None, None, overtaken, longest)
        slowest = max(times, key=lambda name: times[name] or 0)
        return Recovery(times[slowest], slowest if times[slowest] else None, overtaken, longest)

    def _hold_seconds(self, waits: Floats, source: ValidatorInput) -> Floats:
        """Return how long the input partition of each record is held.

        An input partition with a changed cell is held until the groups have read the partition that the
        cell leaves, and the old partitions of all changed cells that were salted.
        """
        loads = self._loads
        if source.keyed_by_cell and source.partitions != len(waits):
            # The validator cannot tell which output partitions get an input partition's cells.
            waits = np.full(len(waits), waits.max())
        inputs = _input_partitions(loads, source)
        salted = (loads.traffic.rows(cell) for cell in self._choices if cell in loads.entries)
        least = max((waits[self.before[rows]].max(initial=0) for rows in salted), default=0)
        seconds = np.zeros(source.partitions)
        for rows in map(loads.traffic.rows, self._choices):
            np.maximum.at(seconds, inputs[rows], np.maximum(waits[self.before[rows]], least))
        return seconds[inputs]

    def _holds(self, held: Floats) -> Iterator[tuple[float, Floats]]:
        for seconds in np.unique(held[held > 0]).tolist():
            rows = held >= seconds
            yield seconds, sums(self.after[rows], self._sample.weight[rows], len(self.rates))

    def _overtaken(self, group: GroupBacklog, held: Floats) -> int | None:
        """Count the backlog's events that are read after the first new event of the same sequence.

        The backlog is taken to have the sample's mix of cells, and to be read at an even pace.
        """
        if (waits := group.waits) is None:
            return None
        rows, sequence = self._sequences
        if not len(rows) or not group.lag.any():
            return 0
        weight, old = self._sample.weight[rows], self.before[rows]
        first_read = np.full(sequence.max() + 1, np.inf)
        np.minimum.at(first_read, sequence, np.maximum(waits[self.after[rows]], held[rows]))
        exposed = np.maximum(waits[old] - first_read[sequence], 0)
        # A rare entity sends its next event late, or not at all while the backlog lasts.
        rate = sums(sequence, weight)[sequence]
        exposed -= (1 - np.exp(-rate * exposed)) / rate
        waiting = group.lag[old] * weight / sums(self.before, self._sample.weight)[old]
        late = waits[old] > 0
        return round(float((waiting[late] * exposed[late] / waits[old][late]).sum()))

    @cached_property
    def _sequences(self) -> tuple[Ints, Ints]:
        """List the changed cells' records, and number the sequences that should stay in order.

        A sequence is a cell's events, narrowed to one entity if there are entities, and to one sub-area
        if the cell is split.
        """
        rows, labels = [np.zeros(0, int)], [np.zeros(0, int)]
        for number, (cell, choice) in enumerate(self._choices.items()):
            cell_traffic, entry = self._loads.cell_traffic(cell), self._loads.entries.get(cell)
            label = np.full(len(cell_traffic.rows), number << 33)
            if self._by_entity:
                label += self._sample.payloads["entity"][cell_traffic.rows].astype(int) + 1
            split = any(route is not None and route.by == "child" for route in (choice, entry))
            rows.append(cell_traffic.rows)
            labels.append(label * CHILDREN + (cell_traffic.children if split else 0))
        return np.concatenate(rows), np.unique(np.concatenate(labels), return_inverse=True)[1]


def _input_partitions(loads: PartitionLoads, source: ValidatorInput) -> Ints:
    """Return the partition of the validator's input from which each sampled record came."""
    traffic, mix = loads.traffic, loads.hashing.producers
    if not source.keyed_by_cell:
        return np.zeros(len(traffic.sample), int)
    keys = (spell(key.cell, key.spelling, key.prefix) if key else b"" for key in traffic.cell_keys)
    main = max(mix, key=mix.__getitem__)
    return partitions_of(keys, [main], source.partitions).take(traffic.sample.key)
