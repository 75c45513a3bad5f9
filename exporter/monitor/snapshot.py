"""Holds the results of one poll."""

from collections.abc import Mapping
from dataclasses import dataclass

from geowatch.api.state import State, TopicState
from geowatch.brokers import Partition, Topic, TopicLimits, Watermarks
from geowatch.config.monitor import StreamSettings


@dataclass(frozen=True)
class WatchedTopic:
    topic: Topic
    stream: StreamSettings
    limits: TopicLimits
    state: TopicState
    """Rates by partition, skew, and each group's lag."""
    epoch: int
    """Changes when the topic is made again or its partition count changes."""


@dataclass(frozen=True)
class Snapshot:
    taken_at: float
    """On the monotonic clock."""
    state: State
    topics: Mapping[str, WatchedTopic]
    logs: Mapping[Partition, Watermarks]
