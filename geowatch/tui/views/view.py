"""The base classes of the views, and the bar that filters their tables."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import Container, Horizontal
from textual.content import Content
from textual.widgets import Button, Static

from geowatch.api.salting import Promotion, Proposal
from geowatch.errors import BadInput
from geowatch.text import duration
from geowatch.tui.commands import Command, Pressed, priority_bindings
from geowatch.tui.dialogs.dialog import button, field
from geowatch.tui.dialogs.picker import Choice, Picker
from geowatch.tui.dialogs.preview import PreviewDialog
from geowatch.tui.draw.cells import TrafficRow
from geowatch.tui.requests import Answer, PolledResource
from geowatch.tui.session import Session
from geowatch.tui.units import BYTES, RECORDS
from geowatch.tui.widgets.canvas import Canvas
from geowatch.tui.widgets.table import Table


def empty_text(resource: PolledResource[Any], otherwise: str = "") -> str:
    """Return the text for an empty panel: the error, "Loading…", or `otherwise` once there is a value."""
    return otherwise if resource.value is not None else str(resource.error) if resource.error else "Loading…"


class View(Container):
    """One tab. It creates its widgets once and keeps them, so no widget lookup can fail during shutdown."""

    TITLE: ClassVar[str]
    FILTER_HINT: ClassVar[str] = "words to search for"

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session
        self.client = session.client
        self.resources: list[PolledResource[Any]] = []
        self.panes: list[Canvas] = []
        """The first pane has the focus at the start."""
        self.commands: list[Command] = []
        self._buttons: list[tuple[Button, Command]] = []

    def register(self, resource: PolledResource[Answer]) -> PolledResource[Answer]:
        """Register a resource. It is polled only while this view is shown."""
        self.resources.append(resource)
        return resource

    def load(self) -> None:
        """Poll the resources for the current selection, and give the panes their rows and titles."""
        raise NotImplementedError

    def sync(self) -> None:
        self.load()
        for pane in self.panes:
            pane.redraw()
        for control, command in self._buttons:
            control.disabled = self.session.refusal(command.needs) is not None

    def buttons(self, *keys: str) -> Horizontal:
        """Show these commands as buttons instead of in the key bar."""
        for n, command in enumerate(self.commands):
            if command.key in keys:
                self.commands[n] = replace(command, shown=False)
                label = Content.assemble((command.key_label, "underline"), " ", command.label)
                self._buttons.append((button(label, name=command.key), command))
                self._buttons[-1][0].can_focus = False
        return Horizontal(*(control for control, _ in self._buttons), classes="buttons")

    def on_button_pressed(self, event: Button.Pressed) -> None:
        self.post_message(Pressed(event.button.name or ""))

    def stale_note(self, resource: PolledResource[Any], otherwise: str = "") -> str:
        """Return a panel's footnote: the age of its data if the last poll failed, else `otherwise`."""
        if resource.error is None or resource.value is None:
            return otherwise
        return f"stale: {duration(self.session.host.monotonic() - resource.answered_at)} old"

    @property
    def table(self) -> Table[Any]:
        """The table that sorting, filtering and copying act on."""
        tables = [pane for pane in self.panes if isinstance(pane, Table)]
        return next((table for table in tables if table is self.screen.focused), tables[0])

    def filter_text(self) -> str:
        return self.table.rows.filter

    def set_filter(self, table: Table[Any], text: str, *, final: bool) -> None:
        """Apply the filter text. This is called for each typed character, and with `final` on Enter."""
        table.rows.set_filter(text)

    def back(self) -> None:
        """Handle Escape, which clears one filter or set of marks at a time."""
        self.set_filter(self.table, "", final=True)

    def copied(self) -> str | None:
        return self.table.as_text()

    def pick(self, title: str, choices: Sequence[Choice]) -> Awaitable[object]:
        return self.app.push_screen(Picker(self.session, title, choices))

    def unit_command(self) -> Command:
        def switch() -> None:
            self.session.unit = BYTES if self.session.unit is RECORDS else RECORDS
            self.session.unit_chosen = True

        return Command("b", "Bytes", "Show the traffic in bytes, or in records again", switch)

    def topic_command(self) -> Command:
        def choose() -> Awaitable[object]:
            topics = self.session.state.value.topics if self.session.state.value else []
            names = sorted(topic.topic for topic in topics)
            return self.pick("Topic", [Choice(name, partial(self.session.choose, name)) for name in names])

        return Command("t", "Topic", "Choose another topic", choose)


class SaltingView(View):
    """A view that can change the salted set. Each change opens a preview, whose target is then fixed."""

    def plan_commands(self) -> list[Command]:
        preview = partial(self._preview, "Apply plan", "Plan", None)
        return [
            Command("a", "Apply plan", "Preview and apply the plan that reduces the skew", preview, "write"),
            Command("v", "View plan", "Preview the plan, also when read-only", preview, "read", shown=False),
        ]

    def salt_command(self, table: Table[TrafficRow]) -> Command:
        def salt() -> Awaitable[object] | None:
            if (row := table.rows.current) is None or row.cell is None:
                self.session.show_message("Select a cell to salt.", "warn")
                return None
            proposal = Proposal(promote={row.name: Promotion()})
            return self._preview("Salt", f"Salt {row.place} ({row.name})", proposal)

        return Command("p", "Salt", "Salt the selected cell, after a preview", salt, "write", shown=False)

    def remove_command(self, selected: Callable[[], tuple[str, str | None] | None]) -> Command:
        """`selected` returns the selected cell and its place, if that cell is in the salted set."""

        def remove() -> Awaitable[object] | None:
            if (target := selected()) is None:
                self.session.show_message("Select a cell that is in the salted set.", "warn")
                return None
            cell, place = target
            title = f"Remove salt from {place or 'cell'} ({cell})"
            return self._preview("Remove salt", title, Proposal(demote=[cell]))

        return Command("d", "Remove salt", "Remove the selected cell from the salted set", remove, "write")

    def undo(self) -> Awaitable[object] | None:
        return self._preview("Undo", "Undo the last change", Proposal(undo=True))

    def _preview(self, verb: str, title: str, proposal: Proposal | None) -> Awaitable[object] | None:
        if (topic := self.session.topic) is None:
            self.session.show_message("There is no topic to change.", "warn")
            return None
        return self.app.push_screen(PreviewDialog(self.session, topic, f"{title} · {topic}", verb, proposal))


class FilterBar(Horizontal):
    """The input line that `/` opens."""

    BINDINGS: ClassVar[list[BindingType]] = priority_bindings(("escape", "clear"))

    def __init__(self) -> None:
        super().__init__()
        self.input = field("")
        self.display = False
        self._target: tuple[View, Table[Any]] | None = None

    def compose(self) -> ComposeResult:
        yield Static("/")
        yield self.input

    def begin(self, view: View) -> None:
        self._target = (view, view.table)
        self.input.placeholder = view.FILTER_HINT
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
            view.set_filter(table, text, final=final)
        except BadInput as error:
            view.session.show_message(str(error), "warn")
            return
        if final:
            view.session.flash = self._target = None
            self.screen.set_focus(table)
            self.display = False
        view.session.requests.notify()
