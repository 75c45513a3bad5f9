"""The `[sampler]` and `[planner]` sections."""

from pydantic import Field

from geowatch.api.plan import Require
from geowatch.settings import Section


class SamplerSettings(Section):
    bytes_per_second: int = Field(default=1 << 20, gt=0)
    window: float = Field(default=60, gt=0)


class PlannerSettings(Section):
    target: float = Field(default=1.15, gt=1)
    require: Require = "none"
