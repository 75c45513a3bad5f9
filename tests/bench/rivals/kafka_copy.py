"""A copy in whole batches with aiokafka, under the same guarantees, that looks at no event."""

import asyncio
import json
import sys

import uvloop
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer


async def main(bootstrap, source, output, **_):
    consumer = AIOKafkaConsumer(
        source,
        bootstrap_servers=bootstrap,
        group_id=output,
        auto_offset_reset="earliest",
        enable_auto_commit=False,
        isolation_level="read_committed",
    )
    producer = AIOKafkaProducer(
        bootstrap_servers=bootstrap,
        enable_idempotence=True,
        compression_type="zstd",
        max_batch_size=512 << 10,
    )
    async with consumer, producer:
        while True:
            deliveries = []
            for (_, partition), records in (await consumer.getmany(timeout_ms=500, max_records=5000)).items():
                for batch in _batches(producer, records):
                    deliveries.append(await producer.send_batch(batch, output, partition=partition))
            if deliveries:
                await asyncio.gather(*deliveries)
                await consumer.commit()


def _batches(producer, records):
    batch = producer.create_batch()
    for record in records:
        if batch.append(key=record.key, value=record.value, timestamp=record.timestamp) is None:
            yield batch
            batch = producer.create_batch()
            batch.append(key=record.key, value=record.value, timestamp=record.timestamp)
    yield batch


if __name__ == "__main__":
    uvloop.run(main(**json.loads(sys.argv[1])))
