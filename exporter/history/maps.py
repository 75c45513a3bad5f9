"""Stores the two maps of each incident: at its worst before any change, and after its end."""

import sqlite3
from collections.abc import Callable, Mapping
from typing import NamedTuple

from exporter.history import series
from exporter.history.incidents import MARGIN_SECONDS, Transitions, moment
from geowatch.api.cells import Cells
from geowatch.keys.salted import SaltedSet
from geowatch.reports.model import StoredMap

_CELLS = 300
_TOPICS_PER_POLL = 5
_LAG_GROWTH = 1.25
"""The first map is taken again when the peak lag has grown by this factor."""
_SETTLING_SECONDS = 60
"""The second map is taken again this long after the end, when the sample no longer holds the incident."""


class _Taken(NamedTuple):
    version: int
    peak_lag: int


class MapRecorder:
    def __init__(self) -> None:
        self._before: dict[int, _Taken] = {}
        self._after: dict[tuple[int, float], str] = {}
        """The topic of each map that is still to be taken, by incident and time."""

    def record(
        self,
        db: sqlite3.Connection,
        at: float,
        changed: Transitions,
        cells: Callable[[str, int], Cells],
        salted: Mapping[str, SaltedSet],
    ) -> None:
        contents: dict[str, bytes | None] = {}

        def store(incident: int, topic: str, which: str) -> bool:
            if topic not in contents and sum(map(bool, contents.values())) < _TOPICS_PER_POLL:
                stored = StoredMap(at=moment(at), cells=cells(topic, _CELLS), salted=salted.get(topic))
                contents[topic] = (
                    series.pack(stored.model_dump(mode="json", exclude_none=True))
                    if stored.cells.cells
                    else None
                )
            if content := contents.get(topic):
                db.execute("REPLACE INTO maps VALUES (?, ?, ?, ?)", (incident, which, at, content))
            return bool(content)

        for incident, topic in changed.ended.items():
            self._after |= {(incident, at): topic, (incident, at + _SETTLING_SECONDS): topic}
        for (incident, due), topic in list(self._after.items()):
            if due <= at and (store(incident, topic, "after") or at > due + MARGIN_SECONDS):
                del self._after[incident, due]

        self._before = {
            incident: taken for incident, taken in self._before.items() if incident in changed.open
        }
        query = (
            "SELECT peak_lag, (SELECT 1 FROM maps WHERE incident = id AND moment = 'before') "
            "FROM incidents WHERE id = ?"
        )
        for incident, topic in changed.open.items():
            peak_lag, has_map = db.execute(query, (incident,)).fetchone()
            now = _Taken(salted[topic].version if topic in salted else 0, peak_lag or 0)
            taken = self._before.get(incident)
            is_worse = taken and taken.version == now.version and now.peak_lag > _LAG_GROWTH * taken.peak_lag
            if (is_worse or not has_map) and store(incident, topic, "before"):
                self._before[incident] = now
