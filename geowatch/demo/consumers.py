"""The downstream consumer group, with a fixed capacity on each partition.

It uses the brokers' own clients, as a user's service would: each partition has to go at its own
pace, which a consumer, committing whole takes, cannot do. It stands for a consumer on each partition,
so it never shows the broker one member that owns them all: the verdict would blame that member.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable

from geowatch.brokers import BrokerSettings
from geowatch.config.kafka import KafkaSettings
from geowatch.config.redis import RedisSettings
from geowatch.demo.script import PARTITIONS
from geowatch.tasks import cancel_and_wait

_TICK = 0.33
_PAUSE_AFTER_ERROR = 1.0
_CLOSE_SECONDS = 3.0

Work = Callable[[int], Awaitable[None]]
"""Read and commit up to so many records on every partition."""


async def consume(broker: BrokerSettings, topic: str, group: str, capacity: float) -> None:
    """`capacity` is records a second on each partition. Runs until cancelled, through outages too."""
    while True:
        if broker.kafka is not None:
            member = _kafka_member(broker.kafka, topic, group)
        else:
            assert broker.redis is not None
            member = _redis_member(broker.redis, topic, group)
        async with member as work:
            await _pace(work, capacity)
        await asyncio.sleep(_PAUSE_AFTER_ERROR)


async def _pace(work: Work, capacity: float) -> None:
    allowance, last = 0.0, time.monotonic()
    while True:
        await asyncio.sleep(_TICK)
        now = time.monotonic()
        # A busy machine delays ticks; making up for a few keeps the capacity what it is said to be.
        allowance += capacity * min(now - last, 10 * _TICK)
        last = now
        if whole := int(allowance):
            await work(whole)
            allowance -= whole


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
    # Fetching runs ahead of the work, as in a real client. A record is committed once its turn is over.
    fetched: dict[TopicPartition, int] = {}
    finished: dict[TopicPartition, int] = {}

    async def fetch() -> None:
        await consumer.start()
        consumer.assign([TopicPartition(topic, number) for number in range(PARTITIONS)])
        while True:
            for partition, records in (await consumer.getmany(timeout_ms=1000)).items():
                finished.setdefault(partition, records[0].offset)
                fetched[partition] = records[-1].offset + 1

    async def work(most: int) -> None:
        if fetching.done():
            fetching.result()
        moved = {
            partition: min(offset + most, fetched[partition])
            for partition, offset in finished.items()
            if offset < fetched[partition]
        }
        if moved:
            await consumer.commit(moved)
            finished.update(moved)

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

    async def work(most: int) -> None:
        nonlocal joined
        async with client.pipeline(transaction=False) as pipeline:
            for shard, stream in enumerate(streams):
                if not joined:
                    pipeline.xgroup_create(stream, group, id="0")
                pipeline.xreadgroup(group, f"dispatch-{shard}", {stream: ">"}, count=most, noack=True)
            # Only a group that is there already makes a command fail.
            await pipeline.execute(raise_on_error=joined)
        joined = True

    try:
        with contextlib.suppress(redis.RedisError, OSError):
            yield work
    finally:
        await client.aclose()
