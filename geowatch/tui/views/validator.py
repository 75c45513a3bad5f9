"""The Validator view shows throughput, rejections, workers and input partitions, and reloads the areas."""

from collections.abc import Awaitable

from textual.app import ComposeResult
from textual.containers import Horizontal

from geowatch.api.validator import Layer, ValidatorState
from geowatch.text import counted, duration
from geowatch.tui.commands import Command
from geowatch.tui.dialogs.dialog import Dialog, Option, TextDialog
from geowatch.tui.draw import validator
from geowatch.tui.draw.lines import Line, centred_text, wrap
from geowatch.tui.requests import BackgroundCall, PolledResource
from geowatch.tui.session import Session
from geowatch.tui.views.view import View, empty_text
from geowatch.tui.widgets.canvas import Banner, Canvas
from geowatch.tui.widgets.table import Table


class ReloadAreasDialog(Dialog):
    def __init__(self, session: Session, layer: Layer) -> None:
        self.force = Option("Use the new areas even if they reject many events that are valid now")
        super().__init__(session, "Reload the areas", "Reload", self.force)
        self.reloaded: BackgroundCall[ValidatorState] = BackgroundCall(session.requests)
        self._areas = layer

    def _problem(self) -> str | None:
        if state := self.reloaded.value:
            return state.layer.error if state.layer else None
        return str(self.reloaded.error) if self.reloaded.error else self._areas.error

    def write(self, width: int) -> list[Line]:
        layer = self._areas
        in_use = f"In use: {counted(layer.areas, 'area')}, loaded {duration(layer.age_seconds)} ago."
        text = f"Reload {layer.source}, and validate new events against it. {in_use}"
        return [*wrap(text, width), *wrap(self._problem() or "", width, "bad", lead="! ")]

    def disabled_reason(self) -> str | None:
        return "Reloading the areas…" if self.reloaded.pending else self.session.refusal("write")

    def perform(self) -> None:
        force = self.force.value
        self.reloaded.start(lambda: self.session.client.refresh_areas(force))

    def sync(self) -> None:
        if (state := self.reloaded.value) and state.layer and not state.layer.error:
            self.session.changed(f"Reloaded {counted(state.layer.areas, 'area')}.")
            self.action_close()
        else:
            super().sync()

    def action_close(self) -> None:
        if not self.reloaded.pending:
            super().action_close()


class ValidatorView(View):
    TITLE = "Validator"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.validator = self.register(PolledResource[ValidatorState](session.requests))
        self.heading = Banner(session, self._draw_heading, "figures", spaced=True)
        self.flow = Canvas(session, self._draw_flow, "flow", "panel chart")
        self.rules = Table(session, validator.RULES, lambda row: row.rule, "verdicts")
        self.workers_table = Table(session, validator.WORKERS, lambda row: row.number, "workers")
        self.inputs = Table(session, validator.INPUTS, lambda row: row.work.partition, "inputs")
        self.panes = [self.rules, self.workers_table, self.inputs, self.heading, self.flow]
        self.commands = [
            Command("l", "Reload areas", "Reload the areas from their source now", self._reload, "write"),
            Command("i", "Notices", "Show all of the validator's notices", self._show_notices, shown=False),
        ]

    def compose(self) -> ComposeResult:
        yield from (self.heading, self.flow)
        yield Horizontal(self.rules, self.workers_table, id="checks")
        yield self.inputs

    def load(self) -> None:
        self.validator.follow(self.client.validator)
        state = self.validator.value
        self.rules.rows.update(sorted(state.rules, key=lambda rule: -rule.total) if state else [])
        self.workers_table.rows.update(state.workers if state else [])
        self.inputs.rows.update(validator.input_rows(state) if state else [])
        self.inputs.empty = "No partition has been read yet." if state else ""
        self.inputs.set_title(f"Input partitions · {self.inputs.count}")
        self.flow.set_class(bool(state and validator.notices(state)), "-crowded")
        self.rules.empty = "No event has been checked yet." if state else ""
        self.workers_table.empty = "This exporter runs no workers." if state else ""
        self.flow.set_title("Recent rates", self.stale_note(self.validator))
        self.rules.set_title(f"Rejections by rule · {self.rules.count}")
        self.workers_table.set_title(f"Workers · {self.workers_table.count}")

    def _draw_heading(self, width: int) -> list[Line]:
        if (state := self.validator.value) is None:
            return []
        gap: list[Line] = [[]] if self.heading.tall else []
        return [
            *validator.heading(state, width, tall=self.heading.tall),
            *gap,
            *validator.tiles(state, width),
        ]

    def _draw_flow(self, width: int, height: int) -> list[Line]:
        state = self.validator.value
        if state is None or not state.rate_history:
            return centred_text(empty_text(self.validator, "No rates yet."), width, height)
        return validator.flow(state, width, height)

    def _show_notices(self) -> Awaitable[object]:
        state = self.validator.value
        texts = (validator.notices(state) if state else []) or ["There are no notices."]

        def write(width: int) -> list[Line]:
            return [line for text in texts for line in wrap(text, width, lead="• ")]

        return self.app.push_screen(TextDialog(self.session, "Validator", write))

    def _reload(self) -> Awaitable[object] | None:
        if self.validator.value is None or self.validator.value.layer is None:
            self.session.show_message("There are no areas to reload.", "warn")
            return None
        return self.app.push_screen(ReloadAreasDialog(self.session, self.validator.value.layer))
