"""Collects the settings that decide how the validator hands over its output topic's cells."""

from dataclasses import dataclass
from typing import Self

from exporter.monitor.watchlist import Watchlist
from geowatch.config.daemon import Config
from geowatch.config.monitor import StreamSettings
from geowatch.keys.salted import HandoverMode


@dataclass(frozen=True)
class HandoverPolicy:
    mode: HandoverMode = "immediate"
    """The mode for a version of the salted set that names none."""
    protect: tuple[str, ...] | None = None
    """The groups to wait for, even if they are stopped. None means the watched groups that are reading."""
    timeout: float = StreamSettings.model_fields["handover_timeout"].default
    streams: tuple[StreamSettings, ...] = ()
    """The entries that say which groups are watched. Without any, all groups are."""

    @classmethod
    def of(cls, config: Config) -> Self:
        validator = config.validator
        if validator is None or not validator.rekey:
            return cls()
        streams = Watchlist(config).streams(validator.output_topic)
        stream = streams[0]
        needs_order = stream.entity_field is not None or (stream.require or config.planner.require) != "none"
        mode = stream.handover or ("ordered" if needs_order else "immediate")
        return cls(mode, stream.protect, stream.handover_timeout, tuple(streams))

    def protects(self, group: str) -> bool:
        """Whether a handover waits for the group while it is reading."""
        if self.protect is not None:
            return group in self.protect
        return not self.streams or any(stream.admits(group) for stream in self.streams)
