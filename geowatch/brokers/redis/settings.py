"""The `[redis]` section."""

from pydantic import Field

from geowatch.settings import Section


class RedisSettings(Section):
    url: str = Field(repr=False)
