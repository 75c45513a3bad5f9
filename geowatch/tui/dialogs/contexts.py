"""Lists the contexts of `client.toml` with their worst finding, and switches the dashboard to one of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType

from geowatch.analysis.overview import OverallStatus, worst_finding
from geowatch.api import contexts
from geowatch.api.state import LEVELS
from geowatch.tui.commands import priority_bindings
from geowatch.tui.dialogs.dialog import Modal
from geowatch.tui.draw.figures import LEVEL_STYLES
from geowatch.tui.draw.lines import Line, Span, joined, wrap
from geowatch.tui.draw.rows import Column
from geowatch.tui.requests import PolledResource
from geowatch.tui.session import Session
from geowatch.tui.widgets.canvas import Canvas
from geowatch.tui.widgets.table import Table

_NO_ANSWER_YET = OverallStatus("unknown", "Waiting for the exporter…")


@dataclass(frozen=True)
class ContextRow:
    name: str
    cluster: str | None
    finding: OverallStatus


async def _read_row(name: str) -> ContextRow:
    cluster, state = await contexts.read_context(name)
    return ContextRow(name, cluster, worst_finding(state))


def _level(row: ContextRow) -> Span:
    level = row.finding.level
    return Span(level.upper(), "good" if level == "ok" else f"{LEVEL_STYLES[level]} bold")


_COLUMNS: list[Column[ContextRow]] = [
    Column("STATUS", 8, lambda row: LEVELS.index(row.finding.level), _level),
    Column("CONTEXT", 12, lambda row: row.name, names=True),
    Column("CLUSTER", 12, lambda row: row.cluster, names=True, if_known=True),
    Column("WORST FINDING", 20, lambda row: row.finding.headline, grow=1),
]


class ContextsDialog(Modal):
    """Each context has its own poll, so an exporter that hangs delays only its own row."""

    BINDINGS: ClassVar[list[BindingType]] = priority_bindings(("enter", "switch"))

    def __init__(self, session: Session, names: Sequence[str], switch: Callable[[str], object]) -> None:
        super().__init__(session, "Contexts, worst first")
        self.table = Table(session, _COLUMNS, lambda row: row.name, "contexts", classes="")
        self.detail = Canvas(session, self._draw_detail, "finding")
        self._switch = switch
        self._polls = {
            name: PolledResource[ContextRow](session.requests, 2, pausable=False) for name in names
        }
        self.table.rows.update(self._rows())
        self.table.rows.select(lambda row: row.name == session.client.endpoint.context)

    def compose(self) -> ComposeResult:
        yield self.header
        with self.box:
            yield self.table
            yield self.detail

    def on_mount(self) -> None:
        self.set_focus(self.table)
        for name, poll in self._polls.items():
            poll.follow(_read_row, name)

    def on_unmount(self) -> None:
        for poll in self._polls.values():
            poll.stop()

    def _rows(self) -> list[ContextRow]:
        rows = []
        for name, poll in self._polls.items():
            if poll.error:
                rows.append(ContextRow(name, None, OverallStatus("unknown", str(poll.error))))
            else:
                rows.append(poll.value or ContextRow(name, None, _NO_ANSWER_YET))
        return sorted(rows, key=lambda row: (LEVELS.index(row.finding.level), row.name))

    def sync(self) -> None:
        self.table.rows.update(self._rows())
        self.table.redraw()
        self.detail.redraw()

    def _draw_detail(self, width: int, height: int) -> list[Line]:
        if (row := self.table.rows.selected) is None:
            return []
        text = wrap(row.finding.headline, width, max_lines=height - 2)
        keys = [("⏎", f"Switch to {row.name}"), ("esc", "Close")]
        hints = joined(([Span(key, "accent bold"), Span(f" {does}", "muted")] for key, does in keys), width)
        return [[], *text, *[[] for _ in range(height - 2 - len(text))], hints]

    def on_pressed(self) -> None:
        self.action_switch()

    def action_switch(self) -> None:
        if self.alive and (row := self.table.rows.selected):
            self.action_close()
            self._switch(row.name)
