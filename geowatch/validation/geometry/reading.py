"""Types and helpers that the readers of all encodings share."""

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
"""A single point is a tuple, which is cheaper than a geometry object."""

POINT, LINE, POLYGON, MULTIPOINT, MULTILINE, MULTIPOLYGON, COLLECTION = range(1, 8)
"""The type codes of WKB."""


@dataclass(slots=True)
class ParsedGeometry:
    """Collects the vertex count and the errors of one geometry while it is read."""

    limits: RuleSettings
    vertices: int = 0
    finite: bool = True
    """Whether every ordinate is finite, including heights and measures."""
    crs_errors: list[str] = field(default_factory=list)

    def count(self, vertices: int) -> None:
        """Count vertices against the limit, before they are processed. An empty part counts as one."""
        self.vertices += max(vertices, 1)
        if self.vertices > self.limits.max_vertices:
            limit = self.limits.max_vertices
            raise InvalidEvent(LIMIT, f"the geometry is past the limit of {limit:,} vertices (max_vertices)")

    def check_crs(self, what: str, crs: object) -> None:
        """Record an error if the geometry's own CRS is not WGS 84. SRID 0 means unknown."""
        if crs is not None and crs != 0 and not is_wgs84(crs):
            self.crs_errors.append(other_crs(what, crs))


def unreadable(reason: str) -> InvalidEvent:
    return InvalidEvent(UNREADABLE, reason)


def build_geometry(encoding: str, source: Any) -> shapely.Geometry:
    """Parse WKT (text) or WKB (bytes) with GEOS. The caller must have checked its size and depth."""
    try:
        with np.errstate(all="ignore"):
            return shapely.from_wkt(source) if isinstance(source, str) else shapely.from_wkb(source)
    except (ShapelyError, NotImplementedError) as error:
        message = str(error).split("Exception: ")[-1].strip()
        raise unreadable(f"unreadable {encoding}: {printable(message, 120)}") from None
