"""Dead letters: what was rejected and why, and the way back into the stream."""

from collections.abc import Awaitable
from dataclasses import replace
from functools import partial
from typing import Any

from textual.app import ComposeResult
from textual.containers import Horizontal

from geowatch.api import deadletters as dlq
from geowatch.text import counted, duration, printable
from geowatch.tui.commands import Command
from geowatch.tui.dialogs.dialog import TextDialog
from geowatch.tui.dialogs.export import export_letters
from geowatch.tui.dialogs.picker import Choice
from geowatch.tui.dialogs.replay import ReplayDialog
from geowatch.tui.draw import letters
from geowatch.tui.draw.lines import Line, Span
from geowatch.tui.query import HINT, parse_filter, with_rule
from geowatch.tui.requests import PolledResource
from geowatch.tui.session import Session
from geowatch.tui.views.paging import PagePosition, read_page, why_empty
from geowatch.tui.views.view import View, absence
from geowatch.tui.widgets.canvas import Banner
from geowatch.tui.widgets.letter import LetterPane, letter_text
from geowatch.tui.widgets.table import Table

MOST_MARKED = 10_000
OTHER_RULES = "(other)"
"""The summary's name for all the rare rules together."""


def _position(letter: dlq.Letter) -> dlq.Position:
    return dlq.Position(partition=letter.partition, offset=letter.offset)


class DeadLettersView(View):
    TITLE = "Dead letters"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.place = PagePosition()
        self.following = False
        self.topics = self.feed(PolledResource[dlq.DeadLetterTopics](session.requests, every=10))
        self.summary = self.feed(PolledResource[dlq.Summary](session.requests, every=2))
        self.jobs = self.feed(PolledResource[dlq.Jobs](session.requests))
        # A page that is being read holds still.
        self.page = self.feed(PolledResource[dlq.Page](session.requests, final=self._is_worth_holding))
        self.rules = Table(session, letters.RULES, lambda row: row.rule, "rules")
        self.letters = Table(session, letters.letter_columns(session.host.now), _position, "letters")
        self.letter = LetterPane(session)
        self.feed(self.letter.detail)
        self.replaying = Banner(session, self._draw_replaying, "replaying")
        self.panes = [self.letters, self.letter, self.rules, self.replaying]
        self.commands = [
            Command("space", "Mark", "Mark or unmark the selected letter", self._mark),
            Command(
                "r", "Replay", "Replay the marked or selected letters, after a dry run", self._replay, "write"
            ),
            Command(
                "R", "Replay all", "Replay all that the filter matches", partial(self._replay, True), "write"
            ),
            Command(
                "e",
                "Export",
                "Write the marked letters, else all that match, to a file",
                self._export,
                "payloads",
            ),
            Command("f", "Follow", "Keep showing the newest, until the cursor is moved", self._follow),
            Command(
                "enter", "Open", "Read the letter in full; on a rule, filter by it", self._open, shown=False
            ),
            Command("]", "Older", "The next page, of older letters", self._older, shown=False),
            Command("[", "Newer", "The page before", lambda: self._go(self.place.newer()), shown=False),
            Command("J", "Job", "Show the replay that is running, to stop it", self._show_job, shown=False),
            Command("t", "Topic", "Choose another dead-letter topic", self._choose_topic, shown=False),
        ]

    def compose(self) -> ComposeResult:
        yield from (self.replaying, self.rules, Horizontal(self.letters, self.letter, id="reading"))

    def _is_worth_holding(self, page: dlq.Page) -> bool:
        return not self.following and bool(page.records or self.place.typed or self.place.cursors)

    def load(self) -> None:
        self.topics.follow(self.client.dead_letter_topics)
        if self.place.topic is None and self.topics.value and self.topics.value.topics:
            self.place = replace(self.place, topic=self.topics.value.topics[0].topic)
        if (topic := self.place.topic) is None:
            self.letters.empty = absence(self.topics, "No dead-letter topic is configured.")
            return
        self.summary.follow(self.client.dead_letter_summary, topic)
        self.jobs.follow(self.client.replays, topic)
        self._load_rules(topic)
        self._load_page(topic)
        self.letter.show(topic, self.letters.rows.selected)

    def _load_rules(self, topic: str) -> None:
        summary, covered = self.summary.value, ""
        self.rules.rows.update(summary.rules if summary else [], topic)
        self.rules.empty = absence(self.summary, "Nothing has been rejected.")
        if summary and summary.times:
            period = duration(max((self.session.host.now() - summary.times[0]).total_seconds(), 0))
            part = "" if summary.counted == summary.records else f"the newest {summary.counted:,}, "
            covered = "still counting: " * summary.counting + f"{part}over {period}"
        held = (
            f" · {counted(summary.records, 'dead letter')}" if summary and summary.records is not None else ""
        )
        self.rules.entitle(topic + held, self.staleness(self.summary, covered))

    def _load_page(self, topic: str) -> None:
        rows = self.letters.rows
        self.following = self.following and not rows.chosen
        self.page.follow(read_page, self.client, topic, self.place)
        page = self.page.value
        rows.update(page.records if page else [], self.place)
        if self.following:
            rows.rewind()
        self.letters.empty = absence(self.page, why_empty(self.place, page))
        marked = f"{len(self.letters.marked):,} marked" if self.letters.marked else ""
        title = [
            "Following" if self.following else f"Page {len(self.place.cursors) + 1}",
            self.place.typed,
            marked,
        ]
        turns = ["[ newer" if self.place.cursors else "", "] older" if page and page.next else ""]
        note = self.staleness(self.page, " · ".join(filter(None, turns)))
        self.letters.entitle(" · ".join(filter(None, title)), note)

    def _go(self, place: PagePosition) -> None:
        # Marks out of sight under another filter would be replayed unseen.
        if place.newest() != self.place.newest():
            self.letters.marked.clear()
        self.place = place

    def filter_text(self) -> str:
        return self.place.typed

    def filter_hint(self) -> str:
        return HINT

    def narrow(self, table: Table[Any], text: str, *, final: bool) -> None:
        if final:
            self._go(
                PagePosition(self.place.topic, text.strip(), parse_filter(text, self.session.host.now()))
            )

    def back(self) -> None:
        if self.letters.marked:
            self.letters.marked.clear()
        else:
            super().back()

    def copied(self) -> str | None:
        detail = self.letter.detail.value
        if self.table is self.letters and detail and detail.payload and not detail.truncated:
            return printable(detail.payload, newlines=True)
        return super().copied()

    def _older(self) -> None:
        if self.page.value:
            self.following = False
            self._go(self.place.older(self.page.value))

    def _follow(self) -> None:
        self.following, self.letters.rows.chosen = not self.following, False
        self._go(self.place.newest())
        self.page.again()

    def _mark(self) -> None:
        if (letter := self.letters.rows.current) and len(self.letters.marked) < MOST_MARKED:
            self.letters.marked ^= {_position(letter)}
            self.letters.rows.move(1)

    def _open(self) -> Awaitable[object] | None:
        if self.table is self.rules and (series := self.rules.rows.selected):
            rule = None if series.rule == self.place.filter.rule else series.rule
            self.narrow(
                self.letters, with_rule(self.place.typed, None if rule == OTHER_RULES else rule), final=True
            )
        elif (letter := self.letters.rows.selected) and self.place.topic:
            write = letter_text(self.session, self.place.topic, letter)
            return self.app.push_screen(
                TextDialog(self.session, f"{letter.rule or '?'} at {letters.position(letter)}", write)
            )
        return None

    def _marked(self) -> list[dlq.Position]:
        positions = [key for key in self.letters.marked if isinstance(key, dlq.Position)]
        return sorted(positions, key=lambda one: (one.partition, len(str(one.offset)), str(one.offset)))

    def _matching(self) -> str:
        return f"all that match {self.place.typed}" if self.place.typed else "all dead letters"

    def _replay(self, everything: bool = False) -> Awaitable[object] | None:
        letter = self.letters.rows.current
        chosen = self._marked() or ([_position(letter)] if letter else [])
        if self.place.topic is None or not (everything or chosen):
            self.session.say("There is no dead letter to replay.", "warn")
            return None
        if everything:
            request, what = dlq.ReplayRequest(**self.place.filter.model_dump()), self._matching()
        else:
            request, what = dlq.ReplayRequest(records=chosen), counted(len(chosen), "dead letter")
        return self.app.push_screen(ReplayDialog(self.session, self.place.topic, what, request))

    def _export(self) -> Awaitable[object] | None:
        if self.place.topic is None:
            return None
        marked = self._marked()
        what = counted(len(marked), "dead letter") if marked else self._matching()
        return self.app.push_screen(
            export_letters(self.session, self.place.topic, marked or self.place.filter, what)
        )

    def _running_job(self) -> dlq.Job | None:
        jobs = self.jobs.value.jobs if self.jobs.value else []
        return next((job for job in jobs if job.state == "running" and not job.dry_run), None)

    def _draw_replaying(self, width: int) -> list[Line]:
        if (job := self._running_job()) is None:
            return []
        lead = f" Replaying: {job.sent:,} sent "
        return [
            [
                Span("J", "accent bold", "J"),
                Span(lead, "", "J"),
                *letters.progress(job, width - len(lead) - 1),
            ]
        ]

    def _show_job(self) -> Awaitable[object] | None:
        if (job := self._running_job()) is None:
            self.session.say("No replay is running.", "muted")
            return None
        return self.app.push_screen(ReplayDialog(self.session, job.topic, f"by {job.who}", job))

    def _choose_topic(self) -> Awaitable[object]:
        topics = self.topics.value.topics if self.topics.value else []
        return self.pick(
            "Dead-letter topic", [Choice(t.topic, partial(self._go, PagePosition(t.topic))) for t in topics]
        )
