"""Commands. The keys, the buttons, the key bar, the palette and the help all come from these."""

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass

from textual.binding import Binding, BindingType
from textual.message import Message

from geowatch.config.section import Scope


@dataclass(frozen=True)
class Command:
    key: str
    label: str
    help: str
    run: Callable[[], Awaitable[object] | None]
    needs: Scope | None = None
    shown: bool = True
    """In the key bar."""

    @property
    def cap(self) -> str:
        return {"enter": "⏎", "escape": "esc"}.get(self.key, self.key).replace("ctrl+", "^")


class Pressed(Message):
    """A click that stands for a key."""

    def __init__(self, key: str) -> None:
        super().__init__()
        self.key = key


def in_order(actions: Iterable[tuple[str, str]]) -> list[BindingType]:
    """Bindings that act before the next key is read, so that keys typed ahead go where they were meant to."""
    return [Binding(keys, action, priority=True, show=False) for keys, action in actions]
