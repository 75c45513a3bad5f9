"""Asks the broker what the offsets cannot show: a group's first unread record, and who owns a transaction."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from exporter.monitor.calls import Calls
from geowatch.brokers import Broker, BrokerDown, BrokerError, HeadRecord, Partition
from geowatch.brokers.types import OpenTransaction

MAX_LOOKUPS = 2000
MAX_ROUNDS = 32
"""A round asks about one position in each partition, so groups that share a topic need one each."""
RETRY_POLLS = 12


class Lookup(NamedTuple):
    partition: Partition
    position: int
    on_answer: Callable[[bool, int | None], None]
    """It is told whether there is a record, and its timestamp. It is not called if the broker cannot tell."""


class Refusal(NamedTuple):
    reason: str
    until_poll: int


class Lookups:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._head_calls = Calls[dict[Partition, HeadRecord]]()
        self._transaction_calls = Calls[dict[Partition, OpenTransaction]]()
        self._polls = 0
        self._transactions_asked: dict[tuple[Partition, int], int] = {}
        self.transactions: dict[Partition, OpenTransaction] = {}
        self.refusals: dict[str, Refusal] = {}
        """The topics that are not read for a while, because a broker logs each request that it denies."""

    async def close(self) -> None:
        await self._head_calls.close()
        await self._transaction_calls.close()

    def start_poll(self) -> None:
        self._polls += 1
        self.refusals = {
            topic: refusal for topic, refusal in self.refusals.items() if refusal.until_poll > self._polls
        }

    async def fetch_heads(self, lookups: Sequence[Lookup], budget: int, timeout: float) -> None:
        """Fetch at most about `budget` bytes, for the first lookups first."""
        rounds = _in_rounds(lookups)
        calls = {}
        for number, chosen in enumerate(rounds):
            positions = {partition: lookup.position for partition, lookup in chosen.items()}
            max_bytes = max(budget * len(chosen) // sum(map(len, rounds)), 1)
            calls[number] = partial(self._broker.head_records, positions, max_bytes)
        for number, answer in (await self._head_calls.make_all(calls, timeout)).items():
            if not isinstance(answer, BrokerError):
                for partition, head in answer.items():
                    if head.refusal:
                        self._refuse(partition.topic, head.refusal)
                    else:
                        rounds[number][partition].on_answer(head.exists, head.timestamp_ms)
            elif not isinstance(answer, BrokerDown):
                for partition in rounds[number]:
                    self._refuse(partition.topic, str(answer))

    async def name_transactions(self, first_offsets: dict[Partition, int], timeout: float) -> None:
        """Find the producers of the transactions that start at these offsets, unless they are known."""
        self.transactions = {
            partition: transaction
            for partition, transaction in self.transactions.items()
            if first_offsets.get(partition) == transaction.first_offset
        }
        self._transactions_asked = {
            key: poll for key, poll in self._transactions_asked.items() if self._polls - poll < RETRY_POLLS
        }
        unnamed = {key for key in first_offsets.items() if key[0] not in self.transactions}
        if unnamed := unnamed - self._transactions_asked.keys():
            self._transactions_asked |= dict.fromkeys(unnamed, self._polls)
            call = partial(self._broker.open_transactions, [partition for partition, _ in unnamed])
            answer = await self._transaction_calls.make(call, timeout)
            if not isinstance(answer, BrokerError):
                self.transactions |= answer

    def _refuse(self, topic: str, reason: str) -> None:
        self.refusals[topic] = Refusal(reason, self._polls + RETRY_POLLS)


def _in_rounds(lookups: Iterable[Lookup]) -> list[dict[Partition, Lookup]]:
    """Divide the lookups so that no round has a partition twice. Repeats of a position are dropped."""
    rounds: list[dict[Partition, Lookup]] = []
    positions: dict[Partition, set[int]] = {}
    for lookup in lookups:
        taken = positions.setdefault(lookup.partition, set())
        if lookup.position not in taken and len(taken) < MAX_ROUNDS:
            if len(taken) == len(rounds):
                rounds.append({})
            rounds[len(taken)][lookup.partition] = lookup
            taken.add(lookup.position)
    return rounds
