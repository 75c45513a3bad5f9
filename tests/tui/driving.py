"""Using the dashboard as a person does: by its keys, and by what the screen says."""

import asyncio
import contextlib
from pathlib import Path

from textual import events
from textual.keys import key_to_character

from geowatch.tui.app import Dashboard
from geowatch.tui.session import Host, Session
from tests.support.waiting import eventually
from tests.tui import scenes

SMALL, LARGE = (80, 24), (160, 50)


class Clock:
    """Moves only when a test moves it."""

    seconds = 0.0

    def __call__(self):
        return self.seconds


def fixed_host(directory=Path("/srv/oncall"), clock=None, pace=3600):
    """By default nothing is polled twice, so a screen changes only when the test changes it."""
    return Host(
        lambda: scenes.NOW, clock or Clock(), lambda: "oncall@bastion", lambda: directory, (pace, pace)
    )


class Seat:
    def __init__(self, app, pilot):
        self.app = app
        self.pilot = pilot
        self.session = app.session
        self.console = app.screen_stack[0]

    @property
    def view(self):
        return self.console.view

    @property
    def strips(self):
        # Textual has no public way to read the screen but as SVG.
        return self.app.screen._compositor.render_strips()

    @property
    def text(self):
        return "\n".join(strip.text.rstrip() for strip in self.strips) + "\n"

    @property
    def prose(self):
        """The screen with borders and line breaks taken out, for finding a sentence that wraps."""
        return " ".join(self.text.replace("│", " ").split())

    def send(self, *keys):
        """All at once, as over a slow link."""
        for key in keys:
            character = key if len(key) == 1 else key_to_character(key)
            self.app.post_message(events.Key(_NAMES.get(key, key), character))

    async def press(self, *keys):
        """Each key after the one before has been handled."""
        for key in keys:
            self.send(key)
            await self.settle()

    async def settle(self):
        await self.pilot.pause(0)
        await self.pilot.pause(0)

    async def until(self, condition, **options):
        def holds():
            assert self.app.is_running, "the dashboard ended"
            return condition()

        return await eventually(holds, lambda: f"\n{self.text}", every=0.02, **options)

    async def sees(self, *texts, **options):
        await self.until(lambda: all(text in self.prose for text in texts), **options)

    async def loses(self, text):
        await self.until(lambda: text not in self.prose)

    async def type(self, text):
        self.send(*text)
        await self.until(lambda: getattr(self.app.focused, "value", "").endswith(text))

    async def confirm(self):
        """Tab to the dialog's second button, once it is on, and press it."""
        dialog = self.app.screen
        await self.until(lambda: not dialog.confirm.disabled and dialog.focused is dialog.cancel)
        await self.press("tab")
        await self.until(lambda: dialog.focused is dialog.confirm)
        await self.press("enter")

    async def close_dialog(self):
        await self.press("escape")
        await self.until(lambda: self.app.screen is self.console)

    async def refresh(self):
        """Ask again, and wait until the answers are on screen."""
        feeds = [self.session.state, *self.view.feeds]
        for feed in feeds:
            feed.again()
        await asyncio.sleep(0)
        await asyncio.sleep(0)
        await self.until(lambda: all(feed.asked_at is None for feed in feeds))
        await self.settle()

    def where(self, text):
        """The position of the first place that shows `text`."""
        return next((line.index(text), y) for y, line in enumerate(self.text.split("\n")) if text in line)

    async def click(self, text):
        await self.sees(text)
        await self.pilot.click(offset=self.where(text))
        await self.settle()


_NAMES = {
    " ": "space",
    "/": "slash",
    "?": "question_mark",
    ":": "colon",
    "[": "left_square_bracket",
    "]": "right_square_bracket",
    "+": "plus",
    "-": "minus",
}


@contextlib.asynccontextmanager
async def seated(client, size=SMALL, host=None, *, read_only=False, ready="Streams"):
    app = Dashboard(Session(client, read_only=read_only, host=host or fixed_host()))
    async with app.run_test(size=size) as pilot:
        seat = Seat(app, pilot)
        try:
            await seat.until(lambda: seat.session.state.value or seat.session.state.error)
            await seat.settle()
            await seat.sees(ready)
            yield seat
        finally:
            # As outside a test, the app stops taking messages before its screens are closed.
            app.exit()
            await eventually(lambda: not app.is_running, every=0.005)
