"""Fetches the first unread record, if the polls cannot tell whether there is one or how old it is."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from exporter.monitor.poller import Calls
from geowatch.brokers import Broker, BrokerDown, BrokerError, HeadRecord, Partition, Watermarks

MAX_LOOKUPS = 2000
MAX_ROUNDS = 32
"""A round asks about one position in each partition, so groups that share a topic need one each."""
RETRY_POLLS = 12


class LookupKey(NamedTuple):
    partition: Partition
    position: int


class LookupResult(NamedTuple):
    timestamp_ms: int | None = None
    empty_until: int = 0
    """The log's end when it last held no record from the spot on."""
    found: bool = False


UNSEEN = LookupResult()


class Refusal(NamedTuple):
    why: str
    until_poll: int


class Lookups:
    """Answers are kept while some group stands at the spot, so a stuck partition costs one fetch."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._calls = Calls[int, dict[Partition, HeadRecord]]()
        self._polls = 0
        self.sightings: dict[LookupKey, LookupResult] = {}
        self.refusals: dict[str, Refusal] = {}
        """The topics that are left alone for a while: a broker logs each request that it denies."""

    async def close(self) -> None:
        await self._calls.close()

    def forget(self, topic: str) -> None:
        self.sightings = {
            spot: seen for spot, seen in self.sightings.items() if spot.partition.topic != topic
        }

    def choose(
        self, doubts: Mapping[LookupKey, int], logs: Mapping[Partition, Watermarks]
    ) -> list[LookupKey]:
        """Once a poll. `doubts` gives the lag at each spot, and the largest come first."""
        self.sightings = {spot: seen for spot, seen in self.sightings.items() if spot in doubts}
        self._polls += 1
        self.refusals = {topic: one for topic, one in self.refusals.items() if one.until_poll > self._polls}
        wanted = [spot for spot in doubts if self._is_open(spot, logs[spot.partition])]
        return sorted(wanted, key=doubts.__getitem__, reverse=True)[:MAX_LOOKUPS]

    async def look(
        self, spots: Sequence[LookupKey], logs: Mapping[Partition, Watermarks], budget: int, patience: float
    ) -> None:
        if not spots or not budget:
            return
        rounds = _in_rounds(spots)
        share = budget / sum(map(len, rounds))
        calls = {
            number: partial(self._broker.head_records, positions, max(int(share * len(positions)), 1))
            for number, positions in enumerate(rounds)
        }
        for number, answer in (await self._calls.make(calls, patience)).items():
            if not isinstance(answer, BrokerError):
                for partition, waiting in answer.items():
                    self._note(LookupKey(partition, rounds[number][partition]), waiting, logs[partition])
            elif not isinstance(answer, BrokerDown):
                for partition in rounds[number]:
                    self._rest(partition.topic, str(answer))

    def _rest(self, topic: str, why: str) -> None:
        self.refusals[topic] = Refusal(why, self._polls + RETRY_POLLS)

    def _is_open(self, spot: LookupKey, log: Watermarks) -> bool:
        seen = self.sightings.get(spot, UNSEEN)
        return not seen.found and seen.empty_until != log.end and spot.partition.topic not in self.refusals

    def _note(self, spot: LookupKey, waiting: HeadRecord, log: Watermarks) -> None:
        if waiting.refusal:
            self._rest(spot.partition.topic, waiting.refusal)
        elif waiting.exists:
            earlier = self.sightings.get(spot, UNSEEN)
            self.sightings[spot] = LookupResult(waiting.timestamp_ms, earlier.empty_until, found=True)
        else:
            self.sightings[spot] = LookupResult(empty_until=log.end)


def _in_rounds(spots: Iterable[LookupKey]) -> list[dict[Partition, int]]:
    rounds: list[dict[Partition, int]] = []
    for partition, position in spots:
        free = next((positions for positions in rounds if partition not in positions), None)
        if free is not None:
            free[partition] = position
        elif len(rounds) < MAX_ROUNDS:
            rounds.append({partition: position})
    return rounds
