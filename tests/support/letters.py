"""Makes dead letters as three tools write them, and runs the dead-letter service inside a test."""

import asyncio
import contextlib
import json
import tomllib

from aiohttp import web

from exporter.deadletters.service import DeadLetters
from exporter.http.api import Api
from exporter.monitor.service import Monitor
from exporter.validator.supervisor.service import Validator
from geowatch.api.client import Client
from geowatch.api.deadletters import PageQuery, ReplayRequest
from geowatch.api.endpoint import Endpoint
from geowatch.brokers import BrokerSettings, Partition, ProducerRecord, Record
from geowatch.config.daemon import Config
from geowatch.deadletters import writing
from geowatch.tasks import cancel_and_wait
from tests.support.machine import free_port
from tests.support.waiting import eventually

OUTSIDE = "STR_AOI_001"
TOKENS = {"admin": ["read", "payloads", "write"], "viewer": ["read"], "operator": ["read", "write"]}
AREA = {
    "type": "Feature",
    "properties": {"name": "square"},
    "geometry": {"type": "Polygon", "coordinates": [[[10, 50], [11, 50], [11, 51], [10, 51], [10, 50]]]},
}


def event(number, lon=10.5, **more):
    """Make an event that is valid, unless `lon` is outside 10 to 11."""
    geometry = {"type": "Point", "coordinates": [lon, 50.5]}
    fields = {"event_id": f"e{number}", "ts": "2026-01-01T00:00:00Z", "crs": 4326, "geometry": geometry}
    return json.dumps(fields | more).encode()


def swapped(number):
    """Make an event whose producer wrote the latitude first."""
    return event(number, geometry={"type": "Point", "coordinates": [50.5, 10.5]})


def connect_headers(topic, partition=0, offset=0, message=b"Converting byte[] failed"):
    fields = {
        "topic": topic.encode(),
        "partition": b"%d" % partition,
        "offset": b"%d" % offset,
        "stage": b"VALUE_CONVERTER",
        "exception.class.name": b"org.apache.kafka.connect.errors.DataException",
        "exception.message": message,
        "exception.stacktrace": b"at org.example.Converter",
    }
    return [(f"__connect.errors.{name}", value) for name, value in fields.items()]


def spring_headers(topic, partition=0, offset=0):
    fields = {
        "original-topic": topic.encode(),
        "original-partition": partition.to_bytes(4),
        "original-offset": offset.to_bytes(8),
        "exception-fqcn": b"org.springframework.kafka.listener.ListenerExecutionFailedException",
        "exception-cause-fqcn": b"java.lang.IllegalStateException",
        "exception-message": b"Listener failed",
    }
    return [(f"kafka_dlt-{name}", value) for name, value in fields.items()]


class DlqTopics:
    """A validator's input and dead-letter topics, and the config of an exporter that knows them."""

    def __init__(self, backend, name, directory):
        self.backend, self.directory = backend, directory
        self.raw, self.dlq, self.ledger, self.other = (
            f"{name}.{suffix}" for suffix in ("raw", "dlq", "ledger", "other")
        )
        self.group = f"{name}.validator"
        (directory / "areas.json").write_text(json.dumps({"type": "FeatureCollection", "features": [AREA]}))

    def create(self, partitions=3):
        for topic in (self.raw, self.dlq):
            self.backend.create_topic(topic, partitions)
        return self

    def config(self, dead_letters=""):
        return f"""{self.backend.config}
[monitor]
interval = 0.2
[salting]
topic = "{self.raw}.salted"
[validator]
input_topic = "{self.raw}"
output_topic = "{self.raw}.out"
dlq_topic = "{self.dlq}"
group = "{self.group}"
areas = "{self.directory / "areas.json"}"
area_id = "name"
workers = 0
[dead_letters]
ledger_topic = "{self.ledger}"
{dead_letters}
"""

    def letter(
        self, number, rule=OUTSIDE, value=None, *, key=None, headers=(), source=None, reason=None, at=None
    ):
        """Make the validator's letter for offset `number` of the source's partition `number % 3`."""
        record = Record(
            number, 1_700_000_000_000, key or b"k%d" % (number % 3), value or event(number), headers
        )
        origin = writing.SourcePosition(source or self.raw, number % 3, str(number))
        made = writing.letter(record, origin, rule, reason or "no operating area covers lon 10.5, lat 50.5")
        return ProducerRecord(made.key, made.value, made.headers, at, number % 3)

    @contextlib.asynccontextmanager
    async def harness(self, dead_letters="", *, background=False, registry=None, **validator):
        document = tomllib.loads(self.config(dead_letters))
        document["validator"] |= validator
        if registry:
            document["registry"] = {"url": registry.url, "timeout": 60}
        document["http"] = {"tokens": []}
        for name, scopes in TOKENS.items():
            (self.directory / name).write_text(name)
            document["http"]["tokens"].append({"name": name, "file": self.directory / name, "scopes": scopes})
        config = Config.model_validate(document)
        async with contextlib.AsyncExitStack() as stack:
            harness = DlqHarness(
                self, config, await stack.enter_async_context(BrokerSettings.of(config).connect())
            )
            await harness.open(stack, background)
            yield harness


class DlqHarness:
    """Serves the dead-letter routes, with an API client for each of TOKENS."""

    def __init__(self, scene, config, broker):
        self.topic, self.broker, self._config = scene.dlq, broker, config
        self._monitor, self._validator = Monitor(config, broker), Validator(config, broker)
        self.service = DeadLetters(config, broker, self._monitor, self._validator)

    async def open(self, stack, background):
        await self._validator.start()
        stack.push_async_callback(self.service.stop)
        for service in (self._monitor, self.service) if background else ():
            stack.push_async_callback(cancel_and_wait, [asyncio.create_task(service.run())])
        app, port = web.Application(), free_port()
        Api(self._config.http, self.service.routes()).install(app)
        runner = web.AppRunner(app)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", port).start()
        for name in TOKENS:
            setattr(
                self,
                name,
                await stack.enter_async_context(Client(Endpoint(f"http://127.0.0.1:{port}", name))),
            )

    async def pages(self, **query):
        pages = [await self.admin.dead_letters(self.topic, PageQuery(**query))]
        while pages[-1].next:
            pages.append(await self.admin.dead_letters(self.topic, PageQuery(**query, cursor=pages[-1].next)))
        return pages

    async def letters(self, **query):
        return [letter for page in await self.pages(**query) for letter in page.records]

    async def start(self, **request):
        return await self.admin.replay(self.topic, ReplayRequest(**request))

    async def watch(self, job, condition):
        return await wait_for_job(self.admin, job, condition)

    async def replay(self, **request):
        return await self.watch(await self.start(**request), ended)


def ended(job):
    return job.state != "running"


async def wait_for_job(client, job, condition):
    async def reached():
        nonlocal job
        job = await client.replay_job(job.topic, job.id)
        assert condition(job) or not ended(job), job
        return condition(job)

    await eventually(reached, lambda: repr(job))
    return job


async def contents(broker, topic):
    """Every record, with its partition's number."""
    partitions = (await broker.topics([topic]))[topic].partitions
    watermarks = await broker.watermarks([topic])
    found = []
    for number in partitions:
        marks = watermarks[partition := Partition(topic, number)]
        found += [
            (number, record)
            async for record in broker.scan(partition, marks.start_position, marks.end_position)
        ]
    return found


async def delivered(broker, topic):
    """The numbers of the events in a topic, in the order of each partition."""
    return [int(json.loads(record.value)["event_id"][1:]) for _, record in await contents(broker, topic)]
