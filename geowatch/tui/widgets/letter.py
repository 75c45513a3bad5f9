"""One dead letter: its reason, source, payload and headers."""

from collections.abc import Callable
from functools import partial

from geowatch.api.deadletters import Letter, LetterDetail
from geowatch.tui.draw.letters import draw_letter, position
from geowatch.tui.draw.lines import Line, wrap
from geowatch.tui.requests import Call, Feed
from geowatch.tui.session import Session
from geowatch.tui.widgets.canvas import Reader


def _write(letter: Letter, detail: Call[LetterDetail], width: int) -> list[Line]:
    if detail.value is not None:
        return draw_letter(letter, detail.value, width)
    return [*draw_letter(letter, None, width), [], *wrap(str(detail.error or "Loading…"), width, "muted")]


def letter_text(session: Session, topic: str, letter: Letter) -> Callable[[int], list[Line]]:
    """For a dialog, whose letter stays the same whatever the list does."""
    detail: Call[LetterDetail] = Call(session.requests)
    detail.start(lambda: session.client.dead_letter(topic, letter.partition, letter.offset))
    return partial(_write, letter, detail)


class LetterPane(Reader):
    def __init__(self, session: Session) -> None:
        super().__init__(session, self._write_letter, "letter", "panel")
        self.detail: Feed[LetterDetail] = Feed(session.requests, final=lambda _: True)
        self._letter: Letter | None = None

    def show(self, topic: str, letter: Letter | None) -> None:
        if letter != self._letter:
            self._letter, self.top = letter, 0
        if letter is not None:
            self.detail.follow(self.session.client.dead_letter, topic, letter.partition, letter.offset)
        else:
            self.detail.clear()
        self.entitle(f"Letter {position(letter)}" if letter else "Letter", "⏎ opens it" if letter else "")

    def _write_letter(self, width: int) -> list[Line]:
        return _write(self._letter, self.detail, width) if self._letter else []
