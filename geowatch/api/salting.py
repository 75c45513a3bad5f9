"""The models for the salted set, its history, and requests to change it."""

from datetime import datetime
from typing import Literal, get_args

from pydantic import AwareDatetime, Field

from geowatch.api.handover import Handover
from geowatch.api.model import Reason, Reply, Request
from geowatch.api.plan import recovery_time
from geowatch.keys.salted import MAX_SALTS, By, Entry, HandoverMode, Salt

AdoptionState = Literal["unknown", "idle", "none", "partial", "full"]
ADOPTION_STATES: tuple[AdoptionState, ...] = get_args(AdoptionState)


class Salted(Reply):
    """A topic's salted set, which producers follow. Every change increases `version`."""

    topic: str
    version: int
    entries: list[Entry]
    when: datetime | None = None


class EntryAdoption(Reply):
    entry: Entry
    place: str | None = None
    rate: float | None = None
    salted_share: float | None = None
    """The share of the cell's traffic that has this entry's salts, 0 to 1."""
    state: AdoptionState = "unknown"
    flag: str | None = None
    """A warning that the entry may no longer have its planned effect."""


class ChangeResult(Reply):
    """What was predicted for the last change, and what was measured."""

    handover: HandoverMode | None = None
    """Null where producers follow the set."""
    predicted_recovery_seconds: float | None = None
    recovery_seconds: float | None = None
    """The time from the change until no group had a backlog, or until now if `recovered` is false."""
    recovered: bool | None = None
    """Null if this exporter started after the change."""
    predicted_overtaking_events: int | None = None
    overtaking_events: int | None = None
    """The events that a group read after a newer one of the same cell and entity. The group with the most
    decides."""
    overtaking_final: bool | None = None
    """False while the count can still grow, or if it ended early."""

    @property
    def comparison(self) -> list[tuple[str, str, str]]:
        """Rows of a name, the prediction and the measurement. A row with neither is left out."""
        rows = []
        seconds, events = self.predicted_recovery_seconds, self.predicted_overtaking_events
        if seconds is not None or self.recovery_seconds:
            measured = "-" if self.recovery_seconds is None else recovery_time(self.recovery_seconds)
            so_far = " so far" if self.recovered is False else ""
            rows.append(
                ("time to recover", "-" if seconds is None else recovery_time(seconds), measured + so_far)
            )
        if events is not None or self.overtaking_events is not None:
            measured = "-" if self.overtaking_events is None else f"{self.overtaking_events:,}"
            so_far = " so far" if self.overtaking_final is False else ""
            rows.append(("events out of order", "-" if events is None else f"{events:,}", measured + so_far))
        return rows


class AutoSalt(Reply):
    state: str
    """`on`, `dry_run`, `off` (switched off by a person) or `stopped` (a result missed its prediction)."""
    summary: str


class AutoSwitch(Request):
    enabled: bool
    """True also starts `auto_salt` again after it has stopped itself."""
    why: Reason | None = None


class AutoDecision(Reply):
    """A decision of `auto_salt`, or a person's switch. The changes that it made are listed as changes."""

    when: AwareDatetime
    version: int
    """The version of the salted set at that time."""
    action: str
    """`hold`, `stop`, `off` or `on`. A dry run also has `apply` and `remove`."""
    reason: str
    """One word for scripts, such as `thin_sample` or `budget`."""
    who: str
    why: str
    dry_run: bool = False

    @property
    def label(self) -> str:
        return f"would {self.action}" if self.dry_run else self.action


class Adoption(Reply):
    """How much of the traffic follows the salted set, and the predicted and measured skew."""

    topic: str
    version: int
    state: AdoptionState
    summary: str
    predicted_cv: float | None = None
    measured_cv: float | None = None
    entries: list[EntryAdoption]
    notes: list[str] = []
    """Warnings, for example about a stored record that cannot be read."""
    entities_in_order: bool = True
    """False if the events hold no `entity_field`, so that a cell that is salted by entity has no order."""
    result: ChangeResult | None = None
    handover: Handover | None = None
    """What the validator holds, and which group it waits for. Null unless it rekeys this topic."""
    auto: AutoSalt | None = None
    """Null unless the stream has `auto_salt`."""

    def holds(self, entry: EntryAdoption) -> bool:
        """Whether the entry has no traffic while a handover holds records."""
        return entry.state == "idle" and self.handover is not None and bool(self.handover.in_phase("holding"))


class Change(Reply):
    version: int
    who: str | None
    when: datetime | None
    why: str | None
    added: list[str] = []
    changed: list[str] = []
    removed: list[str] = []
    restores: int | None = None
    """For an undo, the version that it restored."""
    handover: HandoverMode | None = None
    moved_share: float | None = None
    """The share of the traffic that the change sent to other partitions, 0 to 1."""


class Changes(Reply):
    topic: str
    changes: list[Change]
    """The changes to the salted set, newest first."""
    decisions: list[AutoDecision] = []
    """The decisions of `auto_salt` that changed nothing, newest first."""

    @property
    def timeline(self) -> list[Change | AutoDecision]:
        """The changes and the decisions together, newest first."""
        rows: list[Change | AutoDecision] = [*self.decisions, *self.changes]
        return sorted(rows, key=lambda row: row.version, reverse=True)


class Promotion(Request):
    """How to salt one cell. The planner chooses `by` and `salts` if they are omitted."""

    by: By | None = None
    salts: list[Salt] | None = Field(default=None, min_length=1, max_length=MAX_SALTS)
    separator: Literal[":", "#"] | None = None
    """The character between cell and salt. The default is that of the cell's current entry, or `:`."""
    pinned_until: AwareDatetime | None = None
    why: Reason | None = None


class Coordinates(Request):
    lat: float = Field(ge=-90, le=90)
    lon: float = Field(ge=-180, le=180)


class Spot(Coordinates):
    entity: str | None = Field(default=None, max_length=1000)


class Crowd(Coordinates):
    """Traffic expected at a point and in `ring` rings of cells around it, in records per second."""

    ring: int = Field(default=0, ge=0, le=10)
    rate: float = Field(gt=0, le=1e9)
    pinned_until: AwareDatetime | None = None


class Proposal(Request):
    """Changes to preview as a plan. `promote` salts cells, and `demote` removes them from the set."""

    promote: dict[str, Promotion] = Field(default={}, max_length=100)
    demote: list[str] = Field(default=[], max_length=1000)
    crowd: Crowd | None = None
    undo: bool = False
    handover: HandoverMode | None = None
    """By default, the stream's setting."""


class Undo(Request):
    base_version: int | None = None
    """If given, the undo is refused unless the salted set is still at this version."""
    handover: HandoverMode | None = None
    """By default `ordered` if the change that is undone was, and otherwise the stream's setting."""
    why: Reason | None = None


class Destination(Reply):
    key: str
    partition: int | None
    lags: dict[str, int | None] = {}
    """The lag of each consumer group on this partition."""


class Location(Reply):
    topic: str
    cell: str
    place: str
    destinations: list[Destination]
    """The keys and partitions for this point.

    There are several if the cell is salted by entity and no entity was given, or if producers use different
    partitioners.
    """
