"""Lag, skew and verdicts."""

from datetime import datetime
from typing import Literal

from geowatch.api.model import Reply

Verdict = Literal[
    "unknown",
    "stopped",
    "stalled",
    "skewed",
    "slow_consumer",
    "under_scaled",
    "draining",
    "behind",
    "healthy",
]
SEVERITY: tuple[Verdict, ...] = (
    "stopped",
    "stalled",
    "skewed",
    "under_scaled",
    "slow_consumer",
    "behind",
    "draining",
    "unknown",
    "healthy",
)
"""Worst first."""


class BrokerState(Reply):
    up: bool
    kind: str
    address: str
    error: str | None = None


_EVERY_FIELD: dict[type, set[str]] = {}


class _Row(Reply):
    """One for every partition. They share pydantic's set of given fields, which is half of each."""

    def model_post_init(self, _: object) -> None:
        kind = type(self)
        shared = _EVERY_FIELD.get(kind) or _EVERY_FIELD.setdefault(kind, set(kind.model_fields))
        object.__setattr__(self, "__pydantic_fields_set__", shared)


class PartitionState(_Row):
    partition: int
    label: str | None = None
    """The partition's own name, where it has one."""
    start_offset: int | None
    end_offset: int | None
    rate: float | None
    """Records a second."""


class PartitionLag(_Row):
    partition: int
    committed: int | None
    lag: int | None
    lag_seconds: float | None
    lag_seconds_at_least: bool = False
    """`lag_seconds` is only a lower bound."""
    consume_rate: float | None = None
    trend: Literal["growing", "steady", "shrinking"] | None = None
    falling_behind: bool = False
    catch_up_seconds: float | None = None
    retention_seconds: float | None = None
    """Until retention deletes unread records."""
    lost: int | None = None
    """Records deleted before the group read them."""
    rewinds: int = 0
    owner: str | None = None


class GroupState(Reply):
    group: str
    verdict: Verdict
    summary: str
    lag: int | None
    lag_seconds: float | None = None
    members: int | None = None
    left: bool = False
    """The group's members now read other topics only, so its lag here is no cause for alarm."""
    partitions: list[PartitionLag]


class TopicState(Reply):
    topic: str
    rate: float | None = None
    skew_cv: float | None
    peak_ratio: float | None = None
    skewed: bool | None = None
    compacted: bool | None = None
    notes: list[str] = []
    """What is missing or needs care, as sentences."""
    partitions: list[PartitionState]
    groups: list[GroupState]


class State(Reply):
    generated_at: datetime
    """When the topics' figures were read. It stands still while the broker is down."""
    age_seconds: float = 0
    """Their age at the time of the reply, by the exporter's clock."""
    interval: float
    broker: BrokerState
    notes: list[str] = []
    topics: list[TopicState]


class GroupHistory(Reply):
    group: str
    lag: list[int | None]
    lag_seconds: list[float | None]


class History(Reply):
    """The last hour of a topic or of one partition, oldest first. Every list matches `times`."""

    topic: str
    partition: int | None = None
    times: list[datetime]
    rate: list[float | None]
    skew_cv: list[float | None]
    groups: list[GroupHistory]
