"""The state that all screens share: the API client, the user's scopes and the selected topic."""

import getpass
import os
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from geowatch.api.cells import Cells
from geowatch.api.client import Client
from geowatch.api.endpoint import find_endpoint
from geowatch.api.model import Identity
from geowatch.api.state import State, TopicState
from geowatch.config.section import Scope
from geowatch.errors import BadInput
from geowatch.text import duration
from geowatch.tui.requests import PolledResource, Requests
from geowatch.tui.theme import PLAIN, THEMES, Palette
from geowatch.tui.units import RECORDS, Unit, cells_in

RESPONSE_TIMEOUT_SECONDS = 10
"""The data counts as stale when a request has had no response for this long."""
FLASH_SECONDS = 8
MAX_PARTITIONS = 1000
"""The state holds about this many of the groups' partitions. Those of another group are fetched on demand."""


def _login() -> str:
    try:
        return f"{getpass.getuser()}@{socket.gethostname()}"
    except (KeyError, OSError):  # a container's user may have no name
        return socket.gethostname()


def _export_directory() -> Path:
    return Path.cwd() if os.access(".", os.W_OK) else Path.home()


@dataclass(frozen=True)
class Host:
    """The clocks, login and directory of the machine that runs the dashboard. Tests replace them."""

    now: Callable[[], datetime] = field(default=lambda: datetime.now(UTC))
    monotonic: Callable[[], float] = time.monotonic
    login: Callable[[], str] = _login
    directory: Callable[[], Path] = _export_directory
    poll_seconds: tuple[float, float] = (1, 2.5)
    """The minimum and maximum seconds between polls."""


@dataclass(frozen=True)
class Flash:
    """A message that shows above the key bar for a few seconds."""

    text: str
    style: str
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
        self.requests.poll_seconds = self.host.poll_seconds[0]
        self.state: PolledResource[State] = PolledResource(self.requests)
        self.identity: Identity | None = None
        self.topic: str | None = None
        self.group: str | None = None
        """The selected group of `topic`. The state always holds its partitions."""
        self.unit = RECORDS
        """Whether rates and skew are shown in records or in bytes."""
        self.unit_chosen = False
        """Whether the user has chosen `unit`. Until then it follows the cause of the selected stream."""
        self.partition: int | None = None
        """The partition of `topic` whose cells the Cells view shows. None shows all cells."""
        self.touched = False
        """Whether the user has pressed a key or clicked yet."""
        self.flash: Flash | None = None
        self.changes_made = 0
        """Counts the user's changes. The screens refresh at once when it grows."""
        self._asked_read_only = read_only

    def start(self) -> None:
        self.state.follow(self._read_state)

    async def close(self) -> None:
        await self.requests.close()
        await self.client.close()

    async def _read_state(self) -> State:
        # The exporter may have restarted with other tokens.
        if self.identity is None or self.state.error:
            self.identity = await self.client.whoami()
        state = await self.client.state(MAX_PARTITIONS, self.topic, self.group)
        low, high = self.host.poll_seconds
        self.requests.poll_seconds = min(max(state.interval / 2, low), high)
        return state

    async def read_cells(self, topic: str, limit: int, partition: int | None, unit: Unit) -> Cells:
        return cells_in(unit, await self.client.cells(topic, limit, partition, unit.name))

    def choose(self, topic: str | None) -> None:
        if topic != self.topic:
            self.topic, self.partition = topic, None

    @property
    def topic_state(self) -> TopicState | None:
        topics = self.state.value.topics if self.state.value else []
        return next((topic for topic in topics if topic.topic == self.topic), None)

    @property
    def age(self) -> float | None:
        """The age of the data, in seconds. It uses no wall clock, so clock differences have no effect."""
        if self.state.value is None:
            return None
        return self.state.value.age_seconds + self.host.monotonic() - self.state.answered_at

    @property
    def stale_reason(self) -> str | None:
        """Why the data is stale, or None if it is live."""
        state, asked_at = self.state.value, self.state.asked_at
        if self.state.error:
            return str(self.state.error)
        if asked_at is not None and self.host.monotonic() - asked_at > RESPONSE_TIMEOUT_SECONDS:
            return f"The exporter at {self.client.endpoint.url} is not answering."
        if state and not state.broker.up:
            return f"The exporter cannot reach {state.broker.address}. {state.broker.error or ''}".strip()
        if state and state.age_seconds > 3 * state.interval + RESPONSE_TIMEOUT_SECONDS:
            return f"The exporter last polled the broker {duration(state.age_seconds)} ago. See its log."
        return None

    @property
    def cluster(self) -> str:
        """The exporter's own name, or else the context's name, or else the exporter's address."""
        named = self.identity.cluster if self.identity else None
        return named or self.client.endpoint.context or self.client.endpoint.url.partition("://")[2]

    def on_context(self, name: str) -> "Session":
        """Make a session for another cluster. It shares no client, request or data with this one."""
        session = Session(
            Client(find_endpoint(context=name)), read_only=self._asked_read_only, host=self.host
        )
        session.palette = self.palette
        return session

    @property
    def read_only(self) -> bool:
        return self._asked_read_only or (self.identity is not None and "write" not in self.identity.scopes)

    def refusal(self, needs: Scope | None) -> str | None:
        """Why an action with this scope is not allowed now, or None.

        Every key, button and dialog checks it.
        """
        if needs is None:
            return None
        if needs == "write" and self._asked_read_only:
            return "Read-only: the dashboard was started with --read-only."
        if self.stale_reason or self.identity is None:
            return "Actions are off while the data is stale."
        if needs not in self.identity.scopes:
            prefix = "Read-only: this" if needs == "write" else "This"
            return f"{prefix} needs a token with the {needs} scope (--token-file)."
        return None

    def show_message(self, text: str, style: str = "good") -> None:
        self.flash = Flash(text, style, self.host.monotonic() + FLASH_SECONDS)
        self.requests.notify()

    def changed(self, text: str) -> None:
        """Report a change that the exporter has made, and make the screens refresh."""
        self.changes_made += 1
        self.show_message(text)
