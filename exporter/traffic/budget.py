"""One budget of bytes a second, shared out among the partitions of every topic."""

from collections.abc import Mapping
from random import Random

from exporter.traffic.settings import SamplerSettings
from geowatch.brokers import Partition

RUN = 64
"""Records a fetch."""
MOST_RECORDS = 160_000
"""In one window, over all topics. It bounds memory, whatever the number of distinct keys."""

_EVEN_PART = 0.2
"""Shared evenly rather than by rate, so that a small topic is still seen beside a huge one."""
_SECONDS_SAVED = 2
"""How much unspent budget is kept, unless one poll earns more. A quiet hour buys no burst."""


class Budget:
    """One balance of bytes. Each partition saves up its share of it until it can afford a fetch.

    A fetch also costs processor time and memory, so none is charged less than the budget over the
    allowed fetches a second.
    """

    def __init__(self, settings: SamplerSettings, random: Random) -> None:
        self.settings = settings
        self._random = random
        self._balance = 0.0
        self._savings: dict[Partition, float] = {}
        """In fetches."""
        self._costs: dict[str, float] = {}
        """What a fetch has lately cost on each topic."""

    def grant(self, written: Mapping[Partition, int], seconds: float) -> dict[Partition, int]:
        """The fetches that each partition can afford, given its records of the last `seconds`."""
        rate = self.settings.bytes_per_second
        most = rate * max(min(seconds, self.settings.window), _SECONDS_SAVED)
        self._balance = min(self._balance + rate * seconds, most)
        total, least = sum(written.values()), self._least_cost
        granted = {}
        for partition, count in written.items():
            share = (1 - _EVEN_PART) * count / total + _EVEN_PART / len(written)
            earned = max(self._balance, 0) * share / max(self._costs.get(partition.topic, 0), least)
            saved = self._savings.get(partition)
            # Starting at random keeps partitions of equal rate from all coming due at once.
            saved = (self._random.random() if saved is None else saved) + earned
            self._savings[partition] = saved % 1
            if fetches := int(saved):
                granted[partition] = fetches
        return granted

    @property
    def _least_cost(self) -> float:
        fetches = min(self.settings.fetches_per_second, MOST_RECORDS / RUN / self.settings.window)
        return self.settings.bytes_per_second / fetches

    def knows_cost(self, topic: str) -> bool:
        return topic in self._costs

    def reserve(self, topic: str) -> float | None:
        """Set aside what a fetch is expected to cost; None when the budget is spent."""
        if self._balance <= 0:
            return None
        expected = max(self._costs.get(topic, 0), self._least_cost)
        self._balance -= expected
        return expected

    def charge(self, topic: str, reserved: float, fetched_bytes: int) -> None:
        self._balance += reserved - max(fetched_bytes, self._least_cost)
        if fetched_bytes:
            self._costs[topic] = 0.8 * self._costs.get(topic, fetched_bytes) + 0.2 * fetched_bytes

    def forget(self, topic: str) -> None:
        self._costs.pop(topic, None)
        self._savings = {partition: n for partition, n in self._savings.items() if partition.topic != topic}
