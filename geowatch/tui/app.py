"""The Textual application and its main screen."""

import itertools
import string
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, ClassVar

from rich.console import RenderableType
from textual import events
from textual.app import App, ComposeResult
from textual.binding import BindingType
from textual.screen import Screen
from textual.widget import Widget

from geowatch.api import contexts
from geowatch.errors import BadInput
from geowatch.text import printable
from geowatch.tui.attention import Attention
from geowatch.tui.commands import Command, Pressed, priority_bindings
from geowatch.tui.dialogs.contexts import ContextsDialog
from geowatch.tui.dialogs.dialog import TextDialog
from geowatch.tui.dialogs.picker import Choice
from geowatch.tui.draw import frame
from geowatch.tui.draw.lines import Line
from geowatch.tui.requests import PolledResource
from geowatch.tui.session import Session
from geowatch.tui.theme import DARK, LIGHT, THEMES
from geowatch.tui.views.cells import CellsView
from geowatch.tui.views.deadletters import DeadLettersView
from geowatch.tui.views.incidents import IncidentsView
from geowatch.tui.views.salted import SaltedView
from geowatch.tui.views.streams import StreamsView
from geowatch.tui.views.validator import ValidatorView
from geowatch.tui.views.view import FilterBar, View
from geowatch.tui.widgets.canvas import TALL, Banner, Canvas

_KEYS = [*string.ascii_letters, *"123456/?:[]+-", "enter", "escape", "space", "ctrl+r"]
_ALIASES = {"ctrl+p": ":", "=": "+"}


class MainScreen(Screen[None]):
    """Holds the views, and runs the command for each key press."""

    AUTO_FOCUS = ""
    BINDINGS: ClassVar[list[BindingType]] = priority_bindings(
        *((key, f"press({_ALIASES.get(key, key)!r})") for key in (*_KEYS, *_ALIASES)),
        ("tab", "app.focus_next"),
        ("shift+tab", "app.focus_previous"),
    )

    def __init__(self, session: Session, replace_session: Callable[[Session], None]) -> None:
        super().__init__()
        self.session = session
        self._replace_session = replace_session
        self.streams = StreamsView(session)
        others = (CellsView, SaltedView, DeadLettersView, ValidatorView, IncidentsView)
        self.views: list[View] = [self.streams, *(view(session) for view in others)]
        self.view = self.views[0]
        self.attention = Attention(session)
        self.header = Canvas(session, self._draw_header, "header")
        self.warning = Banner(session, lambda width: frame.warning(session, width), "warning")
        self.flash = Banner(session, lambda width: frame.flash(session, width), "flash")
        self.key_bar = Canvas(session, self._draw_keys, "keys")
        self.filter = FilterBar()
        self.general = self._general_commands()
        self._focus_of: dict[View, Widget] = {}
        self._stale_reason: str | None = None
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
            Command("S", "Reverse", "Reverse the sort order", lambda: self.view.table.reverse(), shown=False),
            Command("y", "Copy", "Copy the selection to your clipboard, also over SSH", self._copy),
            Command("c", "Contexts", "Compare your clusters, and switch to another", self._list_contexts),
            Command("z", "Auto-refresh", "Turn automatic refresh off or on", self._toggle_refresh),
            Command("ctrl+r", "Refresh now", "Refresh the data now", self._refresh_now, shown=False),
            Command("T", "Theme", "Switch to the dark or light theme", self._switch_theme, shown=False),
            Command(":", "Commands", "Search the commands (also ctrl+p)", self._search_commands),
            Command("?", "Help", "Show the keys and symbols", self._help),
            Command("q", "Quit", "Quit (in a dialog, press ctrl+c)", self.app.action_quit),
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
        """Redraw each second, because data goes stale and messages expire without any other event."""
        session = self.session
        expired = session.flash is not None and session.host.monotonic() > session.flash.until
        if expired:
            session.flash = None
        if expired or session.stale_reason != self._stale_reason:
            session.requests.notify()
        elif self.alive:
            self.header.redraw()

    def sync(self) -> None:
        self._stale_reason = self.session.stale_reason
        if self._changes_seen != self.session.changes_made:
            self._changes_seen = self.session.changes_made
            self._refresh_now()
        if self.session.topic is None:
            self.streams.select_stream()
        self.view.sync()
        self.attention.sync()
        for pane in (self.header, self.warning, self.flash, self.key_bar):
            pane.redraw()

    def _command(self, key: object) -> Command | None:
        return next((command for command in (*self.view.commands, *self.general) if command.key == key), None)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "press" or (not self.filter.display and self._command(parameters[0]) is not None)

    async def action_press(self, key: str) -> None:
        if not (self.alive and self.app.screen is self and (command := self._command(key))):
            return
        self.session.flash = None
        self.view.load()  # a move typed just before may not have been drawn yet
        if refusal := self.session.refusal(command.needs):
            self.session.show_message(refusal, "warn")
        elif (outcome := command.run()) is not None:
            await outcome
        self.on_changed()

    def on_pressed(self, event: Pressed) -> None:
        # Use the app's queue, so that clicks and keys run in the order of their arrival.
        self.app.call_later(self.action_press, event.key)

    async def _show(self, view: View) -> None:
        if view is self.view:
            return
        before = self.view
        self._focus_of[before] = self.focused or before.panes[0]
        for resource in before.resources:
            resource.stop()
        with self.app.batch_update():
            self.view, before.display, view.display = view, False, True
            if not view.is_attached:
                await self.mount(view, after=before)
            self.set_focus(self._focus_of.get(view, view.panes[0]))

    def _draw_header(self, width: int, _height: int) -> list[Line]:
        found = self.attention.levels()
        levels = {view.TITLE: found.get(view.TITLE, "ok") for view in self.views}
        return [frame.header(self.session, levels, self.view.TITLE, width)]

    def _draw_keys(self, width: int, _height: int) -> list[Line]:
        return [frame.key_bar(self.session, self.view.commands, self.general, width)]

    @property
    def resources(self) -> list[PolledResource[Any]]:
        """Everything that is polled now."""
        return [self.session.state, *self.attention.resources, *self.view.resources]

    def _refresh_now(self) -> None:
        for resource in self.resources:
            resource.poll_now()

    def _toggle_refresh(self) -> None:
        requests = self.session.requests
        requests.refresh_off = not requests.refresh_off
        if requests.refresh_off:
            for resource in self.resources:
                resource.stop()
        else:
            self._refresh_now()

    def _copy(self) -> None:
        if text := self.view.copied():
            self.app.copy_to_clipboard(text)
            self.session.show_message(
                f"Sent to your terminal's clipboard: {printable(' '.join(text.split()), 40)}"
            )

    def _switch_theme(self) -> None:
        if self.session.palette.coloured:
            self.session.palette = LIGHT if self.session.palette is DARK else DARK
            self.app.theme = self.session.palette.theme.name

    def _list_contexts(self) -> Awaitable[Any] | None:
        try:
            names = contexts.configured_names()
        except BadInput as error:
            self.session.show_message(str(error), "warn")
            return None
        return self.app.push_screen(ContextsDialog(self.session, names, self._switch_context))

    def _switch_context(self, name: str) -> None:
        try:
            self._replace_session(self.session.on_context(name))
        except BadInput as error:
            self.session.show_message(str(error), "warn")

    def _search_commands(self) -> Awaitable[Any]:
        choices = [
            Choice(cmd.label, partial(self.post_message, Pressed(cmd.key)), cmd.help, cmd.key_label)
            for cmd in (*self.view.commands, *self.general)
            if cmd.key != ":"
        ]
        return self.view.pick("Commands", choices)

    def _help(self) -> Awaitable[Any]:
        write = partial(frame.draw_help, self.view.TITLE, self.view.commands, self.general)
        return self.app.push_screen(TextDialog(self.session, "Help", write))


class Dashboard(App[None]):
    TITLE = "geowatch"
    CSS_PATH = "dashboard.tcss"
    DEFAULT_MODE = "session-0"
    ENABLE_COMMAND_PALETTE = False
    BINDINGS: ClassVar[list[BindingType]] = priority_bindings(("ctrl+c,ctrl+q", "quit"))
    HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (120, "-wide")]
    VERTICAL_BREAKPOINTS = [(0, "-short"), (TALL, "-tall")]

    def __init__(self, session: Session) -> None:
        super().__init__(ansi_color=not session.palette.coloured)
        self.session = session
        self.animation_level = "none"
        for palette in THEMES.values():
            self.register_theme(palette.theme)
        self.theme = session.palette.theme.name
        self._session_numbers = itertools.count(1)
        self.add_mode(self.DEFAULT_MODE, partial(MainScreen, session, self.replace_session))

    def replace_session(self, session: Session) -> None:
        """Show another cluster. The old screens take no more input, and are closed with their requests."""
        old, self.session = self.session, session
        old.requests.stop()
        self.call_next(self._replace_screens, old)

    async def _replace_screens(self, old: Session) -> None:
        await old.close()
        if not self.session.requests.open:  # the user has quit meanwhile
            return
        # Each session has its own mode, which is Textual's word for a stack of screens.
        old_mode, mode = self.current_mode, f"session-{next(self._session_numbers)}"
        self.add_mode(mode, partial(MainScreen, self.session, self.replace_session))
        await self.switch_mode(mode)
        await self.remove_mode(old_mode)

    async def on_event(self, event: events.Event) -> None:
        # Textual hands input to the top screen, and raises if the screens have been closed meanwhile.
        if isinstance(event, events.InputEvent | events.Paste) and not self.is_running:
            return
        if isinstance(event, events.Key | events.MouseDown):
            self.session.touched = True
        await super().on_event(event)

    def exit(self, result: None = None, return_code: int = 0, message: RenderableType | None = None) -> None:
        """Stop all requests, then exit. After this, no late response or queued key can touch a screen."""
        self.session.requests.stop()
        super().exit(result, return_code, message)

    async def on_unmount(self) -> None:
        await self.session.close()
