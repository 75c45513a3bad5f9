"""Draws the list of incidents, and the timeline of one."""

from collections.abc import Callable
from datetime import datetime

from geowatch.api.incidents import Incident, IncidentEvent
from geowatch.api.state import SEVERITY, level_of
from geowatch.text import duration
from geowatch.tui.draw.figures import LEVEL_STYLES, figure, timestamp
from geowatch.tui.draw.lines import Line, Span, fit, wrap
from geowatch.tui.draw.rows import Column

_TIME_WIDTH = 11
_STYLES = {"change": "accent", "exporter": "muted"}


def columns(now: Callable[[], datetime]) -> list[Column[Incident]]:
    def seconds(incident: Incident) -> float:
        return max(((incident.ended_at or now()) - incident.started_at).total_seconds(), 0)

    def lasted(incident: Incident) -> Span:
        return Span(duration(seconds(incident))) if incident.ended_at else Span("ongoing", "warn")

    def verdict(incident: Incident) -> Span:
        return Span(
            incident.verdict.replace("_", " "), LEVEL_STYLES[level_of(incident.verdict, incident.cause)]
        )

    return [
        Column("ID", 4, lambda i: i.id, right=True, optional=2),
        Column("STARTED", _TIME_WIDTH, lambda i: i.started_at, lambda i: timestamp(i.started_at, now())),
        Column("LASTED", 7, seconds, lasted, right=True),
        Column("VERDICT", 13, lambda i: (SEVERITY.index(i.verdict), i.verdict), verdict),
        Column("TOPIC", 17, lambda i: i.topic, names=True, grow=1),
        Column("GROUP", 12, lambda i: i.group, names=True, grow=1),
        Column("CAUSE", 17, lambda i: i.cause or "", optional=3),
        Column("PEAK LAG", 9, lambda i: i.peak_lag, lambda i: figure(i.peak_lag), right=True, optional=1),
        Column(
            "BEHIND",
            7,
            lambda i: i.peak_lag_seconds,
            lambda i: figure(i.peak_lag_seconds, duration),
            right=True,
            optional=4,
        ),
    ]


def timeline(incident: Incident, now: datetime, width: int) -> list[Line]:
    """Draw the summary, and then each event after its time."""
    lines = [*wrap(incident.summary, width, "bold"), []] if incident.summary else []
    for event in incident.events:
        for n, line in enumerate(_event(event, width - _TIME_WIDTH - 1)):
            time = Span("" if n else timestamp(event.at, now).text, "muted")
            lines.append([*fit([time], _TIME_WIDTH + 1), *line])
    return lines


def _event(event: IncidentEvent, width: int) -> list[Line]:
    author = ": ".join(filter(None, (event.who and f"By {event.who}", event.why)))
    results = [
        f"{result.name}: predicted {result.predicted}, measured {result.measured}" for result in event.results
    ]
    return [
        *wrap(event.text, width, _STYLES.get(event.kind, "")),
        *wrap(author, width, "muted"),
        *(line for text in results for line in wrap(text, width, lead="• ")),
    ]
