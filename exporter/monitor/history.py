"""Keeps a topic's last hour, in a fixed number of evenly spaced points."""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from geowatch.analysis.lag.timeline import known
from geowatch.api.state import GroupHistory, History, TopicState
from geowatch.errors import NotFound

SECONDS = 3600
MAX_POINTS = 120

Row = NDArray[np.float32]
"""A figure for each partition, then for the whole topic. Single precision is ample for a chart."""


class Point(NamedTuple):
    at: float
    wall_time: float
    skew_cv: float | None
    rates: Row
    lags: dict[str, Row]
    """For each group, a row of lags above a row of lags in seconds."""


class TopicHistory:
    """Every poll is a point at first. Whenever the points fill up, every other one goes."""

    def __init__(self, topic: str, partitions: Sequence[int]) -> None:
        self._topic = topic
        self._partitions = partitions
        self._points: list[Point] = []
        self._spacing = 0.0

    def note(self, now: float, wall_time: float, state: TopicState) -> None:
        points = [point for point in self._points if point.at >= now - SECONDS]
        if len(points) > 1 and points[-1].at - points[-2].at < self._spacing:
            points.pop()  # It was there only as the latest.
        if len(points) >= MAX_POINTS:
            points = points[1::2]
            self._spacing = 0.95 * float(np.median(np.diff([point.at for point in points])))
        lags = {
            group.group: np.array(
                [
                    [*(one.lag for one in group.partitions), group.lag],
                    [*(one.lag_seconds for one in group.partitions), group.lag_seconds],
                ],
                dtype=np.float32,
            )
            for group in state.groups
        }
        rates = np.array([*(one.rate for one in state.partitions), state.rate], dtype=np.float32)
        self._points = [*points, Point(now, wall_time, state.skew_cv, rates, lags)]

    def history(self, partition: int | None) -> History:
        if partition is not None and partition not in self._partitions:
            raise NotFound(f"The topic has no partition {partition}: `geowatch status` lists those it has.")
        column = -1 if partition is None else self._partitions.index(partition)
        points = self._points

        def series(group: str, row: int) -> list[float | None]:
            return _rounded(p.lags[group][row, column] if group in p.lags else np.nan for p in points)

        return History(
            topic=self._topic,
            partition=partition,
            times=[datetime.fromtimestamp(point.wall_time, UTC) for point in points],
            rate=_rounded(point.rates[column] for point in points),
            skew_cv=[point.skew_cv for point in points],
            groups=[
                GroupHistory(
                    group=group,
                    lag=[None if lag is None else round(lag) for lag in series(group, 0)],
                    lag_seconds=series(group, 1),
                )
                for group in (points[-1].lags if points else ())
            ],
        )


def _rounded(values: Iterable[float]) -> list[float | None]:
    return known(np.fromiter(values, dtype=float).round(3))
