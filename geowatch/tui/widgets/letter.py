"""One dead letter: its reason, source, payload and headers."""

from collections.abc import Callable

from geowatch.api.deadletters import Letter, LetterDetail
from geowatch.tui.draw.letters import draw_letter, position
from geowatch.tui.draw.lines import Line, wrap
from geowatch.tui.requests import BackgroundCall, PolledResource
from geowatch.tui.session import Session
from geowatch.tui.widgets.canvas import TextPane


class _Text:
    """Laid out once: a large letter would otherwise hold up every key and every poll."""

    def __init__(self, letter: Letter, detail: BackgroundCall[LetterDetail]) -> None:
        self.letter = letter
        self._detail = detail
        self._made_from: object = None
        self._lines: list[Line] = []

    def __call__(self, width: int) -> list[Line]:
        detail, error = self._detail.value, self._detail.error
        if (detail, error, width) != self._made_from:
            self._made_from, self._lines = (detail, error, width), draw_letter(self.letter, detail, width)
            if detail is None:
                self._lines += [[], *wrap(str(error or "Loading…"), width, "muted")]
        return self._lines


def letter_text(session: Session, topic: str, letter: Letter) -> Callable[[int], list[Line]]:
    """For a dialog, whose letter stays the same whatever the list does."""
    detail: BackgroundCall[LetterDetail] = BackgroundCall(session.requests)
    detail.start(lambda: session.client.dead_letter(topic, letter.partition, letter.offset))
    return _Text(letter, detail)


class LetterPane(TextPane):
    def __init__(self, session: Session) -> None:
        super().__init__(session, self._write_letter, "letter", "panel")
        self.detail: PolledResource[LetterDetail] = PolledResource(session.requests, final=lambda _: True)
        self._shown: _Text | None = None

    def show(self, topic: str, letter: Letter | None) -> None:
        if letter != (self._shown.letter if self._shown else None):
            self._shown, self.top = _Text(letter, self.detail) if letter else None, 0
        if letter is not None:
            self.detail.follow(self.session.client.dead_letter, topic, letter.partition, letter.offset)
        else:
            self.detail.clear()
        self.entitle(f"Letter {position(letter)}" if letter else "Letter", "⏎ opens it" if letter else "")

    def _write_letter(self, width: int) -> list[Line]:
        return self._shown(width) if self._shown else []
