"""Turns a snapshot into Prometheus series. An unknown value has no series."""

import platform
from collections.abc import Callable, Iterator
from functools import partial
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple, get_args

from prometheus_client import Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from exporter.runtime.exposition import GaugeTable, Rows, labels
from geowatch import __version__
from geowatch.api.state import State, Verdict

_PROCESS = ProcessCollector(registry=None)

# Each row: the metric's name, the field of the state that it shows, and its help.
_TOPICS = (
    ("spatial_partition_skew_cv", "skew_cv", "Standard deviation of the partitions' rates over their mean."),
    ("spatial_partition_peak_ratio", "peak_ratio", "The busiest partition's rate over the mean."),
)
_PARTITIONS = (
    ("spatial_partition_rate", "rate", "Records written a second."),
    ("spatial_partition_end_offset", "end_offset", "The offset that the next record will get."),
)
_GROUPS = (
    ("spatial_consumer_members", "members", "Members of the group."),
    ("spatial_consumer_left", "left", "1 if the group's members now read other topics only."),
)
_LAGS = (
    ("spatial_consumer_lag", "lag", "Records that the group has yet to commit and can still read."),
    ("spatial_consumer_lag_seconds", "lag_seconds", "Age of the first uncommitted record."),
    ("spatial_consumer_rate", "consume_rate", "Records committed a second."),
    ("spatial_consumer_catch_up_seconds", "catch_up_seconds", "Time until the lag is gone, at this pace."),
    ("spatial_consumer_retention_seconds", "retention_seconds", "Time until unread records are deleted."),
)
# These are 0 nearly everywhere, and have a series only where they are not.
_RARE_LAGS = (
    ("spatial_consumer_lag_lower_bound", "lag_seconds_at_least", "1 if the lag in seconds may be more."),
    ("spatial_consumer_falling_behind", "falling_behind", "1 if a large backlog is growing."),
    ("spatial_consumer_lost_records", "lost", "Records deleted before the group committed them."),
    ("spatial_consumer_rewinds", "rewinds", "Times that the commit has been seen to move back."),
)
_KAFKA_PARTITIONS = (
    ("kafka_topic_partition_current_offset", "end_offset", "The partition's end offset."),
    ("kafka_topic_partition_oldest_offset", "start_offset", "The partition's start offset."),
)
_KAFKA_LAGS = (
    ("kafka_consumergroup_lag", "lag", "The group's lag on the partition."),
    ("kafka_consumergroup_current_offset", "committed", "The group's committed offset."),
)


class PollStats(NamedTuple):
    succeeded: int = 0
    failed: int = 0
    seconds: float | None = None

    def after(self, seconds: float, up: bool) -> "PollStats":
        return PollStats(self.succeeded + up, self.failed + (not up), seconds)


class _Labelled(NamedTuple):
    """Each partition's labels, spelt once for all its metrics."""

    series: list[str]
    figures: list[object]

    def column(self, field: str) -> Rows:
        return zip(self.series, map(attrgetter(field), self.figures), strict=True)


def daemon_metrics(state: State | None, stats: PollStats, fresh_until: float) -> Iterator[Metric]:
    up = state is not None and state.broker.up
    yield GaugeTable(
        "geowatch_up", "1 if a recent poll reached the broker.", [("", up)], fresh_until, afterwards=[("", 0)]
    )
    build = GaugeMetricFamily("geowatch_build_info", "The versions in use.", labels=["version", "python"])
    build.add_metric([__version__, platform.python_version()], 1)
    yield build
    polls = CounterMetricFamily("geowatch_polls", "Polls of the broker.", labels=["outcome"])
    polls.add_metric(["ok"], stats.succeeded)
    polls.add_metric(["failed"], stats.failed)
    yield polls
    if stats.seconds is not None:
        yield GaugeMetricFamily(
            "geowatch_poll_duration_seconds", "How long the last poll took.", stats.seconds
        )
    if state is not None and stats.succeeded:
        name, when = "geowatch_last_poll_timestamp_seconds", state.generated_at.timestamp()
        yield GaugeMetricFamily(name, "When a poll last reached the broker.", when)
    yield from _PROCESS.collect()


def stream_metrics(state: State, kafka_exporter: bool, fresh_until: float) -> Iterator[Metric]:
    table = partial(GaugeTable, fresh_until=fresh_until)
    for name, field, text in _TOPICS:
        yield table(name, text, _by_topic(state, attrgetter(field)))
    silent = _by_topic(state, lambda topic: sum(one.end_offset is None for one in topic.partitions))
    yield table("spatial_topic_unreadable_partitions", "Partitions that did not answer the poll.", silent)
    partitions = _partition_rows(state)
    for name, field, text in _PARTITIONS:
        yield table(name, text, partitions.column(field))
    yield table("spatial_consumer_verdict", "1 for the group's verdict, 0 for the others.", _verdicts(state))
    for name, field, text in _GROUPS:
        yield table(name, text, _by_group(state, field))
    lags = _lag_rows(state, "group")
    for name, field, text in _LAGS:
        yield table(name, text, lags.column(field))
    for name, field, text in _RARE_LAGS:
        yield table(name, text, filter(itemgetter(1), lags.column(field)))
    if kafka_exporter:
        yield from _kafka_exporter_metrics(state, table)


def _kafka_exporter_metrics(state: State, table: Callable[[str, str, Rows], GaugeTable]) -> Iterator[Metric]:
    yield table(
        "kafka_topic_partitions", "Partitions.", _by_topic(state, lambda topic: len(topic.partitions))
    )
    partitions, lags = _partition_rows(state), _lag_rows(state, "consumergroup")
    for name, field, text in _KAFKA_PARTITIONS:
        yield table(name, text, partitions.column(field))
    for name, field, text in _KAFKA_LAGS:
        yield table(name, text, lags.column(field))
    yield table("kafka_consumergroup_lag_sum", "The group's lag.", _by_group(state, "lag", "consumergroup"))
    members = {g.group: g.members for topic in state.topics for g in topic.groups if g.members is not None}
    rows = [(labels(consumergroup=group), count) for group, count in members.items()]
    yield table("kafka_consumergroup_members", "Members of the group.", rows)


def _by_topic(state: State, figure: Callable[[Any], float | None]) -> Rows:
    return ((labels(topic=topic.topic), figure(topic)) for topic in state.topics)


def _partition_rows(state: State) -> _Labelled:
    rows = _Labelled([], [])
    for topic in state.topics:
        shared = labels(topic=topic.topic)
        rows.series.extend([f'partition="{one.partition}",{shared}' for one in topic.partitions])
        rows.figures.extend(topic.partitions)
    return rows


def _by_group(state: State, field: str, label: str = "group") -> Rows:
    for topic in state.topics:
        for group in topic.groups:
            yield labels(**{label: group.group}, topic=topic.topic), getattr(group, field)


def _lag_rows(state: State, label: str) -> _Labelled:
    rows = _Labelled([], [])
    for topic in state.topics:
        for group in topic.groups:
            before, after = labels(**{label: group.group}), labels(topic=topic.topic)
            rows.series.extend([f'{before},partition="{one.partition}",{after}' for one in group.partitions])
            rows.figures.extend(group.partitions)
    return rows


def _verdicts(state: State) -> Rows:
    for topic in state.topics:
        for group in topic.groups:
            shared = labels(group=group.group, topic=topic.topic)
            for verdict in get_args(Verdict):
                yield f'{shared},verdict="{verdict}"', verdict == group.verdict
