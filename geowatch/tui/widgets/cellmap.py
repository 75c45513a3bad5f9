"""The map panel."""

from collections.abc import Callable
from dataclasses import replace

from geowatch.api.cells import Cell, Cells
from geowatch.tui.draw.cellmap import CellMap
from geowatch.tui.draw.lines import Line, notice
from geowatch.tui.draw.viewport import Viewport, framing
from geowatch.tui.session import Session
from geowatch.tui.widgets.canvas import Canvas


class MapPane(Canvas):
    """Stays where it is from one refresh to the next, and moves only to keep the selected cell in sight."""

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
            return notice("No cells to draw." if found else "", width, height)
        view = self._viewport(found, width, 2 * (height - 1))
        if shaded is None or shaded.cells is not found.cells or shaded.view != view:
            self._map = shaded = CellMap(
                found.cells, found.scheme, view, coloured=self.session.palette.coloured
            )
        return shaded.draw(self.selected, self.salted)

    def _viewport(self, found: Cells, width: int, height: int) -> Viewport:
        shaded, home = self._map, self._home
        if not (
            shaded and home and shaded.cells is found.cells and (home.width, home.height) == (width, height)
        ):
            fresh = framing(found.cells, found.scheme, width, height)
            if home is None or not home.resembles(fresh):
                self._home, home, shaded = fresh, fresh, None
        view = replace(home, step=home.step / 1.6**self._zoom)
        if self.selected is None or (not self._zoom and view.pixel(self.selected.lat, self.selected.lon)):
            return view
        if (
            shaded
            and shaded.view.step == view.step
            and shaded.view.pixel(self.selected.lat, self.selected.lon)
        ):
            return shaded.view
        return view.around(self.selected)

    def clicked(self, x: int, y: int, *, twice: bool) -> None:
        if self._map and (name := self._map.cell_at(x, y)):
            self._choose(name)
            self.session.requests.announce()
