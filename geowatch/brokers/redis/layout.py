"""Which keys make up a topic."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from geowatch.brokers.errors import NoSuchTopic, Unsupported
from geowatch.brokers.types import Topic
from geowatch.text import printable

FORMAT = b"1"


def is_pattern(name: str) -> bool:
    return "*" in name


def key_of(name: str, suffix: int | str | None = None) -> bytes:
    """Every key of a topic starts with the topic's name, so one ACL pattern covers them."""
    return (name if suffix is None else f"{name}:{suffix}").encode(errors="surrogateescape")


@dataclass(frozen=True, slots=True)
class Layout:
    name: str
    shape: Literal["numbered", "single", "pattern"]
    streams: Mapping[int, bytes]
    unwritten: frozenset[int] = frozenset()
    """Shards whose stream does not exist yet."""
    identity: str | None = None
    compacted: bool = False
    inferred: bool = False
    """Whether only the streams that exist tell how many shards there are."""

    def stream(self, number: int) -> bytes:
        if number not in self.streams:
            raise NoSuchTopic(f"{self.name} has no shard {number}: it has {len(self.streams)}.")
        return self.streams[number]

    def require_shards(self) -> None:
        if self.shape == "pattern":
            raise Unsupported(
                f"{self.name} is a pattern, which can be watched but not validated or written to. "
                "Use numbered streams: NAME:0, NAME:1 and so on."
            )

    def topic(self) -> Topic:
        numbers = tuple(sorted(self.streams))
        if self.shape != "pattern":
            return Topic(self.name, numbers, self.identity, partitioner="murmur2")
        return Topic(
            self.name,
            numbers,
            labels={number: printable(key) for number, key in self.streams.items()},
            unsaltable=(
                f"The streams of {self.name} are named after places, not chosen by a hash of the key, so no "
                "salt can move traffic between them. Split the hot stream by a finer prefix, "
                "or shard into numbered streams."
            ),
        )
