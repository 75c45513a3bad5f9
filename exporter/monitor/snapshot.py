"""Holds the results of one poll, and encodes them for `GET /state`."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import msgspec

from exporter.monitor.report import TopicReport
from geowatch.api.state import LEVELS, SEVERITY, GroupState, State, StateQuery, TopicState
from geowatch.brokers import Partition, Topic, TopicLimits, Watermarks
from geowatch.config.monitor import StreamSettings


@dataclass(frozen=True)
class WatchedTopic:
    topic: Topic
    stream: StreamSettings
    limits: TopicLimits
    report: TopicReport
    epoch: int
    """Changes when the topic is created again or its partition count changes."""

    @property
    def outline(self) -> TopicState:
        """The rate, skew and verdicts, with every `partitions` list empty. It costs nothing."""
        return self.report.outline

    @cached_property
    def state(self) -> TopicState:
        """The full state. It has a model for each partition of each group, so it can be slow to make."""
        return self.report.state()


@dataclass(frozen=True)
class Snapshot:
    taken_at: float
    """On the monotonic clock."""
    outline: State
    """The state with every `partitions` list empty. It costs nothing."""
    topics: Mapping[str, WatchedTopic]
    logs: Mapping[Partition, Watermarks]

    @property
    def state(self) -> State:
        """The full state, which is slow to make on a large cluster."""
        return self.outline.model_copy(update={"topics": [watched.state for watched in self.topics.values()]})

    async def encode(self, query: StateQuery, age_seconds: float) -> bytes:
        """Return the state as JSON, without a model for each row. It yields after each group."""
        detailed = self._detailed_groups(query)
        document = self.outline.model_dump(mode="json")
        document["age_seconds"] = age_seconds
        for topic in document["topics"]:
            report = self.topics[topic["topic"]].report
            topic["partitions"] = msgspec.Raw(msgspec.json.encode(report.partition_rows()))
            for row, group in enumerate(topic["groups"]):
                if detailed is None or (topic["topic"], group["group"]) in detailed:
                    rows = msgspec.Raw(msgspec.json.encode(report.lag_rows(row)))
                    group |= {"partitions": rows, "partitions_omitted": False}
                    await asyncio.sleep(0)
        return msgspec.json.encode(document)

    def _detailed_groups(self, query: StateQuery) -> set[tuple[str, str]] | None:
        """Return the topic and name of each group that gets its rows. None means all."""
        if query.max_partitions is None:
            return None

        def is_wanted(topic: str, group: GroupState) -> bool:
            return group.group == query.group and query.topic in (None, topic)

        def rank(pair: tuple[str, GroupState]) -> tuple[bool, bool, int, int, int]:
            topic, group = pair
            urgency = LEVELS.index(group.level), SEVERITY.index(group.verdict), -(group.lag or 0)
            return not is_wanted(topic, group), topic != query.topic, *urgency

        groups = [(topic.topic, group) for topic in self.outline.topics for group in topic.groups]
        detailed, room = set(), query.max_partitions
        for topic, group in sorted(groups, key=rank):
            rows = len(self.topics[topic].topic.partitions)
            if rows <= room or is_wanted(topic, group):
                detailed.add((topic, group.group))
                room -= rows
        return detailed
