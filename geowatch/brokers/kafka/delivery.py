"""Getting batches acknowledged by all replicas, once each and in order.

A partition has one batch in flight at a time. A batch whose fate is unknown is sent again under the
same stamp, so the broker drops the copy.
"""

import asyncio
import time
from collections import defaultdict, deque

from aiokafka import errors as kafka
from aiokafka.protocol.produce import ProduceRequest
from aiokafka.protocol.transaction import InitProducerIdRequest

from geowatch.brokers.errors import BrokerDown, BrokerError, LoginFailed, TooLarge
from geowatch.brokers.kafka.client.cluster import Cluster
from geowatch.brokers.kafka.client.retry import RetriableError, timely_answers
from geowatch.brokers.kafka.errors import Right, denied, missing
from geowatch.brokers.kafka.packing import Packed, Stamp, halves

REQUEST_BYTES = 8 << 20
ALL_REPLICAS = -1

_STAMP_REJECTED = (
    kafka.OutOfOrderSequenceNumber.errno,
    kafka.InvalidProducerEpoch.errno,
    kafka.UnknownProducerId.errno,
)

Queues = dict[int, deque[Packed]]
Receipts = dict[int, list[range]]


class Delivery:
    """One topic's idempotent producer. It serves one `deliver` at a time."""

    def __init__(self, cluster: Cluster, topic: str) -> None:
        self._cluster = cluster
        self._topic = topic
        self._unused: Stamp | None = None
        self._stamps: dict[int, Stamp] = {}

    async def deliver(self, queues: Queues) -> Receipts:
        """The offsets that each partition's records got. Gives up after a timeout without progress."""
        receipts: Receipts = defaultdict(list)
        patience = self._cluster.settings.timeout
        deadline, pause = time.monotonic() + patience, 0.02
        try:
            while queues:
                before = sum(map(len, receipts.values()))
                failure = await self._round(queues, receipts)
                if sum(map(len, receipts.values())) > before:
                    deadline = time.monotonic() + patience
                if failure is not None:
                    if not self._may_pass(failure) or time.monotonic() + pause > deadline:
                        raise failure
                    self._cluster.forget(self._topic)
                    await asyncio.sleep(pause)
                    pause = min(2 * pause, 0.5)
        except BaseException:
            # The broker may hold a batch under these stamps, and would drop the next one as its copy.
            self._unused, self._stamps = None, {}
            raise
        return receipts

    def _may_pass(self, failure: BrokerError) -> bool:
        lasting = isinstance(failure, LoginFailed) or self._cluster.connections.closed
        return isinstance(failure, BrokerDown) and not lasting

    async def _round(self, queues: Queues, receipts: Receipts) -> BrokerError | None:
        """Send each partition's next batch. Returns the worst failure."""
        try:
            led = await self._by_leader(queues)
        except BrokerError as error:
            return error
        leaderless = led.pop(-1, None)
        sends = {node: self._send(node, numbers, queues, receipts) for node, numbers in led.items()}
        failures = list((await timely_answers(sends, grace=None))[1].values())
        if leaderless and not led:
            failures.append(
                RetriableError(f"Partition {leaderless[0]} of topic {self._topic} has no leader.")
            )
        return min(failures, key=self._may_pass, default=None)

    async def _by_leader(self, queues: Queues) -> dict[int, list[int]]:
        leaders = (await self._cluster.layout(self._topic, "Write")).leaders
        led = defaultdict(list)
        for number in queues:
            if number not in leaders:
                raise missing(self._topic, number)
            if number not in self._stamps:
                self._unused = self._stamps[number] = self._unused or await self._new_producer()
            led[leaders[number]].append(number)
        return led

    async def _new_producer(self) -> Stamp:
        reply = await self._cluster.ask_any(InitProducerIdRequest(None, 60_000))
        if reply.error_code == kafka.ClusterAuthorizationFailedError.errno:
            raise denied(self._cluster.settings, Right("Write", "topic", self._topic))
        if reply.error_code:
            raise self._cluster.failure(reply.error_code, "Write", topic=self._topic)
        return Stamp(reply.producer_id, reply.producer_epoch, 0)

    async def _send(self, node: int, numbers: list[int], queues: Queues, receipts: Receipts) -> None:
        batches, size = [], 0
        for number in numbers:
            batches.append((number, queues[number][0].stamped(self._stamps[number])))
            if (size := size + len(batches[-1][1])) >= REQUEST_BYTES:
                break
        timeout_ms = round(self._cluster.settings.timeout * 1000)
        request = ProduceRequest(None, ALL_REPLICAS, timeout_ms, [(self._topic, batches)])
        reply = await self._cluster.ask(node, request, "records")
        results = [row[:3] for _, rows in reply.topics for row in rows]
        failures = [failure for row in results if (failure := self._account(queues, receipts, *row))]
        if failures:
            raise min(failures, key=self._may_pass)
        if not results:
            raise RetriableError(f"Kafka did not acknowledge the records for topic {self._topic}.")

    def _account(
        self, queues: Queues, receipts: Receipts, number: int, code: int, offset: int
    ) -> BrokerError | None:
        queue = queues[number]
        count = len(queue[0].records)
        if code in (0, kafka.DuplicateSequenceNumber.errno):
            self._stamps[number] = self._stamps[number].after(count)
            receipts[number].append(range(offset, offset + count))
            queue.popleft()
            if not queue:
                del queues[number]
            return None
        if code in _STAMP_REJECTED:
            # The topic was made anew, or the broker has forgotten this producer.
            self._unused = None
            del self._stamps[number]
            return RetriableError(f"Kafka no longer knows this producer on topic {self._topic}.")
        failure = self._cluster.failure(code, "Write", topic=self._topic)
        if isinstance(failure, TooLarge) and count > 1:
            queue.extendleft(reversed(halves(self._topic, queue.popleft(), None)))
            return None
        return failure
