"""Writes what one poll and the other services show into the history."""

import sqlite3
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from exporter.history import incidents, series
from exporter.history.incidents import NewEvent
from exporter.history.maps import MapRecorder
from geowatch.api.cells import Cells
from geowatch.api.deadletters import Job
from geowatch.api.incidents import Comparison
from geowatch.api.salting import Adoption
from geowatch.api.state import State
from geowatch.config.daemon import HistorySettings
from geowatch.keys.salted import SaltedSet
from geowatch.keys.stored import StoredSet
from geowatch.text import counted

POLLS_PER_POINT = 3
_POLLS_TO_REOPEN = 12
_MEASURED_SECONDS = 600
"""A change's results are updated for this long, and then for as long as its topic has an incident."""
_DETAILED_AFTER_START = 3600
_CELL_SECONDS = 300
_PRUNE_SECONDS = 600
_MAX_MISSED_VERSIONS = 20


@dataclass(frozen=True)
class Observation:
    """Everything that is recorded after one poll. Another thread can safely read it."""

    state: State
    """Without the rows of partitions."""
    rates: Mapping[str, NDArray[np.floating]]
    cells: Callable[[str, int], Cells]
    """Gives at most so many of a topic's cells."""
    salted: Mapping[str, SaltedSet] = field(default_factory=dict)
    adoptions: Sequence[Adoption] = ()
    jobs: Sequence[Job] = ()
    stored_sets: Mapping[str, Sequence[StoredSet]] = field(default_factory=dict)
    """The versions of each set that has changed since the last recorded poll, newest first."""


class Recorder:
    def __init__(self, settings: HistorySettings, started_at: float) -> None:
        self.settings = settings
        self._started: NewEvent | None = NewEvent(started_at, "exporter", "The exporter started.")
        self._said: dict[tuple[str, str | None], object] = {}
        """For each kind of event and topic, the state that the last event told of."""
        self._versions: dict[str, SaltedSet] = {}
        self._detailed_until: dict[str, float] = {}
        self._maps = MapRecorder()
        self._last_point = self._last_cells = self._last_prune = 0.0

    def has_recorded(self, salted: SaltedSet) -> bool:
        return (known := self._versions.get(salted.topic)) is not None and known.version == salted.version

    def record(self, db: sqlite3.Connection, seen: Observation, now: float) -> None:
        """Deleting comes first, so that a full disk gets some room."""
        retention = self.settings.days * series.DAY
        if now - self._last_prune >= _PRUNE_SECONDS:
            series.prune(db, now, retention, self.settings.max_megabytes * 1_000_000)
            self._last_prune = now
            self._detailed_until = {topic: end for topic, end in self._detailed_until.items() if end > now}
        said = dict(self._said)
        incidents.add_events(
            db, [*filter(None, [self._started]), *_state_events(seen, now, said), *_job_events(seen)]
        )
        if seen.state.broker.up:
            self._record_poll(db, seen, retention)
        db.commit()
        self._started, self._said = None, said
        if seen.state.broker.up:
            self._versions = dict(seen.salted)

    def _record_poll(self, db: sqlite3.Connection, seen: Observation, retention: float) -> None:
        state, at = seen.state, seen.state.generated_at.timestamp()
        changed = incidents.follow_verdicts(db, at, state.topics, _POLLS_TO_REOPEN * state.interval)
        incidents.add_events(db, self._change_events(seen, at, set(changed.open.values())))
        for topic in set(changed.started.values()):
            series.keep_points(db, topic, at - incidents.MARGIN_SECONDS, retention)
            self._keep_detail(topic, at + _DETAILED_AFTER_START)
        for topic in changed.ended.values():
            self._keep_detail(topic, at + incidents.MARGIN_SECONDS)
        self._maps.record(db, at, changed, seen.cells, seen.salted)
        if (
            at - self._last_point >= (POLLS_PER_POINT - 0.5) * state.interval
            or changed.started
            or changed.ended
        ):
            self._record_points(db, seen, at, retention)
        if at - self._last_cells >= _CELL_SECONDS:
            for name in seen.rates:
                if (cells := seen.cells(name, series.CELLS_PER_HOUR)).cells:
                    series.add_cell_rates(db, name, at, {cell.cell: cell.rate for cell in cells.cells})
                    self._last_cells = at
            # Until some topic has cells, look again sooner.
            self._last_cells = max(self._last_cells, at - _CELL_SECONDS + _POLLS_TO_REOPEN * state.interval)

    def _keep_detail(self, topic: str, until: float) -> None:
        self._detailed_until[topic] = max(self._detailed_until.get(topic, 0), until)

    def _record_points(self, db: sqlite3.Connection, seen: Observation, at: float, retention: float) -> None:
        points = {
            topic.topic: series.StoredPoint(
                at,
                topic.rate,
                topic.skew_cv,
                seen.rates[topic.topic],
                {
                    group.group: (group.lag, group.lag_seconds and round(group.lag_seconds, 1))
                    for group in topic.groups
                },
            )
            for topic in seen.state.topics
        }
        is_thinned = at // series.THINNED_SECONDS != self._last_point // series.THINNED_SECONDS
        detailed = {topic for topic, until in self._detailed_until.items() if until >= at}
        series.add_points(db, points, points if is_thinned else detailed, retention)
        self._last_point = at

    def _change_events(self, seen: Observation, at: float, in_trouble: set[str]) -> Iterator[NewEvent]:
        adoptions = {adoption.topic: adoption for adoption in seen.adoptions}
        for topic, salted in seen.salted.items():
            if not salted.version:
                continue
            before = self._versions.get(topic)
            for missed in _between(before, salted, seen.stored_sets.get(topic, ())):
                yield _change_event(missed, before, at)
                before = missed
            when = salted.when.timestamp() if salted.when else at
            is_measured = at - when < _MEASURED_SECONDS or topic in in_trouble
            if is_measured or not self.has_recorded(salted):
                self._keep_detail(topic, when + _MEASURED_SECONDS)
                event, adoption = _change_event(salted, before, at), adoptions.get(topic)
                if is_measured and adoption and adoption.version == salted.version:
                    event = event._replace(results=_results(adoption))
                yield event


def _between(before: SaltedSet | None, newest: SaltedSet, stored: Sequence[StoredSet]) -> Iterator[SaltedSet]:
    """Yield the versions that no poll saw, oldest first: those of quick changes, or from before the start."""
    first = max(before.version if before else 0, newest.version - _MAX_MISSED_VERSIONS)
    missed = (record for record in reversed(stored) if first < (record.version or 0) < newest.version)
    return filter(None, map(StoredSet.parse, missed))


def _change_event(salted: SaltedSet, before: SaltedSet | None, now: float) -> NewEvent:
    return NewEvent(
        salted.when.timestamp() if salted.when else now,
        "change",
        _describe(salted, before),
        salted.topic,
        who=salted.who,
        why=salted.why,
        identity=f"change/{salted.topic}/{salted.version}/{salted.when}",
    )


def _describe(salted: SaltedSet, before: SaltedSet | None) -> str:
    text = f"The salted set became version {salted.version}, with {counted(len(salted.entries), 'cell')}."
    if salted.restores is not None:
        return f"{text} It restores version {salted.restores}."
    if before is None or before.version != salted.version - 1:
        return text
    old, new = before.by_cell(), salted.by_cell()
    changed = sum(cell not in old or not entry.routes_like(old[cell]) for cell, entry in new.items())
    return f"{text} {changed:,} got new keys, and {len(old.keys() - new.keys()):,} lost their salts."


def _results(adoption: Adoption) -> list[Comparison]:
    rows = list(adoption.result.comparison) if adoption.result else []
    if adoption.predicted_cv is not None:
        measured = incidents.UNMEASURED if adoption.measured_cv is None else f"{adoption.measured_cv:.2f}"
        rows.insert(0, ("skew (CV)", f"{adoption.predicted_cv:.2f}", measured))
    return [
        Comparison(name=name, predicted=predicted, measured=measured) for name, predicted, measured in rows
    ]


def _state_events(
    seen: Observation, now: float, said: dict[tuple[str, str | None], object]
) -> Iterator[NewEvent]:
    """Yield an event for each state that differs from `said`, and update that. False is the usual state."""
    broker, pipeline = seen.state.broker, seen.state.pipeline
    states: list[tuple[str, str | None, object, str]] = [
        (
            "exporter",
            None,
            not broker.up,
            "The broker answers again." if broker.up else f"The broker cannot be read. {broker.error}",
        )
    ]
    if pipeline is not None:
        states.append(("validator", None, pipeline.cause, pipeline.summary))
    for adoption in seen.adoptions:
        if handover := adoption.handover:
            phases = frozenset(partition.phase for partition in handover.partitions)
            states.append(
                ("handover", adoption.topic, phases, handover.summary or "The handover is finished.")
            )
        if auto := adoption.auto:
            states.append(("auto_salt", adoption.topic, auto.state != "on" and auto.state, auto.summary))
    for kind, topic, state, text in states:
        if said.get((kind, topic)) != (state or None):
            said[kind, topic] = state or None
            yield NewEvent(now, kind, text, topic)


def _job_events(seen: Observation) -> Iterator[NewEvent]:
    for job in seen.jobs:
        if job.state != "running" and not job.dry_run:
            text = f"{job.topic}: {job.summary}"
            yield NewEvent(
                job.started_at.timestamp(), "replay", text, who=job.who, why=job.why, identity=f"job/{job.id}"
            )
