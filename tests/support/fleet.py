"""A fleet that produces to real Kafka, and a consumer with a fixed capacity that checks each vehicle's order.

Both advance in the same ticks, so a machine that stalls slows them alike.
"""

import itertools
import json
import threading
import time
from collections import deque

import h3
from confluent_kafka import OFFSET_BEGINNING, TopicPartition

from geowatch.routing import Router
from tests.support.stage import commit, consumer, producer

PARTITIONS = 12
TICK = 0.2
_MOST_TICKS_MADE_UP = 10


class Fleet:
    """Produces `events` again and again to `source`, and reads `topic` as `group`, within a `with` block."""

    def __init__(self, kafka, source, topic, group, events, *, rate, headroom):
        """`headroom` is the consumer's capacity on each partition, as a multiple of a fair share."""
        self.router = Router(7)
        self.producing = True
        self.sent = self.out_of_order = 0
        self.seen = set()
        self.drive(events)
        self._source, self._topic = source, topic
        self._a_tick, self._capacity = round(rate * TICK), round(headroom * rate * TICK / PARTITIONS)
        self._producer = producer(kafka, partitioner="murmur2_random")
        self._consumer = consumer(kafka, group, **{"fetch.wait.max.ms": 100})
        self._fetched = [deque() for _ in range(PARTITIONS)]
        self._newest = {}
        self._over, self._thread, self._error = threading.Event(), threading.Thread(target=self._run), None

    def drive(self, events):
        self._events = itertools.cycle(
            [(event, h3.latlng_to_cell(event.lat, event.lon, 7)) for event in events]
        )

    @property
    def waiting(self):
        """The events that are produced and not yet read, wherever they wait."""
        if self._error:
            raise self._error
        return self.sent - len(self.seen)

    def __enter__(self):
        self._consumer.assign([TopicPartition(self._topic, n, OFFSET_BEGINNING) for n in range(PARTITIONS)])
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._over.set()
        self._thread.join()
        self._producer.flush(30)
        self._consumer.close()

    def _run(self):
        due = time.monotonic()
        try:
            while not self._over.wait(max(due - time.monotonic(), 0)):
                due = max(due + TICK, time.monotonic() - _MOST_TICKS_MADE_UP * TICK)
                self._produce()
                self._consume()
        except Exception as error:
            self._error = error

    def _produce(self):
        for event, cell in itertools.islice(self._events, self._a_tick * self.producing):
            fields = {"event_id": self.sent, "ts": "2030-01-01T00:00:00Z", "crs": 4326, "cell": cell}
            point = {"type": "Point", "coordinates": [event.lon, event.lat]}
            value = json.dumps(fields | {"vehicle_id": event.entity, "geometry": point})
            self._producer.produce(self._source, value, self.router.key(event.lat, event.lon, event.entity))
            self.sent += 1
        self._producer.poll(0)

    def _consume(self):
        for message in self._consumer.consume(100_000, 0.01):
            if not message.error():
                self._fetched[message.partition()].append(message)
        offsets = {}
        for _ in range(self._capacity):
            for message in (queue.popleft() for queue in self._fetched if queue):
                self._process(json.loads(message.value()))
                offsets[message.partition()] = message.offset() + 1
        if offsets:
            commit(self._consumer, self._topic, offsets)

    def _process(self, event):
        number, sequence = event["event_id"], (event["cell"], event["vehicle_id"])
        if number not in self.seen:
            self.seen.add(number)
            self.out_of_order += number < self._newest.get(sequence, -1)
            self._newest[sequence] = max(number, self._newest.get(sequence, -1))


def exporter_config(kafka, name, *, rekey, window, stream="", planner=""):
    """Create a fleet's topics. Return the config that watches `name` and its group `name.dispatch`."""
    for topic in (name, f"{name}.raw", f"{name}.dlq")[: 3 if rekey else 1]:
        kafka.create_topic(topic, PARTITIONS)
    validator = f"""
        [validator]
        input_topic = "{name}.raw"
        output_topic = "{name}"
        dlq_topic = "{name}.dlq"
        group = "{name}.validator"
        rekey = true
    """
    return f"""{kafka.config}
        [monitor]
        interval = 0.5
        behind_after = 2
        [sampler]
        window = {window}
        bytes_per_second = 20000000
        [planner]
        {planner}
        [salting]
        topic = "{name}.sets"
        [[streams]]
        topic = "{name}"
        groups = ["{name}.dispatch"]
        protect = ["{name}.dispatch"]
        entity_field = "vehicle_id"
        {stream}
        {validator if rekey else ""}
    """
