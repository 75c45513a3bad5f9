"""Reading the topic that holds the salted sets."""

import asyncio

from geowatch.brokers import Broker, BrokerDown, Partition, Watermarks
from geowatch.keys.salted import SaltedSet
from geowatch.keys.stored import DEFAULT_TOPIC, FORMAT, StoredSet, StoredSets
from geowatch.text import printable

# The first change creates the topic, so its absence is looked at again soon.
_ABSENT_PAUSE = 0.5


class SaltedLog:
    """What the topic says, as of the last `catch_up`.

    A set gives way only to another readable set: not to an outage, a damaged record, or the loss
    of the topic.
    """

    def __init__(self, broker: Broker, name: str = DEFAULT_TOPIC, only: str | None = None) -> None:
        self.partition = Partition(name, 0)
        self.ledger = StoredSets(only)
        self.exists: bool | None = None
        """None until the first `catch_up` has succeeded."""
        self._broker = broker
        self._only = only
        self._identity: str | None = None
        self._position = 0
        self._held: dict[str, tuple[StoredSet, SaltedSet]] = {}
        self._reading = asyncio.Lock()

    def current(self, topic: str) -> SaltedSet:
        held = self._held.get(topic)
        return SaltedSet(topic=topic) if held is None else held[1]

    def has_read(self, position: int) -> bool:
        return position < self._position

    def problem(self, topic: str) -> str | None:
        """Why the set in use may not be the one that was last written."""
        name, version = self.partition.topic, self.current(topic).version
        for stored in self.ledger.unread(topic):
            record = f"The record with key {printable(stored.key or b'', 300)} in {name}"
            if stored.newer_format:
                return (
                    f"{record} has format {stored.format}, and this release reads format {FORMAT}, so "
                    f"version {version} stays in use. Upgrade geowatch, or write a tombstone for that key."
                )
            return f"{record} is damaged, so version {version} stays in use. The next change replaces it."
        if version and (not self.exists or self.ledger.winner(topic) is None):
            return (
                f"{name} no longer shows the salted set of {topic}. Version {version} is held in memory, "
                "and whatever starts now will not find it. The next change stores it again."
            )
        return None

    async def catch_up(self) -> None:
        """Read all that was written before this call."""
        async with self._reading:
            name = self.partition.topic
            topic = (await self._broker.topics([name])).get(name)
            if topic is not None:
                log = (await self._broker.watermarks([name])).get(self.partition)
                if log is None:
                    raise BrokerDown(f"{name} does not answer: its partition may have no leader.")
                await self._read(log, topic.identity)
            self.exists = topic is not None

    async def wait(self, seconds: float) -> None:
        """Return when there may be something new, or after `seconds`."""
        if self.exists:
            await self._broker.read(self.partition, self._position, max_bytes=1, wait=seconds)
        else:
            await asyncio.sleep(min(seconds, _ABSENT_PAUSE))

    async def _read(self, log: Watermarks, identity: str | None) -> None:
        recreated = identity != self._identity or log.end_position < self._position
        ledger, position = (StoredSets(self._only), 0) if recreated else (self.ledger, self._position)
        position = max(position, log.start_position)
        news = []
        while position < log.end_position:
            run = await self._broker.read(self.partition, position)
            if run.next_position <= position:
                break
            news += run.records
            position = run.next_position
        # Nothing changes until all is read, so that a failure midway leaves no old version in force.
        shortened = ledger.forget_before(log.start_position)
        for record in news:
            ledger.add(record.position, record.key, record.value)
        self.ledger, self._position, self._identity = ledger, position, identity
        if news or shortened:
            self._elect()

    def _elect(self) -> None:
        for topic in self.ledger.topics():
            winner, held = self.ledger.winner(topic), self._held.get(topic)
            if winner is not None and (held is None or held[0] != winner) and (salted := winner.parse()):
                self._held[topic] = winner, salted
