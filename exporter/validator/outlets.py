"""The two topics that outcomes go to, and the partition that each outcome takes."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Self

from exporter.validator.settings import ValidatorSettings
from geowatch.brokers import Broker, Headers, NoSuchTopic, Outgoing, Topic, TopicLimits
from geowatch.routing.partitioners import murmur2_partition

USUAL_RECORD_BYTES = 1_000_000
"""What a topic is taken to accept when it does not tell."""
_FRAMING_BYTES = 128
_HEADER_FRAMING_BYTES = 10
_LONGEST_CACHED_KEY = 64

_remembered_partition = lru_cache(maxsize=1 << 16)(murmur2_partition)


@dataclass(frozen=True)
class Outlet:
    topic: str
    partitions: tuple[int, ...]
    mirrors_input: bool
    """It has the input's partitions, so an event keeps its number."""
    room: int = USUAL_RECORD_BYTES

    @classmethod
    def of(cls, topic: Topic, source: Topic, limits: TopicLimits | None) -> Self:
        room = (limits and limits.max_record_bytes) or USUAL_RECORD_BYTES
        return cls(topic.name, topic.partitions, topic.partitions == source.partitions, room)

    def partition(self, source: int, key: bytes | None) -> int:
        """Events without a key stay together with the rest of their source partition."""
        if self.mirrors_input:
            return source
        count = len(self.partitions)
        if key is None:
            return self.partitions[source % count]
        choose = _remembered_partition if len(key) <= _LONGEST_CACHED_KEY else murmur2_partition
        return self.partitions[choose(key, count)]

    def surely_takes(self, records: list[Outgoing]) -> bool:
        """A larger record may still fit once compressed; only the broker can say."""
        largest = max([len(each.value or b"") + len(each.key or b"") for each in records], default=0)
        # Rekeyed events share their lists of headers, so few are left to measure.
        headers = {id(each.headers): each.headers for each in records if each.headers}
        return largest + max(map(_header_bytes, headers.values()), default=0) + _FRAMING_BYTES <= self.room


def _header_bytes(headers: Headers) -> int:
    return sum([len(name) + len(value or b"") + _HEADER_FRAMING_BYTES for name, value in headers])


async def find_outlets(broker: Broker, settings: ValidatorSettings) -> tuple[Outlet, Outlet]:
    """The output and the dead-letter topic. Nothing is read until both exist."""
    names = settings.input_topic, settings.output_topic, settings.dlq_topic
    topics = await broker.topics(names)
    if absent := [name for name in names if name not in topics]:
        raise NoSuchTopic(
            f"The validator waits for topic {' and '.join(absent)}: create it, or check the name."
        )
    limits = await broker.limits(names[1:])
    source, output, dlq = (topics[name] for name in names)
    return Outlet.of(output, source, limits.get(output.name)), Outlet.of(dlq, source, limits.get(dlq.name))
