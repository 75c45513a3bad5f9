"""Keeps a topic's last hour, in a fixed number of evenly spaced points."""

import math
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np

from exporter.monitor.report import TopicReport
from geowatch.analysis.lag.arrays import Floats, optional_ints, optionals
from geowatch.api.state import GroupHistory, History
from geowatch.errors import NotFound

SECONDS = 3600
MAX_POINTS = 120
MAX_DETAILED_PARTITIONS = 20_000
"""Lag by partition is kept for this many partitions of groups, over all topics. That takes 20 MB."""


class Point(NamedTuple):
    """The figures of one poll. Single precision is enough for a chart."""

    at: float
    wall_time: float
    rate: float | None
    skew_cv: float | None
    rates: Floats
    rows: dict[str, int]
    """The row of each group in `totals`."""
    totals: Floats
    """For each group, its lag in records and in seconds."""
    detail_rows: Floats
    """For each group, its row in `details`, or NaN."""
    details: Floats
    """The same two figures, for each partition of the groups with the most lag."""

    def lag(self, group: str, column: int | None) -> tuple[float, float]:
        row = self.rows.get(group)
        if row is None or (column is not None and np.isnan(self.detail_rows[row])):
            return math.nan, math.nan
        records, seconds = (
            self.totals[row] if column is None else self.details[int(self.detail_rows[row]), column]
        )
        return records, seconds


class TopicHistory:
    """At first every poll is a point. Whenever the points fill up, every other one is dropped."""

    def __init__(self, topic: str, partitions: Sequence[int]) -> None:
        self._topic = topic
        self._partitions = partitions
        self._points: list[Point] = []
        self._spacing = 0.0

    def add(self, now: float, wall_time: float, report: TopicReport, detailed_share: float) -> None:
        """`detailed_share` is the part of the groups whose lag is kept by partition."""
        point = self._point(now, wall_time, report, detailed_share)
        points = [point for point in self._points if point.at >= now - SECONDS]
        if len(points) > 1 and points[-1].at - points[-2].at < self._spacing:
            points.pop()  # It was there only as the latest.
        if len(points) >= MAX_POINTS:
            points = points[1::2]
            self._spacing = 0.95 * float(np.median(np.diff([point.at for point in points])))
        self._points = [*points, point]

    def _point(self, now: float, wall_time: float, report: TopicReport, detailed_share: float) -> Point:
        topic = report.outline
        rows = {group.group: row for row, group in enumerate(topic.groups)}
        if self._points and rows == self._points[-1].rows:
            rows = self._points[-1].rows
        totals = np.array([(group.lag, group.lag_seconds) for group in topic.groups], np.float32).reshape(
            -1, 2
        )
        chosen = np.argsort(-totals[:, 0])[: math.ceil(detailed_share * len(rows))]
        detail_rows = np.full(len(rows), np.nan, np.float32)
        detail_rows[chosen] = range(len(chosen))
        details = np.stack((report.lags.lag[chosen], report.lags.lag_seconds[chosen]), -1, dtype=np.float32)
        rates = report.partitions.rate.astype(np.float32)
        return Point(now, wall_time, topic.rate, topic.skew_cv, rates, rows, totals, detail_rows, details)

    def series(self, partition: int | None) -> History:
        if partition is not None and partition not in self._partitions:
            raise NotFound(f"The topic has no partition {partition}: `geowatch status` lists those it has.")
        column = None if partition is None else self._partitions.index(partition)
        points, groups = self._points, []
        for group in points[-1].rows if points else ():
            records, seconds = np.array([point.lag(group, column) for point in points], dtype=float).T
            groups.append(
                GroupHistory(group=group, lag=optional_ints(records), lag_seconds=_rounded(seconds))
            )
        return History(
            topic=self._topic,
            partition=partition,
            times=[datetime.fromtimestamp(point.wall_time, UTC) for point in points],
            rate=_rounded(point.rate if column is None else point.rates[column] for point in points),
            skew_cv=[point.skew_cv for point in points],
            groups=groups,
        )


def _rounded(values: Iterable[float | None]) -> list[float | None]:
    return optionals(np.array(list(values), dtype=float).round(3))
