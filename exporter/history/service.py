"""Records each poll, and serves incidents, reports, charts that outlast a restart, and usual rates."""

import asyncio
import contextlib
import math
import os
import sqlite3
import time
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Literal

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily
from pydantic import Field

from exporter.deadletters.service import DeadLetters
from exporter.history import incidents, series
from exporter.history.database import Database
from exporter.history.recorder import Observation, Recorder
from exporter.http.route import ApiRequest, Empty, RawResponse, Route
from exporter.monitor.history import SECONDS
from exporter.monitor.service import Monitor
from exporter.runtime.service import Service
from exporter.salting.service import Salting
from exporter.sampling.cells import cells_of
from exporter.sampling.service import Sampling
from exporter.validator.supervisor.service import Validator
from geowatch.api.cells import Cells
from geowatch.api.incidents import Incidents, Usual, UsualCell
from geowatch.api.model import Request
from geowatch.api.state import ChangeMark, GroupHistory, History
from geowatch.brokers import Broker
from geowatch.config.daemon import Config
from geowatch.errors import BadInput, NotFound, Unavailable
from geowatch.reports.model import IncidentReport, ReportPoint, StoredMap
from geowatch.text import printable

_MEMORY_MEGABYTES = 20
_CHART_WAIT_SECONDS = 2
_USUAL_CELLS = 20


class IncidentsQuery(Request):
    topic: str | None = None
    limit: int = Field(default=20, ge=1, le=200)


class ReportQuery(Request):
    format: Literal["html", "md"] = "html"


class HistoryQuery(Request):
    partition: int | None = None


def history_path(config: Config) -> Path | None:
    """systemd lists a unit's state directories with colons between them."""
    directory = os.environ.get("STATE_DIRECTORY", "").partition(":")[0]
    return config.history.path or (Path(directory, "history.sqlite") if directory else None)


class HistoryService(Service):
    def __init__(
        self,
        config: Config,
        broker: Broker,
        monitor: Monitor,
        validator: Validator,
        sampling: Sampling,
        salting: Salting,
        dead_letters: DeadLetters,
    ) -> None:
        super().__init__(config, broker)
        self._monitor, self._validator, self._sampling = monitor, validator, sampling
        self._salting, self._dead_letters = salting, dead_letters
        self._database = Database(history_path(config))
        self._started_at = time.time()
        self._recorder = Recorder(config.history, self._started_at)

    async def run(self) -> None:
        while True:
            await self._monitor.next_poll()
            await self.record()

    async def record(self) -> None:
        settings, seen = self.config.history, self._observe()
        if self._database.path is None:
            settings = settings.model_copy(
                update={"max_megabytes": min(settings.max_megabytes, _MEMORY_MEGABYTES)}
            )
        self._recorder.settings = settings
        await self._database.write(partial(self._recorder.record, seen=seen, now=time.time()))

    async def stop(self) -> None:
        self._database.close()

    async def reload(self, config: Config) -> None:
        self.config = config
        if (path := history_path(config)) != self._database.path:
            self._database.close()
            self._database = Database(path)

    def metrics(self) -> Iterable[Metric]:
        recorded = self._database.problem is None
        yield GaugeMetricFamily("geowatch_history_up", "0 if the last poll could not be recorded.", recorded)

    def routes(self) -> Iterable[Route]:
        yield Route(
            "GET", "/incidents", "Incidents, newest first", self._incidents, Incidents, query=IncidentsQuery
        )
        summary = "An incident's report as one HTML or Markdown file; the id can be `latest`"
        yield Route(
            "GET", "/incidents/{id}/report", summary, self._report, None, query=ReportQuery, costly=True
        )
        path = "/topics/{topic}/history"
        yield Route("GET", path, "The last hour of a topic", self._last_hour, History, query=HistoryQuery)
        summary = "The busiest cells, beside the same hour yesterday and last week"
        yield Route("GET", "/topics/{topic}/usual", summary, self._usual, Usual)

    def _observe(self) -> Observation:
        snapshot = self._monitor.snapshot
        assert snapshot is not None
        views = {name: self._sampling.view(name) for name in self._sampling.topics_with_cells}

        def cells(topic: str, limit: int) -> Cells:
            return cells_of(views[topic], limit) if topic in views else Cells(topic=topic, cells=[])

        sets = {name: salted for name in snapshot.topics if (salted := self._salting.known(name))}
        changed = [name for name, salted in sets.items() if not self._recorder.has_recorded(salted)]
        return Observation(
            snapshot.outline,
            {name: watched.report.partitions.rate for name, watched in snapshot.topics.items()},
            cells,
            sets,
            self._salting.adoptions,
            self._dead_letters.jobs,
            {name: self._salting.versions(name) for name in changed},
        )

    @property
    def _notes(self) -> list[str]:
        database = self._database
        in_memory = (
            None if database.path else "The history is in memory, and a restart empties it: set history.path."
        )
        return list(filter(None, [database.problem, database.notice, in_memory]))

    async def _incidents(self, call: ApiRequest[IncidentsQuery, Empty]) -> Incidents:
        query = call.query
        found = await self._database.read(
            lambda db: incidents.read_incidents(db, time.time(), query.limit, query.topic)
        )
        return Incidents(incidents=found, notes=self._notes)

    async def _usual(self, call: ApiRequest[Empty, Empty]) -> Usual:
        topic, now = call.path["topic"], time.time()
        cells = (await self._sampling.cells(topic, _USUAL_CELLS)).cells
        names = [cell.cell for cell in cells]
        yesterday, last_week = await self._database.read(
            lambda db: [series.past_rates(db, topic, now - days * series.DAY, names) for days in (1, 7)]
        )
        rows = [
            UsualCell(
                cell=cell.cell,
                place=cell.place,
                rate=cell.rate,
                yesterday=yesterday.get(cell.cell),
                last_week=last_week.get(cell.cell),
            )
            for cell in cells
        ]
        return Usual(topic=topic, cells=rows)

    async def _last_hour(self, call: ApiRequest[HistoryQuery, Empty]) -> History:
        """Join the stored points from before the start to the monitor's. A slow disk only shortens it."""
        topic, now = call.path["topic"], time.time()
        recent = self._monitor.history(topic, call.query.partition)
        partitions = self._monitor.watched(topic).topic.partitions
        # Points from before a topic was created again or resized are not its own.
        until = min(self._started_at, recent.times[0].timestamp()) if recent.times else self._started_at

        def extend(db: sqlite3.Connection) -> History:
            points = series.read_points(db, topic, now - SECONDS, until)
            events = incidents.read_events(db, topic, None, now - SECONDS, now)
            marks = [ChangeMark(at=event.at, text=event.text) for event in events if event.kind == "change"]
            return _with_earlier(recent, points, partitions).model_copy(update={"changes": marks})

        with contextlib.suppress(Unavailable, TimeoutError):
            async with asyncio.timeout(_CHART_WAIT_SECONDS):
                return await self._database.read(extend)
        return recent

    async def _report(self, call: ApiRequest[ReportQuery, Empty]) -> RawResponse:
        # Loaded at the first report, so that a daemon which never makes one stays small.
        from geowatch.reports.render import render_html, render_markdown

        wanted = call.path["id"]
        if wanted != "latest" and not (wanted.isascii() and wanted.isdigit() and len(wanted) < 18):
            raise BadInput(
                f"{printable(wanted, 40)} is not an incident's id: `geowatch incidents` lists them."
            )
        only, cluster = None if wanted == "latest" else int(wanted), self.config.name or self.broker.address
        report = await self._database.read(lambda db: read_report(db, only, cluster, time.time()))
        if report.incident.ended_at is None:
            with contextlib.suppress(NotFound, Unavailable):
                topic = report.incident.topic
                cells = await self._sampling.cells(topic, self.config.map.cells)
                now = StoredMap(at=report.written_at, cells=cells, salted=self._salting.known(topic))
                report = report._replace(after=now)
        if call.query.format == "md":
            return RawResponse(render_markdown(report).encode(), content_type="text/markdown; charset=utf-8")
        page = await asyncio.to_thread(render_html, report, self._validator.areas)
        return RawResponse(page.encode(), content_type="text/html; charset=utf-8")


def read_report(db: sqlite3.Connection, only: int | None, cluster: str, now: float) -> IncidentReport:
    """Read the incident with the id `only`, or else the latest."""
    found = incidents.read_incidents(db, now, 1, only=only)
    if not found:
        which = "No incident is recorded" if only is None else f"Incident {only} is not in the history"
        raise NotFound(f"{which}: `geowatch incidents` lists those that are.")
    (incident,) = found
    start, end = incident.started_at.timestamp(), incident.ended_at.timestamp() if incident.ended_at else now
    points = [
        ReportPoint(
            incidents.moment(point.at),
            *point.lags.get(incident.group, (None, None)),
            point.skew_cv,
            point.rates.tolist(),
        )
        for point in series.read_points(
            db, incident.topic, start - incidents.MARGIN_SECONDS, end + incidents.MARGIN_SECONDS
        )
    ]
    rows = db.execute("SELECT moment, content FROM maps WHERE incident = ?", (incident.id,))
    maps = {moment: StoredMap.model_validate_json(series.unpack(content)) for moment, content in rows}
    return IncidentReport(
        cluster, incidents.moment(now), incident, points, maps.get("before"), maps.get("after")
    )


def _with_earlier(
    recent: History, points: Sequence[series.StoredPoint], partitions: Sequence[int]
) -> History:
    """Stored points have each partition's rate, but lag only for whole groups."""
    points = [point for point in points if len(point.rates) == len(partitions)]
    column = None if recent.partition is None else partitions.index(recent.partition)
    rates = [point.rate if column is None else float(point.rates[column]) for point in points]
    groups = []
    for group in recent.groups:
        lags = [
            point.lags.get(group.group, (None, None)) if column is None else (None, None) for point in points
        ]
        records, seconds = [lag[0] for lag in lags] + group.lag, [lag[1] for lag in lags] + group.lag_seconds
        groups.append(GroupHistory(group=group.group, lag=records, lag_seconds=seconds))
    return History(
        topic=recent.topic,
        partition=recent.partition,
        times=[incidents.moment(point.at) for point in points] + recent.times,
        rate=[None if rate is None or math.isnan(rate) else rate for rate in rates] + recent.rate,
        skew_cv=[point.skew_cv for point in points] + recent.skew_cv,
        groups=groups,
    )
