"""The same verdicts on Redis Streams."""

import asyncio

import pytest

from geowatch.brokers import ProducerRecord
from tests.support.waiting import eventually
from tests.support.watching import QUICK, group_state


@pytest.mark.parametrize("backend", ["redis"], indirect=True)
async def test_verdicts_on_redis(backend, broker, name, start_exporter):
    await broker.create_topic(name, 4)
    client = backend.client()
    for number in range(4):
        client.xgroup_create(f"{name}:{number}", "g", 0)
    section = f"{backend.config}member_timeout = 3\n{QUICK.replace('stall_after = 2', 'stall_after = 6')}"
    exporter = await asyncio.to_thread(start_exporter, f'{section}[[streams]]\ntopic = "{name}"\n')

    async def tick(verdict, arrivals, capacity):
        records = [
            ProducerRecord(b"k", b"{}", partition=n) for n, count in enumerate(arrivals) for _ in range(count)
        ]
        await broker.write(name, records)
        for number in range(4 if capacity else 0):
            client.xreadgroup("g", f"worker-{number}", {f"{name}:{number}": ">"}, count=capacity, noack=True)
        group = group_state(exporter, name, "g")
        return group if group and group["verdict"] == verdict else None

    await eventually(lambda: tick("healthy", [5] * 4, 100))
    group = await eventually(lambda: tick("skewed", [5, 5, 60, 5], 15))
    assert "Partition 2 is" in group["summary"]
    await eventually(lambda: tick("stopped", [1] * 4, 0))
