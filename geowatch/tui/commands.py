"""Commands are the single source of the keys, buttons, key bar, command search and help page."""

from collections.abc import Awaitable, Callable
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
    """Whether the key bar shows it."""

    @property
    def key_label(self) -> str:
        return {"enter": "⏎", "escape": "esc"}.get(self.key, self.key).replace("ctrl+", "^")


class Pressed(Message):
    """Tells the main screen to handle a mouse click as a press of `key`."""

    def __init__(self, key: str) -> None:
        super().__init__()
        self.key = key


def priority_bindings(*actions: tuple[str, str]) -> list[BindingType]:
    """Make bindings that run before the next key is read, so that keys typed ahead keep their order."""
    return [Binding(keys, action, priority=True, show=False) for keys, action in actions]
