"""A dialog to search a list and choose from it: a command, a topic or a partition."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType

from geowatch.tui.commands import priority_bindings
from geowatch.tui.dialogs.dialog import Modal, field
from geowatch.tui.draw.lines import Span
from geowatch.tui.draw.rows import Column
from geowatch.tui.session import Session
from geowatch.tui.widgets.table import Table


@dataclass(frozen=True)
class Choice:
    name: str
    take: Callable[[], object]
    help: str = ""
    key: str = ""


_NAME: Column[Choice] = Column("NAME", 14, lambda choice: choice.name, names=True, grow=1)
_COMMAND: list[Column[Choice]] = [
    Column("KEY", 5, lambda choice: choice.key, lambda choice: Span(choice.key, "accent bold")),
    Column("COMMAND", 12, lambda choice: choice.name),
    Column("", 20, lambda choice: choice.help, lambda choice: Span(choice.help, "muted"), grow=1),
]


class Picker(Modal):
    BINDINGS: ClassVar[list[BindingType]] = [
        *priority_bindings(("down,ctrl+n", "move(1)"), ("up,ctrl+p", "move(-1)")),
        *priority_bindings(("pagedown", "move(10)"), ("pageup", "move(-10)")),
    ]

    def __init__(self, session: Session, title: str, choices: Sequence[Choice]) -> None:
        super().__init__(session, title)
        self.search = field("Type to search, ↑ ↓ to move, ⏎ to choose")
        columns = _COMMAND if any(choice.key for choice in choices) else [_NAME]
        self.table = Table(session, columns, lambda choice: choice.name, "choices", classes="")
        self.table.can_focus = False
        self.table.empty = "There is nothing to choose from."
        self.table.rows.update(choices)

    def compose(self) -> ComposeResult:
        yield self.header
        with self.box:
            yield self.search
            yield self.table

    def on_mount(self) -> None:
        self.set_focus(self.search)

    def sync(self) -> None:
        rows, text = self.table.rows, self.search.value
        if text != rows.filter:
            rows.set_filter(text)
            rows.select_first()
            rows.select(lambda choice: choice.name.casefold().startswith(text.casefold()))
        self.table.redraw()

    def action_move(self, lines: int) -> None:
        self.table.action_move(lines)

    def on_input_changed(self) -> None:
        self.on_changed()

    def on_input_submitted(self) -> None:
        self.on_pressed()

    def on_pressed(self) -> None:
        self.on_changed()
        if self.alive and (choice := self.table.rows.selected):
            self.action_close()
            choice.take()
