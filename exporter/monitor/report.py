"""Holds one poll's results for a topic as arrays, and makes the API's rows only when they are asked for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from geowatch.analysis.lag.arrays import Floats, optional_ints, optionals
from geowatch.analysis.lag.table import LagFigures
from geowatch.api.state import PartitionLag, PartitionState, TopicState

Row = dict[str, Any]

_TRENDS = {1: "growing", 0: "steady", -1: "shrinking"}
_IGNORED = np.array([None, "not_assigned", "no_commit", "handover"], object)


class PartitionFigures(NamedTuple):
    """A value for each partition. See `PartitionState`."""

    start_offset: Floats
    end_offset: Floats
    rate: Floats
    byte_rate: Floats
    stable_offset: Floats
    transaction_open_for: Floats


@dataclass(frozen=True)
class TopicReport:
    outline: TopicState
    """The topic and its groups, with every `partitions` list empty."""
    numbers: tuple[int, ...]
    labels: Mapping[int, str]
    partitions: PartitionFigures
    lags: LagFigures
    """The rows are in the order of `outline.groups`."""
    owners: Sequence[Mapping[int, str]]

    def partition_rows(self) -> list[Row]:
        """Return the fields of each `PartitionState`."""
        figures = self.partitions
        return _rows(
            partition=self.numbers,
            label=[self.labels.get(number) for number in self.numbers],
            start_offset=optional_ints(figures.start_offset),
            end_offset=optional_ints(figures.end_offset),
            rate=optionals(figures.rate),
            byte_rate=optionals(figures.byte_rate),
            stable_offset=optional_ints(figures.stable_offset),
        )

    def lag_rows(self, group: int) -> list[Row]:
        """Return the fields of each `PartitionLag` of the group in this row."""
        figures = self.lags.row(group)
        ignored = np.select([figures.not_assigned, figures.no_commit, figures.held], [1, 2, 3])
        return _rows(
            partition=self.numbers,
            committed=optional_ints(figures.committed),
            lag=optional_ints(figures.lag),
            lag_seconds=optionals(figures.lag_seconds),
            lag_seconds_at_least=figures.lag_seconds_at_least.tolist(),
            consume_rate=optionals(figures.consume_rate),
            trend=[_TRENDS.get(direction) for direction in figures.direction.tolist()],
            falling_behind=figures.falling_behind.tolist(),
            catch_up_seconds=optionals(figures.catch_up_seconds),
            retention_seconds=optionals(figures.retention_seconds),
            lost=optional_ints(figures.lost),
            rewinds=optional_ints(figures.rewinds),
            owner=[self.owners[group].get(number) for number in self.numbers],
            ignored=_IGNORED[ignored].tolist(),
        )

    def state(self) -> TopicState:
        groups = [
            group.model_copy(
                update={
                    "partitions": [PartitionLag(**row) for row in self.lag_rows(index)],
                    "partitions_omitted": False,
                }
            )
            for index, group in enumerate(self.outline.groups)
        ]
        partitions = [PartitionState(**row) for row in self.partition_rows()]
        return self.outline.model_copy(update={"partitions": partitions, "groups": groups})


def _rows(**columns: Sequence[object]) -> list[Row]:
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
