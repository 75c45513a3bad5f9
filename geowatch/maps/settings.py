"""The `[map]` section."""

from pydantic import Field

from geowatch.settings import Section

_WEB_ADDRESS = r"^(https?://[^\s\"'<>\\`]+)?$"


class MapSettings(Section):
    tiles: str = Field(default="https://tile.openstreetmap.org/{z}/{x}/{y}.png", pattern=_WEB_ADDRESS)
    """Empty for no background."""
    attribution: str = "© OpenStreetMap contributors"
    leaflet: str = Field(default="", pattern=_WEB_ADDRESS)
    """The folder that serves leaflet.js and leaflet.css; empty for folium's own choice."""
    cells: int = Field(default=2000, ge=1, le=10_000)
