"""What surrounds every screen: the tabs and the data's age, warnings, and the keys."""

from collections.abc import Sequence

from geowatch.text import duration
from geowatch.tui.commands import Command
from geowatch.tui.draw.figures import badge
from geowatch.tui.draw.lines import Line, Span, apart, joined, width_of, wrap
from geowatch.tui.session import Session

_NAME = Span(" geowatch  ", "accent bold")


def _status(session: Session) -> Line:
    line = [badge("READ-ONLY", "calm"), Span(" ")] if session.read_only else []
    if (age := session.age) is None:
        return [*line, badge("NO DATA", "bad") if session.trouble else Span("connecting… ", "muted")]
    old = duration(max(age, 0))
    if session.trouble:
        return [*line, badge(f"STALE {old}", "bad")]
    if session.requests.paused:
        return [*line, badge(f"PAUSED {old}", "warn")]
    return [*line, Span("● ", "good"), Span(f"{old} old ", "muted")]


def _tabs(titles: Sequence[str], active: int, names: bool) -> Line:
    line: Line = []
    for n, title in enumerate(titles):
        key = str(n + 1)
        if n == active:
            line.append(Span(f" {key} {title} ", "accent bold reverse", key))
        else:
            line += [Span(f" {key} ", "accent bold", key), Span(f"{title} " if names else "", "muted", key)]
    return line


def header(session: Session, titles: Sequence[str], active: int, width: int) -> Line:
    status = _status(session)
    url = Span(f"{session.client.endpoint.url}  ", "muted")
    tabs, brief = _tabs(titles, active, True), _tabs(titles, active, False)
    choices = [([_NAME, *tabs], [url, *status]), ([_NAME, *tabs], status), (tabs, status)]
    fitting = (pair for pair in choices if width_of(pair[0]) + width_of(pair[1]) < width)
    return apart(*next(fitting, (brief, status)), width)


def dialog_header(session: Session, width: int) -> Line:
    return apart([_NAME], _status(session), width)


def warning(session: Session, width: int) -> list[Line]:
    if (trouble := session.trouble) is None:
        return []
    state = "The figures below are old, and actions are off." if session.state.value else ""
    return wrap(f"{trouble} {state} Trying again…", width, "bad", most=3)


def flash(session: Session, width: int) -> list[Line]:
    return wrap(session.flash.text, width, f"{session.flash.ink} bold", most=3) if session.flash else []


def key_bar(session: Session, own: Sequence[Command], general: Sequence[Command], width: int) -> Line:
    def hint(command: Command) -> Line:
        if session.refusal(command.needs):
            return [Span(f"{command.cap} {command.label}", "muted strike", command.key)]
        return [Span(command.cap, "accent bold", command.key), Span(f" {command.label}", "", command.key)]

    always = joined((hint(command) for command in general if command.key in "?q"), width)
    ranked = (
        *own[:3],
        *(c for c in general if c.key == "/"),
        *own[3:],
        *(c for c in general if c.key != "/"),
    )
    others = [hint(command) for command in ranked if command.shown and command.key not in "?q"]
    return apart(joined(others, width - width_of(always) - 2), always, width)
