"""Cells: the places behind a topic's traffic, as a ranking and as a map."""

from collections.abc import Awaitable

from textual.app import ComposeResult
from textual.containers import Horizontal

from geowatch.api.cells import Cells
from geowatch.api.salting import Salted
from geowatch.tui.commands import Command
from geowatch.tui.dialogs.export import export_map
from geowatch.tui.dialogs.picker import Choice
from geowatch.tui.draw import cells
from geowatch.tui.draw.lines import Line
from geowatch.tui.requests import PolledResource
from geowatch.tui.session import Session
from geowatch.tui.views.changing import Changing
from geowatch.tui.views.view import absence
from geowatch.tui.widgets.canvas import Banner
from geowatch.tui.widgets.cellmap import MapPane
from geowatch.tui.widgets.table import Table

CELLS_SHOWN = 5000


class CellsView(Changing):
    TITLE = "Cells"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.cells = self.feed(PolledResource[Cells](session.requests, every=2))
        self.salted = self.feed(PolledResource[Salted](session.requests, every=2))
        self.heading = Banner(session, self._draw_heading, "heading", spaced=True)
        self.ranking = Table(session, cells.COLUMNS, lambda row: row.name, "cells")
        self.map = MapPane(session, lambda name: self.ranking.rows.select(lambda row: row.name == name))
        self.panes = [self.ranking, self.heading, self.map]
        self.commands = [
            Command("p", "Promote", "Salt the selected cell, after a preview", self._promote, "write", False),
            Command("d", "Demote", "Give the selected cell its bare key back", self._demote, "write", False),
            *self.plan_commands(shown=False),
            Command(
                "e", "Export map", "Write the map as a web page, on this machine", self._export, "read", False
            ),
            Command("n", "Narrow", "Show only the cells of one partition", self._narrow_to_partition),
            self.topic_command(),
            Command("+", "Zoom", "Zoom the map in on the selected cell", lambda: self.map.zoom(1)),
            Command("-", "Zoom out", "Zoom the map out", lambda: self.map.zoom(-1), shown=False),
        ]

    def compose(self) -> ComposeResult:
        yield self.heading
        yield self.buttons("p", "d", "a", "e")
        yield Horizontal(self.ranking, self.map)

    def load(self) -> None:
        topic, partition = self.session.topic, self.session.partition
        if topic is not None:
            self.cells.follow(self.client.cells, topic, CELLS_SHOWN, partition)
            self.salted.follow(self.client.salted, topic)
        found = self.cells.value
        salted = (
            frozenset(entry.cell for entry in self.salted.value.entries) if self.salted.value else frozenset()
        )
        if found is not self.map.cells or salted != self.map.salted:
            self.map.cells, self.map.salted = found, salted
            self.ranking.rows.update(
                cells.sources(found, partition, salted) if found else [], (topic, partition)
            )
        selected = self.ranking.rows.current
        self.map.selected = cell = selected.cell if selected else None
        self.ranking.empty = (
            absence(self.cells, cells.nothing_seen(found)) if topic else "There is no topic yet."
        )
        where = "" if partition is None else f" on partition {partition}"
        cut = (
            found
            and partition is None
            and len(found.cells) >= CELLS_SHOWN
            and found.total_cells > CELLS_SHOWN
        )
        self.ranking.entitle(
            f"Cells{where} · {self.ranking.count}"
            + (f", the hottest of {found.total_cells:,}" if found and cut else ""),
            self.staleness(self.cells, cells.sample_note(found) if found else ""),
        )
        self.map.entitle("Map", f"{cell.lat:.4f}, {cell.lon:.4f}" if cell else "")

    def _draw_heading(self, width: int) -> list[Line]:
        if self.session.topic is None:
            return []
        return cells.heading(self.session.topic, self.cells.value, self.ranking.rows.current, width)

    def back(self) -> None:
        if self.ranking.rows.filter:
            super().back()
        else:
            self.session.partition = None

    def copied(self) -> str | None:
        return source.name if (source := self.ranking.rows.selected) else None

    def _promote(self) -> Awaitable[object] | None:
        return self.promote(self.ranking.rows.current)

    def _demote(self) -> Awaitable[object] | None:
        source = self.ranking.rows.selected
        return self.demote(source.name, source.place) if source and source.listed else self.demote(None, None)

    def _export(self) -> Awaitable[object] | None:
        topic = self.session.topic
        return self.app.push_screen(export_map(self.session, topic)) if topic else None

    def _narrow_to_partition(self) -> Awaitable[object]:
        def choice(name: str, partition: int | None) -> Choice:
            return Choice(name, lambda: setattr(self.session, "partition", partition))

        topic = self.session.topic_state
        busiest = sorted(topic.partitions if topic else [], key=lambda one: -(one.rate or 0))
        numbered = [choice(str(one.partition), one.partition) for one in busiest]
        return self.pick("Partition, busiest first", [*numbered, choice("all", None)])
