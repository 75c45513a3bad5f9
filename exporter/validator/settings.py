"""The `[validator]` section."""

from typing import Self

from pydantic import Field, model_validator

from geowatch.settings import ConfigPath
from geowatch.validation.settings import RuleSettings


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
