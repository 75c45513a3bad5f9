"""Simulates the downstream consumer group, with a fixed capacity on each partition.

It uses the brokers' own clients, because each partition must advance at its own rate. It simulates one
consumer for each partition, so it never joins as a single member that owns them all: the verdict would blame
that member.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable

from geowatch.brokers import BrokerSettings
from geowatch.config.kafka import KafkaSettings
from geowatch.config.redis import RedisSettings
from geowatch.demo.broker import PARTITIONS
from geowatch.tasks import cancel_and_wait

HEADROOM = 1.5
"""The capacity on each partition, as a multiple of an even share of the traffic. Only skew exceeds it."""

_TICK = 0.33
_PAUSE_AFTER_ERROR = 1.0
_CLOSE_SECONDS = 3.0

Work = Callable[[int], Awaitable[None]]
"""Read and commit up to this many records on every partition."""


async def consume(broker: BrokerSettings, topic: str, group: str, capacity: float) -> None:
    """Consume `capacity` records a second on each partition until cancelled. Reconnect after errors."""
    while True:
        if broker.kafka is not None:
            member = _kafka_member(broker.kafka, topic, group)
        else:
            assert broker.redis is not None
            member = _redis_member(broker.redis, topic, group)
        async with member as work:
            await _throttle(work, capacity)
        await asyncio.sleep(_PAUSE_AFTER_ERROR)


async def _throttle(work: Work, capacity: float) -> None:
    allowance, last = 0.0, time.monotonic()
    while True:
        await asyncio.sleep(_TICK)
        now = time.monotonic()
        # A busy machine delays ticks. Catch up on a few, so that the capacity stays as stated.
        allowance += capacity * min(now - last, 10 * _TICK)
        last = now
        if records := int(allowance):
            await work(records)
            allowance -= records


@contextlib.asynccontextmanager
async def _kafka_member(settings: KafkaSettings, topic: str, group: str) -> AsyncIterator[Work]:
    from aiokafka import AIOKafkaConsumer, TopicPartition
    from aiokafka.errors import KafkaError

    consumer = AIOKafkaConsumer(
        bootstrap_servers=settings.bootstrap,
        group_id=group,
        client_id="dispatch",
        auto_offset_reset="earliest",
        enable_auto_commit=False,
        fetch_max_wait_ms=200,
    )
    # Fetching runs ahead of the work, as in a real client. A record is committed once it is processed.
    fetched: dict[TopicPartition, int] = {}
    finished: dict[TopicPartition, int] = {}

    async def fetch() -> None:
        await consumer.start()
        consumer.assign([TopicPartition(topic, number) for number in range(PARTITIONS)])
        while True:
            for partition, records in (await consumer.getmany(timeout_ms=1000)).items():
                finished.setdefault(partition, records[0].offset)
                fetched[partition] = records[-1].offset + 1

    async def work(limit: int) -> None:
        if fetching.done():
            fetching.result()
        offsets = {
            partition: min(offset + limit, fetched[partition])
            for partition, offset in finished.items()
            if offset < fetched[partition]
        }
        if offsets:
            await consumer.commit(offsets)
            finished.update(offsets)

    fetching = asyncio.create_task(fetch())
    try:
        with contextlib.suppress(KafkaError, OSError):
            yield work
    finally:
        await cancel_and_wait([fetching])
        with contextlib.suppress(KafkaError, OSError):
            await asyncio.wait_for(consumer.stop(), _CLOSE_SECONDS)


@contextlib.asynccontextmanager
async def _redis_member(settings: RedisSettings, topic: str, group: str) -> AsyncIterator[Work]:
    import redis.asyncio as redis

    from geowatch.brokers.redis.topics import key_of

    streams = [key_of(topic, shard) for shard in range(PARTITIONS)]
    client = redis.Redis.from_url(settings.url, protocol=2)
    joined = False

    async def work(limit: int) -> None:
        nonlocal joined
        async with client.pipeline(transaction=False) as pipeline:
            for shard, stream in enumerate(streams):
                if not joined:
                    pipeline.xgroup_create(stream, group, id="0")
                pipeline.xreadgroup(group, f"dispatch-{shard}", {stream: ">"}, count=limit, noack=True)
            # Ignore errors the first time: the group may already exist.
            await pipeline.execute(raise_on_error=joined)
        joined = True

    try:
        with contextlib.suppress(redis.RedisError, OSError):
            yield work
    finally:
        await client.aclose()
