"""What a report is made from."""

from datetime import datetime
from typing import NamedTuple

from pydantic import BaseModel

from geowatch.api.cells import Cells
from geowatch.api.incidents import Incident
from geowatch.keys.salted import SaltedSet


class StoredMap(BaseModel):
    """A topic's cells and salted set at one time. Its JSON is part of the history's format."""

    at: datetime
    cells: Cells
    salted: SaltedSet | None = None


class ReportPoint(NamedTuple):
    at: datetime
    lag: int | None
    lag_seconds: float | None
    skew_cv: float | None
    rates: list[float]
    """Each partition's rate, or NaN."""


class IncidentReport(NamedTuple):
    cluster: str
    written_at: datetime
    incident: Incident
    points: list[ReportPoint]
    before: StoredMap | None
    after: StoredMap | None
