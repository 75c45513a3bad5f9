"""The `[monitor]` and `[[streams]]` sections."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from geowatch.config.section import Section
from geowatch.keys.partitioners import PARTITIONERS
from geowatch.keys.salted import Require


def _compiles(pattern: str) -> str:
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"not a regular expression ({error}); for any name, write '.*'") from None
    return pattern


Name = Annotated[str, Field(min_length=1, max_length=1000)]
Pattern = Annotated[Name, AfterValidator(_compiles)]
"""A regular expression that must match the whole name."""


class MonitorSettings(Section):
    interval: float = Field(default=5, ge=0.1, le=3600)
    stall_after: float = Field(default=60, gt=0)
    """Seconds without a commit, while records wait, that make a partition stalled."""
    behind_after: float = Field(default=3, ge=0)
    """Lag is large once records wait this many seconds longer than the interval."""
    lookup_bytes: int = Field(default=4 << 20, ge=0, le=1 << 30)
    """What each poll may fetch to learn the age of waiting records; 0 fetches nothing."""
    kafka_exporter_metrics: bool = False
    stuck_after: float = Field(default=120, gt=0)
    """A poll that takes longer, despite its deadlines, fails `/healthz` and silences the watchdog."""


class StreamSettings(Section):
    topic: Name | None = None
    topic_pattern: Pattern | None = None
    exclude_topics: tuple[Pattern, ...] = ()
    groups: tuple[Name, ...] | None = None
    group_pattern: Pattern | None = None
    exclude_groups: tuple[Pattern, ...] = ()
    entity_field: str | None = None
    sample: bool = True
    partitioner: str | dict[str, float] | None = None
    """One partitioner, or the share of each; detected when left out."""
    resolution: int | None = Field(default=None, ge=0, le=15)
    """Of the H3 cells taken from payloads, where keys are not cells."""
    grid: Literal["h3", "geohash", "s2", "quadkey", "none"] | None = None
    """What the keys are cells of; detected when left out."""
    require: Require | None = None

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
        """Whether a group that commits on the topic is watched."""
        if group in (self.groups or ()):
            return True
        wanted = self.discovers and (self.group_pattern is None or _matches(group, self.group_pattern))
        return wanted and not _matches(group, *self.exclude_groups)


def _matches(name: str, *patterns: str) -> bool:
    return any(re.fullmatch(pattern, name) for pattern in patterns)
