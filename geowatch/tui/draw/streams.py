"""Draws the table of topics and groups, worst first, and the verdict for the selected row."""

from dataclasses import dataclass

from geowatch.analysis.lag.skew import SKEWED_PEAK
from geowatch.api.state import SEVERITY, GroupState, State, TopicState, Verdict
from geowatch.text import counted, duration
from geowatch.tui.draw.figures import badge, figure, labelled, per_second, skew, times
from geowatch.tui.draw.lines import Line, Span, joined, width_of, wrap
from geowatch.tui.draw.rows import Column

_LOOKS: dict[Verdict, tuple[str, str]] = {
    "stopped": ("■", "bad"),
    "stalled": ("■", "bad"),
    "skewed": ("▲", "bad"),
    "under_scaled": ("▲", "bad"),
    "slow_consumer": ("▲", "warn"),
    "behind": ("◆", "warn"),
    "draining": ("▼", "calm"),
    "unknown": ("○", "muted"),
    "healthy": ("●", "good"),
}
_MAX_TEXT_WIDTH = 110
"""The verdict wraps at this width, because longer lines are hard to read."""
_NO_GROUP = GroupState(
    group="", verdict="unknown", summary="No consumer group commits on this topic.", lag=None, partitions=[]
)


@dataclass(frozen=True)
class StreamRow:
    """A consumer group on a topic, or a topic that has no group."""

    topic: TopicState
    group: GroupState

    @property
    def key(self) -> tuple[str, str]:
        return self.topic.topic, self.group.group

    @property
    def name(self) -> str:
        return " › ".join(filter(None, self.key))

    @property
    def rank(self) -> int:
        """0 is the worst."""
        unread = self.group is _NO_GROUP or self.group.left
        return len(SEVERITY) if unread else SEVERITY.index(self.group.verdict)

    @property
    def unhealthy(self) -> bool:
        return self.rank < SEVERITY.index("draining")

    @property
    def look(self) -> tuple[str, str, str]:
        """The symbol, word and style of the verdict."""
        sign, style = _LOOKS[self.group.verdict]
        word = "left topic" if self.group.left else self.group.verdict.replace("_", " ")
        return sign, "no group" if self.group is _NO_GROUP else word, style


def worst_first(state: State) -> list[StreamRow]:
    streams = [StreamRow(topic, group) for topic in state.topics for group in topic.groups or [_NO_GROUP]]
    return sorted(streams, key=lambda s: (s.rank, -(s.group.lag or 0), s.key))


def _peak(topic: TopicState) -> Span:
    return figure(topic.peak_ratio, times, "bad" if (topic.peak_ratio or 0) > SKEWED_PEAK else "")


def _behind(group: GroupState) -> Span:
    bounded = any(p.lag_seconds_at_least and p.lag_seconds == group.lag_seconds for p in group.partitions)
    return figure(group.lag_seconds, lambda seconds: "≥" * bounded + duration(seconds))


COLUMNS: list[Column[StreamRow]] = [
    Column("VERDICT", 15, lambda s: (s.rank, s.look[1]), lambda s: Span(" ".join(s.look[:2]), s.look[2])),
    Column("TOPIC", 17, lambda s: s.topic.topic, names=True, grow=1),
    Column("GROUP", 18, lambda s: s.group.group, names=True, grow=1),
    Column("LAG", 5, lambda s: s.group.lag, lambda s: figure(s.group.lag), right=True),
    Column("BEHIND", 7, lambda s: s.group.lag_seconds, lambda s: _behind(s.group), right=True),
    Column("RATE/S", 7, lambda s: s.topic.rate, lambda s: figure(s.topic.rate), right=True, optional=1),
    Column("SKEW", 5, lambda s: s.topic.skew_cv, lambda s: skew(s.topic.skew_cv), right=True),
    Column("PEAK", 6, lambda s: s.topic.peak_ratio, lambda s: _peak(s.topic), right=True, optional=2),
    Column("PARTITIONS", 11, lambda s: len(s.topic.partitions), right=True, optional=4),
    Column("MEMBERS", 8, lambda s: s.group.members, right=True, optional=3, if_known=True),
]


def footnote(notes: list[str], width: int) -> str:
    """Return the number of the exporter's notes, and the first note if it fits in the panel's border."""
    if not notes:
        return ""
    brief = f"press i for {counted(len(notes), 'note')}"
    whole = f"{notes[0].removesuffix('.')} · {brief}"
    return whole if len(whole) <= width - 8 else brief


def verdict(stream: StreamRow, worst: StreamRow | None, width: int) -> list[Line]:
    """Draw the verdict and its cause. If another stream is worse, add a line that names it."""
    _, word, style = stream.look
    topic = stream.topic
    title = [badge(word.upper(), style), Span(f" {stream.name}", "bold"), Span("   ")]
    facts = [
        labelled("rate", figure(topic.rate, per_second)),
        labelled("skew", skew(topic.skew_cv)),
        labelled("peak", _peak(topic)),
    ]
    sentence = wrap(stream.group.summary, min(width, _MAX_TEXT_WIDTH), max_lines=4)
    lines = [title + joined(facts, width - width_of(title)), *sentence]
    if worst is not None and worst.unhealthy and worst.rank < stream.rank:
        text = f" selects the worst stream: {worst.name} ({worst.look[1]})"
        lines.append([Span("w", "accent bold", "w"), Span(text, worst.look[2], "w")])
    return lines
