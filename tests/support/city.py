"""A small skewed city, produced to a real broker from a thread, with a consumer that cannot keep up."""

import asyncio
import contextlib
import json
import random
import statistics
import threading
from collections import Counter

import h3

from geowatch.brokers import ProducerRecord
from tests.support.salting import CELL

PARTITIONS = 12
ROUND = 240


def _events():
    """Two cells of 37 have 45% of the events."""
    chance = random.Random(11)
    cells = sorted(h3.grid_disk(CELL, 3), key=lambda cell: cell != CELL)
    weights = [30, 15] + [55 / 35] * 35
    for number, cell in enumerate(chance.choices(cells, weights, k=20 * ROUND)):
        lat, lon = (axis + chance.uniform(-0.006, 0.006) for axis in h3.cell_to_latlng(cell))
        vehicle = f"bus-{chance.randrange(400)}"
        fields = {"event_id": f"e{number}", "ts": "2030-01-01T00:00:00Z", "crs": 4326, "vehicle_id": vehicle}
        geometry = {"type": "Point", "coordinates": [lon, lat]}
        yield lat, lon, vehicle, json.dumps({**fields, "geometry": geometry}).encode()


EVENTS = list(_events())


def cv(counts):
    loads = [counts[number] for number in range(PARTITIONS)]
    return statistics.pstdev(loads) / statistics.fmean(loads)


class City:
    """Events take turns among `routers`, as if each were one producer. The list may be swapped."""

    def __init__(self, settings, topic, routers):
        self.routers = routers
        self.written = Counter()
        self._settings, self._topic = settings, topic
        self._done = threading.Event()

    @contextlib.contextmanager
    def running(self):
        thread = threading.Thread(target=asyncio.run, args=(self._produce(),))
        thread.start()
        try:
            yield self
        finally:
            self._done.set()
            thread.join()

    async def _produce(self):
        async with self._settings.connect() as broker:
            start = 0
            while not self._done.is_set():
                routers = self.routers
                records = [
                    ProducerRecord(routers[number % len(routers)].key(lat, lon, vehicle), value)
                    for number, (lat, lon, vehicle, value) in enumerate(EVENTS[start : start + ROUND])
                ]
                acknowledged = await broker.write(self._topic, records)
                self.written = self.written + Counter(written.partition for written in acknowledged)
                start = (start + ROUND) % len(EVENTS)
                await asyncio.sleep(0.1)
