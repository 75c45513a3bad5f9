"""A change to a topic's salted set, with what it is predicted to do."""

from typing import Literal

from geowatch.api.model import Reason, Reply
from geowatch.keys.salted import Entry

Outcome = Literal["changes", "even", "waiting", "cannot_help"]


class Prediction(Reply):
    """What the change does to another topic, which inherits the keys."""

    topic: str
    cv_before: float | None
    cv_after: float | None


class Plan(Reply):
    topic: str | None = None
    base_version: int
    partitions: int
    cv_before: float | None = None
    cv_after: float | None = None
    peak_before: float | None = None
    peak_after: float | None = None
    rates_before: list[float] = []
    rates_after: list[float] = []
    """Records a second, by partition; empty where nothing can be predicted."""
    spread_share: float | None = None
    """The part of the traffic that is in cells spread over several keys."""
    changes: list[Entry] = []
    removals: list[str] = []
    places: dict[str, str] = {}
    """The place name of each cell in `changes` and `removals`."""
    window_seconds: float = 0
    sampled_records: int = 0
    outcome: Outcome | None = None
    """Tells an empty plan's causes apart; None for changes that a person chose."""
    summary: str = ""
    advice: list[str] = []
    """Where salting cannot help, why not and what would."""
    groups: list[str] = []
    costs: list[str] = []
    """What order is given up, and what else changes for consumers."""
    downstream: list[Prediction] = []
    why: Reason | None = None
    """Set by whoever applies the plan; kept in the history."""
