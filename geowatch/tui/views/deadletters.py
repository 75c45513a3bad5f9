"""The Dead letters view lists rejected events with their reasons, and replays, dismisses or exports them."""

from collections.abc import Awaitable, Callable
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
from geowatch.tui.dialogs.replay import DismissDialog, ReplayDialog
from geowatch.tui.draw import letters
from geowatch.tui.draw.lines import Line, Span, width_of, wrap
from geowatch.tui.query import HINT, PagePosition, parse_filter, read_page, why_empty, with_rule
from geowatch.tui.requests import BackgroundCall, PolledResource
from geowatch.tui.session import Session
from geowatch.tui.views.view import View, empty_text
from geowatch.tui.widgets.canvas import Banner, TextPane
from geowatch.tui.widgets.table import Table

MAX_MARKED = 10_000
JobDialogType = type[ReplayDialog] | type[DismissDialog]
OTHER_RULES = "(other)"
"""The summary's name for all the rare rules together."""


class _LetterText:
    """Caches the lines of one dead letter. Laying out a large one at every redraw would delay the keys."""

    def __init__(self, letter: dlq.Letter, detail: BackgroundCall[dlq.LetterDetail]) -> None:
        self.letter = letter
        self._detail = detail
        self._made_from: object = None
        self._lines: list[Line] = []

    def __call__(self, width: int) -> list[Line]:
        detail, error = self._detail.value, self._detail.error
        if (detail, error, width) != self._made_from:
            self._made_from = (detail, error, width)
            self._lines = letters.draw_letter(self.letter, detail, width)
            if detail is None:
                self._lines += [[], *wrap(str(error or "Loading…"), width, "muted")]
        return self._lines


def letter_text(session: Session, topic: str, letter: dlq.Letter) -> Callable[[int], list[Line]]:
    """Fetch a dead letter for a dialog. The dialog keeps it even if the list changes."""
    detail: BackgroundCall[dlq.LetterDetail] = BackgroundCall(session.requests)
    detail.start(lambda: session.client.dead_letter(topic, letter.partition, letter.offset))
    return _LetterText(letter, detail)


class LetterPane(TextPane):
    def __init__(self, session: Session) -> None:
        super().__init__(session, self._write_letter, "letter", "panel")
        self.detail = PolledResource[dlq.LetterDetail](session.requests, final=lambda _: True)
        self._shown: _LetterText | None = None

    def show(self, topic: str, letter: dlq.Letter | None) -> None:
        if letter != (self._shown.letter if self._shown else None):
            self._shown, self.top = _LetterText(letter, self.detail) if letter else None, 0
        if letter is not None:
            self.detail.follow(self.session.client.dead_letter, topic, letter.partition, letter.offset)
            self.set_title(f"Dead letter {letters.position(letter)}", "⏎ Open")
        else:
            self.detail.clear()
            self.set_title("Dead letter")

    def _write_letter(self, width: int) -> list[Line]:
        return self._shown(width) if self._shown else []


def _position(letter: dlq.Letter) -> dlq.Position:
    return dlq.Position(partition=letter.partition, offset=letter.offset)


class DeadLettersView(View):
    TITLE = "Dead letters"
    FILTER_HINT = HINT

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.paging = PagePosition()
        self.tailing = False
        self.topics = self.register(PolledResource[dlq.DeadLetterTopics](session.requests, every=10))
        self.summary = self.register(PolledResource[dlq.Summary](session.requests, every=2))
        self.jobs = self.register(PolledResource[dlq.Jobs](session.requests))
        # A page is fetched only once, so that its rows do not move while the user reads them.
        self.page = self.register(PolledResource[dlq.Page](session.requests, final=self._is_final))
        self.rules = Table(session, letters.RULES, lambda row: row.rule, "rules")
        self.letters = Table(session, letters.letter_columns(session.host.now), _position, "letters")
        self.letter = LetterPane(session)
        self.register(self.letter.detail)
        self.replaying = Banner(session, self._draw_replaying, "replaying")
        self.panes = [self.letters, self.letter, self.rules, self.replaying]
        replay_chosen, replay_all = (partial(run, ReplayDialog) for run in (self._on_chosen, self._on_all))
        dismiss_chosen, dismiss_all = (partial(run, DismissDialog) for run in (self._on_chosen, self._on_all))
        self.commands = [
            Command("space", "Mark", "Mark or unmark the selected dead letter", self._mark),
            Command("r", "Replay", "Replay the marked or selected dead letters", replay_chosen, "write"),
            Command("R", "Replay all", "Replay all that match the filter", replay_all, "write"),
            Command("e", "Export", "Save the marked dead letters, or all matches", self._export, "payloads"),
            Command("f", "Tail", "Show new dead letters as they arrive, until you move", self._toggle_tail),
            Command("x", "Dismiss", "Dismiss the marked or selected dead letters", dismiss_chosen, "write"),
            Command("X", "Dismiss all", "Dismiss all that match", dismiss_all, "write", shown=False),
            Command("enter", "Open", "Open the dead letter, or filter by the rule", self._open, shown=False),
            Command("]", "Older", "Show the next page (older dead letters)", self._older, shown=False),
            Command("[", "Newer", "Show the previous page (newer dead letters)", self._newer, shown=False),
            Command("J", "Show replay", "Show or stop the running replay", self._show_job, shown=False),
            Command("t", "Topic", "Choose another dead-letter topic", self._choose_topic, shown=False),
        ]

    def compose(self) -> ComposeResult:
        yield from (self.replaying, self.rules, Horizontal(self.letters, self.letter, id="reading"))

    def _is_final(self, page: dlq.Page) -> bool:
        return not self.tailing and bool(page.records or self.paging.typed or self.paging.cursors)

    def load(self) -> None:
        self.topics.follow(self.client.dead_letter_topics)
        if self.paging.topic is None and self.topics.value and self.topics.value.topics:
            self.paging = replace(self.paging, topic=self.topics.value.topics[0].topic)
        if (topic := self.paging.topic) is None:
            self.letters.empty = empty_text(self.topics, "No dead-letter topic is configured.")
            return
        self.summary.follow(self.client.dead_letter_summary, topic)
        self.jobs.follow(self.client.replays, topic)
        self._load_rules(topic)
        self._load_page(topic)
        self.letter.show(topic, self.letters.rows.selected)

    def _load_rules(self, topic: str) -> None:
        summary, covered = self.summary.value, ""
        self.rules.rows.update(summary.rules if summary else [], topic)
        self.rules.empty = empty_text(self.summary, "Nothing has been rejected.")
        if summary and summary.times:
            period = duration(max((self.session.host.now() - summary.times[0]).total_seconds(), 0))
            part = "" if summary.counted == summary.records else f"the newest {summary.counted:,}, "
            covered = "still counting: " * summary.counting + f"{part}last {period}"
        held = (
            f" · {counted(summary.records, 'dead letter')}" if summary and summary.records is not None else ""
        )
        self.rules.set_title(topic + held, self.stale_note(self.summary, covered))

    def _load_page(self, topic: str) -> None:
        rows = self.letters.rows
        self.tailing = self.tailing and not rows.user_moved
        self.page.follow(read_page, self.client, topic, self.paging)
        page = self.page.value
        rows.update(page.records if page else [], self.paging)
        if self.tailing:
            rows.select_first()
        self.letters.empty = empty_text(self.page, why_empty(self.paging, page))
        marked = f"{len(self.letters.marked):,} marked" if self.letters.marked else ""
        title = "Tailing" if self.tailing else f"Page {len(self.paging.cursors) + 1}"
        turns = ["[ newer" if self.paging.cursors else "", "] older" if page and page.next else ""]
        note = self.stale_note(self.page, " · ".join(filter(None, turns)))
        self.letters.set_title(" · ".join(filter(None, [title, self.paging.typed, marked])), note)

    def _go(self, paging: PagePosition) -> None:
        # A new filter could hide marked rows, and they would be replayed without being seen.
        if paging.newest() != self.paging.newest():
            self.letters.marked.clear()
        self.paging = paging

    def filter_text(self) -> str:
        return self.paging.typed

    def set_filter(self, table: Table[Any], text: str, *, final: bool) -> None:
        if final:
            self._go(
                PagePosition(self.paging.topic, text.strip(), parse_filter(text, self.session.host.now()))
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
            self.tailing = False
            self._go(self.paging.older(self.page.value))

    def _newer(self) -> None:
        self._go(self.paging.newer())

    def _toggle_tail(self) -> None:
        self.tailing, self.letters.rows.user_moved = not self.tailing, False
        self._go(self.paging.newest())
        self.page.poll_now()

    def _mark(self) -> None:
        if (letter := self.letters.rows.current) and len(self.letters.marked) < MAX_MARKED:
            self.letters.marked ^= {_position(letter)}
            self.letters.rows.move(1)

    def _open(self) -> Awaitable[object] | None:
        if self.table is self.rules and (series := self.rules.rows.selected):
            rule = None if series.rule == self.paging.filter.rule else series.rule
            self.set_filter(
                self.letters, with_rule(self.paging.typed, None if rule == OTHER_RULES else rule), final=True
            )
        elif (letter := self.letters.rows.selected) and self.paging.topic:
            write = letter_text(self.session, self.paging.topic, letter)
            return self.app.push_screen(
                TextDialog(self.session, f"{letter.rule or '?'} at {letters.position(letter)}", write)
            )
        return None

    def _marked(self) -> list[dlq.Position]:
        positions = [key for key in self.letters.marked if isinstance(key, dlq.Position)]
        return sorted(positions, key=lambda pos: (pos.partition, len(str(pos.offset)), str(pos.offset)))

    def _matching(self) -> str:
        return f"all dead letters that match {self.paging.typed}" if self.paging.typed else "all dead letters"

    def _on_chosen(self, dialog: JobDialogType) -> Awaitable[object] | None:
        letter = self.letters.rows.current
        chosen = self._marked() or ([_position(letter)] if letter else [])
        request = dlq.ReplayRequest(records=chosen) if chosen else None
        return self._open_job(dialog, counted(len(chosen), "dead letter"), request)

    def _on_all(self, dialog: JobDialogType) -> Awaitable[object] | None:
        return self._open_job(dialog, self._matching(), dlq.ReplayRequest(**self.paging.filter.model_dump()))

    def _open_job(
        self, dialog: JobDialogType, what: str, request: dlq.ReplayRequest | None
    ) -> Awaitable[object] | None:
        if self.paging.topic is None or request is None:
            self.session.show_message(f"There is no dead letter to {dialog.VERB.lower()}.", "warn")
            return None
        return self.app.push_screen(dialog(self.session, self.paging.topic, what, request))

    def _export(self) -> Awaitable[object] | None:
        if self.paging.topic is None:
            return None
        marked = self._marked()
        what = counted(len(marked), "dead letter") if marked else self._matching()
        return self.app.push_screen(
            export_letters(self.session, self.paging.topic, marked or self.paging.filter, what)
        )

    def _running_job(self) -> dlq.Job | None:
        jobs = self.jobs.value.jobs if self.jobs.value else []
        return next((job for job in jobs if job.state == "running" and not job.dry_run), None)

    def _draw_replaying(self, width: int) -> list[Line]:
        if (job := self._running_job()) is None:
            return []
        count, verb = letters.outcome(job)
        label = [Span("J", "accent bold", "J"), Span(f" {job.action.title()}ing: {count:,} {verb} ", "", "J")]
        return [label + letters.progress(job, width - width_of(label))]

    def _show_job(self) -> Awaitable[object] | None:
        if (job := self._running_job()) is None:
            self.session.show_message("No replay is running.", "muted")
            return None
        dialog = DismissDialog if job.action == "dismiss" else ReplayDialog
        return self.app.push_screen(dialog(self.session, job.topic, f"started by {job.who}", job))

    def _choose_topic(self) -> Awaitable[object]:
        topics = self.topics.value.topics if self.topics.value else []
        return self.pick(
            "Dead-letter topic", [Choice(t.topic, partial(self._go, PagePosition(t.topic))) for t in topics]
        )
