"""Turns each poll's verdicts into incidents and events, and reads them back."""

import sqlite3
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from geowatch.api.incidents import Comparison, Incident, IncidentEvent
from geowatch.api.state import SEVERITY, GroupState, TopicState

MARGIN_SECONDS = 300
"""An incident also shows what happened this long before and after it."""
MAX_EVENTS = 200
UNMEASURED = "-"

_RESULTS = TypeAdapter(list[Comparison])


class NewEvent(NamedTuple):
    at: float
    kind: str
    text: str
    topic: str | None = None
    """None for an event that concerns every topic."""
    group: str | None = None
    who: str | None = None
    why: str | None = None
    results: Sequence[Comparison] = ()
    identity: str | None = None
    """An event that is added again under the same identity only updates its results."""


class Transitions(NamedTuple):
    started: dict[int, str]
    """The topic of each incident that this poll started, by id."""
    ended: dict[int, str]
    open: dict[int, str]


def add_events(db: sqlite3.Connection, events: Iterable[NewEvent]) -> None:
    for event in events:
        known = db.execute("SELECT results FROM events WHERE identity = ?", (event.identity,)).fetchone()
        results = {result.name: result for result in _RESULTS.validate_json(known[0])} if known else {}
        # A measurement stays when it can no longer be made, as after a restart.
        results |= {
            new.name: new for new in event.results if new.measured != UNMEASURED or new.name not in results
        }
        text = _RESULTS.dump_json(list(results.values())).decode()
        if known is None:
            what = event.kind, event.text, event.who, event.why, text, event.identity
            db.execute(
                "INSERT INTO events VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
                (event.at, event.topic, event.group, *what),
            )
        elif text != known[0]:
            db.execute("UPDATE events SET results = ? WHERE identity = ?", (text, event.identity))


def follow_verdicts(
    db: sqlite3.Connection, at: float, topics: Sequence[TopicState], reopen_seconds: float
) -> Transitions:
    """Start, update and end incidents. Trouble that returns within `reopen_seconds` continues the last one.

    An `unknown` verdict ends nothing, so an incident lasts through a restart or an outage.
    """
    query = "SELECT id, topic, consumer_group, verdict, peak_lag, peak_lag_seconds, ended FROM incidents"
    recent = {
        (row[1], row[2]): row
        for row in db.execute(f"{query} WHERE ended IS NULL OR ended > ? ORDER BY id", (at - reopen_seconds,))
    }
    result = Transitions({}, {}, {})
    for topic in topics:
        for group in topic.groups:
            row = recent.pop((topic.topic, group.group), None)
            is_open = row is not None and row[-1] is None
            if group.level in ("warning", "critical") or (is_open and group.verdict == "unknown"):
                incident = _record_trouble(db, at, topic.topic, group, row)
                result.open[incident] = topic.topic
                if row is None:
                    result.started[incident] = topic.topic
            elif row is not None and is_open:
                result.ended[row[0]] = topic.topic
                _add_verdict(db, at, topic.topic, group)
    for incident, name, group_name, *_, ended in recent.values():
        if ended is None:
            result.ended[incident] = name
            add_events(db, [NewEvent(at, "verdict", "The group is no longer watched.", name, group_name)])
    db.executemany(
        "UPDATE incidents SET ended = ? WHERE id = ?", ((at, incident) for incident in result.ended)
    )
    return result


def _record_trouble(db: sqlite3.Connection, at: float, topic: str, group: GroupState, row: Any) -> int:
    if row is None:
        values = (
            topic,
            group.group,
            group.verdict,
            group.cause,
            group.summary,
            at,
            group.lag,
            group.lag_seconds,
        )
        incident = db.execute(
            "INSERT INTO incidents VALUES (NULL, ?, ?, ?, ?, ?, ?, NULL, ?, ?)", values
        ).lastrowid
        assert incident is not None
    else:
        incident, _, _, worst, peak_lag, peak_seconds, _ = row
        if group.verdict != "unknown" and SEVERITY.index(group.verdict) < SEVERITY.index(worst):
            worse = group.verdict, group.cause, group.summary, incident
            db.execute("UPDATE incidents SET verdict = ?, cause = ?, summary = ? WHERE id = ?", worse)
        peaks = _larger(peak_lag, group.lag), _larger(peak_seconds, group.lag_seconds), incident
        db.execute(
            "UPDATE incidents SET ended = NULL, peak_lag = ?, peak_lag_seconds = ? WHERE id = ?", peaks
        )
    if group.verdict != "unknown":
        _add_verdict(db, at, topic, group, always=row is None)
    return incident


def _larger(first: float | None, second: float | None) -> float | None:
    return max((value for value in (first, second) if value is not None), default=None)


def _add_verdict(
    db: sqlite3.Connection, at: float, topic: str, group: GroupState, *, always: bool = False
) -> None:
    """Add an event, unless the group's last one has the same verdict and cause."""
    heading = f"{group.verdict} ({group.cause}): " if group.cause else f"{group.verdict}: "
    query = "SELECT text FROM events WHERE topic = ? AND consumer_group = ? ORDER BY at DESC LIMIT 1"
    last = db.execute(query, (topic, group.group)).fetchone()
    if always or last is None or not last[0].startswith(heading):
        add_events(db, [NewEvent(at, "verdict", heading + group.summary, topic, group.group)])


def read_incidents(
    db: sqlite3.Connection, now: float, limit: int, topic: str | None = None, only: int | None = None
) -> list[Incident]:
    query = (
        "SELECT * FROM incidents WHERE topic = coalesce(?, topic) AND id = coalesce(?, id) "
        "ORDER BY id DESC LIMIT ?"
    )
    rows = db.execute(query, (topic, only, limit)).fetchall()
    return [
        Incident(
            id=incident,
            topic=name,
            group=group,
            verdict=verdict,
            cause=cause,
            summary=summary,
            started_at=moment(started),
            ended_at=ended and moment(ended),
            peak_lag=peak_lag,
            peak_lag_seconds=peak_seconds,
            events=_events_around(db, name, group, started, ended or now),
        )
        for incident, name, group, verdict, cause, summary, started, ended, peak_lag, peak_seconds in rows
    ]


def _events_around(
    db: sqlite3.Connection, topic: str, group: str, start: float, end: float
) -> list[IncidentEvent]:
    """Of too many events, the first and the last are given."""
    around = start - MARGIN_SECONDS, end + MARGIN_SECONDS
    events = (
        read_events(db, topic, group, start, end)
        + read_events(db, topic, None, *around)
        + read_events(db, None, None, *around)
    )
    events.sort(key=lambda event: event.at)
    return events if len(events) <= MAX_EVENTS else events[: MAX_EVENTS // 2] + events[-MAX_EVENTS // 2 :]


def read_events(
    db: sqlite3.Connection, topic: str | None, group: str | None, start: float, end: float
) -> list[IncidentEvent]:
    """Of more than `MAX_EVENTS`, only the first and the last are read."""
    chosen = "SELECT rowid FROM events WHERE topic IS ?1 AND consumer_group IS ?2 AND at BETWEEN ?3 AND ?4"
    query = (
        "SELECT at, kind, text, who, why, results FROM events "
        f"WHERE rowid IN ({chosen} ORDER BY at LIMIT ?5) OR rowid IN ({chosen} ORDER BY at DESC LIMIT ?5) "
        "ORDER BY at, rowid"
    )
    return [
        IncidentEvent(
            at=moment(at), kind=kind, text=text, who=who, why=why, results=_RESULTS.validate_json(results)
        )
        for at, kind, text, who, why, results in db.execute(
            query, (topic, group, start, end, MAX_EVENTS // 2)
        )
    ]


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)
