"""What the screens have in common."""

from collections.abc import Awaitable, Sequence
from functools import partial
from typing import Any, ClassVar

from textual.containers import Container, Horizontal
from textual.content import Content
from textual.widgets import Button

from geowatch.text import duration
from geowatch.tui.commands import Command, Pressed
from geowatch.tui.dialogs.dialog import button
from geowatch.tui.dialogs.picker import Choice, Picker
from geowatch.tui.requests import Answer, PolledResource
from geowatch.tui.session import Session
from geowatch.tui.widgets.canvas import Canvas
from geowatch.tui.widgets.table import Table


def absence(feed: PolledResource[Any], otherwise: str = "") -> str:
    """What an empty panel says: that it failed, that it is loading, or that there is nothing."""
    return otherwise if feed.value is not None else str(feed.error) if feed.error else "Loading…"


class View(Container):
    """A view holds its widgets from the start and never looks one up, so none can be found missing."""

    TITLE: ClassVar[str]

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session
        self.client = session.client
        self.feeds: list[PolledResource[Any]] = []
        self.panes: list[Canvas] = []
        """The first has the focus at the start."""
        self.commands: list[Command] = []
        self._buttons: list[tuple[Button, Command]] = []

    def feed(self, feed: PolledResource[Answer]) -> PolledResource[Answer]:
        """Polled only while this view is shown."""
        self.feeds.append(feed)
        return feed

    def load(self) -> None:
        """Point the feeds at what is selected, and give the panes their rows and titles."""
        raise NotImplementedError

    def sync(self) -> None:
        self.load()
        for pane in self.panes:
            pane.redraw()
        for control, command in self._buttons:
            control.disabled = self.session.refusal(command.needs) is not None

    def buttons(self, *keys: str) -> Horizontal:
        for command in self.commands:
            if command.key in keys:
                label = Content.assemble((command.cap, "underline"), " ", command.label)
                self._buttons.append((button(label, name=command.key), command))
                self._buttons[-1][0].can_focus = False
        return Horizontal(*(control for control, _ in self._buttons), classes="buttons")

    def on_button_pressed(self, event: Button.Pressed) -> None:
        self.post_message(Pressed(event.button.name or ""))

    def staleness(self, feed: PolledResource[Any], otherwise: str = "") -> str:
        """A panel's footnote."""
        if feed.error is None or feed.value is None:
            return otherwise
        return f"stale: {duration(self.session.host.monotonic() - feed.answered_at)} old"

    @property
    def table(self) -> Table[Any]:
        """The one that sorting, filtering and copying act on."""
        tables = [pane for pane in self.panes if isinstance(pane, Table)]
        return next((table for table in tables if table is self.screen.focused), tables[0])

    def filter_text(self) -> str:
        return self.table.rows.filter

    def filter_hint(self) -> str:
        return "words to look for"

    def narrow(self, table: Table[Any], text: str, *, final: bool) -> None:
        """Called at each letter typed, and once more at the end."""
        table.rows.narrow(text)

    def back(self) -> None:
        """Escape undoes one narrowing at a time."""
        self.narrow(self.table, "", final=True)

    def copied(self) -> str | None:
        return self.table.as_text()

    def pick(self, title: str, choices: Sequence[Choice]) -> Awaitable[object]:
        return self.app.push_screen(Picker(self.session, title, choices))

    def topic_command(self) -> Command:
        def choose() -> Awaitable[object]:
            topics = self.session.state.value.topics if self.session.state.value else []
            names = sorted(topic.topic for topic in topics)
            return self.pick("Topic", [Choice(name, partial(self.session.choose, name)) for name in names])

        return Command("t", "Topic", "Choose another topic", choose)
