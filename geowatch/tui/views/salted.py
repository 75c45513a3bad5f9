"""The Salted set view shows the salted cells, whether producers follow them, and the change history."""

from textual.app import ComposeResult

from geowatch.api.salting import Adoption, Changes
from geowatch.tui.commands import Command
from geowatch.tui.draw import salted
from geowatch.tui.draw.lines import Line, wrap
from geowatch.tui.requests import PolledResource
from geowatch.tui.session import Session
from geowatch.tui.views.view import SaltingView, empty_text
from geowatch.tui.widgets.canvas import Banner
from geowatch.tui.widgets.table import Table


class SaltedView(SaltingView):
    TITLE = "Salted set"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.adoption = self.register(PolledResource[Adoption](session.requests))
        self.history = self.register(PolledResource[Changes](session.requests, every=2))
        self.outcome = Banner(session, self._draw_outcome, "outcome", spaced=True)
        self.entries = Table(session, salted.ENTRIES, lambda row: row.entry.cell, "entries")
        self.changes = Table(
            session, salted.history_columns(session.host.now), lambda row: row.version, "changes"
        )
        self.panes = [self.entries, self.changes, self.outcome]
        self.commands = [
            Command("u", "Undo", "Undo the last change, after a preview", self.undo, "write"),
            self.remove_command(self._selected_cell),
            *self.plan_commands(),
            self.topic_command(),
        ]

    def compose(self) -> ComposeResult:
        yield from (self.outcome, self.buttons("u", "d", "a"), self.entries, self.changes)

    def load(self) -> None:
        if (topic := self.session.topic) is not None:
            self.adoption.follow(self.client.adoption, topic)
            self.history.follow(self.client.changes, topic)
        adoption, history = self.adoption.value, self.history.value
        entries = adoption.entries if adoption else []
        self.entries.rows.update(entries, (topic, bool(entries)))
        self.changes.rows.update(history.changes if history else [], topic)
        self.entries.empty = empty_text(self.adoption, "No cell is salted. Press a to preview a plan.")
        self.changes.empty = empty_text(self.history, "The salted set has never been changed.")
        entry = self.entries.rows.current
        note = salted.footnote(entry, self.session.host.now()) if entry else ""
        self.entries.set_title(f"Salted cells · {self.entries.count}", self.stale_note(self.adoption, note))
        self.changes.set_title(f"History · {self.changes.count}", self.stale_note(self.history))

    def _draw_outcome(self, width: int) -> list[Line]:
        if self.adoption.value is None:
            return []
        entry = self.entries.rows.current
        flag = wrap(entry.flag or "", width, "warn", max_lines=2, lead="! ") if entry else []
        return salted.outcome(self.adoption.value, width, tall=self.outcome.tall) + flag

    def _selected_cell(self) -> tuple[str, str | None] | None:
        row = self.entries.rows.current
        return (row.entry.cell, row.place) if row else None
