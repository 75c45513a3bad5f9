"""The examples in docs/producers.md, run as they stand but for the addresses."""

import ast
import inspect
import re

import aiokafka
import confluent_kafka
import pytest

from geowatch.brokers import Partition
from geowatch.keys.partitioners import PARTITIONERS
from geowatch.routing import follower
from tests.support.machine import ROOT
from tests.support.salting import CELL, POINT, moved, put
from tests.support.waiting import eventually

PAGE = (ROOT / "docs" / "producers.md").read_text()
ASYNC, BLOCKING, HTTP, REDIS = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
EVENT = (*POINT, "bus-1", b"{}")
KEY = f"{CELL}:3".encode()


@pytest.fixture(autouse=True)
async def salted_topic(backend, broker, name, monkeypatch):
    monkeypatch.setattr(follower, "START_SECONDS", 90)
    for constructor in (follower.Follower.kafka, follower.Follower.redis):
        monkeypatch.setitem(constructor.__kwdefaults__, "salted_topic", f"{name}.sets")
    backend.create_topic(name, 12)
    await broker.create_topic(f"{name}.sets", 1, compacted=True)
    await put(broker, f"{name}.sets", moved(3, version=1, topic=name))


async def run(example, topic, address, **names):
    assert len([line for line in example.splitlines() if line]) == 5
    example, addresses = re.subn(r'"[a-z:/]*localhost:[0-9/]+"', repr(address), example)
    assert addresses == 1
    code = compile(example.replace("spatial.raw", topic), "example", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    if inspect.isawaitable(running := eval(code, {"events": [EVENT], **names})):
        await running


async def keys_in(broker, topic, partitioner):
    run = await broker.read(Partition(topic, PARTITIONERS[partitioner](KEY, 12)), 0, wait=5)
    return [record.key for record in run.records]


@pytest.mark.parametrize("backend", ["kafka"], indirect=True)
async def test_the_async_example(backend, broker, name):
    async def events():
        yield EVENT

    async with aiokafka.AIOKafkaProducer(bootstrap_servers=backend.bootstrap) as producer:
        await run(ASYNC, name, backend.bootstrap, producer=producer, events=events())
    assert await eventually(lambda: keys_in(broker, name, "murmur2")) == [KEY]


@pytest.mark.parametrize("backend", ["kafka"], indirect=True)
@pytest.mark.parametrize("example", [BLOCKING, HTTP], ids=["from the topic", "over HTTP"])
async def test_the_blocking_examples(backend, broker, name, start_exporter, example):
    address, token = backend.bootstrap, None
    if example is HTTP:
        config = f'{backend.config}[salting]\ntopic = "{name}.sets"\n[[streams]]\ntopic = "{name}"\n'
        exporter = start_exporter(config)
        address, token = exporter.url, exporter.token
    producer = confluent_kafka.Producer({"bootstrap.servers": backend.bootstrap, "enable.idempotence": True})
    await run(example, name, address, producer=producer, token=token)
    assert producer.flush(90) == 0
    assert await eventually(lambda: keys_in(broker, name, "crc32")) == [KEY]


@pytest.mark.parametrize("backend", ["redis"], indirect=True)
async def test_the_redis_example(backend, broker, name):
    with backend.client() as client:
        await run(REDIS, name, backend.url, redis=client)
    assert await keys_in(broker, name, "murmur2") == [KEY]
