"""Gives `figure` to `advise`, which imports it from here."""

from geowatch.cli.output import figure

__all__ = ["figure"]
