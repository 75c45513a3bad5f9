"""The salted set: did the change work, and the way back."""

from collections.abc import Awaitable

from textual.app import ComposeResult

from geowatch.api.salting import Adoption, Changes
from geowatch.tui.commands import Command
from geowatch.tui.draw import salted
from geowatch.tui.draw.lines import Line, wrap
from geowatch.tui.requests import PolledResource
from geowatch.tui.session import Session
from geowatch.tui.views.changing import Changing
from geowatch.tui.views.view import absence
from geowatch.tui.widgets.canvas import Banner
from geowatch.tui.widgets.table import Table


class SaltedView(Changing):
    TITLE = "Salted set"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.adoption = self.feed(PolledResource[Adoption](session.requests))
        self.history = self.feed(PolledResource[Changes](session.requests, every=2))
        self.outcome = Banner(session, self._draw_outcome, "outcome", spaced=True)
        self.entries = Table(session, salted.ENTRIES, lambda row: row.entry.cell, "entries")
        self.changes = Table(
            session, salted.history_columns(session.host.now), lambda row: row.version, "changes"
        )
        self.panes = [self.entries, self.changes, self.outcome]
        self.commands = [
            Command("u", "Undo", "Take the last change back, after a preview", self.undo, "write", False),
            Command("d", "Demote", "Give the selected cell its bare key back", self._demote, "write", False),
            *self.plan_commands(shown=False),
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
        self.entries.empty = absence(
            self.adoption, "No cell is salted. Press a to see what the planner proposes."
        )
        self.changes.empty = absence(self.history, "The set has never been changed.")
        entry = self.entries.rows.current
        note = salted.footnote(entry, self.session.host.now()) if entry else ""
        self.entries.entitle(f"Salted cells · {self.entries.count}", self.staleness(self.adoption, note))
        self.changes.entitle(f"History · {self.changes.count}", self.staleness(self.history))

    def _draw_outcome(self, width: int) -> list[Line]:
        if self.adoption.value is None:
            return []
        entry = self.entries.rows.current
        flag = wrap(entry.flag or "", width, "warn", most=2, lead="! ") if entry else []
        return salted.outcome(self.adoption.value, width, tall=self.outcome.tall) + flag

    def _demote(self) -> Awaitable[object] | None:
        row = self.entries.rows.current
        return self.demote(row.entry.cell, row.place) if row else self.demote(None, None)
