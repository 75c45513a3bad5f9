"""The events, the config and the waiting that the tests of a running exporter share."""

import asyncio
import json
import time
from pathlib import Path

AREAS = Path(__file__).with_name("areas.geojson")
CELL = "872a100d2ffffff"
EVENT = {
    "event_id": "e1",
    "ts": "2030-01-01T00:00:00Z",
    "crs": "EPSG:4326",
    "geometry": "POINT (-73.98 40.75)",
}
VALID = json.dumps(EVENT).encode()


def config(backend, name):
    """A validator from NAME.raw to NAME.valid and NAME.dlq, with its input watched."""
    return f"""{backend.config}
[monitor]
interval = 0.2
kafka_exporter_metrics = true
[[streams]]
topic = "{name}.raw"
groups = ["validators"]
[validator]
input_topic = "{name}.raw"
output_topic = "{name}.valid"
dlq_topic = "{name}.dlq"
group = "validators"
areas = {json.dumps(str(AREAS))}
area_id = "id"
[salting]
topic = "{name}.salted"
[dead_letters]
ledger_topic = "{name}.replayed"
"""


async def create_topics(broker, name):
    for topic in ("raw", "valid", "dlq"):
        await broker.create_topic(f"{name}.{topic}", 2)


async def eventually(check, seconds=15):
    """Run an async function until it raises no AssertionError, and return its result."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            return await check()
        except AssertionError:
            if time.monotonic() > deadline:
                raise
        await asyncio.sleep(0.1)
