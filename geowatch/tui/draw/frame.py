"""Draws what every view shares: the header, warnings, messages, the key bar and the help page."""

from collections.abc import Callable, Mapping, Sequence

from geowatch.api.state import Level
from geowatch.text import duration
from geowatch.tui.commands import Command
from geowatch.tui.draw.figures import badge
from geowatch.tui.draw.lines import Line, Span, elide_middle, joined, justify, width_of, wrap
from geowatch.tui.session import Session

_NAME = Span(" geowatch  ", "accent bold")
_MARKS: dict[Level, tuple[str, str]] = {"critical": ("▲", "bad"), "warning": ("!", "warn")}
_SHORT_TITLES = {"Salted set": "Salted", "Dead letters": "Letters"}
_MAX_CLUSTER_WIDTH = 24
_NAVIGATION = [
    ("1 to 6", "Streams, Cells, Salted set, Dead letters, Validator, Incidents"),
    ("j k ↓ ↑", "Move the selection; g goes to the top, G to the bottom"),
    ("tab", "Go to the next panel or button"),
    ("mouse", "Click a tab, row, heading or key; shift+drag selects text"),
]
_LEGEND = [
    ("stream", "A topic and one consumer group that reads it"),
    ("▲ !", "On a tab: that screen has a critical problem, or a warning"),
    ("cause", "Why a stream has its verdict; the runbook has a section for each"),
    ("3→6", "The group has 3 members, and should have 6"),
    ("lag", "Records that the group has not consumed yet"),
    ("behind", "The same lag, as time"),
    ("skew", "Standard deviation of partition rates ÷ their mean; under 0.3 is healthy"),
    ("peak", "Rate of the busiest partition ÷ the mean partition rate"),
    ("fair", "Rate of a cell ÷ the mean partition rate (a fair share)"),
    ("part", "The partitions that a cell is on"),
    ("┊ ┄", "The skew threshold: twice the mean rate, or a skew of 0.5"),
    ("? ·", "Unknown, not zero: ? in a table, · in a chart"),
    ("▴", "Under a chart: the salted set changed at that time"),
    ("≥", "At least this much"),
    ("◇", "The cell is in the salted set"),
    ("✕", "The selected row no longer exists"),
    ("times", "All times are in UTC"),
]


def cluster_name(session: Session) -> str:
    return elide_middle(Span(session.cluster), _MAX_CLUSTER_WIDTH).text


def _cluster(session: Session) -> Line:
    """Draw which cluster is shown, and whether it can be changed. A click lists the contexts."""
    name = Span(f" {cluster_name(session)} ", "accent bold reverse", "c")
    return [name, Span(" "), *[badge("READ-ONLY", "calm"), Span(" ")] * session.read_only]


def _status(session: Session) -> Line:
    if (age := session.age) is None:
        return [badge("NO DATA", "bad") if session.stale_reason else Span("connecting… ", "muted")]
    old = duration(max(age, 0))
    if session.stale_reason:
        return [badge(f"STALE {old}", "bad")]
    if session.requests.refresh_off:
        return [badge(f"REFRESH OFF {old}", "warn")]
    return [Span("● ", "good"), Span(f"{old} old ", "muted")]


def _tabs(levels: Mapping[str, Level], active: str, label: Callable[[str], str]) -> Line:
    """Draw the tabs. A mark replaces the space after a name, so that no tab moves when it appears."""
    line: Line = []
    for n, (title, level) in enumerate(levels.items(), 1):
        key, (mark, style) = str(n), _MARKS.get(level, (" ", ""))
        if title == active:
            line.append(
                Span(f" {key} {label(title) or title}{mark}", f"{style or 'accent'} bold reverse", key)
            )
        else:
            text = f" {label(title)}".rstrip() + mark
            line += [
                Span(f" {key}", "accent bold", key),
                Span(text, f"{style} bold" if style else "muted", key),
            ]
    return line


def header(session: Session, levels: Mapping[str, Level], active: str, width: int) -> Line:
    """Draw the top line. `levels` holds the title of each tab, in order, and how urgent that view is."""
    status = _status(session)
    url = Span(f"{session.client.endpoint.url}  ", "muted")
    tabs = _tabs(levels, active, str)
    short = _tabs(levels, active, lambda title: _SHORT_TITLES.get(title, title))
    brief = _tabs(levels, active, lambda _: "")
    choices = [([_NAME, *tabs], [url, *status]), ([_NAME, *tabs], status), (tabs, status), (short, status)]
    fitting = (pair for pair in choices if width_of(pair[0]) + width_of(pair[1]) < width)
    return justify(*next(fitting, (brief, status)), width)


def dialog_header(session: Session, width: int) -> Line:
    return justify([_NAME, *_cluster(session)], _status(session), width)


def warning(session: Session, width: int) -> list[Line]:
    if (stale_reason := session.stale_reason) is None:
        return []
    state = "The data below is stale, and actions are off." if session.state.value else ""
    return wrap(f"{stale_reason} {state} Trying again…", width, "bad", max_lines=3)


def flash(session: Session, width: int) -> list[Line]:
    return (
        wrap(session.flash.text, width, f"{session.flash.style} bold", max_lines=3) if session.flash else []
    )


def key_bar(session: Session, own: Sequence[Command], general: Sequence[Command], width: int) -> Line:
    def hint(command: Command) -> Line:
        if session.refusal(command.needs):
            return [Span(f"{command.key_label} {command.label}", "muted strike", command.key)]
        return [
            Span(command.key_label, "accent bold", command.key),
            Span(f" {command.label}", "", command.key),
        ]

    always = joined((hint(command) for command in general if command.key in "?q"), width)
    ranked = (
        *own[:3],
        *(c for c in general if c.key == "/"),
        *own[3:],
        *(c for c in general if c.key != "/"),
    )
    others = [hint(command) for command in ranked if command.shown and command.key not in "?q"]
    cluster = _cluster(session)
    hints = joined(others, width - width_of(cluster) - width_of(always) - 2)
    return justify([*cluster, *hints], always, width)


def draw_help(title: str, own: Sequence[Command], general: Sequence[Command], width: int) -> list[Line]:
    sections = {
        title: [(command.key_label, command.help) for command in own],
        "Everywhere": [*_NAVIGATION, *((c.key_label, c.help) for c in general if not c.key.isdigit())],
        "Words and symbols": _LEGEND,
    }
    lines: list[Line] = []
    for heading, rows in sections.items():
        lines += [[], [Span(heading, "bold")]]
        for keys, text in rows:
            for n, line in enumerate(wrap(text, width - 11)):
                lines.append([Span(f"{'' if n else keys:>9}  ", "accent bold"), *line])
    return lines[1:]
