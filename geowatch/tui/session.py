"""What all screens share: the link to the exporter, the user's rights, and the topic in hand."""

import getpass
import os
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from geowatch.api.client import Client
from geowatch.api.model import Identity
from geowatch.api.state import State, TopicState
from geowatch.config.section import Scope
from geowatch.errors import BadInput
from geowatch.text import duration
from geowatch.tui.requests import PolledResource, Requests
from geowatch.tui.theme import PLAIN, THEMES, Palette

PATIENCE = 10
"""Seconds without an answer after which the exporter counts as gone."""
FLASH_SECONDS = 8


def _login() -> str:
    try:
        return f"{getpass.getuser()}@{socket.gethostname()}"
    except (KeyError, OSError):  # a container's user may have no name
        return socket.gethostname()


def _export_directory() -> Path:
    return Path.cwd() if os.access(".", os.W_OK) else Path.home()


@dataclass(frozen=True)
class Host:
    """The machine that the dashboard runs on."""

    now: Callable[[], datetime] = field(default=lambda: datetime.now(UTC))
    monotonic: Callable[[], float] = time.monotonic
    login: Callable[[], str] = _login
    directory: Callable[[], Path] = _export_directory
    pace: tuple[float, float] = (1, 2.5)
    """The least and the most seconds between polls."""


@dataclass(frozen=True)
class Flash:
    text: str
    ink: str
    until: float


def _palette() -> Palette:
    name = os.environ.get("GEOWATCH_THEME") or "dark"
    if name not in THEMES:
        raise BadInput(f"GEOWATCH_THEME must be {' or '.join(THEMES)}, not {name!r}.")
    return PLAIN if "NO_COLOR" in os.environ else THEMES[name]


class Session:
    def __init__(self, client: Client, *, read_only: bool = False, host: Host | None = None) -> None:
        self.client = client
        self.host = host or Host()
        self.palette = _palette()
        self.requests = Requests(self.host.monotonic)
        self.requests.pace = self.host.pace[0]
        self.state: PolledResource[State] = PolledResource(self.requests)
        self.identity: Identity | None = None
        self.topic: str | None = None
        self.partition: int | None = None
        """The partition of `topic` that the Cells screen is narrowed to."""
        self.touched = False
        """A key has been pressed, or the mouse clicked."""
        self.flash: Flash | None = None
        self.changes_made = 0
        """Screens ask again at once when this moves."""
        self._asked_read_only = read_only

    def start(self) -> None:
        self.state.follow(self._read_state)

    async def close(self) -> None:
        await self.requests.close()
        await self.client.close()

    async def _read_state(self) -> State:
        # An exporter that was away may have come back with other tokens.
        if self.identity is None or self.state.error:
            self.identity = await self.client.whoami()
        state = await self.client.state()
        least, most = self.host.pace
        self.requests.pace = min(max(state.interval / 2, least), most)
        return state

    def choose(self, topic: str | None) -> None:
        if topic != self.topic:
            self.topic, self.partition = topic, None

    @property
    def topic_state(self) -> TopicState | None:
        topics = self.state.value.topics if self.state.value else []
        return next((one for one in topics if one.topic == self.topic), None)

    @property
    def age(self) -> float | None:
        """Of the figures on screen. No wall clock comes into it, so clocks that disagree do no harm."""
        if self.state.value is None:
            return None
        return self.state.value.age_seconds + self.host.monotonic() - self.state.answered_at

    @property
    def trouble(self) -> str | None:
        """Why the figures are stale, if they are."""
        state, asked_at = self.state.value, self.state.asked_at
        if self.state.error:
            return str(self.state.error)
        if asked_at is not None and self.host.monotonic() - asked_at > PATIENCE:
            return f"The exporter at {self.client.endpoint.url} is not answering."
        if state and not state.broker.up:
            return f"The exporter cannot reach {state.broker.address}. {state.broker.error or ''}".strip()
        if state and state.age_seconds > 3 * state.interval + PATIENCE:
            return f"The exporter last read the broker {duration(state.age_seconds)} ago: see its log."
        return None

    @property
    def read_only(self) -> bool:
        return self._asked_read_only or (self.identity is not None and "write" not in self.identity.scopes)

    def refusal(self, needs: Scope | None) -> str | None:
        """Why an action is off. Every key, button and dialog asks here."""
        if needs is None:
            return None
        if needs == "write" and self._asked_read_only:
            return "Read-only: the dashboard was started with --read-only."
        if self.trouble or self.identity is None:
            return "Actions are off until the data is live again."
        if needs not in self.identity.scopes:
            prefix = "Read-only: this" if needs == "write" else "This"
            return f"{prefix} needs a token with the {needs} scope (--token-file)."
        return None

    def say(self, text: str, ink: str = "good") -> None:
        self.flash = Flash(text, ink, self.host.monotonic() + FLASH_SECONDS)
        self.requests.announce()

    def changed(self, text: str) -> None:
        """Report a change that the exporter has made."""
        self.changes_made += 1
        self.say(text)
