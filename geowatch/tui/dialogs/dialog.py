"""The base classes and controls of all dialogs."""

from collections.abc import Callable
from typing import ClassVar

from textual.actions import SkipAction
from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import Horizontal, Vertical
from textual.content import Content
from textual.screen import ModalScreen
from textual.widget import Widget
from textual.widgets import Button, Checkbox, Input

from geowatch.text import printable
from geowatch.tui.commands import priority_bindings
from geowatch.tui.draw.frame import cluster_name, dialog_header
from geowatch.tui.draw.lines import Line, Span, joined, wrap
from geowatch.tui.session import Session
from geowatch.tui.widgets.canvas import MOVES, Canvas, TextPane

MAX_REASON_CHARS = 500


def button(label: str | Content, name: str | None = None, classes: str = "") -> Button:
    control = Button(label, name=name, classes=classes, compact=True)
    control.active_effect_duration = 0  # during the effect, a button ignores Enter
    return control


def relabel(control: Button, label: str) -> None:
    if str(control.label) != label:
        control.label = label
        control.refresh(layout=True)


def field(placeholder: str, max_length: int = 1000) -> Input:
    control = Input(placeholder=placeholder, max_length=max_length, compact=True, select_on_focus=False)
    control.cursor_blink = False
    return control


class Modal(ModalScreen[None]):
    """A screen above the main screen. It redraws whenever a response arrives."""

    AUTO_FOCUS = ""
    BINDINGS: ClassVar[list[BindingType]] = priority_bindings(("escape", "close"))

    def __init__(self, session: Session, title: str) -> None:
        super().__init__()
        self.session = session
        self.header = Canvas(session, lambda width, _: [dialog_header(session, width)], "header")
        self.box = Vertical(classes="dialog")
        self.box.border_title = Content(printable(title, 200))
        self._leaving = False

    @property
    def alive(self) -> bool:
        return not self._leaving and self.session.requests.open and self.app.is_running

    def sync(self) -> None:
        raise NotImplementedError

    def on_mount(self) -> None:
        self.session.requests.listeners.append(self)
        self.set_interval(1, self.header.redraw)
        self.session.requests.notify()

    def on_unmount(self) -> None:
        if self in self.session.requests.listeners:
            self.session.requests.listeners.remove(self)

    def on_changed(self) -> None:
        if self.alive:
            self.header.redraw()
            self.sync()

    def action_close(self) -> None:
        if self.alive:
            self._leaving = True
            self.dismiss()
            self.session.requests.notify()


class Dialog(Modal):
    """Shows text above a row of buttons. The focus starts on Cancel, so Enter alone changes nothing."""

    BINDINGS: ClassVar[list[BindingType]] = [
        *MOVES,
        *priority_bindings(
            ("tab", "app.focus_next"), ("shift+tab", "app.focus_previous"), ("enter", "enter")
        ),
        ("right,l", "app.focus_next"),
        ("left,h", "app.focus_previous"),
    ]

    def __init__(self, session: Session, title: str, verb: str | None = None, *fields: Widget) -> None:
        super().__init__(session, f"{cluster_name(session)} · {title}" if verb else title)
        self.body = TextPane(session, self.write, "body", spare=5 + len(fields) + bool(fields))
        self.body.can_focus = False
        self.hint = Canvas(session, self._draw_hint, "hint")
        self.form = Vertical(*fields, classes="fields")
        self.form.display = bool(fields)
        self.cancel = button("Cancel" if verb else "Close")
        self.confirm = button(verb or "", classes="confirm")
        self.confirm.display = verb is not None
        self.confirm.disabled = True

    def compose(self) -> ComposeResult:
        yield self.header
        with self.box:
            yield self.body
            yield self.form
            yield Horizontal(self.hint, self.cancel, self.confirm, classes="buttons")

    def on_mount(self) -> None:
        self.set_focus(self.cancel)

    def write(self, width: int) -> list[Line]:
        raise NotImplementedError

    def disabled_reason(self) -> str | None:
        """Why the confirm button is disabled, or None. An empty string disables it without a message."""
        return None

    def perform(self) -> None:
        """Do the action of the confirm button."""

    def sync(self) -> None:
        blocked = self.disabled_reason() is not None
        if blocked and self.focused is self.confirm:
            self.set_focus(self.cancel)
        self.confirm.disabled = blocked
        self.body.redraw()
        self.hint.redraw()

    def _draw_hint(self, width: int, _height: int) -> list[Line]:
        keys = [("↓", "More")] * self.body.has_more()
        keys += [("tab", "Next"), ("⏎", "Press")] * self.confirm.display
        hints = (
            [Span(key, "accent bold"), Span(f" {does}", "muted")] for key, does in [*keys, ("esc", "Close")]
        )
        return wrap(self.disabled_reason() or "", width, "warn", max_lines=1) or [joined(hints, width - 1)]

    def on_button_pressed(self, event: Button.Pressed) -> None:
        self._press(event.button)

    def action_enter(self) -> None:
        """Press the focused button now. Textual's own handling is queued, so later keys could run first."""
        if not isinstance(self.focused, Button):
            raise SkipAction
        self._press(self.focused)

    def _press(self, control: Button) -> None:
        if control is self.cancel:
            self.action_close()
        elif self.alive and self.disabled_reason() is None:
            self.perform()
            self.sync()

    def on_input_submitted(self) -> None:
        self.set_focus(self.cancel if self.confirm.disabled else self.confirm)

    def action_move(self, lines: int) -> None:
        self.body.action_move(lines)

    def action_page(self, pages: int) -> None:
        self.body.action_page(pages)


class TextDialog(Dialog):
    """Shows text, and has only a Close button."""

    def __init__(self, session: Session, title: str, write: Callable[[int], list[Line]]) -> None:
        super().__init__(session, title)
        self._text = write

    def write(self, width: int) -> list[Line]:
        return self._text(width)


def reason_field() -> Input:
    return field("Why? This is optional and is recorded. Press shift+tab to type here.", MAX_REASON_CHARS)


class Option(Checkbox):
    """A checkbox whose state shows without colour."""

    def __init__(self, label: str) -> None:
        super().__init__(label, compact=True)

    def render(self) -> Content:
        return Content(f"[{'x' if self.value else ' '}] {self.label.plain}")
