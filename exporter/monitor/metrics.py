"""Turns a snapshot into Prometheus series. An unknown value has no series."""

import platform
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray
from prometheus_client import Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from exporter.monitor.report import TopicReport
from exporter.runtime.exposition import Block, GaugeTable, Rows, labels
from geowatch import __version__
from geowatch.api.state import GroupState, Pipeline, State, Verdict

_PROCESS = ProcessCollector(registry=None)

# Each row: the metric's name, the field of the state that it shows, and its help.
_TOPICS = (
    ("spatial_partition_skew_cv", "skew_cv", "Standard deviation of the partitions' rates over their mean."),
    ("spatial_partition_peak_ratio", "peak_ratio", "The busiest partition's rate over the mean."),
    (
        "spatial_partition_byte_skew_cv",
        "byte_skew_cv",
        "The same as the skew CV, for the sampled byte rates.",
    ),
    ("spatial_partition_byte_peak_ratio", "byte_peak_ratio", "The highest byte rate over the mean."),
)
_PARTITIONS = (
    ("spatial_partition_rate", "rate", "Records written a second."),
    ("spatial_partition_end_offset", "end_offset", "The offset that the next record will get."),
    ("spatial_partition_byte_rate", "byte_rate", "Bytes written a second, estimated from the sample."),
    (
        "spatial_partition_open_transaction_seconds",
        "transaction_open_for",
        "How long the oldest open transaction has been seen open.",
    ),
)
_GROUPS = (
    ("spatial_consumer_members", "members", "Members of the group."),
    ("spatial_consumer_left", "left", "1 if the group's members now read other topics only."),
    ("spatial_consumer_useful_members", "useful_members", "How many members the group should have."),
    ("spatial_consumer_recently_lost_records", "recently_lost", "Records deleted unread in a recent loss."),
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
_COUNTS = {"start_offset", "end_offset", "committed", "lag", "lost", "rewinds"}
"""The fields that are written as integers."""


class PollStats(NamedTuple):
    succeeded: int = 0
    failed: int = 0
    seconds: float | None = None

    def after(self, seconds: float, up: bool) -> "PollStats":
        return PollStats(self.succeeded + up, self.failed + (not up), seconds)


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


def pipeline_metrics(pipeline: Pipeline, fresh_until: float) -> Iterator[Metric]:
    levels = [(labels(level=level), level == pipeline.level) for level in ("critical", "warning", "ok")]
    yield GaugeTable(
        "spatial_pipeline_level", "1 for the validator's level, 0 for the others.", levels, fresh_until
    )
    rule = pipeline.rule if pipeline.cause in ("breaker", "rejections") else None
    series = labels(
        cause=pipeline.cause or "", level=pipeline.level, rule=rule or "", topic=pipeline.input_topic
    )
    rows = [(series, 1)] if pipeline.cause else []
    yield GaugeTable("spatial_pipeline_cause", "1 for the cause of the validator's level.", rows, fresh_until)


def stream_metrics(
    reports: Sequence[TopicReport], kafka_exporter: bool, fresh_until: float
) -> Iterator[Metric]:
    table = partial(GaugeTable, fresh_until=fresh_until)
    for name, field, text in _TOPICS:
        yield table(name, text, _by_topic(reports, attrgetter(f"outline.{field}")))
    silent = _by_topic(reports, lambda report: int(np.isnan(report.partitions.end_offset).sum()))
    yield table("spatial_topic_unreadable_partitions", "Partitions that did not answer the poll.", silent)
    for name, field, text in _PARTITIONS:
        yield table(name, text, _by_partition(reports, field))
    yield table(
        "spatial_consumer_verdict", "1 for the group's verdict, 0 for the others.", _verdicts(reports)
    )
    yield table("spatial_consumer_cause", "1 for the cause of the group's verdict.", _causes(reports))
    for name, field, text in _GROUPS:
        yield table(name, text, _by_group(reports, attrgetter(field)))
    intervals = _by_group(reports, lambda group: group.evidence.commit_interval if group.evidence else None)
    yield table("spatial_consumer_commit_interval_seconds", "The usual time between commits.", intervals)
    for name, field, text in _LAGS:
        yield table(name, text, _lags(reports, field))
    for name, field, text in _RARE_LAGS:
        yield table(name, text, _lags(reports, field, zeros=False))
    if kafka_exporter:
        yield from _kafka_exporter_metrics(reports, table)


def _kafka_exporter_metrics(
    reports: Sequence[TopicReport], table: Callable[[str, str, Rows], GaugeTable]
) -> Iterator[Metric]:
    yield table(
        "kafka_topic_partitions", "Partitions.", _by_topic(reports, lambda report: len(report.numbers))
    )
    for name, field, text in _KAFKA_PARTITIONS:
        yield table(name, text, _by_partition(reports, field))
    for name, field, text in _KAFKA_LAGS:
        yield table(name, text, _lags(reports, field, "consumergroup"))
    sums = _by_group(reports, attrgetter("lag"), "consumergroup")
    yield table("kafka_consumergroup_lag_sum", "The group's lag.", sums)
    groups = (group for report in reports for group in report.outline.groups)
    members = {group.group: group.members for group in groups if group.members is not None}
    rows = [(labels(consumergroup=group), count) for group, count in members.items()]
    yield table("kafka_consumergroup_members", "Members of the group.", rows)


def _by_topic(reports: Sequence[TopicReport], figure: Callable[[TopicReport], float | None]) -> Rows:
    return ((labels(topic=report.outline.topic), figure(report)) for report in reports)


def _by_group(
    reports: Sequence[TopicReport], figure: Callable[[GroupState], float | None], label: str = "group"
) -> Rows:
    for report in reports:
        topic = labels(topic=report.outline.topic)
        for group in report.outline.groups:
            yield f"{labels(**{label: group.group})},{topic}", figure(group)


def _verdicts(reports: Sequence[TopicReport]) -> Rows:
    for report in reports:
        for group in report.outline.groups:
            shared = labels(group=group.group, topic=report.outline.topic)
            for verdict in get_args(Verdict):
                yield f'{shared},verdict="{verdict}"', verdict == group.verdict


def _causes(reports: Sequence[TopicReport]) -> Rows:
    """A group has at most one series on each topic, so the free-text `place` label cannot multiply them."""
    for report in reports:
        for group in report.outline.groups:
            if group.cause and (evidence := group.evidence):
                place = (
                    (evidence.place or evidence.cell or evidence.key)
                    if group.cause != "hot_partition"
                    else None
                )
                who = labels(cause=group.cause, group=group.group, level=group.level)
                yield (
                    f"{who},{labels(place=place or '', topic=report.outline.topic, verdict=group.verdict)}",
                    1,
                )


def _by_partition(reports: Sequence[TopicReport], field: str) -> Rows:
    for report in reports:
        endings = _endings(report.outline.topic, report.numbers)
        yield Block("", endings, *_values(report.partitions, field))


def _lags(reports: Sequence[TopicReport], field: str, label: str = "group", *, zeros: bool = True) -> Rows:
    for report in reports:
        values, present = _values(report.lags, field)
        if not zeros:
            present &= values != 0
        endings = _endings(report.outline.topic, report.numbers)
        for row in np.flatnonzero(present.any(axis=1)).tolist():
            shared = labels(**{label: report.outline.groups[row].group})
            yield Block(f"{shared},", endings, values[row], present[row])


def _values(figures: object, field: str) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """Return a field's values, and which of them are known."""
    values = getattr(figures, field)
    present = np.isfinite(values)
    if field in _COUNTS or values.dtype == bool:
        values = np.where(present, values, 0).astype(np.int64)
    return values, present


def _endings(topic: str, numbers: tuple[int, ...]) -> list[bytes]:
    ending = f",{labels(topic=topic)}}} ".encode(errors="replace")
    return [b'partition="%d"%b' % (number, ending) for number in numbers]
