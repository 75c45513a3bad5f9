"""A fleet of buses, and a plain consumer that notes the order in which it reads their events."""

import asyncio
import contextlib
import csv
import functools
import gzip
import json
import random
import threading
import time
from collections import Counter, defaultdict, deque
from datetime import UTC, datetime
from itertools import cycle, islice
from typing import NamedTuple

import confluent_kafka
import h3

from exporter.validator.handover.protocol import Marker
from geowatch.brokers import BrokerError, ProducerRecord
from geowatch.demo import city
from geowatch.keys.partitioners import murmur2_partition
from geowatch.routing import Entry, SaltedSet
from tests.support.faults import FaultInjector
from tests.support.machine import DATA
from tests.support.salting import put
from tests.support.waiting import eventually

RESOLUTION = 7
PARTITIONS = 6
TICK = 0.1
EIGHT_FAULTS = {"kill_workers": 2, "kill_one": 2, "join": 2, "leave": 2}
TWENTY_FAULTS = {"kill_workers": 3, "kill_one": 7, "end_one": 2, "kill_daemon": 1, "join": 3, "leave": 4}


class Fix(NamedTuple):
    bus: str
    lon: float
    lat: float
    cell: str
    child: str


@functools.cache
def fixes():
    """The Austin buses in the order of time, or the generated city if the public data is absent."""
    if DATA.is_dir():
        with gzip.open(DATA / "events/austin_bus_positions.csv.gz", "rt") as file:
            rows = sorted(csv.DictReader(file), key=lambda row: row["ts"])
        points = [(row["entity_id"], float(row["lon"]), float(row["lat"])) for row in rows]
    else:
        points = [(event.entity, event.lon, event.lat) for event in islice(city.traffic(), 20_000)]
    return [
        Fix(
            bus,
            lon,
            lat,
            h3.latlng_to_cell(lat, lon, RESOLUTION),
            h3.latlng_to_cell(lat, lon, RESOLUTION + 1),
        )
        for bus, lon, lat in points
        if lon
    ]


@functools.cache
def hot_cells():
    """The three busiest cells on the partition of the busiest cell."""
    ranked = [cell for cell, _ in Counter(fix.cell for fix in fixes()).most_common()]
    late = murmur2_partition(ranked[0].encode(), PARTITIONS)
    return [cell for cell in ranked if murmur2_partition(cell.encode(), PARTITIONS) == late][:3]


def by_cell(fix):
    return fix.cell


def by_bus_and_cell(fix):
    return fix.bus, fix.cell


def by_bus_and_child(fix):
    """A split keeps order within each child cell only."""
    return fix.bus, fix.cell, fix.child


UNITS = {"move": by_cell, "entity": by_bus_and_cell, "undo": by_bus_and_cell, "split": by_bus_and_child}
"""A sequence of changes, each with the events that must stay in order through it."""


class Fleet:
    """Sends numbered events through a pipeline, and changes the salted set of its output."""

    def __init__(self, pipeline, key=by_cell):
        self.pipeline, self.sent, self.version = pipeline, [], 0
        self._key = key
        self._all = cycle(fixes())
        self._hot = cycle([fix for fix in fixes() if fix.cell in hot_cells()])

    async def send(self, count, *, hot=False):
        records = []
        for fix in islice(self._hot if hot else self._all, count):
            value = {
                "event_id": len(self.sent),
                "ts": "2025-01-01T00:00:00Z",
                "crs": "EPSG:4326",
                "vehicle": fix.bus,
                "geometry": {"type": "Point", "coordinates": [fix.lon, fix.lat]},
            }
            records.append(ProducerRecord(self._key(fix).encode(), json.dumps(value).encode()))
            self.sent.append(fix)
        await self.pipeline.write(records)

    async def change(self, kind, handover=None):
        """Store the next version, and wait until every input partition's worker has seen it."""
        await self.store(kind, handover)
        await self.until_seen()

    async def until_seen(self):
        await self.until_all(lambda marker: self.version == (marker.target or marker.version).number)

    async def store(self, kind, handover=None):
        pipeline = self.pipeline
        self.version += 1
        entries = [] if kind == "undo" else [self._entry(cell, kind) for cell in hot_cells()]
        salted = SaltedSet(
            topic=pipeline.output,
            version=self.version,
            entries=entries,
            handover=handover,
            when=datetime.now(UTC),
        )
        if self.version == 1:
            await pipeline.broker.create_topic(pipeline.salted, 1, compacted=True)
        await put(pipeline.broker, pipeline.salted, salted)

    def _entry(self, cell, kind):
        """The salts avoid the partition that the cell is on without salts."""
        home = murmur2_partition(cell.encode(), PARTITIONS)
        salts = range(100 * self.version, 100 * self.version + 100)
        away = [salt for salt in salts if murmur2_partition(f"{cell}:{salt}".encode(), PARTITIONS) != home]
        by, count = {"move": ("entity", 1), "entity": ("entity", 4), "split": ("child", 7)}[kind]
        return Entry(topic=self.pipeline.output, cell=cell, by=by, salts=away[:count])

    async def markers(self):
        pipeline = self.pipeline
        try:
            stored = await pipeline.broker.commit_metadata(pipeline.group, pipeline.input)
        except BrokerError:
            return []
        return [Marker.decode(text) for text in stored.values()]

    async def until_all(self, condition):
        count = len(
            (await self.pipeline.broker.topics([self.pipeline.input]))[self.pipeline.input].partitions
        )

        async def holds():
            markers[:] = await self.markers()
            return len(markers) == count and all(map(condition, markers))

        markers = []
        await eventually(holds, lambda: markers)

    async def until_any(self, condition):
        async def holds():
            markers[:] = await self.markers()
            return next(filter(condition, markers), None)

        markers = []
        return await eventually(holds, lambda: markers)

    async def handed_over(self):
        await self.until_all(lambda marker: marker.version.number == self.version and marker.phase is None)

    async def read_by(self, reader):
        def all_read():
            reader.check()
            return len(reader.numbers) >= len(self.sent)

        await eventually(all_read, lambda: f"{len(reader.numbers)} of {len(self.sent)} are read", timeout=180)
        assert reader.numbers.keys() == set(range(len(self.sent)))

    def out_of_order(self, reader, unit, start=0):
        """Count the events from number `start` on that were read after a later event of the same unit."""
        latest, count = defaultdict(int), 0
        for number in list(reader.numbers):
            if number >= start:
                own = unit(self.sent[number])
                count += number < latest[own]
                latest[own] = max(latest[own], number)
        return count


class Reader(threading.Thread):
    """A consumer on the broker's own client. It reads `rate` events a second from each partition."""

    def __init__(self, pipeline, rate):
        super().__init__(daemon=True)
        self.group, self.rate = f"{pipeline.output}.reader", rate
        self.numbers = {}
        """The events' numbers in the order of their first delivery, each with its key."""
        self.repeats = 0
        self.skipped = set()
        """The partitions that it does not read for now."""
        self.closing = threading.Event()
        self._pipeline, self._error = pipeline, None

    def check(self):
        if self._error:
            raise self._error

    def run(self):
        read = self._read_kafka if self._pipeline.broker.kind == "kafka" else self._read_redis
        try:
            read(self._pipeline.backend, self._pipeline.output)
        except Exception as error:
            self._error = error

    def _ticks(self):
        last = time.monotonic()
        while not self.closing.wait(TICK):
            now = time.monotonic()
            yield round(self.rate * min(now - last, 3 * TICK))
            last = now

    def _process(self, key, value):
        number = json.loads(value)["event_id"]
        self.repeats += number in self.numbers
        self.numbers.setdefault(number, key)

    def _read_kafka(self, backend, topic):
        settings = {"group.id": self.group, "auto.offset.reset": "earliest", "enable.auto.commit": False}
        consumer = confluent_kafka.Consumer(
            {"bootstrap.servers": backend.settings.kafka.bootstrap, **settings}
        )
        fetched, offsets = defaultdict(deque), {}
        with contextlib.closing(consumer):
            consumer.subscribe([topic])
            for limit in self._ticks():
                for message in consumer.consume(100_000, 0):
                    if not message.error():
                        fetched[message.partition()].append(message)
                for partition, waiting in fetched.items():
                    for _ in range(0 if partition in self.skipped else min(limit, len(waiting))):
                        message = waiting.popleft()
                        self._process(message.key(), message.value())
                        offsets[partition] = confluent_kafka.TopicPartition(
                            topic, partition, message.offset() + 1
                        )
                with contextlib.suppress(confluent_kafka.KafkaException):
                    if offsets:
                        consumer.commit(offsets=list(offsets.values()), asynchronous=False)
                        offsets.clear()

    def _read_redis(self, backend, topic):
        with backend.client() as client:
            streams = sorted(client.scan_iter(f"{topic}:*", _type="stream"))
            for stream in streams:
                client.xgroup_create(stream, self.group, "0")
            for limit in self._ticks():
                # A read of the pending entries returns none, and shows that the consumer is alive.
                starts = {
                    stream: ">" if limit and shard not in self.skipped else "0"
                    for shard, stream in enumerate(streams)
                }
                for stream, entries in client.xreadgroup(self.group, "reader", starts, count=limit or 1):
                    for _, fields in entries:
                        self._process(fields[b"key"], fields[b"data"])
                    if entries:
                        client.xack(stream, self.group, *(entry_id for entry_id, _ in entries))


@contextlib.asynccontextmanager
async def reading(pipeline, rate=10_000):
    reader = Reader(pipeline, rate)
    reader.start()
    try:
        yield reader
    finally:
        reader.closing.set()
        await asyncio.to_thread(reader.join)
    reader.check()


async def committed_by(pipeline, reader, count):
    async def committed():
        commits = await pipeline.broker.commits(reader.group, [pipeline.output])
        return sum(commit.offset or 0 for commit in commits.values()) >= count

    await eventually(committed)


async def warm_up(fleet, reader):
    """Wait until the workers have their partitions, and the reader has committed its first events."""
    await fleet.handed_over()
    await fleet.send(1000)
    await fleet.read_by(reader)
    await committed_by(fleet.pipeline, reader, len(fleet.sent))


async def fall_behind(fleet, reader, backlog):
    """Stop the reader, and give it a backlog in the hot cells. Return the number of the first such event."""
    start, reader.rate = len(fleet.sent), 0
    await fleet.send(backlog, hot=True)
    await fleet.pipeline.drained()
    return start


async def changes_through_faults(pipeline, start_exporter, faults, backlog, seed, **config):
    """Make each change of `UNITS` on real exporters, with faults before, during and after its hold.

    Return the number of events out of order for each change, and the number of repeated events.
    """
    plan = [fault for fault, times in faults.items() for _ in range(times)]
    random.Random(seed).shuffle(plan)
    fleet, counts = Fleet(pipeline), {}
    injector = FaultInjector(pipeline, start_exporter, seed, rekey=True, **config)

    async def inject(fault):
        await eventually(injector._all_running, lambda: injector.exporter.log, every=0.2)
        await fleet.send(300)
        await getattr(injector, fault)()

    async with reading(pipeline) as reader:
        await warm_up(fleet, reader)
        for number, (kind, unit) in enumerate(UNITS.items()):
            first, *later = plan[number :: len(UNITS)]
            start = await fall_behind(fleet, reader, backlog)
            await fleet.store(kind)
            await inject(first)
            await fleet.until_seen()
            await fleet.send(1000)
            await fleet.until_any(lambda marker: marker.holding)
            for fault in later[:3]:
                await inject(fault)
            reader.rate = 10_000
            await fleet.until_all(lambda marker: not marker.holding)
            for fault in later[3:]:
                await inject(fault)
            await fleet.read_by(reader)
            await fleet.handed_over()
            counts[kind] = fleet.out_of_order(reader, unit, start)
    return counts, reader.repeats
