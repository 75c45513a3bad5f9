"""The models for lag, skew and verdicts."""

from datetime import datetime
from typing import Literal

from pydantic import Field, computed_field

from geowatch.api.model import Reply, Request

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

SKEWED_CV = 0.5
SKEWED_PEAK = 2.0
"""A topic is skewed if its CV or its peak ratio is above these."""

Level = Literal["critical", "warning", "unknown", "ok"]
LEVELS: tuple[Level, ...] = ("critical", "warning", "unknown", "ok")
"""How urgent a finding is, worst first."""

CAUSES = {
    "no_members": "The group has no members.",
    "topic_abandoned": "The members that read this topic are gone. The others read other topics.",
    "no_commits": "The whole group has stopped committing.",
    "stuck_partition": "Some partitions get no commits, while the others do.",
    "never_committed": "The group has never committed on this topic.",
    "unread_partitions": "Some partitions have no known owner and have never had a commit.",
    "rewinding": "The commit moves back again and again, as in a crash loop.",
    "commit_past_end": "The commit is past the end of the log, so new records are skipped.",
    "open_transaction": "A producer's open transaction blocks consumers that read committed records.",
    "breaker": "The validator is paused, by its breaker or by the guard on the areas.",
    "hot_cell": "One cell overloads a partition.",
    "hot_key": "One key that is not a cell overloads a partition.",
    "hot_partition": "A partition is overloaded, and no single cell or key is known to cause it.",
    "bytes": "A partition gets far more bytes than the others, but not more records.",
    "shared_consumer": "Several busy partitions have the same consumer.",
    "too_few_consumers": "The consumers cannot keep up, and more of them would help.",
    "partition_limit": "The consumers cannot keep up, and each partition already has its own.",
    "slow_member": "One consumer, or a few, cannot keep up with ordinary traffic.",
    "commit_overdue": "A commit is later than usual, but not yet late enough for a stall.",
    "backlog": "The group has a large lag.",
    "handover": "The validator holds partitions on purpose, during an ordered handover.",
    "records_lost": "Records were deleted before they were read.",
    "rejections": "The validator rejects a large share of the events.",
    "restarting": "The group has had no members for a short time only.",
    "left_topic": "The group now reads only other topics.",
    "unreadable": "Some of the lag cannot be read.",
    "learning": "A verdict needs more polls.",
}
"""The meaning of each `cause`. A newer exporter may send others."""


def level_of(verdict: Verdict, cause: str | None = None) -> Level:
    """Return how urgent a verdict is. A few causes make it more or less urgent than the verdict alone."""
    if cause in ("handover", "left_topic"):
        return "ok"
    if verdict in ("stopped", "stalled", "skewed", "under_scaled"):
        return "critical"
    if verdict in ("slow_consumer", "behind", "draining") or cause in ("records_lost", "commit_past_end"):
        return "warning"
    return "ok" if verdict == "healthy" else "unknown"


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
    byte_rate: float | None = None
    """Bytes written per second, estimated from the sample."""
    stable_offset: int | None = None
    """The first offset of the oldest open transaction. Null if no transaction is open."""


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
    ignored: str | None = None
    """Why this lag does not count for the verdict. `not_assigned`: the group's `partitions` setting leaves
    the partition out. `no_commit`: the group never committed here, and no new record has arrived.
    `handover`: the validator holds the partition."""


class Evidence(Reply):
    """The measurements that a verdict is based on."""

    lines: list[str] = []
    """The evidence as short sentences, ready to show."""
    partitions: list[int] = []
    """The partitions that the verdict is about, worst first. At most 10 are listed."""
    commit_interval: float | None = None
    """The seconds that the group usually takes between commits. Null until it is learned or configured."""
    stall_limit: float | None = None
    """The seconds that records may wait without a commit before the group is `stalled`."""
    seconds_since_commit: float | None = None
    """Null if no commit has been seen to move."""
    arrival_rate: float | None = None
    """Records written per second to the partitions that the verdict is about, or to all if it names none."""
    consume_rate: float | None = None
    """Records committed per second on the same partitions."""
    cell: str | None = None
    place: str | None = None
    key: str | None = None
    share: float | None = None
    """The share of the partition's traffic that `cell` or `key` causes, 0 to 1."""
    offset: int | None = None
    """Where the worst partition is blocked: its commit, or the start of the open transaction."""
    producer_id: int | None = None
    """The producer of the open transaction."""
    rule: str | None = None
    """The rule that opened the validator's breaker."""


class GroupState(Reply):
    group: str
    verdict: Verdict
    cause: str | None = None
    """Why the group has this verdict, such as `hot_cell`. The list is open. Null if all is well."""
    summary: str
    evidence: Evidence | None = None
    lag: int | None
    lag_seconds: float | None = None
    lag_seconds_at_least: bool = False
    """True if `lag_seconds` is only a lower bound."""
    members: int | None = None
    left: bool = False
    """True if the group's members now read only other topics, so that its lag here is not a problem."""
    share_group: bool = False
    """True for a Kafka share group, whose members share partitions."""
    recently_lost: int = 0
    """The number of records that were deleted unread, if that last happened within `60 * stall_after`."""
    capacity: float | None = None
    """The records per second that one member committed when it last had a backlog."""
    partition_capacity: float | None = None
    """The records per second committed on one partition, when it last had a backlog and most other partitions
    of its member had none."""
    useful_members: int | None = None
    """How many members the group should have. It is above `members` only if more members would help."""
    partitions: list[PartitionLag]
    partitions_omitted: bool = False
    """True if `partitions` is empty because of the request's `max_partitions`."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def level(self) -> Level:
        """How urgent the group's state is."""
        return level_of(self.verdict, "left_topic" if self.left else self.cause)


class TopicState(Reply):
    topic: str
    rate: float | None = None
    skew_cv: float | None
    """The standard deviation of the partitions' rates divided by their mean."""
    peak_ratio: float | None = None
    """The busiest partition's rate divided by the mean."""
    skewed: bool | None = None
    sustained_rate: float | None = None
    """`rate` without a burst that has already ended. Use it to size partitions and consumers."""
    byte_rate: float | None = None
    byte_skew_cv: float | None = None
    """Like `skew_cv`, for the partitions' byte rates."""
    byte_peak_ratio: float | None = None
    byte_skewed: bool | None = None
    compacted: bool | None = None
    notes: list[str] = []
    """Warnings about missing data or other problems, as sentences."""
    partitions: list[PartitionState]
    groups: list[GroupState]


class Pipeline(Reply):
    """The validator's part of the picture. `GET /validator` has the details."""

    level: Level
    cause: str | None = None
    """`breaker`, `rejections`, `records_lost` or `handover`: the most urgent one. Null if all is well."""
    summary: str
    input_topic: str
    output_topic: str
    group: str
    paused: bool = False
    rejected_share: float | None = None
    """The share of recent events that were rejected, 0 to 1."""
    rule: str | None = None
    """The rule that opened the breaker, or else the rule that rejects the most events."""
    recently_lost: int = 0
    """The number of input records that were deleted before the validator read them."""
    held_partitions: list[int] = []
    """The input partitions that an ordered handover holds."""
    awaited_groups: list[str] = []
    """The groups that the handover waits for."""


class State(Reply):
    generated_at: datetime
    """When the topics were last polled. It does not advance while the broker is down."""
    age_seconds: float = 0
    """The time from `generated_at` to this response, by the exporter's clock."""
    cluster: str | None = None
    """The config's `name`."""
    interval: float
    broker: BrokerState
    notes: list[str] = []
    pipeline: Pipeline | None = None
    """Null if this exporter runs no validator."""
    topics: list[TopicState]


class StateQuery(Request):
    """Makes the state of a large cluster small. Every topic and group is still listed, with its verdict."""

    max_partitions: int | None = Field(default=None, ge=0)
    """Fill the groups' `partitions` lists with about this many rows in total, worst group first. By default,
    all are filled."""
    topic: str | None = None
    """The groups of this topic get their rows first."""
    group: str | None = None
    """This group always gets its rows: on `topic`, or on all its topics if `topic` is not given."""


class GroupHistory(Reply):
    group: str
    lag: list[int | None]
    lag_seconds: list[float | None]


class ChangeMark(Reply):
    """A change of the salted set, to be marked on a chart."""

    at: datetime
    text: str


class History(Reply):
    """The last hour of a topic or partition, oldest first. Each series has one value for each of `times`."""

    topic: str
    partition: int | None = None
    times: list[datetime]
    rate: list[float | None]
    skew_cv: list[float | None]
    groups: list[GroupHistory]
    changes: list[ChangeMark] = []
