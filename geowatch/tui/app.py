"""The Textual application."""

from typing import ClassVar

from rich.console import RenderableType
from textual import events
from textual.app import App
from textual.binding import BindingType

from geowatch.tui.commands import in_order
from geowatch.tui.console import Console
from geowatch.tui.session import Session
from geowatch.tui.theme import THEMES
from geowatch.tui.widgets.canvas import TALL


class Dashboard(App[None]):
    TITLE = "geowatch"
    CSS_PATH = "dashboard.tcss"
    ENABLE_COMMAND_PALETTE = False
    BINDINGS: ClassVar[list[BindingType]] = in_order([("ctrl+c,ctrl+q", "quit")])
    HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (120, "-wide")]
    VERTICAL_BREAKPOINTS = [(0, "-short"), (TALL, "-tall")]

    def __init__(self, session: Session) -> None:
        super().__init__(ansi_color=not session.palette.coloured)
        self.session = session
        self.animation_level = "none"
        for palette in THEMES.values():
            self.register_theme(palette.theme)
        self.theme = session.palette.theme.name

    def get_default_screen(self) -> Console:
        return Console(self.session)

    async def on_event(self, event: events.Event) -> None:
        # Textual hands input to the top screen, and raises if the screens have been closed meanwhile.
        if isinstance(event, events.InputEvent | events.Paste) and not self.is_running:
            return
        if isinstance(event, events.Key | events.MouseDown):
            self.session.touched = True
        await super().on_event(event)

    def exit(self, result: None = None, return_code: int = 0, message: RenderableType | None = None) -> None:
        """Every way out comes here. From now on no answer or waiting key does anything to a screen."""
        self.session.requests.stop()
        super().exit(result, return_code, message)

    async def on_unmount(self) -> None:
        await self.session.close()
