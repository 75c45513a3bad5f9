"""The frame of every dialog."""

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
from geowatch.tui.commands import in_order
from geowatch.tui.draw.frame import dialog_header
from geowatch.tui.draw.lines import Line, Span, joined, wrap
from geowatch.tui.session import Session
from geowatch.tui.widgets.canvas import MOVES, Canvas, TextPane

LONGEST_REASON = 500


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
    """Redraws whenever an answer arrives, for as long as it is open."""

    AUTO_FOCUS = ""
    BINDINGS: ClassVar[list[BindingType]] = in_order([("escape", "close")])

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
        self.session.requests.announce()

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
            self.session.requests.announce()


class Dialog(Modal):
    """Text above a row of buttons. The focus starts on the one that changes nothing."""

    BINDINGS: ClassVar[list[BindingType]] = [
        *MOVES,
        *in_order([("tab", "app.focus_next"), ("shift+tab", "app.focus_previous"), ("enter", "enter")]),
        ("right,l", "app.focus_next"),
        ("left,h", "app.focus_previous"),
    ]

    def __init__(self, session: Session, title: str, verb: str | None = None, *fields: Widget) -> None:
        super().__init__(session, title)
        self.body = TextPane(session, self.write, "body", spare=5 + len(fields) + bool(fields))
        self.body.can_focus = False
        self.remark = Canvas(session, self._draw_remark, "remark")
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
            yield Horizontal(self.remark, self.cancel, self.confirm, classes="buttons")

    def on_mount(self) -> None:
        self.set_focus(self.cancel)

    def write(self, width: int) -> list[Line]:
        raise NotImplementedError

    def obstacle(self) -> str | None:
        """Why the second button is off; an empty text where that is plain to see."""
        return None

    def proceed(self) -> None:
        """What the second button does."""

    def sync(self) -> None:
        blocked = self.obstacle() is not None
        if blocked and self.focused is self.confirm:
            self.set_focus(self.cancel)
        self.confirm.disabled = blocked
        self.body.redraw()
        self.remark.redraw()

    def _draw_remark(self, width: int, _height: int) -> list[Line]:
        keys = [("↓", "More")] * self.body.goes_on()
        keys += [("tab", "Next"), ("⏎", "Press")] * self.confirm.display
        hints = (
            [Span(key, "accent bold"), Span(f" {does}", "muted")] for key, does in [*keys, ("esc", "Close")]
        )
        return wrap(self.obstacle() or "", width, "warn", most=1) or [joined(hints, width - 1)]

    def on_button_pressed(self, event: Button.Pressed) -> None:
        self._press(event.button)

    def action_enter(self) -> None:
        """A button's own Enter goes through two queues, and the keys typed after it would overtake it."""
        if not isinstance(self.focused, Button):
            raise SkipAction
        self._press(self.focused)

    def _press(self, control: Button) -> None:
        if control is self.cancel:
            self.action_close()
        elif self.alive and self.obstacle() is None:
            self.proceed()
            self.sync()

    def on_input_submitted(self) -> None:
        self.set_focus(self.cancel if self.confirm.disabled else self.confirm)

    def action_move(self, lines: int) -> None:
        self.body.action_move(lines)

    def action_page(self, pages: int) -> None:
        self.body.action_page(pages)


class TextDialog(Dialog):
    """Something to read."""

    def __init__(self, session: Session, title: str, write: Callable[[int], list[Line]]) -> None:
        super().__init__(session, title)
        self._text = write

    def write(self, width: int) -> list[Line]:
        return self._text(width)


def reason_field() -> Input:
    return field("Reason, kept on record (optional; shift+tab comes here)", LONGEST_REASON)


class Option(Checkbox):
    """A checkbox whose state shows without colour."""

    def __init__(self, label: str) -> None:
        super().__init__(label, compact=True)

    def render(self) -> Content:
        return Content(f"[{'x' if self.value else ' '}] {self.label.plain}")
