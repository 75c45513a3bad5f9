"""The hot-cell map, as GeoJSON and as a page."""
