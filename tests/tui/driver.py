"""Drives the dashboard in tests as a user does: it presses keys and reads the screen."""

import asyncio
import contextlib
from pathlib import Path

from textual import events
from textual.keys import key_to_character

from geowatch.tui.app import Dashboard
from geowatch.tui.session import Host, Session
from tests.support.waiting import eventually
from tests.tui import incident

SMALL, LARGE = (80, 24), (160, 50)


class Clock:
    """Moves only when a test moves it."""

    seconds = 0.0

    def __call__(self):
        return self.seconds


def fixed_host(directory=Path("/srv/oncall"), clock=None, poll_seconds=3600):
    """By default nothing is polled twice, so a screen changes only when the test changes it."""
    return Host(
        lambda: incident.NOW,
        clock or Clock(),
        lambda: "oncall@bastion",
        lambda: directory,
        (poll_seconds, poll_seconds),
    )


class Driver:
    def __init__(self, app, pilot):
        self.app = app
        self.pilot = pilot

    @property
    def session(self):
        return self.app.session

    @property
    def main_screen(self):
        return self.app.screen_stack[0]

    @property
    def view(self):
        return self.main_screen.view

    @property
    def strips(self):
        # Textual has no public way to read the screen but as SVG.
        return self.app.screen._compositor.render_strips()

    @property
    def text(self):
        return "\n".join(strip.text.rstrip() for strip in self.strips) + "\n"

    @property
    def flat_text(self):
        """The screen with borders and line breaks taken out, for finding a sentence that wraps."""
        return " ".join(self.text.replace("│", " ").split())

    def send(self, *keys):
        """Queue all keys at once, as a slow connection delivers them."""
        for key in keys:
            character = key if len(key) == 1 else key_to_character(key)
            self.app.post_message(events.Key(_NAMES.get(key, key), character))

    async def press(self, *keys):
        """Press each key after the previous one has been handled."""
        for key in keys:
            self.send(key)
            await self.process_events()

    async def process_events(self):
        await self.pilot.pause(0)
        await self.pilot.pause(0)

    async def wait_until(self, condition, **options):
        def holds():
            assert self.app.is_running, "the dashboard ended"
            return condition()

        return await eventually(holds, lambda: f"\n{self.text}", every=0.02, **options)

    async def wait_for(self, *texts, **options):
        await self.wait_until(lambda: all(text in self.flat_text for text in texts), **options)

    async def wait_until_gone(self, text):
        await self.wait_until(lambda: text not in self.flat_text)

    async def type(self, text):
        self.send(*text)
        await self.wait_until(lambda: getattr(self.app.focused, "value", "").endswith(text))

    async def confirm(self):
        """Tab to the dialog's second button, once it is on, and press it."""
        dialog = self.app.screen
        await self.wait_until(lambda: not dialog.confirm.disabled and dialog.focused is dialog.cancel)
        await self.press("tab")
        await self.wait_until(lambda: dialog.focused is dialog.confirm)
        await self.press("enter")

    async def close_dialog(self):
        await self.press("escape")
        await self.wait_until(lambda: self.app.screen is self.main_screen)

    async def refresh(self):
        """Poll now, and wait until the responses are on screen."""
        resources = self.main_screen.resources
        for resource in resources:
            resource.poll_now()
        await asyncio.sleep(0)
        await asyncio.sleep(0)
        await self.wait_until(lambda: all(resource.asked_at is None for resource in resources))
        await self.process_events()

    def position_of(self, text):
        """Return the column and row where `text` first shows."""
        return next((line.index(text), y) for y, line in enumerate(self.text.split("\n")) if text in line)

    async def click(self, text):
        await self.wait_for(text)
        await self.pilot.click(offset=self.position_of(text))
        await self.process_events()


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
async def open_dashboard(client, size=SMALL, host=None, *, read_only=False, ready="Streams"):
    app = Dashboard(Session(client, read_only=read_only, host=host or fixed_host()))
    async with app.run_test(size=size) as pilot:
        ui = Driver(app, pilot)
        try:
            await ui.wait_until(lambda: ui.session.state.value or ui.session.state.error)
            await ui.process_events()
            await ui.wait_for(ready)
            yield ui
        finally:
            # As outside a test, the app stops taking messages before its screens are closed.
            app.exit()
            await eventually(lambda: not app.is_running, every=0.005)
