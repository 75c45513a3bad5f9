"""The `[salting]` section."""

from pydantic import Field

from geowatch.settings import Section


class SaltingSettings(Section):
    topic: str = Field(default="geowatch.salted", min_length=1, max_length=249)
    history: int = Field(default=200, ge=2, le=1000)
    """Versions kept for each topic; older ones get tombstones."""
