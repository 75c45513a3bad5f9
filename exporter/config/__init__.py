"""The daemon's settings, from a file, the environment and flags."""

from exporter.config.model import Config
from exporter.config.sources import Sources

__all__ = ["Config", "Sources"]
