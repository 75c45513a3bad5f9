"""Reading the areas layer again."""

from geowatch.api.validator import Layer, ValidatorState
from geowatch.text import counted, duration
from geowatch.tui.dialogs.dialog import Dialog, Option
from geowatch.tui.draw.lines import Line, wrap
from geowatch.tui.requests import BackgroundCall
from geowatch.tui.session import Session


class ReloadLayer(Dialog):
    def __init__(self, session: Session, layer: Layer) -> None:
        self.force = Option("Take it even if it would reject many events that pass now")
        super().__init__(session, "Reload the areas", "Reload", self.force)
        self.reloaded: BackgroundCall[ValidatorState] = BackgroundCall(session.requests)
        self._areas = layer

    def _problem(self) -> str | None:
        if state := self.reloaded.value:
            return state.layer.error if state.layer else None
        return str(self.reloaded.error) if self.reloaded.error else self._areas.error

    def write(self, width: int) -> list[Line]:
        layer = self._areas
        in_use = f"In use: {counted(layer.areas, 'area')}, read {duration(layer.age_seconds)} ago."
        text = f"Read {layer.source} again, and check events against it from now on. {in_use}"
        return [*wrap(text, width), *wrap(self._problem() or "", width, "bad", lead="! ")]

    def obstacle(self) -> str | None:
        return "Reading the layer…" if self.reloaded.pending else self.session.refusal("write")

    def proceed(self) -> None:
        force = self.force.value
        self.reloaded.start(lambda: self.session.client.refresh_areas(force))

    def sync(self) -> None:
        if (state := self.reloaded.value) and state.layer and not state.layer.error:
            self.session.changed(f"Reloaded: the layer has {counted(state.layer.areas, 'area')}.")
            self.action_close()
        else:
            super().sync()

    def action_close(self) -> None:
        if not self.reloaded.pending:
            super().action_close()
