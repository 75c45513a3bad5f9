"""The `[monitor]` and `[[streams]]` sections."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from geowatch.config.fields import FieldPaths
from geowatch.config.section import Section
from geowatch.keys.partitioners import PARTITIONERS
from geowatch.keys.salted import HandoverMode, Require


def _compiles(pattern: str) -> str:
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"not a regular expression ({error}); for any name, write '.*'") from None
    return pattern


Name = Annotated[str, Field(min_length=1, max_length=1000)]
Pattern = Annotated[Name, AfterValidator(_compiles)]
"""A regular expression that must match the whole name."""


TOOL_GROUPS = r"(console|perf)-(share-)?consumer(-\d+)?"
"""The groups that Kafka's own command-line tools make and leave unused."""


class MonitorSettings(Section):
    interval: float = Field(default=5, ge=0.1, le=3600)
    """Seconds between polls."""
    stall_after: float = Field(default=60, gt=0)
    """A partition is stalled after this many seconds without a commit while records wait. A group that
    commits less often than it is polled gets about twice its commit interval in addition."""
    behind_after: float = Field(default=3, ge=0)
    """A lag is large when records wait this many seconds longer than `interval`."""
    commit_interval: float | None = Field(default=None, gt=0)
    """Seconds between a group's commits. By default it is learned for each group, and taken to be 5 times
    `stall_after` until then."""
    transaction_timeout: float | None = Field(default=None, gt=0)
    """A group is stalled when one open transaction has blocked it for this many seconds. By default, 15 times
    `stall_after`, which gives Kafka's `transaction.max.timeout.ms`."""
    rejections_warning: float = Field(default=0.1, gt=0, le=1)
    """The pipeline's level is `warning` when the validator rejects this share of recent events."""
    rejections_critical: float = Field(default=0.25, gt=0, le=1)
    """The pipeline's level is `critical` when the validator rejects this share of recent events."""
    lookup_bytes: int = Field(default=4 << 20, ge=0, le=1 << 30)
    """The bytes that each poll may fetch to learn the age of waiting records. 0 fetches nothing."""
    kafka_exporter_metrics: bool = False
    """Also export lag and offsets under kafka_exporter's metric names."""
    stuck_after: float = Field(default=120, gt=0)
    """Seconds after which a poll counts as hung. `/healthz` then fails, and systemd's watchdog restarts the
    daemon."""


class ThresholdOverrides(Section):
    stall_after: float | None = Field(default=None, gt=0)
    """Overrides `monitor.stall_after`."""
    behind_after: float | None = Field(default=None, ge=0)
    """Overrides `monitor.behind_after`."""
    commit_interval: float | None = Field(default=None, gt=0)
    """Overrides `monitor.commit_interval`."""
    transaction_timeout: float | None = Field(default=None, gt=0)
    """Overrides `monitor.transaction_timeout`."""


class GroupSettings(ThresholdOverrides):
    """Settings for some groups, which override the stream's. The first entry that matches is used."""

    group: Name | None = None
    """One group. Give this or `group_pattern`."""
    group_pattern: Pattern | None = None
    """Every group that matches."""
    partitions: tuple[Annotated[int, Field(ge=0)], ...] | None = Field(default=None, min_length=1)
    """The partitions that the group reads, if it uses `assign()` on only some. The others raise no alarm."""

    @model_validator(mode="after")
    def _names_its_groups(self) -> Self:
        if (self.group is None) == (self.group_pattern is None):
            raise ValueError("give either group or group_pattern")
        return self

    def covers(self, group: str) -> bool:
        return group == self.group if self.group_pattern is None else _matches(group, self.group_pattern)


class StreamSettings(ThresholdOverrides, FieldPaths):
    topic: Name | None = None
    """One topic. Give this or `topic_pattern`."""
    topic_pattern: Pattern | None = None
    """Watch every topic that matches, except Kafka's internal topics."""
    exclude_topics: tuple[Pattern, ...] = ()
    """Patterns of topics that `topic_pattern` leaves out."""
    groups: tuple[Name, ...] | None = None
    """Watch only these groups. By default, every group that reads the topic, except those of Kafka's console
    and performance tools. `[]` watches only rates and skew."""
    group_pattern: Pattern | None = None
    """Watch the groups that match, and those in `groups`."""
    exclude_groups: tuple[Pattern, ...] = ()
    """Patterns of groups to leave out, unless `groups` names them."""
    per_group: tuple[GroupSettings, ...] = ()
    """Thresholds and partitions for single groups, as `[[streams.per_group]]` tables."""
    entity_field: str | None = None
    """The dotted path of the id whose events must stay in order after salting."""
    sample: bool = True
    """With `false`, the sampler reads no record of the topic, so no hot cells are found."""
    partitioner: str | dict[str, float] | None = None
    """`murmur2`, `crc32` or `fnv1a`, or a table with the share of each. By default it is detected."""
    resolution: int | None = Field(default=None, ge=0, le=15)
    """The resolution of the H3 cells taken from payloads when keys are not cells; 7 by default. If set, it
    also applies to a crowd's cells on an idle topic."""
    grid: Literal["h3", "geohash", "s2", "quadkey", "none"] | None = None
    """The grid of the keys, or `none` for keys that are not cells. By default it is detected."""
    require: Require | None = None
    """Overrides `planner.require` for this topic."""
    auto_salt: bool | Literal["dry_run"] = False
    """Apply plans without a person when a group nears its capacity. `"dry_run"` only explains what it would
    do."""
    handover: HandoverMode | None = None
    """How the validator changes a cell's route under `rekey`. `ordered` holds the cell's new events until its
    old ones are read. It is the default if `entity_field` or `require` asks for order. A plan can override
    it."""
    protect: tuple[Name, ...] | None = None
    """The groups that an ordered handover waits for. By default, the watched groups that are reading."""
    handover_timeout: float = Field(default=300, gt=0, le=86_400)
    """Seconds that an ordered handover may hold an input partition. Then the old route stays in use."""

    @field_validator("partitioner")
    @classmethod
    def _known_partitioners(cls, given: str | dict[str, float] | None) -> str | dict[str, float] | None:
        shares = {given: 1.0} if isinstance(given, str) else given
        if shares is not None and not (shares and shares.keys() <= PARTITIONERS.keys()):
            raise ValueError(f"choose among {', '.join(PARTITIONERS)}")
        if shares and min(shares.values()) <= 0:
            raise ValueError("each partitioner's share must be above 0")
        return given

    @model_validator(mode="after")
    def _names_its_topics(self) -> Self:
        if (self.topic is None) == (self.topic_pattern is None):
            raise ValueError("give either topic or topic_pattern")
        if self.exclude_topics and self.topic_pattern is None:
            raise ValueError("exclude_topics needs a topic_pattern")
        return self

    def covers(self, topic: str) -> bool:
        if self.topic_pattern is None:
            return topic == self.topic
        return _matches(topic, self.topic_pattern) and not _matches(topic, *self.exclude_topics)

    @property
    def discovers(self) -> bool:
        """Whether it watches groups that it does not name."""
        return self.groups is None or self.group_pattern is not None

    def admits(self, group: str) -> bool:
        """Whether a group that reads the topic is watched."""
        if group in (self.groups or ()):
            return True
        wanted = self.discovers and (self.group_pattern is None or _matches(group, self.group_pattern))
        unnamed_tool = _matches(group, TOOL_GROUPS) and all(entry.group != group for entry in self.per_group)
        return wanted and not unnamed_tool and not _matches(group, *self.exclude_groups)


def _matches(name: str, *patterns: str) -> bool:
    return any(re.fullmatch(pattern, name) for pattern in patterns)
