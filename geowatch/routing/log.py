"""Finds the current salted set of each topic in the compacted topic that stores the sets."""

from collections.abc import Sequence

from geowatch.brokers import Broker, Record
from geowatch.brokers.compacted import CompactedLog
from geowatch.keys.salted import SaltedSet
from geowatch.keys.stored import FORMAT, StoredSet, StoredSets
from geowatch.text import printable


class SaltedLog(CompactedLog):
    """Only a readable set replaces a set. An outage, a damaged record or a deleted topic does not."""

    def __init__(self, broker: Broker, name: str, only: str | None = None) -> None:
        super().__init__(broker, name)
        self.sets = StoredSets(only)
        self._only = only
        self._held: dict[str, tuple[StoredSet, SaltedSet]] = {}

    def current(self, topic: str) -> SaltedSet:
        held = self._held.get(topic)
        return SaltedSet(topic=topic) if held is None else held[1]

    def problem(self, topic: str) -> str | None:
        """Say why the set in use may not be the one that was last written."""
        name, version = self.topic, self.current(topic).version
        for stored in self.sets.unread(topic):
            record = f"The record with key {printable(stored.key or b'', 300)} in {name}"
            if stored.newer_format:
                return (
                    f"{record} has format {stored.format}, and this release reads format {FORMAT}, so "
                    f"version {version} stays in use. Upgrade geowatch, or write a tombstone for that key."
                )
            return f"{record} is damaged, so version {version} stays in use. The next change replaces it."
        if version and (not self.exists or self.sets.winner(topic) is None):
            return (
                f"{name} no longer shows the salted set of {topic}. Version {version} is held in memory, "
                "but a process that starts now will not find it. The next change stores it again."
            )
        return None

    def _apply(self, records: Sequence[Record], start_position: int, recreated: bool) -> None:
        if recreated:
            self.sets = StoredSets(self._only)
        shortened = self.sets.forget_before(start_position)
        for record in records:
            self.sets.add(record.position, record.key, record.value)
        if not records and not shortened:
            return
        for topic in self.sets.topics():
            winner, held = self.sets.winner(topic), self._held.get(topic)
            if winner is not None and (held is None or held[0] != winner) and (salted := winner.parse()):
                self._held[topic] = winner, salted
