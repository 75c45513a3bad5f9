"""The `[dead_letters]` section."""

from typing import Self

from pydantic import Field, model_validator

from exporter.validator.settings import ValidatorSettings
from geowatch.settings import Section


class TopicSettings(Section):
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
    topics: tuple[TopicSettings, ...] = ()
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

    def all_topics(self, validator: ValidatorSettings | None) -> dict[str, TopicSettings]:
        """The validator's own comes first, and its letters may go back to its input."""
        listed = {own.topic: own for own in self.topics}
        if validator is None:
            return listed
        own = listed.pop(validator.dlq_topic, TopicSettings(topic=validator.dlq_topic))
        sources = tuple(dict.fromkeys((validator.input_topic, *own.sources)))
        return {own.topic: own.model_copy(update={"sources": sources}), **listed}
