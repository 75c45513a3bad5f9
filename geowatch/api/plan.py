"""The models for a plan."""

from typing import Literal

from geowatch.api.model import Reason, Reply
from geowatch.keys.salted import Entry
from geowatch.keys.salted import Require as Require  # a released name of this module

Outcome = Literal["changes", "even", "waiting", "cannot_help"]


class Prediction(Reply):
    """The predicted skew of a downstream topic that keeps the same keys."""

    topic: str
    cv_before: float | None
    cv_after: float | None


class Plan(Reply):
    """A change to the salted set, with its predicted effect.

    `cv` is the standard deviation of the partitions' rates divided by their mean. `peak` is the highest rate
    divided by the mean.
    """

    topic: str | None = None
    base_version: int
    """The version of the salted set that the plan was made for."""
    partitions: int
    cv_before: float | None = None
    cv_after: float | None = None
    peak_before: float | None = None
    peak_after: float | None = None
    rates_before: list[float] = []
    rates_after: list[float] = []
    """The predicted records per second of each partition. Empty if no prediction is possible."""
    spread_share: float | None = None
    """The share of the traffic in cells that are split or salted by entity, 0 to 1."""
    changes: list[Entry] = []
    removals: list[str] = []
    places: dict[str, str] = {}
    """The place name of each cell in `changes` and `removals`."""
    window_seconds: float = 0
    sampled_records: int = 0
    outcome: Outcome | None = None
    """`changes`, or else why the plan is empty. Null for changes that a user chose."""
    summary: str = ""
    advice: list[str] = []
    """If salting cannot help: why not, and what to do instead."""
    groups: list[str] = []
    costs: list[str] = []
    """Which record order is lost, and what else changes for consumers."""
    downstream: list[Prediction] = []
    why: Reason | None = None
    """A reason, given by the user who applies the plan. It is stored in the history."""
