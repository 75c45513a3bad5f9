"""The `[validator]` and `[dead_letters]` sections."""

from typing import Literal, Self

from pydantic import Field, model_validator

from geowatch.config.rules import RuleSettings
from geowatch.config.section import ConfigPath, Section


class ValidatorSettings(RuleSettings):
    input_topic: str = Field(min_length=1)
    """The topic to read. The three topics must be different."""
    output_topic: str = Field(min_length=1)
    """The topic for valid events."""
    dlq_topic: str = Field(min_length=1)
    """The topic for dead letters."""
    group: str = Field(default="geowatch-validator", min_length=1)
    """The workers' consumer group. Its lag on the input is watched too."""
    workers: int = Field(default=1, ge=0, le=256)
    """The number of worker processes. With 0, the exporter knows the rules and topics, but validates
    nothing."""
    rekey: bool = False
    """Apply the output topic's salted set to the keys of valid events."""
    key_resolution: int | None = Field(default=None, ge=0, le=15)
    """Key each valid event by the H3 cell of its position at this resolution, whatever its key was. With
    `rekey`, the salted set applies to these cells."""
    source_header: Literal["rekeyed", "all"] = "rekeyed"
    """Which events get the header `source_position` under `rekey`: those that get a new key, or all."""
    shadow: bool = False
    """Only count outcomes: write nothing, and read as the group `GROUP.shadow`."""
    start: Literal["earliest", "latest"] = "earliest"
    """Where a group without any commit begins: at the oldest record, or after the newest."""
    exactly_once: bool = False
    """On Kafka, write outcomes, dead letters and the commit in one transaction. Readers must use
    `isolation.level=read_committed`. Redis needs no setting for this."""
    rebalance: Literal["eager", "cooperative", "consumer"] = "eager"
    """How a Kafka group shares partitions. `cooperative` moves only those that must move, and `consumer` is
    the protocol of KIP-848 (Kafka 4.0). To change it, stop the workers on all hosts first."""
    tombstones: Literal["reject", "pass"] = "reject"
    """What happens to a record with a key and no value: a dead letter, or it goes on unchanged."""
    stuck_after: float = Field(default=120, ge=1)
    """Seconds of silence after which a worker is killed and replaced."""

    areas: ConfigPath | None = None
    """The file of operating areas. They also give names to hot cells."""
    area_id: str | None = None
    """The property that holds each area's id. A feature's own `id` member counts as the property `id`."""
    area_name: str | None = None
    """The property that holds each area's name. By default, one such as `name`, `zone` or `label`."""
    areas_refresh: float = Field(default=30, ge=0)
    """Seconds between checks of the areas file for changes. 0 turns them off."""
    areas_guard: float = Field(default=0.05, ge=0, le=1)
    """The additional share of recent traffic that new areas may reject. 1 accepts any areas."""

    breaker_share: float | None = Field(default=None, gt=0, lt=1)
    """Pause when more than this share of the last `breaker_window` events would be rejected. By default the
    breaker is off."""
    breaker_window: int = Field(default=1000, ge=1, le=10_000_000)
    """How many recent events the breaker considers."""

    @model_validator(mode="after")
    def _three_topics(self) -> Self:
        if len({self.input_topic, self.output_topic, self.dlq_topic}) < 3:
            raise ValueError("input_topic, output_topic and dlq_topic must differ, or events would circle")
        return self

    @property
    def rewrites_keys(self) -> bool:
        """Whether the workers may write an event with another key than it had."""
        return not self.shadow and (self.rekey or self.key_resolution is not None)

    @property
    def reading_group(self) -> str:
        """The group that the workers commit for."""
        return f"{self.group}.shadow" if self.shadow else self.group


class DeadLetterTopicSettings(Section):
    topic: str = Field(min_length=1)
    """The dead-letter topic. With neither `sources` nor `retry_topic`, it can only be browsed."""
    sources: tuple[str, ...] = ()
    """The topics that letters may be replayed to. A header that names another topic is not followed."""
    retry_topic: str | None = Field(default=None, min_length=1)
    """A topic that receives every replayed letter, instead of the letter's source."""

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
    """Dead-letter topics. The validator's `dlq_topic` needs no entry, and its `input_topic` is a source."""
    ledger_topic: str = Field(default="geowatch.replayed", min_length=1)
    """The topic that records what was replayed. The first replay creates it, compacted and with one
    partition."""
    remember_days: float = Field(default=30, ge=0)
    """A replay is remembered for this many days, and also for as long as its letters exist."""
    max_retries: int = Field(default=3, ge=1)
    """A letter whose `retry_count` has reached this number is not replayed."""
    rate: float = Field(default=1000, ge=0.1)
    """Records a second that a replay sends. A request may ask for less."""
    lag_tolerance: int = Field(default=1000, ge=0)
    """How many records a destination's lag may grow by before a replay slows down."""
    lease: float = Field(default=30, ge=0.5, le=3600)
    """Seconds until the job of a dead exporter stops blocking the next job. Use the same value on all
    exporters."""
    scan_records: int = Field(default=20_000, ge=1)
    """The most letters that one filtered page reads."""
    summary_records: int = Field(default=100_000, ge=1, le=1_000_000)
    """How many of the newest letters the summary counts."""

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
