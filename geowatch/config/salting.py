"""The `[sampler]`, `[planner]` and `[salting]` sections."""

from pydantic import Field

from geowatch.config.section import Section
from geowatch.keys.salted import Require


class SamplerSettings(Section):
    bytes_per_second: int = Field(default=1 << 20, gt=0, le=1 << 40)
    """The budget for fetching, for all topics together."""
    fetches_per_second: float = Field(default=40, gt=0, le=10_000)
    """The most fetches a second. This limits CPU time."""
    window: float = Field(default=60, gt=0, le=3600)
    """Seconds of traffic that the sample covers."""
    metric_cells: int = Field(default=10, ge=0, le=100)
    """How many of each topic's hottest cells are exported as metrics. The limit for all topics together is
    500."""


class PlannerSettings(Section):
    target: float = Field(default=1.15, gt=1)
    """The highest acceptable rate of the busiest partition, divided by the mean rate."""
    require: Require = "none"
    """The order that changes must keep: none, each entity's, or each cell's."""
    max_changes: int = Field(default=500, ge=1, le=5000)
    """The most changes in one plan."""
    spare_late: bool = True
    """Choose salts that clear a backlog sooner. With `false`, plans only even out the new traffic."""
    auto_after: float = Field(default=30, gt=0, le=86_400)
    """Seconds that a group must be near its capacity before `auto_salt` applies a plan."""
    auto_rest: float = Field(default=300, gt=0, le=86_400)
    """Seconds before `auto_salt` changes a cell again, or acts after a person's change. An entry must also
    have had no use for this long before it is removed."""
    auto_budget: float = Field(default=3, gt=0)
    """How much traffic `auto_salt` may move to other partitions in an hour. Each change counts with the share
    of the topic's traffic that it moves, so 3 allows six changes that move half of it each."""


class SaltingSettings(Section):
    topic: str = Field(default="geowatch.salted", min_length=1, max_length=249)
    """The topic that stores the salted sets of all watched topics. It is compacted and has one partition."""
    history: int = Field(default=200, ge=2, le=1000)
    """How many versions are kept for each topic. Older versions get tombstones."""
