"""Lists the topics and groups that a config asks to watch."""

from collections.abc import Iterator

from geowatch.brokers import RequiredAccess
from geowatch.config.daemon import Config
from geowatch.config.fields import FieldPaths
from geowatch.config.monitor import StreamSettings

_ABOUT_THE_EVENTS = {"entity_field", "require", "grid", "resolution", "sample", *FieldPaths.model_fields}


class Watchlist:
    def __init__(self, config: Config) -> None:
        self._streams = sorted(config.streams, key=lambda stream: stream.topic is None)
        self._lookups = config.monitor.lookup_bytes > 0
        self.patterns = [stream.topic_pattern for stream in config.streams if stream.topic_pattern]
        self.named: dict[str, set[str]] = {}
        """Each topic that the config names, with the groups that are expected on it."""
        for stream in config.streams:
            if stream.topic is not None:
                self.named.setdefault(stream.topic, set()).update(stream.groups or ())
        self._twins: dict[str, str] = {}
        if (validator := config.validator) is not None:
            ends = validator.input_topic, validator.output_topic
            self._twins = dict(zip(ends, reversed(ends), strict=True))
            self.named.setdefault(validator.input_topic, set()).add(validator.reading_group)
            self.named.setdefault(validator.output_topic, set())

    def streams(self, topic: str) -> list[StreamSettings]:
        """The entries whose groups are watched on a topic. The first supplies its other settings.

        An entry that names the topic hides every pattern.
        """
        covering = [stream for stream in self._streams if stream.covers(topic)]
        if covering:
            return [stream for stream in covering if stream.topic == covering[0].topic]
        return [self._implied(topic)] if topic in self.named else []

    def _implied(self, topic: str) -> StreamSettings:
        """The validator's two topics carry the same events, so what is said of one's holds for the other."""
        twin = next((stream for stream in self._streams if stream.covers(self._twins[topic])), None)
        return StreamSettings(topic=topic, **(twin.model_dump(include=_ABOUT_THE_EVENTS) if twin else {}))

    def needs(self) -> Iterator[RequiredAccess]:
        """Only for what is named: the broker hides from a pattern whatever may not be described."""
        for topic in self.named:
            yield RequiredAccess("lag and rates", "topic", topic, "describe")
            yield RequiredAccess("retention and compaction", "topic", topic, "configs", optional=True)
            if self._lookups:
                yield RequiredAccess("the age of old backlogs", "topic", topic, "read", optional=True)
        groups = {group for stream in self._streams for group in stream.groups or ()}
        for group in sorted(groups.union(*self.named.values())):
            yield RequiredAccess("lag", "group", group, "describe")
