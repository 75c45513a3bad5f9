"""What a reader of any encoding hands back, and keeps count of on the way."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import shapely
from shapely.errors import ShapelyError

from geowatch.config.rules import LIMIT, UNREADABLE, RuleSettings
from geowatch.text import printable
from geowatch.validation.fields import is_wgs84, other_crs
from geowatch.validation.rules import InvalidEvent

Position = tuple[float, float]
"""Longitude, latitude."""

Place = Position | shapely.Geometry
"""A lone point needs no geometry object."""

POINT, LINE, POLYGON, MULTIPOINT, MULTILINE, MULTIPOLYGON, COLLECTION = range(1, 8)
"""The type codes of WKB."""


@dataclass(slots=True)
class ParsedGeometry:
    limits: RuleSettings
    vertices: int = 0
    finite: bool = True
    """Of every ordinate, heights and measures included."""
    crs_faults: list[str] = field(default_factory=list)

    def count(self, vertices: int) -> None:
        """Call before the work that these vertices cause. An empty part counts as one."""
        self.vertices += max(vertices, 1)
        if self.vertices > self.limits.max_vertices:
            limit = self.limits.max_vertices
            raise InvalidEvent(LIMIT, f"the geometry is past the limit of {limit:,} vertices (max_vertices)")

    def declare(self, what: str, crs: object) -> None:
        """Note a CRS that the geometry itself names. SRID 0 means that none is known."""
        if crs is not None and crs != 0 and not is_wgs84(crs):
            self.crs_faults.append(other_crs(what, crs))


def unreadable(reason: str) -> InvalidEvent:
    return InvalidEvent(UNREADABLE, reason)


def built(encoding: str, source: Any) -> shapely.Geometry:
    """GEOS's reading of WKT (text) or WKB (bytes) whose size and depth are known to be safe."""
    try:
        with np.errstate(all="ignore"):
            return shapely.from_wkt(source) if isinstance(source, str) else shapely.from_wkb(source)
    except (ShapelyError, NotImplementedError) as error:
        said = str(error).split("Exception: ")[-1].strip()
        raise unreadable(f"unreadable {encoding}: {printable(said, 120)}") from None
