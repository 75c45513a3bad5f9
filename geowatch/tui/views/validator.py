"""The validator: what passes, what does not, and how fresh its areas are."""

from collections.abc import Awaitable

from textual.app import ComposeResult
from textual.containers import Horizontal

from geowatch.api.validator import ValidatorState
from geowatch.tui.commands import Command
from geowatch.tui.dialogs.layer import ReloadLayer
from geowatch.tui.draw import validator
from geowatch.tui.draw.lines import Line, notice
from geowatch.tui.requests import PolledResource
from geowatch.tui.session import Session
from geowatch.tui.views.view import View, absence
from geowatch.tui.widgets.canvas import Banner, Canvas
from geowatch.tui.widgets.table import Table


class ValidatorView(View):
    TITLE = "Validator"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.validator = self.feed(PolledResource[ValidatorState](session.requests))
        self.heading = Banner(session, self._draw_heading, "figures", spaced=True)
        self.flow = Canvas(session, self._draw_flow, "flow", "panel chart")
        self.rules = Table(session, validator.RULES, lambda row: row.rule, "verdicts")
        self.workers_table = Table(session, validator.WORKERS, lambda row: row.number, "workers")
        self.panes = [self.rules, self.workers_table, self.heading, self.flow]
        self.commands = [
            Command("l", "Reload areas", "Read the areas layer again now", self._reload, "write")
        ]

    def compose(self) -> ComposeResult:
        yield from (self.heading, self.flow, Horizontal(self.rules, self.workers_table, id="checks"))

    def load(self) -> None:
        self.validator.follow(self.client.validator)
        state = self.validator.value
        self.rules.rows.update(sorted(state.rules, key=lambda rule: -rule.total) if state else [])
        self.workers_table.rows.update(state.workers if state else [])
        self.rules.empty = "No event has been checked yet." if state else ""
        self.workers_table.empty = "Validation runs elsewhere." if state else ""
        self.flow.entitle("Recent rates", self.staleness(self.validator))
        self.rules.entitle(f"Rejections by rule · {self.rules.count}")
        self.workers_table.entitle(f"Workers · {self.workers_table.count}")

    def _draw_heading(self, width: int) -> list[Line]:
        if (state := self.validator.value) is None:
            return []
        gap: list[Line] = [[]] if self.heading.tall else []
        return [*validator.heading(state, width), *gap, *validator.tiles(state, width)]

    def _draw_flow(self, width: int, height: int) -> list[Line]:
        state = self.validator.value
        if state is None or not state.rate_history:
            return notice(absence(self.validator, "No rates yet."), width, height)
        return validator.flow(state, width, height)

    def _reload(self) -> Awaitable[object] | None:
        if self.validator.value is None or self.validator.value.layer is None:
            self.session.say("There is no areas layer to reload.", "warn")
            return None
        return self.app.push_screen(ReloadLayer(self.session, self.validator.value.layer))
