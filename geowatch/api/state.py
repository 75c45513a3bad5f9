"""The models for lag, skew and verdicts."""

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
"""The verdicts, worst first."""


class BrokerState(Reply):
    up: bool
    kind: str
    address: str
    error: str | None = None


_EVERY_FIELD: dict[type, set[str]] = {}


class _Row(Reply):
    """A per-partition model. Instances share one pydantic set of field names, which halves their memory."""

    def model_post_init(self, _: object) -> None:
        kind = type(self)
        shared = _EVERY_FIELD.get(kind) or _EVERY_FIELD.setdefault(kind, set(kind.model_fields))
        object.__setattr__(self, "__pydantic_fields_set__", shared)


class PartitionState(_Row):
    partition: int
    label: str | None = None
    """The partition's name, if it has one."""
    start_offset: int | None
    end_offset: int | None
    rate: float | None
    """Records written per second."""


class PartitionLag(_Row):
    """One group's lag on one partition, in records and as the age of the first uncommitted record."""

    partition: int
    committed: int | None
    lag: int | None
    lag_seconds: float | None
    lag_seconds_at_least: bool = False
    """True if `lag_seconds` is only a lower bound."""
    consume_rate: float | None = None
    trend: Literal["growing", "steady", "shrinking"] | None = None
    falling_behind: bool = False
    catch_up_seconds: float | None = None
    retention_seconds: float | None = None
    """The time until retention deletes records that the group has not read."""
    lost: int | None = None
    """The number of records that were deleted before the group read them."""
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
    """True if the group's members now read only other topics, so that its lag here is not a problem."""
    partitions: list[PartitionLag]


class TopicState(Reply):
    topic: str
    rate: float | None = None
    skew_cv: float | None
    """The standard deviation of the partitions' rates divided by their mean."""
    peak_ratio: float | None = None
    """The busiest partition's rate divided by the mean."""
    skewed: bool | None = None
    compacted: bool | None = None
    notes: list[str] = []
    """Warnings about missing data or other problems, as sentences."""
    partitions: list[PartitionState]
    groups: list[GroupState]


class State(Reply):
    generated_at: datetime
    """When the topics were last polled. It does not advance while the broker is down."""
    age_seconds: float = 0
    """The time from `generated_at` to this response, by the exporter's clock."""
    interval: float
    broker: BrokerState
    notes: list[str] = []
    topics: list[TopicState]


class GroupHistory(Reply):
    group: str
    lag: list[int | None]
    lag_seconds: list[float | None]


class History(Reply):
    """The last hour of a topic or partition, oldest first. Each series has one value for each of `times`."""

    topic: str
    partition: int | None = None
    times: list[datetime]
    rate: list[float | None]
    skew_cv: list[float | None]
    groups: list[GroupHistory]
