"""The models for incidents, and for comparing a cell's rate with earlier days."""

from datetime import datetime

from geowatch.api.model import Reply
from geowatch.api.state import Verdict


class Comparison(Reply):
    """One figure of a change, in words: what was predicted, and what was measured."""

    name: str
    predicted: str
    measured: str


class IncidentEvent(Reply):
    at: datetime
    kind: str
    """`verdict`, `change`, `handover`, `auto_salt`, `validator`, `replay` or `exporter`. The list is open."""
    text: str
    who: str | None = None
    why: str | None = None
    results: list[Comparison] = []
    """For a change of the salted set."""


class Incident(Reply):
    """A time in which one group on one topic was not healthy."""

    id: int
    topic: str
    group: str
    verdict: Verdict
    """The worst verdict that the group had."""
    cause: str | None = None
    summary: str = ""
    """The summary of that verdict when it was first given."""
    started_at: datetime
    ended_at: datetime | None
    """Null while the incident lasts."""
    peak_lag: int | None
    peak_lag_seconds: float | None = None
    events: list[IncidentEvent]
    """What happened to the group, its topic and the exporter around that time, oldest first."""


class Incidents(Reply):
    incidents: list[Incident]
    """Newest first."""
    notes: list[str] = []
    """Why the history may be incomplete."""


class PastRate(Reply):
    rate: float
    """The mean records per second in that hour."""
    at_most: bool = False
    """True if the cell was not among the busiest, so that `rate` is only an upper bound."""


class UsualCell(Reply):
    cell: str
    place: str
    rate: float
    yesterday: PastRate | None
    """The same hour one day ago. Null if that hour was not recorded."""
    last_week: PastRate | None


class Usual(Reply):
    """A topic's busiest cells now, beside the same hour on earlier days."""

    topic: str
    cells: list[UsualCell]
