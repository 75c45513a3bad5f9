"""Saves a file on the machine that runs the dashboard, and shows an `scp` command to fetch it."""

import shlex
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path

from geowatch.api.deadletters import Filter, Position
from geowatch.api.export import dead_letter_lines, new_file, unused_path
from geowatch.api.incidents import Incident
from geowatch.text import counted, printable
from geowatch.tui.dialogs.dialog import Dialog, relabel
from geowatch.tui.draw.lines import Line, Span, chop, wrap
from geowatch.tui.requests import BackgroundCall
from geowatch.tui.session import Session


def scp_line(login: str, path: Path) -> str:
    return f"scp {shlex.quote(f'{login}:{path}')} ."


class ExportDialog(Dialog):
    """Saves a map, a report or dead letters. Closing it early stops the export and removes the file."""

    def __init__(
        self,
        session: Session,
        title: str,
        path: Path,
        pieces: Callable[[], AsyncIterator[bytes]],
        *,
        document: str | None,
    ) -> None:
        """`document` names what is saved. With None, each piece is a dead letter, and they are counted."""
        super().__init__(session, title, "Copy scp command")
        self.path = path
        self.written: BackgroundCall[Path] = BackgroundCall(session.requests)
        self._document = document
        self._letters = document is None
        self._count = 0
        self._scp = scp_line(session.host.login(), path)
        self.written.start(lambda: self._save(pieces()))

    async def _save(self, pieces: AsyncIterator[bytes]) -> Path:
        with new_file(self.path, private=self._letters) as file:
            async for piece in pieces:
                file.write(piece)
                self._count += 1
                if self._count % 500 == 0:
                    self.session.requests.notify()
        return self.path

    def write(self, width: int) -> list[Line]:
        what = self._document or counted(self._count, "dead letter")
        if self.written.error:
            return wrap(f"Nothing was saved. {self.written.error}", width, "bad")
        if self.written.value is None:
            return wrap(f"Saving {what}…", width, "muted")
        caution = (
            "Only you can read the file, because it may contain people's locations." if self._letters else ""
        )
        return [
            [Span(f"Saved {what} to", "good bold")],
            *chop(str(self.path), width),
            *wrap(caution, width, "muted"),
            [],
            [Span("To fetch it, run this on your own machine:", "muted")],
            *chop(self._scp, width, "accent"),
        ]

    def disabled_reason(self) -> str | None:
        return None if self.written.value else ""

    def sync(self) -> None:
        relabel(self.cancel, "Cancel" if self.written.pending else "Close")
        super().sync()

    def perform(self) -> None:
        self.app.copy_to_clipboard(printable(self._scp))
        self.session.show_message("Sent the scp command to your terminal's clipboard.")
        self.action_close()

    def action_close(self) -> None:
        self.written.stop()
        super().action_close()


def export_map(session: Session, topic: str) -> ExportDialog:
    async def page() -> AsyncIterator[bytes]:
        yield await session.client.map(topic)

    path = unused_path(session.host.directory(), topic, "map", ".html", session.host.now())
    return ExportDialog(session, f"Export map · {topic}", path, page, document="the map")


def export_report(session: Session, incident: Incident) -> ExportDialog:
    async def page() -> AsyncIterator[bytes]:
        yield await session.client.report(incident.id)

    kind = f"incident-{incident.id}"
    path = unused_path(session.host.directory(), incident.topic, kind, ".html", session.host.now())
    title = f"Export report {incident.id} · {incident.topic}"
    return ExportDialog(session, title, path, page, document="the report")


def export_letters(
    session: Session, topic: str, which: Filter | Sequence[Position], what: str
) -> ExportDialog:
    path = unused_path(session.host.directory(), topic, "letters", ".jsonl", session.host.now())
    title = f"Export {what} · {topic}"
    return ExportDialog(
        session, title, path, lambda: dead_letter_lines(session.client, topic, which), document=None
    )
