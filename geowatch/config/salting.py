"""The `[sampler]`, `[planner]` and `[salting]` sections."""

from pydantic import Field

from geowatch.config.section import Section
from geowatch.keys.salted import Require


class SamplerSettings(Section):
    bytes_per_second: int = Field(default=1 << 20, gt=0, le=1 << 40)
    """For all topics together."""
    fetches_per_second: float = Field(default=40, gt=0, le=10_000)
    window: float = Field(default=60, gt=0, le=3600)
    metric_cells: int = Field(default=10, ge=0, le=100)
    """How many of each topic's hottest cells are exported as metrics."""


class PlannerSettings(Section):
    target: float = Field(default=1.15, gt=1)
    require: Require = "none"
    max_changes: int = Field(default=500, ge=1, le=5000)


class SaltingSettings(Section):
    topic: str = Field(default="geowatch.salted", min_length=1, max_length=249)
    history: int = Field(default=200, ge=2, le=1000)
    """Versions kept for each topic; older ones get tombstones."""
