"""The one screen that is always there: it holds the views, and turns keys into commands."""

import string
from collections.abc import Awaitable
from functools import partial
from typing import Any, ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.screen import Screen
from textual.widget import Widget

from geowatch.text import printable
from geowatch.tui.commands import Command, Pressed, in_order
from geowatch.tui.dialogs.dialog import TextDialog
from geowatch.tui.dialogs.picker import Choice
from geowatch.tui.draw import frame
from geowatch.tui.draw.help import draw_help
from geowatch.tui.draw.lines import Line
from geowatch.tui.session import Session
from geowatch.tui.theme import DARK, LIGHT
from geowatch.tui.views.cells import CellsView
from geowatch.tui.views.deadletters import DeadLettersView
from geowatch.tui.views.salted import SaltedView
from geowatch.tui.views.streams import StreamsView
from geowatch.tui.views.validator import ValidatorView
from geowatch.tui.views.view import View
from geowatch.tui.widgets.canvas import Banner, Canvas
from geowatch.tui.widgets.filter import FilterBar

_KEYS = [*string.ascii_letters, *"12345/?:[]+-", "enter", "escape", "space", "ctrl+r"]
_ALIASES = {"ctrl+p": ":", "=": "+"}


class Console(Screen[None]):
    AUTO_FOCUS = ""
    BINDINGS: ClassVar[list[BindingType]] = in_order(
        [
            *((key, f"press({_ALIASES.get(key, key)!r})") for key in (*_KEYS, *_ALIASES)),
            ("tab", "app.focus_next"),
            ("shift+tab", "app.focus_previous"),
        ]
    )

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session
        self.streams = StreamsView(session)
        others = (CellsView, SaltedView, DeadLettersView, ValidatorView)
        self.views: list[View] = [self.streams, *(view(session) for view in others)]
        self.view = self.views[0]
        self.header = Canvas(session, self._draw_header, "header")
        self.warning = Banner(session, lambda width: frame.warning(session, width), "warning")
        self.flash = Banner(session, lambda width: frame.flash(session, width), "flash")
        self.key_bar = Canvas(session, self._draw_keys, "keys")
        self.filter = FilterBar()
        self.general = self._general_commands()
        self._focus_of: dict[View, Widget] = {}
        self._trouble: str | None = None
        self._changes_seen = 0

    def _general_commands(self) -> list[Command]:
        tabs = [
            Command(str(n), view.TITLE, f"Go to {view.TITLE}", partial(self._show, view), shown=False)
            for n, view in enumerate(self.views, 1)
        ]
        return [
            *tabs,
            Command("/", "Filter", "Filter the table", lambda: self.filter.begin(self.view)),
            Command(
                "escape", "Back", "Clear the filter, or close a dialog", lambda: self.view.back(), shown=False
            ),
            Command("s", "Sort", "Sort by the next column", lambda: self.view.table.sort_by_next()),
            Command("S", "Reverse", "Reverse the order", lambda: self.view.table.reverse(), shown=False),
            Command("y", "Copy", "Copy the selection to your clipboard, also over SSH", self._copy),
            Command("z", "Pause", "Hold the figures still, or let them go on", self._pause),
            Command("ctrl+r", "Refresh", "Ask the exporter now", self._ask_again, shown=False),
            Command("T", "Theme", "Switch between dark and light", self._switch_theme, shown=False),
            Command(":", "Commands", "Search the commands (also ctrl+p)", self._palette),
            Command("?", "Help", "The keys and the signs", self._help),
            Command("q", "Quit", "Leave (ctrl+c works in dialogs too)", self.app.action_quit),
        ]

    def compose(self) -> ComposeResult:
        yield from (self.header, self.warning, self.view, self.flash, self.filter, self.key_bar)

    def on_mount(self) -> None:
        self.session.requests.listeners.append(self)
        self.session.start()
        self.set_focus(self.view.panes[0])
        self.set_interval(1, self.tick)
        self.sync()

    @property
    def alive(self) -> bool:
        return self.session.requests.open and self.app.is_running

    def on_changed(self) -> None:
        if self.alive:
            self.sync()

    def tick(self) -> None:
        """Time alone can make the data stale, and end a message."""
        session = self.session
        expired = session.flash is not None and session.host.monotonic() > session.flash.until
        if expired:
            session.flash = None
        if expired or session.trouble != self._trouble:
            session.requests.announce()
        elif self.alive:
            self.header.redraw()

    def sync(self) -> None:
        self._trouble = self.session.trouble
        if self._changes_seen != self.session.changes_made:
            self._changes_seen = self.session.changes_made
            self._ask_again()
        if self.session.topic is None:
            self.streams.select_stream()
        self.view.sync()
        for pane in (self.header, self.warning, self.flash, self.key_bar):
            pane.redraw()

    def _command(self, key: object) -> Command | None:
        return next((one for one in (*self.view.commands, *self.general) if one.key == key), None)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "press" or (not self.filter.display and self._command(parameters[0]) is not None)

    async def action_press(self, key: str) -> None:
        if not (self.alive and self.app.screen is self and (command := self._command(key))):
            return
        self.session.flash = None
        self.view.load()  # a move typed just before may not have been drawn yet
        if refusal := self.session.refusal(command.needs):
            self.session.say(refusal, "warn")
        elif (outcome := command.run()) is not None:
            await outcome
        self.on_changed()

    def on_pressed(self, event: Pressed) -> None:
        # In the app's queue, a click takes its turn with the keys.
        self.app.call_later(self.action_press, event.key)

    async def _show(self, view: View) -> None:
        if view is self.view:
            return
        before = self.view
        self._focus_of[before] = self.focused or before.panes[0]
        for feed in before.feeds:
            feed.stop()
        with self.app.batch_update():
            self.view, before.display, view.display = view, False, True
            if not view.is_attached:
                await self.mount(view, after=before)
            self.set_focus(self._focus_of.get(view, view.panes[0]))

    def _draw_header(self, width: int, _height: int) -> list[Line]:
        titles = [view.TITLE for view in self.views]
        return [frame.header(self.session, titles, self.views.index(self.view), width)]

    def _draw_keys(self, width: int, _height: int) -> list[Line]:
        return [frame.key_bar(self.session, self.view.commands, self.general, width)]

    def _ask_again(self) -> None:
        for feed in (self.session.state, *self.view.feeds):
            feed.again()

    def _pause(self) -> None:
        requests = self.session.requests
        requests.paused = not requests.paused
        if requests.paused:
            for feed in (self.session.state, *self.view.feeds):
                feed.stop()
        else:
            self._ask_again()

    def _copy(self) -> None:
        if text := self.view.copied():
            self.app.copy_to_clipboard(text)
            self.session.say(f"Sent to your terminal's clipboard: {printable(' '.join(text.split()), 40)}")

    def _switch_theme(self) -> None:
        if self.session.palette.coloured:
            self.session.palette = LIGHT if self.session.palette is DARK else DARK
            self.app.theme = self.session.palette.theme.name

    def _palette(self) -> Awaitable[Any]:
        choices = [
            Choice(one.label, partial(self.post_message, Pressed(one.key)), one.help, one.cap)
            for one in (*self.view.commands, *self.general)
            if one.key != ":"
        ]
        return self.view.pick("Commands", choices)

    def _help(self) -> Awaitable[Any]:
        write = partial(draw_help, self.view.TITLE, self.view.commands, self.general)
        return self.app.push_screen(TextDialog(self.session, "Help", write))
