"""The line that `/` opens."""

from typing import TYPE_CHECKING, Any, ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import Horizontal
from textual.widgets import Static

from geowatch.errors import BadInput
from geowatch.tui.commands import in_order
from geowatch.tui.dialogs.dialog import field
from geowatch.tui.widgets.table import Table

if TYPE_CHECKING:
    from geowatch.tui.views.view import View


class FilterBar(Horizontal):
    BINDINGS: ClassVar[list[BindingType]] = in_order([("escape", "clear")])

    def __init__(self) -> None:
        super().__init__()
        self.input = field("")
        self.display = False
        self._target: tuple[View, Table[Any]] | None = None

    def compose(self) -> ComposeResult:
        yield Static("/")
        yield self.input

    def begin(self, view: "View") -> None:
        self._target = (view, view.table)
        self.input.placeholder = view.filter_hint()
        self.input.value = view.filter_text()
        self.input.cursor_position = len(self.input.value)
        self.display = True
        self.screen.set_focus(self.input)

    def on_input_changed(self) -> None:
        self._apply(self.input.value, final=False)

    def on_input_submitted(self) -> None:
        self._apply(self.input.value, final=True)

    def on_input_blurred(self) -> None:
        if not self.input.has_focus and self.app.app_focus:
            self._target, self.display = None, False

    def action_clear(self) -> None:
        self._apply("", final=True)

    def _apply(self, text: str, *, final: bool) -> None:
        if self._target is None or not self.app.is_running:
            return
        view, table = self._target
        try:
            view.narrow(table, text, final=final)
        except BadInput as error:
            view.session.say(str(error), "warn")
            return
        if final:
            view.session.flash = self._target = None
            self.screen.set_focus(table)
            self.display = False
        view.session.requests.announce()
