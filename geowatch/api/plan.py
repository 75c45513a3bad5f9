"""The models for a plan."""

from typing import Literal

from geowatch.api.model import Reason, Reply, Request
from geowatch.keys.salted import Entry, HandoverMode, Require
from geowatch.text import duration

Outcome = Literal["changes", "even", "waiting", "cannot_help"]
Balance = Literal["records", "bytes"]


def recovery_time(seconds: float) -> str:
    """Format a time in seconds up to ten minutes, since whole minutes are too coarse to compare."""
    return f"{seconds:.0f} s" if seconds < 600 else duration(seconds)


class PlanQuery(Request):
    require: Require | None = None
    handover: HandoverMode | None = None
    """The handover to choose the salts for. By default, the stream's setting."""
    balance: Balance | None = None
    """What to make even. By default, bytes if they are the cause of a group's lag."""


class Prediction(Reply):
    """The predicted skew of a downstream topic that keeps the same keys."""

    topic: str
    cv_before: float | None
    cv_after: float | None


class HandoverPrediction(Reply):
    """What a change means for the consumer groups with one kind of handover."""

    recovery_seconds: float | None = None
    """The time until no group has a backlog. Null if it is unknown, or if `recovers` is false."""
    recovers: bool | None = None
    """False if some lag would keep growing. Null if no group reads, or a late group's capacity is unknown."""
    slowest_group: str | None = None
    overtaking_events: int | None = None
    """The backlog's events that a group will read after a newer event of the same cell and entity. The group
    with the most decides."""
    hold_seconds: float | None = None
    """The longest time for which the validator holds new events."""

    @property
    def recovery_text(self) -> str:
        if self.recovery_seconds is None:
            return "never" if self.recovers is False else "unknown"
        return recovery_time(self.recovery_seconds) if self.recovery_seconds else "no backlog"

    @property
    def overtaking_text(self) -> str:
        return "unknown" if self.overtaking_events is None else f"{self.overtaking_events:,}"


class ResolutionPrediction(Reply):
    """The predicted skew if the events were keyed by H3 cells of this resolution, with no salts."""

    resolution: int
    cv: float
    peak: float


class Plan(Reply):
    """A change to the salted set, with its predicted effect.

    `cv` is the standard deviation of the partitions' rates divided by their mean. `peak` is the highest rate
    divided by the mean.
    """

    topic: str | None = None
    cluster: str | None = None
    """The name of the cluster that it was made for. An exporter with another name refuses the plan."""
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
    handover: HandoverMode | None = None
    """How the change is made. `ordered` holds a changed cell's new events until its old ones are read. To
    apply the plan in the other way, change this field. Null means the stream's setting."""
    recovery_seconds: float | None = None
    overtaking_events: int | None = None
    """This and `recovery_seconds` repeat the prediction for `handover`."""
    ordered: HandoverPrediction | None = None
    immediate: HandoverPrediction | None = None
    """The predictions for both kinds of handover. Both are null if no key changes."""
    only_immediate: str | None = None
    """Why no ordered handover is possible."""
    backlog: int | None = None
    """The records that wait on late partitions, for the group that has the most."""
    spared: list[int] = []
    """The late partitions that get less than their share of new traffic, so that they recover sooner."""
    moved_share: float | None = None
    """The share of the traffic that goes to another partition, 0 to 1."""
    balance: Balance = "records"
    """What the plan makes even. The fields `rates_*`, `cv_*` and `peak_*` always count records."""
    byte_rates_before: list[float] = []
    byte_rates_after: list[float] = []
    """Bytes per second by partition, if `balance` is `bytes`."""
    byte_cv_before: float | None = None
    byte_cv_after: float | None = None
    byte_peak_before: float | None = None
    byte_peak_after: float | None = None
    entities_in_order: bool = True
    """False if the events hold no `entity_field`, so that a cell that is salted by entity has no order."""
    resolutions: list[ResolutionPrediction] = []
    """The skew at the next H3 resolutions. Empty for changes that a user chose, and without positions."""
    why: Reason | None = None
    """A reason, given by the user who applies the plan. It is stored in the history."""

    @property
    def handovers(self) -> dict[HandoverMode, HandoverPrediction]:
        """The predictions for the kinds of handover that are possible."""
        both: dict[HandoverMode, HandoverPrediction | None] = {
            "ordered": self.ordered,
            "immediate": self.immediate,
        }
        return {mode: prediction for mode, prediction in both.items() if prediction}

    @property
    def recovery_note(self) -> str | None:
        """Explain a time to recover that is missing, or say whose backlog it is about."""
        chosen = self.handovers.get(self.handover or "immediate")
        if chosen is None:
            return None
        if chosen.recovers is None:
            return (
                "No group is reading."
                if self.backlog is None
                else "A late group's capacity is not measured yet."
            )
        if not chosen.recovers:
            return f"{chosen.slowest_group} would still get more than it can read."
        return f"The slowest group is {chosen.slowest_group}." if chosen.slowest_group else None
