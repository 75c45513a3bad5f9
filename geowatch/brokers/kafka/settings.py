"""The `[kafka]` section."""

from geowatch.settings import Section


class KafkaSettings(Section):
    bootstrap: str
