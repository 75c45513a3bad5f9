"""The `[salting]` section."""

from geowatch.settings import Section


class SaltingSettings(Section):
    topic: str = "geowatch.salted"
