"""The Incidents view lists the times when a group was not healthy, and exports the report of one."""

from collections.abc import Awaitable

from textual.app import ComposeResult

from geowatch.api.incidents import Incidents
from geowatch.errors import NotFound
from geowatch.tui.commands import Command
from geowatch.tui.dialogs.export import export_report
from geowatch.tui.draw import incidents
from geowatch.tui.draw.lines import Line, wrap
from geowatch.tui.requests import PolledResource
from geowatch.tui.session import Session
from geowatch.tui.views.view import View, empty_text
from geowatch.tui.widgets.canvas import Banner, TextPane
from geowatch.tui.widgets.table import Table


class IncidentsView(View):
    TITLE = "Incidents"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.incidents = self.register(PolledResource[Incidents](session.requests, every=4))
        self.notes = Banner(session, self._draw_notes, "notes", spaced=True)
        self.listing = Table(session, incidents.columns(session.host.now), lambda row: row.id, "incidents")
        self.timeline = TextPane(session, self._draw_timeline, "timeline", "panel chart")
        self.panes = [self.listing, self.timeline, self.notes]
        self.commands = [
            Command("e", "Export report", "Save the incident's report on this machine", self._export, "read"),
            Command("enter", "Open", "Go to the timeline", lambda: self.screen.set_focus(self.timeline)),
        ]
        self._shown: int | None = None

    def compose(self) -> ComposeResult:
        yield from (self.notes, self.listing, self.timeline)

    def load(self) -> None:
        self.incidents.follow(self.client.incidents)
        found = self.incidents.value
        self.listing.rows.update(found.incidents if found else [])
        self.listing.empty = empty_text(self.incidents, "No incident is recorded.")
        if found is None and isinstance(self.incidents.error, NotFound):
            self.listing.empty = "This exporter keeps no incidents. Upgrade it to see them."
        self.listing.set_title(f"Incidents · {self.listing.count}", self.stale_note(self.incidents))
        selected = self.listing.rows.selected
        if (number := selected.id if selected else None) != self._shown:
            self._shown, self.timeline.top = number, 0
        self.timeline.set_title("Timeline" if number is None else f"Timeline of incident {number}")

    def _draw_notes(self, width: int) -> list[Line]:
        notes = self.incidents.value.notes if self.incidents.value else []
        return wrap(" ".join(notes), width, "warn", max_lines=3, lead="! ")

    def _draw_timeline(self, width: int) -> list[Line]:
        incident = self.listing.rows.selected
        return incidents.timeline(incident, self.session.host.now(), width) if incident else []

    def _export(self) -> Awaitable[object] | None:
        if (incident := self.listing.rows.current) is None:
            self.session.show_message("Select an incident to export.", "warn")
            return None
        return self.app.push_screen(export_report(self.session, incident))
