"""The `[validator]` and `[dead_letters]` sections."""

from typing import Self

from pydantic import Field, model_validator

from geowatch.config.rules import RuleSettings
from geowatch.config.section import ConfigPath, Section


class ValidatorSettings(RuleSettings):
    input_topic: str = Field(min_length=1)
    output_topic: str = Field(min_length=1)
    dlq_topic: str = Field(min_length=1)
    group: str = Field(default="geowatch-validator", min_length=1)
    workers: int = Field(default=1, ge=0, le=256)
    rekey: bool = False
    shadow: bool = False
    """Only count: write nothing, and read as a group of its own."""
    stuck_after: float = Field(default=120, ge=1)
    """Seconds of silence after which a worker is killed and started again."""

    areas: ConfigPath | None = None
    area_id: str | None = None
    area_name: str | None = None
    areas_refresh: float = Field(default=30, ge=0)
    """Seconds between looks at the file; 0 for none."""
    areas_guard: float = Field(default=0.05, ge=0, le=1)
    """The added share of recent traffic that a new layer may reject; 1 lets any layer in."""

    breaker_share: float | None = Field(default=None, gt=0, lt=1)
    """Pause when more than this share of the last `breaker_window` events would be rejected."""
    breaker_window: int = Field(default=1000, ge=1, le=10_000_000)

    @model_validator(mode="after")
    def _three_topics(self) -> Self:
        if len({self.input_topic, self.output_topic, self.dlq_topic}) < 3:
            raise ValueError("input_topic, output_topic and dlq_topic must differ, or events would circle")
        return self

    @property
    def reading_group(self) -> str:
        """The group that the workers commit for."""
        return f"{self.group}.shadow" if self.shadow else self.group


class DeadLetterTopicSettings(Section):
    topic: str = Field(min_length=1)
    sources: tuple[str, ...] = ()
    """The topics that letters may go back to. A header that names any other is not followed."""
    retry_topic: str | None = Field(default=None, min_length=1)
    """Takes every replayed letter in place of its source."""

    @property
    def destinations(self) -> tuple[str, ...]:
        return (self.retry_topic,) if self.retry_topic else self.sources

    @model_validator(mode="after")
    def _no_loop(self) -> Self:
        if self.topic in (*self.sources, self.retry_topic):
            raise ValueError("a dead-letter topic cannot be its own source or retry_topic")
        return self


class DeadLetterSettings(Section):
    topics: tuple[DeadLetterTopicSettings, ...] = ()
    ledger_topic: str = Field(default="geowatch.replayed", min_length=1)
    remember_days: float = Field(default=30, ge=0)
    max_retries: int = Field(default=3, ge=1)
    rate: float = Field(default=1000, ge=0.1)
    lag_tolerance: int = Field(default=1000, ge=0)
    lease: float = Field(default=30, ge=0.5, le=3600)
    scan_records: int = Field(default=20_000, ge=1)
    summary_records: int = Field(default=100_000, ge=1, le=1_000_000)

    @model_validator(mode="after")
    def _distinct(self) -> Self:
        names = [own.topic for own in self.topics]
        if len(set(names)) < len(names):
            raise ValueError("a topic is listed twice: merge the two entries")
        if any(self.ledger_topic in (own.topic, own.retry_topic, *own.sources) for own in self.topics):
            raise ValueError("ledger_topic must be a topic of its own")
        return self

    def all_topics(self, validator: ValidatorSettings | None) -> dict[str, DeadLetterTopicSettings]:
        """The validator's own comes first, and its letters may go back to its input."""
        listed = {own.topic: own for own in self.topics}
        if validator is None:
            return listed
        own = listed.pop(validator.dlq_topic, DeadLetterTopicSettings(topic=validator.dlq_topic))
        sources = tuple(dict.fromkeys((validator.input_topic, *own.sources)))
        return {own.topic: own.model_copy(update={"sources": sources}), **listed}
