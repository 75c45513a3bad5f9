"""The operating areas: their files, and the index that finds the area of a geometry."""

from geowatch.validation.areas.index import Areas

__all__ = ["Areas"]
