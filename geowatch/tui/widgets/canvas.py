"""Widgets that show the lines from a drawing function, and repaint only the lines that changed."""

from collections.abc import Callable
from typing import ClassVar

from rich.segment import Segment
from rich.style import Style
from textual import events
from textual.binding import BindingType
from textual.content import Content
from textual.geometry import Region, Size
from textual.strip import Strip
from textual.widget import Widget

from geowatch.text import printable
from geowatch.tui.commands import Pressed, priority_bindings
from geowatch.tui.draw.lines import Line, fit, same, with_scrollbar
from geowatch.tui.session import Session

Draw = Callable[[int, int], list[Line]]
"""Takes a width and a height."""

TALL = 36
"""From this terminal height, panels get margins and larger charts."""
FAR = 10**9
MOVES = priority_bindings(
    ("j,down", "move(1)"),
    ("k,up", "move(-1)"),
    ("pagedown,ctrl+f", "page(1)"),
    ("pageup,ctrl+b", "page(-1)"),
    ("G,end", f"move({FAR})"),
    ("g,home", f"move({-FAR})"),
)


class Canvas(Widget):
    ALLOW_SELECT = False

    def __init__(self, session: Session, draw: Draw, id: str, classes: str = "") -> None:
        super().__init__(id=id, classes=classes)
        self.session = session
        self.inputs: Callable[[], tuple[object, ...]] | None = None
        """Returns the inputs of a slow drawing. It is not redrawn while these are the same objects."""
        self._draw = draw
        self._drawn: list[Line] = []
        self._strips: dict[int, Strip] = {}
        self._base = Style()
        self._palette = session.palette
        self._drawn_from: tuple[object, ...] = ()
        self._drawn_for: Size | None = None
        self._measured: tuple[int, int, int] | None = None
        self._titles = ("", "")

    def set_title(self, title: str, note: str = "") -> None:
        if (title, note) != self._titles:
            self._titles = (title, note)
            self.border_title = Content(printable(title, 200))
            self.border_subtitle = Content(printable(note, 200))

    def redraw(self) -> None:
        if self._measured and self.wanted_height(*self._measured[:2]) != self._measured[2]:
            self._drawn_for = None
            self.refresh(layout=True)
        elif (size := self._drawn_for) and not self._is_current() and (changed := self._paint(size)):
            self.refresh(*(Region(0, y, size.width, 1) for y in changed))

    def _is_current(self) -> bool:
        if self.inputs is None or self._palette is not self.session.palette:
            return False
        return all(now is then for now, then in zip(self.inputs(), self._drawn_from, strict=True))

    @property
    def tall(self) -> bool:
        return self.app.size.height >= TALL

    def wanted_height(self, width: int, max_lines: int) -> int:
        """Return the height to use with `height: auto`, in a terminal of `max_lines` lines."""
        return len(self._draw(width, max_lines))

    def get_content_height(self, container: Size, viewport: Size, width: int) -> int:
        self._measured = (width, viewport.height, self.wanted_height(width, viewport.height))
        return self._measured[2]

    def _paint(self, size: Size) -> list[int]:
        """Draw again, and return the numbers of the lines that changed."""
        lines = self._draw(size.width, size.height)[: size.height] if size.area else []
        lines = lines + [[]] * (size.height - len(lines))
        fresh = (size, self.session.palette) != (self._drawn_for, self._palette)
        changed = [y for y, line in enumerate(lines) if fresh or not same(line, self._drawn[y])]
        self._strips = {y: strip for y, strip in self._strips.items() if not fresh and y not in changed}
        self._drawn, self._drawn_for, self._palette = lines, size, self.session.palette
        self._drawn_from = self.inputs() if self.inputs else ()
        return changed

    def render_lines(self, crop: Region) -> list[Strip]:
        if self._drawn_for != self.size:
            self._paint(self.size)
        if (base := self.rich_style) != self._base:
            self._base, self._strips = base, {}
        return super().render_lines(crop)

    def render_line(self, y: int) -> Strip:
        if y not in self._strips:
            line, width = self._drawn[y] if y < len(self._drawn) else [], self.size.width
            style = self.session.palette.style
            segments = [Segment(span.text, self._base + style(span.style)) for span in fit(line, width)]
            self._strips[y] = Strip(Segment.simplify(segments), width)
        return self._strips[y]

    def on_click(self, event: events.Click) -> None:
        if (at := event.get_content_offset(self)) is not None and at.y < len(self._drawn):
            self.clicked(at.x, at.y, twice=event.chain > 1)

    def clicked(self, x: int, y: int, *, twice: bool) -> None:
        for span in self._drawn[y]:
            x -= span.width
            if x < 0:
                if span.key:
                    self.post_message(Pressed(span.key))
                return


class Banner(Canvas):
    """A canvas as high as its text, and hidden without text. `spaced` adds a margin in tall terminals."""

    def __init__(
        self, session: Session, write: Callable[[int], list[Line]], id: str, *, spaced: bool = False
    ) -> None:
        def draw(width: int, _height: int) -> list[Line]:
            lines = write(width)
            return [[], *lines, []] if lines and spaced and self.tall else lines

        super().__init__(session, draw, id, "banner")


class Scrolling(Canvas, can_focus=True):
    """A canvas that scrolls with the keys and the mouse wheel."""

    BINDINGS: ClassVar[list[BindingType]] = MOVES

    def action_move(self, lines: int) -> None:
        raise NotImplementedError

    def action_page(self, pages: int) -> None:
        self.action_move(pages * max(self.size.height - 2, 1))

    def on_mouse_scroll_down(self) -> None:
        self.action_move(2)

    def on_mouse_scroll_up(self) -> None:
        self.action_move(-2)


class TextPane(Scrolling):
    """Scrollable text. With `height: auto` it leaves `spare` lines of the terminal for other widgets."""

    def __init__(
        self, session: Session, write: Callable[[int], list[Line]], id: str, classes: str = "", spare: int = 0
    ) -> None:
        super().__init__(session, self._window, id, classes)
        self.top = 0
        self._write = write
        self._spare = spare
        self._written: dict[int, list[Line]] = {}

    def _text(self, width: int) -> list[Line]:
        if width not in self._written:
            self._written = {width: self._write(width - 2)}
        return self._written[width]

    def redraw(self) -> None:
        self._written = {}
        super().redraw()

    def wanted_height(self, width: int, max_lines: int) -> int:
        return max(min(len(self._text(width)), max_lines - self._spare), 1)

    def has_more(self) -> bool:
        """Whether there is more text below the visible lines."""
        return len(self._text(self.size.width)) > self.top + self.size.height > 0

    def _window(self, width: int, height: int) -> list[Line]:
        lines = self._text(width)
        self.top = max(min(self.top, len(lines) - height), 0)
        return with_scrollbar(lines[self.top : self.top + height], width, self.top, len(lines))

    def action_move(self, lines: int) -> None:
        self.top += lines
        self.redraw()
        self.session.requests.notify()

    def on_resize(self) -> None:
        self.session.requests.notify()
