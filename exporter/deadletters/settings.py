"""The `[dead_letters]` section."""

from geowatch.settings import Section


class DeadLetterSettings(Section):
    ledger_topic: str = "geowatch.replayed"
