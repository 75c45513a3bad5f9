"""Follows one topic from poll to poll."""

from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np

from exporter.monitor.facts import Facts, PartitionSample, ValidatorFacts
from exporter.monitor.group import GroupTracker
from exporter.monitor.history import TopicHistory
from exporter.monitor.lookups import Lookup, Lookups
from exporter.monitor.pipeline import describe_handover, describe_pause
from exporter.monitor.poller import Poll, PolledTopic
from exporter.monitor.remedy import find_source
from exporter.monitor.report import PartitionFigures, TopicReport
from geowatch.analysis.lag.arrays import Floats, Indexes, total
from geowatch.analysis.lag.offsets import Scope, ThresholdColumns, Thresholds
from geowatch.analysis.lag.skew import measure_skew
from geowatch.analysis.lag.summary import Details, name_partitions
from geowatch.analysis.lag.table import LagFigures, LagMeter, Reading
from geowatch.analysis.lag.timeline import Timeline
from geowatch.analysis.lag.transactions import Transactions
from geowatch.analysis.lag.verdict import Diagnosis, Load, TopicFacts
from geowatch.api.state import GroupState, TopicState
from geowatch.brokers import BrokerError, Partition, Topic
from geowatch.config.daemon import Config
from geowatch.config.monitor import GroupSettings
from geowatch.text import printable


class TopicTracker:
    """Lasts until the topic is recreated or resized. For each poll, call `begin`, then `finish`."""

    def __init__(self, topic: Topic, epoch: int, facts: Facts) -> None:
        self.epoch = epoch
        self.history = TopicHistory(topic.name, topic.partitions)
        self._topic = topic
        self._facts = facts
        self._timeline = Timeline.empty(len(topic.partitions))
        self._transactions = Transactions(len(topic.partitions))
        self._meter = LagMeter(len(topic.partitions))
        self._groups: list[GroupTracker] = []
        self._deleted: set[str] = set()
        self._config: Config | None = None
        self._thresholds: list[Thresholds] = []
        self._assigned = np.ones((0, len(topic.partitions)), bool)
        self._validator: tuple[int, ValidatorFacts] | None = None
        """The row of the validator's group, with the validator's state at this poll."""
        self._polled: PolledTopic
        self._reading: Reading
        self._wanted: tuple[Indexes, ...]

    def continues(self, polled: PolledTopic) -> bool:
        before, now = self._topic, polled.topic
        recreated = None not in (before.identity, now.identity) and before.identity != now.identity
        same = not recreated and before.partitions == now.partitions
        return same and not self._timeline.contradicts(polled.logs.end)

    def begin(self, poll: Poll, config: Config) -> Floats:
        """Take in the offsets. Return the lag at each head record that is worth fetching."""
        polled = self._polled = poll.topics[self._topic.name]
        now, logs, limits = poll.taken_at, polled.logs, polled.limits
        if self._follow_groups(now) or config is not self._config:
            self._configure(config)
        self._timeline = self._timeline.extended(now, logs.end)
        stall_after = polled.streams[0].stall_after or config.monitor.stall_after
        stable = self._transactions.update(now, logs.end, logs.stable, stall_after)
        self._reading = Reading(
            now,
            poll.wall_time,
            logs._replace(stable=stable),
            polled.commits([group.name for group in self._groups]),
            self._scope(config),
            ThresholdColumns.of(config.monitor.interval, self._thresholds),
            self._timeline,
            self._timeline.flow(),
            self._transactions.usual_seconds,
            limits.retention_seconds if limits and limits.deletes is not False else None,
        )
        self._wanted = self._meter.begin(self._reading).nonzero()
        return self._meter.positions.lag[self._wanted]

    def lookup(self, index: int) -> Lookup | None:
        """Describe the fetch for one item of the last result of `begin`."""
        row, column = int(self._wanted[0][index]), int(self._wanted[1][index])
        head = int(self._meter.positions.head[row, column])
        position = self._polled.position(self._groups[row].name, column, head)
        if position is None:
            return None
        return Lookup(self._partition(column), position, partial(self._meter.note_head, row, column))

    def long_transactions(self) -> dict[Partition, int]:
        """Return the first offsets of the transactions that may soon need to be named."""
        limits = [min(limit.stall_after, limit.transaction_timeout or np.inf) for limit in self._thresholds]
        columns = (self._transactions.open_for >= min(limits, default=np.inf)).nonzero()[0].tolist()
        return {self._partition(column): int(self._transactions.first_offset[column]) for column in columns}

    def finish(self, lookups: Lookups) -> TopicReport:
        polled, now, logs = self._polled, self._reading.now, self._reading.logs
        table, topic = self._meter.finish(), self._topic_facts()
        groups, owners = [], []
        for row, tracker in enumerate(self._groups):
            group = tracker.facts(now, polled.groups[tracker.name], topic, table, row, self._thresholds[row])
            if self._validator and self._validator[0] == row:
                group = group._replace(paused=self._validator[1].pause_reason is not None)
            groups.append(tracker.conclude(now, group, partial(self._explain, lookups)))
            owners.append(group.members.owners)
        rate, skew, byte_skew = total(topic.records.rates), topic.records.skew, topic.bytes.skew
        state = TopicState(
            topic=self._topic.name,
            rate=rate,
            skew_cv=skew and skew.cv,
            peak_ratio=skew and skew.peak_ratio,
            skewed=skew and skew.exceeds(),
            sustained_rate=rate and rate * topic.sustained_share,
            byte_rate=total(topic.bytes.rates),
            byte_skew_cv=byte_skew and byte_skew.cv,
            byte_peak_ratio=byte_skew and byte_skew.peak_ratio,
            byte_skewed=byte_skew and byte_skew.exceeds(),
            compacted=polled.limits.compacted if polled.limits else None,
            notes=[*polled.notes, *self._topic_notes(), *self._group_notes(groups, table.figures, lookups)],
            partitions=[],
            groups=groups,
        )
        partitions = PartitionFigures(
            logs.start,
            logs.end,
            topic.records.rates,
            topic.bytes.rates,
            topic.transaction_offset,
            topic.transaction_open_for,
        )
        return TopicReport(
            state, self._topic.partitions, polled.topic.labels, partitions, table.figures, owners
        )

    def _partition(self, column: int) -> Partition:
        return Partition(self._topic.name, self._topic.partitions[column])

    def _follow_groups(self, now: float) -> bool:
        """Update the list of groups, and return whether it changed.

        A named group is shown before its first commit, but not after its offsets were deleted.
        """
        polled, rows = self._polled.groups, {group.name: row for row, group in enumerate(self._groups)}
        self._deleted &= polled.keys()
        for name, group in polled.items():
            if isinstance(group.commits, BrokerError):
                continue
            if group.commits or (group.membership and group.membership.members):
                self._deleted.discard(name)
            elif name in rows and self._groups[rows[name]].has_committed:
                self._deleted.add(name)
        shown = sorted(polled.keys() - self._deleted)
        if shown == list(rows):
            return False
        self._meter.set_groups(np.array([rows.get(name, -1) for name in shown], np.intp))
        self._groups = [
            self._groups[rows[name]] if name in rows else GroupTracker(self._topic.name, name, now)
            for name in shown
        ]
        return True

    def _configure(self, config: Config) -> None:
        """Find each group's settings: its own, else the stream's, else the monitor's."""
        streams = self._polled.streams
        entries = [entry for stream in streams for entry in stream.per_group]
        self._config, self._thresholds = config, []
        self._assigned = np.ones((len(self._groups), len(self._topic.partitions)), bool)
        for row, group in enumerate(self._groups):
            own: GroupSettings | None = next((entry for entry in entries if entry.covers(group.name)), None)
            layers = (config.monitor, streams[0], own) if own else (config.monitor, streams[0])
            given = ((name, getattr(layer, name)) for layer in layers for name in Thresholds._fields)
            self._thresholds.append(Thresholds(**{name: value for name, value in given if value is not None}))
            if own and own.partitions:
                self._assigned[row] = np.isin(self._topic.partitions, own.partitions)

    def _scope(self, config: Config) -> Scope:
        groups = [self._polled.groups[group.name] for group in self._groups]
        absent = [group.membership is not None and not group.membership.members for group in groups]
        # A named group with no member and no commit has not started at the latest record: it has not started.
        from_start = [gone and g.named and not g.commits for gone, g in zip(absent, groups, strict=True)]
        held = np.zeros(self._assigned.shape, bool)
        self._validator, settings, facts = None, config.validator, self._facts.validator
        if settings and facts and settings.input_topic == self._topic.name:
            for row, group in enumerate(self._groups):
                if group.name == settings.reading_group:
                    self._validator = row, facts
                    held[row] = np.isin(self._topic.partitions, () if absent[row] else facts.held_partitions)
        return Scope(self._assigned, held, np.array(from_start, bool)[:, None])

    def _samples(self) -> Mapping[int, PartitionSample]:
        return self._facts.samples.get(self.epoch, {}) if self._polled.streams[0].sample else {}

    def _topic_facts(self) -> TopicFacts:
        (rates, counts), samples, end = self._reading.flow, self._samples(), self._reading.logs.end
        sampled = [
            samples[number].byte_rate if number in samples else None for number in self._topic.partitions
        ]
        byte_rates = np.array(sampled, dtype=float)
        return TopicFacts(
            self._topic.partitions,
            Load(rates, measure_skew(rates, counts)),
            Load(byte_rates, measure_skew(byte_rates, counts)),
            self._timeline.sustained_share(),
            end,
            float(end.sum()),
            self._transactions.first_offset,
            self._transactions.open_for,
            self._transactions.usual_seconds,
        )

    def _explain(self, lookups: Lookups, finding: Diagnosis) -> Details:
        if finding.verdict == "skewed":
            sample = self._samples().get(self._topic.partitions[finding.partitions[0]], PartitionSample())
            salted = self._facts.salted.get(self._topic.name, ())
            return Details(source=find_source(self._polled, sample, salted, finding.cause == "bytes"))
        if finding.cause == "open_transaction":
            return Details(transaction=lookups.transactions.get(self._partition(finding.partitions[0])))
        if self._validator and finding.cause == "breaker":
            return Details(validator=describe_pause(self._validator[1]), rule=self._validator[1].rule)
        if self._validator and finding.cause == "handover":
            return Details(validator=describe_handover(self._validator[1]))
        return Details()

    def _topic_notes(self) -> Iterator[str]:
        polled = self._polled
        if silent := [self._topic.partitions[column] for column in np.isnan(polled.logs.end).nonzero()[0]]:
            yield f"No answer from {name_partitions(silent)}: a leader may be down. Totals cover the rest."
        if polled.limits is None:
            yield "The topic's settings cannot be read, so retention and compaction are unknown."
        elif polled.limits.compacted:
            yield "The topic is compacted: lag counts offsets, of which fewer may still hold a record."
        listed = {
            number for s in polled.streams for entry in s.per_group for number in entry.partitions or ()
        }
        if missing := sorted(listed.difference(self._topic.partitions)):
            yield f"`per_group` lists {name_partitions(missing)}, which this topic does not have."

    def _group_notes(self, groups: list[GroupState], figures: LagFigures, lookups: Lookups) -> Iterator[str]:
        for name in sorted(self._deleted):
            yield f"Group {printable(name, 250)} no longer has offsets here: it was deleted, or they expired."
        for name, group in self._polled.groups.items():
            if isinstance(group.commits, BrokerError):
                yield f"The commits of group {printable(name, 250)} cannot be read. {group.commits}"
        if any(group.members is None for group in groups):
            yield "The broker does not tell every group's members, so owners and `stopped` may be missing."
        if (figures.lag_seconds_at_least | ((figures.lag > 0) & np.isnan(figures.lag_seconds))).any():
            refusal = lookups.refusals.get(self._topic.name)
            reason = refusal.reason if refusal else "The record has no usable timestamp, or was not fetched."
            yield f"Some lags in seconds are lower bounds or unknown. {reason}"
