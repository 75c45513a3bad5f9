"""The Salted set view shows the salted cells, whether producers follow them, and the change history."""

from collections.abc import Awaitable
from functools import partial

from textual.app import ComposeResult

from geowatch.api.salting import Adoption, AutoSalt, AutoSwitch, Changes
from geowatch.tui.commands import Command
from geowatch.tui.dialogs.picker import Choice
from geowatch.tui.draw import salted
from geowatch.tui.draw.lines import Line, wrap
from geowatch.tui.requests import BackgroundCall, PolledResource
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
        self.switched: BackgroundCall[AutoSalt] = BackgroundCall(session.requests)
        columns = salted.entry_columns(lambda: self.adoption.value)
        self.entries = Table(session, columns, lambda row: row.entry.cell, "entries")
        self.changes = Table(
            session, salted.history_columns(session.host.now), lambda row: (row.version, row.when), "changes"
        )
        self.panes = [self.entries, self.changes, self.outcome]
        self.commands = [
            Command("u", "Undo", "Undo the last change, after a preview", self.undo, "write"),
            self.remove_command(self._selected_cell),
            *self.plan_commands(),
            Command(
                "o", "Auto off/on", "Switch auto_salt off at once, or on", self._switch, "write", shown=False
            ),
            self.topic_command(),
        ]

    def compose(self) -> ComposeResult:
        yield from (self.outcome, self.buttons("u", "d", "a"), self.entries, self.changes)

    def load(self) -> None:
        if (topic := self.session.topic) is not None:
            self.adoption.follow(self.client.adoption, topic)
            self.history.follow(self.client.changes, topic)
        self._report_switch()
        adoption, history = self.adoption.value, self.history.value
        entries = adoption.entries if adoption else []
        self.entries.rows.update(entries, (topic, bool(entries)))
        self.changes.rows.update(history.timeline if history else [], topic)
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

    def _switch(self) -> Awaitable[object] | None:
        """Off is safe, so it needs one key. On lets the set change, so it needs a confirmation."""
        adoption = self.adoption.value
        if adoption is None or adoption.auto is None:
            self.session.show_message("auto_salt is not set for this topic.", "warn")
            return None
        if adoption.auto.state in ("on", "dry_run"):
            self._send_switch(adoption.topic, False)
            return None
        choices = [Choice("Leave it off", lambda: None)]
        choices.append(Choice("Switch it on", partial(self._send_switch, adoption.topic, True)))
        return self.pick(f"auto_salt · {adoption.topic}", choices)

    def _send_switch(self, topic: str, enabled: bool) -> None:
        self.switched.start(lambda: self.client.switch_auto(topic, AutoSwitch(enabled=enabled)))

    def _report_switch(self) -> None:
        status, error = self.switched.value, self.switched.error
        if status or error:
            self.switched.clear()
        if status:
            self.session.changed(status.summary)
        elif error:
            self.session.show_message(f"auto_salt was not switched. {error}", "bad")

    def _selected_cell(self) -> tuple[str, str | None] | None:
        row = self.entries.rows.current
        return (row.entry.cell, row.place) if row else None
