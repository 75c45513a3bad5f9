"""Grids of cells, and names for places."""
