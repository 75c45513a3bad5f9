"""A member of a Kafka consumer group that commits only what has been acknowledged."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from typing import Protocol

from aiokafka.errors import CommitFailedError, KafkaError

from geowatch.brokers.consumer import Batch, GroupConsumer
from geowatch.brokers.errors import BrokerDown
from geowatch.brokers.kafka.client.cluster import Cluster
from geowatch.brokers.kafka.errors import translate
from geowatch.brokers.kafka.protocol.metadata import TopicMetadata
from geowatch.brokers.kafka.relay_intake import Intake
from geowatch.brokers.kafka.relay_seat import Seat
from geowatch.brokers.types import Commit, Partition, ProducerRecord, Written
from geowatch.config.kafka import KafkaSettings

LAYOUT_SECONDS = 5.0
"""Added partitions, and a topic made anew, are noticed within this time."""
HEARTBEAT_TURN = 0.01
"""A heartbeat needs several turns of the event loop, so one `sleep(0)` would not do."""


class _Broker(Protocol):
    """The part of `KafkaBroker` that the consumer uses. Importing that class would make a cycle."""

    settings: KafkaSettings
    cluster: Cluster

    async def write(self, topic: str, records: Sequence[ProducerRecord]) -> list[Written]: ...

    async def commits(self, group: str, topics: Collection[str]) -> dict[Partition, Commit]: ...


class KafkaGroupConsumer(GroupConsumer):
    """No two running consumers of a group may share a `member` name.

    A consumer under the name of one that died takes over its partitions at once, without a rebalance.
    """

    def __init__(self, broker: _Broker, topic: str, group: str, member: str) -> None:
        self._broker, self._topic, self._group, self._member = broker, topic, group, member
        self._seat: Seat | None = None
        self._joined_for: tuple[str | None, int] | None = None
        self._intake: Intake | None = None
        self._intake_round = -1
        self._taken: dict[int, int] = {}

    async def poll(self, wait: float) -> list[Batch]:
        if self._taken:
            await self.rewind()
        deadline = time.monotonic() + wait
        async with self._rewinding():
            while True:
                layout = await self._broker.cluster.layout(self._topic, "Read", LAYOUT_SECONDS)
                seat = await self._seated(layout)
                intake = await self._intake_for(seat)
                fetches = []
                if intake is not None:
                    batches = intake.batches()
                    fetches = intake.fetch(layout.leaders)
                    if moved := intake.moved():
                        self._taken = moved
                        seat.hands_free.clear()
                        return batches
                if (left := deadline - time.monotonic()) <= 0:
                    return []
                await asyncio.wait(
                    [*fetches, seat.changed], timeout=left, return_when=asyncio.FIRST_COMPLETED
                )

    async def heartbeat(self) -> None:
        await asyncio.sleep(HEARTBEAT_TURN)

    async def produce(self, topic: str, records: Sequence[ProducerRecord]) -> None:
        await self._broker.write(topic, records)

    async def produce_and_commit(self, outcomes: Mapping[str, Sequence[ProducerRecord]]) -> None:
        async with self._rewinding():
            await self._write(outcomes)
            await self._commit()

    async def rewind(self) -> None:
        intake, self._intake, self._taken = self._intake, None, {}
        if self._seat is not None:
            self._seat.hands_free.set()
        if intake is not None:
            await intake.close()

    async def close(self) -> None:
        await self._leave(for_good=True)

    async def _write(self, outcomes: Mapping[str, Sequence[ProducerRecord]]) -> None:
        """Every write has ended before an error is raised, so none can land behind a later one."""
        writes = [self._broker.write(topic, records) for topic, records in outcomes.items() if records]
        for result in await asyncio.gather(*writes, return_exceptions=True):
            if isinstance(result, BaseException):
                raise result

    async def _commit(self) -> None:
        if self._taken and self._seat is not None:
            async with asyncio.timeout(self._broker.settings.timeout):
                await self._seat.commit(self._taken)
            self._taken = {}
            self._seat.hands_free.set()

    async def _seated(self, layout: TopicMetadata) -> Seat:
        shape = layout.identity, len(layout.leaders)
        if shape != self._joined_for:
            await self._leave(for_good=True)
            self._joined_for = shape
        if self._seat is None:
            self._seat = Seat(self._broker.settings, self._topic, self._group, self._member)
        async with asyncio.timeout(self._broker.settings.timeout):
            await self._seat.keep()
        return self._seat

    async def _intake_for(self, seat: Seat) -> Intake | None:
        """None while the group forms. Each assignment starts at the group's commits."""
        if self._intake is not None and self._intake_round == seat.round:
            return self._intake
        await self.rewind()
        assigned, started = seat.partitions, seat.round
        if not assigned:
            return None
        commits = await self._broker.commits(self._group, [self._topic])
        if seat.round == started:
            committed = {partition.number: commit.position for partition, commit in commits.items()}
            positions = {number: committed.get(number) for number in assigned}
            self._intake, self._intake_round = Intake(self._broker.cluster, self._topic, positions), started
        return self._intake

    async def _leave(self, *, for_good: bool) -> None:
        await self.rewind()
        seat, self._seat = self._seat, None
        if seat is not None:
            await seat.leave(for_good=for_good)

    @contextlib.asynccontextmanager
    async def _rewinding(self) -> AsyncIterator[None]:
        """Any failure gives back what was taken; one of the group protocol also renews the seat."""
        try:
            yield
            return
        except CommitFailedError:
            await self.rewind()
            failure = f"Group {self._group} went on without this member, so the batch in hand is read again."
            raise BrokerDown(failure) from None
        except (KafkaError, OSError) as error:
            settings = self._broker.settings
            translated = translate(error, settings, topic=self._topic, group=self._group, operation="Read")
        except BaseException:
            await self.rewind()
            raise
        await self._leave(for_good=False)
        raise translated.with_traceback(None)
