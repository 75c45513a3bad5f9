"""Creates a validator's three topics, sends numbered events, and reads the results."""

import contextlib
import json
import os
import textwrap
from collections import defaultdict

import h3

from geowatch.brokers import BrokerError, ProducerRecord
from geowatch.routing import SaltedSet
from tests.support.salting import put
from tests.support.waiting import eventually

WEST, SOUTH = -74.0, 40.7
SIDE = 0.1
"""The events lie on a lattice within this square."""
PLACES = [(WEST + SIDE * (x + 0.5) / 10, SOUTH + SIDE * (y + 0.5) / 10) for x in range(10) for y in range(10)]
CELLS = [h3.latlng_to_cell(lat, lon, 7) for lon, lat in PLACES]


def write_areas(file, width=1.0):
    """One area that covers the western `width` of the square. The file is replaced in one step."""
    east, north = WEST + SIDE * width, SOUTH + SIDE
    ring = [[WEST, SOUTH], [east, SOUTH], [east, north], [WEST, north], [WEST, SOUTH]]
    area = {
        "type": "Feature",
        "properties": {"id": "city"},
        "geometry": {"type": "Polygon", "coordinates": [ring]},
    }
    file.with_suffix(".new").write_text(json.dumps({"type": "FeatureCollection", "features": [area]}))
    os.replace(file.with_suffix(".new"), file)
    return file


def is_bad(number):
    return number % 47 == 46


def event(number, **fields):
    """Every 47th has the wrong CRS. The key is the cell."""
    place = number % len(PLACES)
    value = {
        "event_id": number,
        "ts": "2025-01-01T00:00:00Z",
        "crs": "EPSG:3857" if is_bad(number) else "EPSG:4326",
        "vehicle": f"bus-{number % 37}",
        "geometry": {"type": "Point", "coordinates": PLACES[place]},
    }
    return ProducerRecord(CELLS[place].encode(), json.dumps(value | fields).encode())


def number_of(record):
    return json.loads(record.value)["event_id"]


def headers_of(record):
    return {name: value.decode() for name, value in record.headers}


async def store_salted(pipeline, entries):
    await pipeline.broker.create_topic(pipeline.salted, 1, compacted=True)
    await put(pipeline.broker, pipeline.salted, SaltedSet(topic=pipeline.output, version=1, entries=entries))


class Pipeline:
    def __init__(self, backend, broker, name):
        self.backend, self.broker = backend, broker
        self.input, self.output, self.dlq = f"{name}.raw", f"{name}.validated", f"{name}.dlq"
        self.group, self.salted = f"{name}.validator", f"{name}.salted"
        self.sent = 0

    def create(self, partitions=3, outputs=None, output_config=None, dlq_config=None):
        self.backend.create_topic(self.input, partitions)
        self.backend.create_topic(self.output, outputs or partitions, **output_config or {})
        self.backend.create_topic(self.dlq, 1, **dlq_config or {})
        return self

    def config(self, broker_keys="", **validator):
        topics = {"input_topic": self.input, "output_topic": self.output, "dlq_topic": self.dlq}
        keys = topics | {"group": self.group} | validator
        if "areas" in keys:
            keys = {"area_id": "id"} | keys | {"areas": str(keys["areas"])}
        sections = f"""
            [monitor]
            interval = 0.5
            [salting]
            topic = "{self.salted}"
            [[streams]]
            topic = "{self.output}"
            entity_field = "vehicle"
            sample = false
            [validator]
        """
        lines = [f"{key} = {json.dumps(value)}" for key, value in keys.items()]
        return "\n".join([self.backend.config, broker_keys, textwrap.dedent(sections), *lines, ""])

    async def send(self, count, **fields):
        await self.write([event(number, **fields) for number in range(self.sent, self.sent + count)])

    async def write(self, records):
        await self.broker.write(self.input, records)
        self.sent += len(records)

    async def committed(self, group=None):
        """Return the sum of the committed offsets, or None while the broker does not answer."""
        try:
            commits = await self.broker.commits(group or self.group, [self.input])
        except BrokerError:
            return None
        return sum(commit.offset or 0 for commit in commits.values())

    async def drained(self, group=None):
        async def all_committed():
            ends = sum(marks.end for marks in (await self._watermarks(self.input)).values())
            return await self.committed(group) == ends >= self.sent

        await eventually(all_committed, "the validator has committed all its input", timeout=180)

    async def _watermarks(self, topic):
        """Wait until every partition answers, so that one without a leader does not look empty."""

        async def of_all_partitions():
            with contextlib.suppress(BrokerError):
                known, watermarks = await self.broker.topics([topic]), await self.broker.watermarks([topic])
                return topic in known and len(watermarks) == len(known[topic].partitions) and watermarks

        return await eventually(of_all_partitions, f"every partition of {topic} answers")

    async def partitions(self, topic):
        found = defaultdict(list)
        for partition, marks in (await self._watermarks(topic)).items():
            if records := await self._read_to_end(partition, marks):
                found[partition.number] = records
        return found

    async def _read_to_end(self, partition, marks):
        """A transaction's markers arrive one by one, so wait for those that are still missing."""
        position, records = marks.start_position, []

        async def at_end():
            nonlocal position
            fetched = await self.broker.read(partition, position, wait=0.05)
            records.extend(fetched.records)
            position = fetched.next_position
            return position >= marks.end_position

        if position < marks.end_position:
            await eventually(at_end, f"no transaction is open on {partition}", every=0)
        return records

    async def records(self, topic):
        return [record for records in (await self.partitions(topic)).values() for record in records]

    async def numbers(self, topic):
        return {number_of(record) for record in await self.records(topic)}

    async def assert_nothing_lost(self):
        """Every event has its outcome, the same each time, and each key's first arrivals are in order."""
        repeats = 0
        for topic, bad in ((self.output, False), (self.dlq, True)):
            first, latest = {}, {}
            for partition, records in (await self.partitions(topic)).items():
                for record in records:
                    number, outcome = number_of(record), (partition, record.key, record.value, record.headers)
                    if number in first:
                        assert outcome == first[number]
                        repeats += 1
                        continue
                    first_partition, before = latest.get(record.key, (partition, -1))
                    assert first_partition == partition and before < number, (
                        f"{number} is out of order on {topic}"
                    )
                    first[number], latest[record.key] = outcome, (partition, number)
            expected = {number for number in range(self.sent) if is_bad(number) == bad}
            lost, unexpected = len(expected - first.keys()), len(first.keys() - expected)
            assert (lost, unexpected) == (0, 0), f"on {topic}, {lost} are lost and {unexpected} do not belong"
        return repeats
