"""Decides what a map shows: its view, colours and labels. The SVG and the Leaflet page both follow it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

import shapely
from shapely.affinity import translate
from shapely.geometry import shape

from geowatch.api.cells import Cells
from geowatch.maps.features import Feature, feature
from geowatch.text import counted, duration, printable

COLOURS = ("#ffe9a8", "#fec965", "#fd9a44", "#f4592c", "#d11a21", "#800026")
WIDTH, HEIGHT = 1200, 800
MAX_LABELS = 6
LABEL_CHARACTER_WIDTH, LABEL_HEIGHT = 8.5, 22

_VIEW_SHARE = 0.97
_MARGIN = 50
_LONGEST_LABEL = 32

Bounds = tuple[float, float, float, float]
"""West, south, east and north."""


class Label(NamedTuple):
    text: str
    lon: float
    lat: float


@dataclass(frozen=True)
class MapLayout:
    topic: str
    captions: list[str]
    cells: list[Feature]
    areas: list[Feature]
    bounds: Bounds | None
    """None if there is nothing to show."""
    floors: list[float]
    """The lowest rate of each colour. Empty if no cell was sampled."""

    def colour(self, rate: float) -> str:
        return COLOURS[sum(rate >= floor for floor in self.floors) - 1]

    def legend(self) -> list[tuple[str, str]]:
        """Return each colour with its rates in words, hottest first."""
        texts = [
            f"{floor:,.10g} to {above:,.10g} records/s" if above else f"{floor:,.10g} records/s or more"
            for floor, above in zip(self.floors, [*self.floors[1:], None], strict=False)
        ]
        return list(zip(COLOURS, texts, strict=False))[::-1]

    def project(self, lon: float, lat: float) -> tuple[float, float]:
        """Return a point's pixel. East and north have the same scale in the middle of the view."""
        assert self.bounds is not None
        west, south, east, north = self.bounds
        narrowing = max(math.cos(math.radians((south + north) / 2)), 0.05)
        scale = min(
            (WIDTH - 2 * _MARGIN) / max((east - west) * narrowing, 1e-9),
            (HEIGHT - 2 * _MARGIN) / max(north - south, 1e-9),
        )
        return (
            WIDTH / 2 + (lon - (west + east) / 2) * narrowing * scale,
            HEIGHT / 2 - (lat - (south + north) / 2) * scale,
        )

    def labels(self) -> list[Label]:
        """Name the hottest places once each. A label that would cover a hotter one is left out."""
        placed: dict[Label, tuple[float, float]] = {}
        for cell in self.cells:
            text = printable(cell["properties"]["place"] or "", _LONGEST_LABEL)
            if len(placed) == MAX_LABELS or not text:
                break
            centre = shape(cell["geometry"]).centroid
            x, y = self.project(centre.x, centre.y)
            clashes = any(
                text == other.text
                or (
                    abs(y - other_y) < LABEL_HEIGHT
                    and abs(x - other_x) < LABEL_CHARACTER_WIDTH * (len(text) + len(other.text)) / 2
                )
                for other, (other_x, other_y) in placed.items()
            )
            if not clashes and 0 < x < WIDTH and 0 < y < HEIGHT:
                placed[Label(text, centre.x, centre.y)] = x, y
        return list(placed)


def lay_out(cells: Cells, cell_features: list[Feature], areas: list[Feature], now: datetime) -> MapLayout:
    """`cell_features` are hottest first, as `cell_collection` gives them."""
    anchor = shapely.get_coordinates(shape(cell_features[0]["geometry"]))[0, 0] if cell_features else 0
    cell_features, areas = ([_near(anchor, each) for each in features] for features in (cell_features, areas))
    in_view = list(_most_of_the_traffic(cell_features)) or cell_features or areas
    bounds = shapely.total_bounds([shape(each["geometry"]) for each in in_view]).tolist() if in_view else None
    shown = f"{len(cells.cells):,} of {counted(max(cells.total_cells, len(cells.cells)), 'cell')}"
    return MapLayout(
        cells.topic,
        [f"{shown}, over {duration(cells.window_seconds)}", f"{now:%Y-%m-%d %H:%M:%S %Z}"],
        cell_features,
        areas,
        bounds and tuple(bounds),
        _floors(max((cell.rate for cell in cells.cells), default=0)),
    )


def _near(anchor: float, original: Feature) -> Feature:
    """Move each part to the copy of the world nearest the anchor, so the antimeridian divides nothing."""
    parts = [
        translate(part, 360 * round((anchor - (part.bounds[0] + part.bounds[2]) / 2) / 360))
        for part in shapely.get_parts(shape(original["geometry"]))
        if isinstance(part, shapely.Polygon) and not part.is_empty
    ]
    return feature(shapely.MultiPolygon(parts), original["properties"])


def _most_of_the_traffic(cells: Sequence[Feature]) -> Iterator[Feature]:
    """Yield the cells that the first view holds. A few wrong positions, as at (0, 0), must not widen it."""
    rates = [cell["properties"]["rate"] or 0 for cell in cells]
    covered, wanted = 0.0, _VIEW_SHARE * sum(rates)
    for cell, rate in zip(cells, rates, strict=True):
        if covered > wanted or not rate:
            return
        covered += rate
        if math.hypot(*shapely.get_coordinates(shape(cell["geometry"]))[0]) > 0.5:
            yield cell


def _floors(hottest: float) -> list[float]:
    """Choose round steps (1, 2, 5, 10 and so on), since a city's rates span orders of magnitude."""
    if hottest <= 0:
        return []
    top = math.floor(math.log10(hottest))
    steps = [float(f"{digit}e{power}") for power in range(top - 2, top + 1) for digit in (1, 2, 5)]
    return [0, *[step for step in steps if step <= hottest][1 - len(COLOURS) :]]
