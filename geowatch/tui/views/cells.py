"""The Cells view shows the busiest cells of a topic, as a table and as a map."""

from collections.abc import Awaitable, Callable
from dataclasses import replace

from textual.app import ComposeResult
from textual.containers import Horizontal

from geowatch.api.cells import Cell, Cells
from geowatch.api.incidents import Usual
from geowatch.api.salting import Salted
from geowatch.tui.commands import Command
from geowatch.tui.dialogs.export import export_map
from geowatch.tui.dialogs.picker import Choice
from geowatch.tui.draw import cells
from geowatch.tui.draw.cellmap import CellMap
from geowatch.tui.draw.lines import Line, centred_text
from geowatch.tui.draw.viewport import Viewport, fit_viewport
from geowatch.tui.requests import PolledResource
from geowatch.tui.session import Session
from geowatch.tui.views.view import SaltingView, empty_text
from geowatch.tui.widgets.canvas import Banner, Canvas
from geowatch.tui.widgets.table import Table

CELLS_SHOWN = 5000


class MapPane(Canvas):
    """Shows the map. It keeps its viewport between refreshes, and moves to keep the selection visible."""

    def __init__(self, session: Session, choose: Callable[[str], object]) -> None:
        super().__init__(session, self._draw_map, "map", "panel")
        self.cells: Cells | None = None
        self.selected: Cell | None = None
        self.salted: frozenset[str] = frozenset()
        self._choose = choose
        self._zoom = 0
        self._home: Viewport | None = None
        self._map: CellMap | None = None
        self.inputs = lambda: (self.cells, self.selected, self.salted, self._zoom)

    def zoom(self, steps: int) -> None:
        self._zoom = max(min(self._zoom + steps, 12), -6)

    def _draw_map(self, width: int, height: int) -> list[Line]:
        found, shaded = self.cells, self._map
        if found is None or not found.cells or height < 3:
            self._map = None
            return centred_text("No cells to draw." if found else "", width, height)
        view = self._viewport(found, width, 2 * (height - 1))
        if shaded is None or shaded.cells is not found.cells or shaded.view != view:
            coloured, unit = self.session.palette.coloured, self.session.unit
            self._map = shaded = CellMap(found.cells, found.scheme, view, coloured=coloured, unit=unit)
        return shaded.draw(self.selected, self.salted)

    def _viewport(self, found: Cells, width: int, height: int) -> Viewport:
        shaded, home, cell = self._map, self._home, self.selected
        same_cells = shaded is not None and shaded.cells is found.cells
        if not (same_cells and home and (home.width, home.height) == (width, height)):
            fresh = fit_viewport(found.cells, found.scheme, width, height)
            if home is None or not home.resembles(fresh):
                self._home, home, shaded = fresh, fresh, None
        view = replace(home, step=home.step / 1.6**self._zoom)
        if cell is None or (not self._zoom and view.pixel(cell.lat, cell.lon)):
            return view
        if shaded and shaded.view.step == view.step and shaded.view.pixel(cell.lat, cell.lon):
            return shaded.view
        return view.around(cell)

    def clicked(self, x: int, y: int, *, twice: bool) -> None:
        if self._map and (name := self._map.cell_at(x, y)):
            self._choose(name)
            self.session.requests.notify()


class CellsView(SaltingView):
    TITLE = "Cells"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.cells = self.register(PolledResource[Cells](session.requests, every=2))
        self.salted = self.register(PolledResource[Salted](session.requests, every=2))
        self.usual = self.register(PolledResource[Usual](session.requests, every=12))
        self.heading = Banner(session, self._draw_heading, "heading", spaced=True)
        self.ranking = Table(session, cells.COLUMNS[session.unit], lambda row: row.name, "cells")
        self.map = MapPane(session, lambda name: self.ranking.rows.select(lambda row: row.name == name))
        self.panes = [self.ranking, self.heading, self.map]
        self.commands = [
            self.salt_command(self.ranking),
            self.remove_command(self._selected_salted_cell),
            *self.plan_commands(),
            Command("e", "Export map", "Save the map as a web page on this machine", self._export, "read"),
            Command("n", "Partition", "Show only the cells of one partition", self._choose_partition),
            self.unit_command(),
            self.topic_command(),
            Command("+", "Zoom in", "Zoom the map in on the selected cell", lambda: self.map.zoom(1)),
            Command("-", "Zoom out", "Zoom the map out", lambda: self.map.zoom(-1), shown=False),
        ]

    def compose(self) -> ComposeResult:
        yield self.heading
        yield self.buttons("p", "d", "a", "e")
        yield Horizontal(self.ranking, self.map)

    def load(self) -> None:
        topic, partition, unit = self.session.topic, self.session.partition, self.session.unit
        self.ranking.rows.set_columns(cells.COLUMNS[unit])
        if topic is not None:
            self.cells.follow(self.session.read_cells, topic, CELLS_SHOWN, partition, unit)
            self.salted.follow(self.client.salted, topic)
            self.usual.follow(self.client.usual, topic)
        found = self.cells.value
        salted = frozenset(entry.cell for entry in (self.salted.value.entries if self.salted.value else ()))
        if found is not self.map.cells or salted != self.map.salted:
            self.map.cells, self.map.salted = found, salted
            self.ranking.rows.update(cells.traffic_rows(found, partition, salted), (topic, partition, unit))
        selected = self.ranking.rows.current
        self.map.selected = cell = selected.cell if selected else None
        self.ranking.empty = empty_text(self.cells, cells.nothing_seen(found)) if topic else "No topic yet."
        title = f"Cells{'' if partition is None else f' on partition {partition}'} · {self.ranking.count}"
        if found and partition is None and CELLS_SHOWN <= len(found.cells) < found.total_cells:
            title += f", the busiest of {found.total_cells:,}"
        self.ranking.set_title(title, self.stale_note(self.cells, cells.sample_note(found) if found else ""))
        self.map.set_title("Map", f"{cell.lat:.4f}, {cell.lon:.4f}" if cell else "")

    def _draw_heading(self, width: int) -> list[Line]:
        if (topic := self.session.topic) is None:
            return []
        selected = self.ranking.rows.current
        heading = cells.heading(topic, self.cells.value, selected, self.session.unit, width)
        return heading + cells.earlier_days(self.usual.value, selected, width)

    def back(self) -> None:
        if self.ranking.rows.filter:
            super().back()
        else:
            self.session.partition = None

    def copied(self) -> str | None:
        return row.name if (row := self.ranking.rows.selected) else None

    def _selected_salted_cell(self) -> tuple[str, str] | None:
        row = self.ranking.rows.selected
        return (row.name, row.place) if row and row.salted else None

    def _export(self) -> Awaitable[object] | None:
        topic = self.session.topic
        return self.app.push_screen(export_map(self.session, topic)) if topic else None

    def _choose_partition(self) -> Awaitable[object]:
        def choice(name: str, partition: int | None) -> Choice:
            return Choice(name, lambda: setattr(self.session, "partition", partition))

        topic = self.session.topic_state
        busiest = sorted(topic.partitions if topic else [], key=lambda state: -(state.rate or 0))
        numbered = [choice(str(state.partition), state.partition) for state in busiest]
        return self.pick("Partition, busiest first", [*numbered, choice("all", None)])
