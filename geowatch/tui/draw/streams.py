"""Draws the table of topics and groups, worst first, the verdict for the selected row, and the pipeline."""

from dataclasses import dataclass

from geowatch.analysis import overview
from geowatch.api.state import CAUSES, LEVELS, SKEWED_PEAK, GroupState, Pipeline, State, TopicState, Verdict
from geowatch.text import counted, duration
from geowatch.tui.draw.figures import LEVEL_STYLES, badge, figure, labelled, skew, times
from geowatch.tui.draw.lines import Line, Span, joined, width_of, wrap
from geowatch.tui.draw.rows import Column
from geowatch.tui.units import BYTES, Unit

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
_EVIDENCE_LINES = 3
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
    def rank(self) -> tuple[int, int]:
        """The worst row has the lowest rank."""
        return (len(LEVELS), 0) if self.group is _NO_GROUP else overview.rank(self.group)

    @property
    def unhealthy(self) -> bool:
        return self.group.level in ("critical", "warning") and self.group.verdict != "draining"

    @property
    def look(self) -> tuple[str, str, str]:
        """The symbol, word and style of the verdict."""
        group = self.group
        sign, style = _LOOKS[group.verdict]
        if group is _NO_GROUP or group.left:
            return sign, "left topic" if group.left else "no group", style
        if group.cause == "handover":
            return sign, "handover", "calm"
        if group.cause == "records_lost":
            return "◆", "records lost", "warn"
        return sign, group.verdict.replace("_", " "), "warn" if style == "muted" and self.unhealthy else style


def worst_first(state: State) -> list[StreamRow]:
    streams = [StreamRow(topic, group) for topic in state.topics for group in topic.groups or [_NO_GROUP]]
    return sorted(streams, key=lambda s: (s.rank, -(s.group.lag or 0), s.key))


def _peak(ratio: float | None) -> Span:
    return figure(ratio, times, "bad" if (ratio or 0) > SKEWED_PEAK else "")


def _behind(group: GroupState) -> Span:
    bound = "≥" * overview.lag_is_lower_bound(group)
    return figure(group.lag_seconds, lambda seconds: bound + duration(seconds))


def _members(group: GroupState) -> Span:
    members, useful = group.members, group.useful_members
    if members is None or useful is None or useful == members or group.left:
        return figure(members)
    return Span(f"{members}→{useful}", "warn" if useful > members else "")


COLUMNS: list[Column[StreamRow]] = [
    Column("VERDICT", 15, lambda s: (s.rank, s.look[1]), lambda s: Span(" ".join(s.look[:2]), s.look[2])),
    Column("TOPIC", 17, lambda s: s.topic.topic, names=True, grow=1),
    Column("GROUP", 18, lambda s: s.group.group, names=True, grow=1),
    Column("CAUSE", 17, lambda s: s.group.cause or "", optional=1),
    Column("LAG", 5, lambda s: s.group.lag, lambda s: figure(s.group.lag), right=True),
    Column("BEHIND", 7, lambda s: s.group.lag_seconds, lambda s: _behind(s.group), right=True),
    Column("RATE/S", 7, lambda s: s.topic.rate, lambda s: figure(s.topic.rate), right=True, optional=2),
    Column("SKEW", 5, lambda s: s.topic.skew_cv, lambda s: skew(s.topic.skew_cv), right=True),
    Column(
        "PEAK", 6, lambda s: s.topic.peak_ratio, lambda s: _peak(s.topic.peak_ratio), right=True, optional=4
    ),
    Column(
        "BYTE SKEW",
        9,
        lambda s: s.topic.byte_skew_cv,
        lambda s: skew(s.topic.byte_skew_cv),
        right=True,
        optional=5,
        if_known=True,
    ),
    Column("PARTITIONS", 11, lambda s: len(s.topic.partitions), right=True, optional=6),
    Column(
        "MEMBERS",
        8,
        lambda s: s.group.members,
        lambda s: _members(s.group),
        right=True,
        optional=3,
        if_known=True,
    ),
]


def footnote(notes: list[str], width: int) -> str:
    """Return the number of the exporter's notes, and the first note if it fits in the panel's border."""
    if not notes:
        return ""
    brief = f"press i for {counted(len(notes), 'note')}"
    whole = f"{notes[0].removesuffix('.')} · {brief}"
    return whole if len(whole) <= width - 8 else brief


def pipeline_problem(pipeline: Pipeline | None, width: int, max_lines: int) -> list[Line]:
    """Draw what the validator reports, if anything. A click on the badge opens the Validator view."""
    if pipeline is None or pipeline.cause is None:
        return []
    style = LEVEL_STYLES[pipeline.level]
    label = Span(" VALIDATOR ", f"{style} bold reverse", "5")
    indent = " " * (label.width + 1)
    lines = wrap(pipeline.summary, min(width, _MAX_TEXT_WIDTH), style, max_lines=max_lines, lead=indent)
    return [[label, Span(" "), *line[1:]] for line in lines[:1]] + lines[1:]


def _traffic(topic: TopicState, unit: Unit) -> list[Line]:
    if unit is BYTES:
        rate, cv, peak = topic.byte_rate, topic.byte_skew_cv, topic.byte_peak_ratio
    else:
        rate, cv, peak = topic.rate, topic.skew_cv, topic.peak_ratio
    return [
        labelled("byte skew" if unit is BYTES else "skew", skew(cv)),
        labelled("peak", _peak(peak)),
        labelled("rate", figure(rate, unit.per_second)),
    ]


def verdict(stream: StreamRow, unit: Unit, width: int, max_lines: int) -> list[Line]:
    """Draw the verdict and its cause, and at most `max_lines` of its summary."""
    _, word, style = stream.look
    group = stream.group
    kind = Span(" (share group)" * group.share_group, "muted")
    title = [badge(word.upper(), style), Span(f" {stream.name}", "bold"), kind, Span("  ")]
    facts = [
        labelled("cause", Span(group.cause, style)) if group.cause else [],
        *_traffic(stream.topic, unit),
        [Span(overview.describe_members(group) or "")],
    ]
    sentence = wrap(group.summary, min(width, _MAX_TEXT_WIDTH), max_lines=max_lines)
    return [title + joined(facts, width - width_of(title)), *sentence]


def brief_evidence(stream: StreamRow, width: int) -> list[Line]:
    """Draw the first lines of the evidence for a stream that has a problem."""
    if stream.group.evidence is None or stream.group.level == "ok":
        return []
    texts = stream.group.evidence.lines[:_EVIDENCE_LINES]
    return [line for text in texts for line in wrap(text, width, "muted", max_lines=1, lead="• ")]


def pointer_to_worst(stream: StreamRow, worst: StreamRow) -> list[Line]:
    """Draw a line that names the worst stream, if it is worse than the selected one."""
    if not (worst.unhealthy and worst.rank < stream.rank):
        return []
    text = f" selects the worst stream: {worst.name} ({worst.look[1]})"
    return [[Span("w", "accent bold", "w"), Span(text, worst.look[2], "w")]]


def _cause(cause: str | None) -> list[str]:
    if cause is None:
        return []
    return [f"Cause: {cause}. {CAUSES.get(cause, '')}", f"Runbook: {overview.runbook_section(cause)}"]


def explanation(
    stream: StreamRow | None, pipeline: Pipeline | None, notes: list[str], width: int
) -> list[Line]:
    """Draw all that is known about a verdict, followed by the pipeline and the exporter's notes."""
    sections: dict[str, list[str]] = {}
    if stream:
        group = stream.group
        sections["Verdict"] = [group.summary, *_cause(group.cause)]
        sections["Evidence"] = group.evidence.lines if group.evidence else []
    if pipeline and pipeline.cause:
        sections["Validator"] = [pipeline.summary, *_cause(pipeline.cause)]
    sections["Notes"] = notes
    lines: list[Line] = []
    for heading, texts in sections.items():
        if texts:
            lines += [[], [Span(heading, "bold")]]
            lines += [line for text in texts for line in wrap(text, width, lead="• ")]
    return lines[1:]
