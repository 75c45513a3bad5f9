"""The hot-cell map, as GeoJSON, as SVG and as a page."""
