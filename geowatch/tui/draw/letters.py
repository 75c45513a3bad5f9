"""Draws dead letters: counts by rule, the list, one dead letter in full, and a replay's progress."""

import re
from collections.abc import Callable
from datetime import datetime

from geowatch.api.deadletters import Job, Letter, LetterDetail, RuleSeries, Source
from geowatch.api.repairs import RepairExample, repairs_text
from geowatch.text import counted
from geowatch.tui.draw.charts import sparkline
from geowatch.tui.draw.figures import UNKNOWN, figure, percent, timestamp, words
from geowatch.tui.draw.lines import Line, Span, chop, fit, wrap
from geowatch.tui.draw.rows import Column
from geowatch.tui.draw.validator import MEANINGS

PAYLOAD_CHARS_SHOWN = 16_000
LINES_SHOWN = 600
HEADERS_SHOWN = 50

_JSON_NAME = re.compile(r'\s*"(?:[^"\\]|\\.)*":')
_REPLAYED = {True: Span("yes", "good"), False: Span("no", "muted"), None: UNKNOWN}

RULES: list[Column[RuleSeries]] = [
    Column("RULE", 14, lambda r: r.rule, grow=1, max_width=24),
    Column(
        "MEANING", 19, lambda r: MEANINGS.get(r.rule, ""), lambda r: Span(MEANINGS.get(r.rule, ""), "muted")
    ),
    Column("COUNT", 6, lambda r: r.total, lambda r: figure(r.total), right=True),
    Column(
        "OVER TIME", 20, lambda r: r.counts[-1:], chart=lambda r, w: sparkline(r.counts, w, "warn"), grow=9
    ),
]


def position(letter: Letter) -> str:
    return f"{letter.partition}@{letter.offset}"


def _order(letter: Letter) -> tuple[int, int, str]:
    return letter.partition, len(str(letter.offset)), str(letter.offset)


def _replayed(letter: Letter) -> Span:
    return (
        Span("dismissed", "muted") if letter.dismissed and not letter.replayed else _REPLAYED[letter.replayed]
    )


def letter_columns(now: Callable[[], datetime]) -> list[Column[Letter]]:
    return [
        Column("TIME (UTC)", 11, lambda r: r.time, lambda r: timestamp(r.time, now())),
        Column("POSITION", 10, _order, lambda r: Span(position(r), "muted"), optional=2),
        Column("RULE", 14, lambda r: r.rule, lambda r: words(r.rule, "warn")),
        Column("REASON", 28, lambda r: r.reason, grow=1),
        Column("KEY", 15, lambda r: r.key, lambda r: Span(r.key or "", "muted"), optional=3),
        Column("REPLAYED", 9, lambda r: _replayed(r).text, _replayed),
    ]


def _source(source: Source | None) -> str:
    if source is None:
        return "?"
    topic, partition, offset = (
        "?" if part is None else part for part in (source.topic, source.partition, source.offset)
    )
    return f"{topic}, partition {partition}, offset {offset}"


def _field(name: str, value: str, width: int, style: str = "", max_lines: int = 6) -> list[Line]:
    return wrap(value, width, style, max_lines=max_lines, lead=f"{name:8}")


def _payload(detail: LetterDetail, width: int) -> list[Line]:
    text = detail.payload or ""
    lines: list[Line] = []
    for row in text[:PAYLOAD_CHARS_SHOWN].split("\n") if text else ():
        name = _JSON_NAME.match(row) if detail.payload_format == "json" else None
        pieces = chop(row, width)
        if name and len(name[0]) <= len(first := pieces[0][0].text):
            pieces[0] = [Span(first[: name.end()], "calm"), Span(first[name.end() :])]
        lines += pieces
    if detail.truncated or len(text) > PAYLOAD_CHARS_SHOWN or len(lines) > LINES_SHOWN:
        return lines[:LINES_SHOWN] + wrap("… truncated. Export (e) saves the whole payload.", width, "warn")
    return lines


def _kind(detail: LetterDetail) -> str:
    if detail.withheld:
        return "hidden: needs a token with the payloads scope"
    if detail.pointer:
        return "too large to store: read it at its source"
    if detail.payload is None:
        return "none"
    return f"{detail.encoding or detail.payload_format}, {counted(detail.size, 'byte')}"


def draw_letter(letter: Letter, detail: LetterDetail | None, width: int) -> list[Line]:
    lines = [
        *_field("reason", letter.reason or "?", width, "warn", max_lines=12),
        *_field("source", _source(letter.source), width),
        *_field("key", letter.key or "", width),
        *_field("retries", str(letter.retry_count or ""), width),
    ]
    if letter.dismissed:
        lines += wrap(f"Dismissed by {letter.dismissed.who}: {letter.dismissed.why}", width, "muted")
    if detail is None:
        return lines
    lines += [
        [],
        [Span("Payload", "accent bold"), Span(f"  {_kind(detail)}", "muted")],
        *wrap(detail.decode_error or "", width, "bad"),
        *_payload(detail, width),
    ]
    lines += [[], [Span("Headers", "accent bold"), Span(f"  {len(detail.headers)}", "muted")]]
    room = min(max((len(name) for name, _ in detail.headers[:HEADERS_SHOWN]), default=0), width // 2)
    for name, value in detail.headers[:HEADERS_SHOWN]:
        pieces = wrap("null" if value is None else value, width - room - 1, max_lines=4) or [[]]
        lines += [
            [*fit([Span("" if n else name, "muted")], room), Span(" "), *p] for n, p in enumerate(pieces)
        ]
    more = len(detail.headers) - HEADERS_SHOWN
    return lines + wrap(f"… and {more:,} more. Export (e) saves them all." * (more > 0), width, "warn")


def progress(job: Job, width: int) -> Line:
    notes = ", throttled" * job.slowed + ", waiting for another replay" * job.waiting
    done = f" {percent(job.progress)}{notes}"
    room = max(width - len(done), 4)
    filled = round(job.progress * room)
    return [Span("■" * filled, "accent"), Span("·" * (room - filled), "faint"), Span(done)]


def outcome(job: Job) -> tuple[int, str]:
    """Return how many dead letters a job has dealt with, and the word for what it did."""
    return (job.dismissed, "dismissed") if job.action == "dismiss" else (job.sent, "sent")


def _proposals(job: Job, width: int) -> list[Line]:
    lines: list[Line] = []
    for number, proposal in enumerate(job.proposals):
        rescued = "about " * proposal.estimated + counted(proposal.rescued, "dead letter")
        text = f"{repairs_text(proposal.repairs)} would rescue {rescued}."
        if number == 0:
            lines += wrap(f"Proposed repair: {text} Press p to try it.", width, "good bold")
        else:
            lines += wrap(f"Another repair: {text}", width, max_lines=2)
    return lines


def _example(example: RepairExample | None, width: int) -> list[Line]:
    """Draw the changed fields of one event. If it could not be decoded, draw its start."""
    if example is None:
        return []
    before = ", ".join(f"{change.path} {change.before}" for change in example.changes if change.before)
    after = ", ".join(f"{change.path} {change.after}" for change in example.changes if change.after)
    if not example.changes:
        before, after = example.before, example.after
    return [
        *_field("before", before or "(absent)", width, "warn", max_lines=3),
        *_field("after", after or "(absent)", width, "good", max_lines=3),
        *_field("invalid", example.still_fails or "", width, "bad", max_lines=2),
    ]


def draw_job(job: Job, width: int) -> list[Line]:
    def count(number: int, what: str, style: str = "") -> Line:
        return [Span(f"{number:>9,}", f"{style} bold"), Span(f"  {what}")]

    done, verb = outcome(job)
    return [
        *([progress(job, width)] if job.state == "running" else []),
        *wrap(job.error or "", width, "bad"),
        *_proposals(job, width),
        *_example(job.example, width),
        *wrap(job.summary, width),
        *_field("cause", job.unrepairable_reason or "", width, "warn", max_lines=2),
        [],
        count(job.matched, "matched"),
        count(done, f"would be {verb}" if job.dry_run else verb, "good"),
        *(
            count(number, f"skipped: {cause.replace('_', ' ')}", "warn")
            for cause, number in job.skipped.items()
        ),
    ]
