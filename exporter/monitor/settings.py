"""The `[monitor]` and `[[streams]]` sections."""

from pydantic import Field

from geowatch.api.plan import Require
from geowatch.settings import Section


class MonitorSettings(Section):
    interval: float = Field(default=5, ge=0.1, le=3600)
    stuck_after: float = Field(default=120, gt=0)
    """A poll that takes longer, despite its deadlines, fails `/healthz` and silences the watchdog."""


class StreamSettings(Section):
    topic: str | None = None
    topic_pattern: str | None = None
    groups: tuple[str, ...] | None = None
    entity_field: str | None = None
    sample: bool = True
    partitioner: str | dict[str, float] | None = None
    """One partitioner, or the share of each; detected when left out."""
    resolution: int | None = Field(default=None, ge=0, le=15)
    """Of the H3 cells taken from payloads, where keys are not cells."""
    require: Require | None = None
