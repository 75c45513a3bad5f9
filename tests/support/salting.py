"""Salted sets for tests, and a way to put them in a broker without an exporter."""

from datetime import UTC, datetime

import h3

from geowatch.brokers import ProducerRecord
from geowatch.keys.stored import encode
from geowatch.routing import Entry, SaltedSet

CELL = "872a100d2ffffff"
OTHER_CELL = "872a100d3ffffff"
POINT = h3.cell_to_latlng(CELL)


def moved(salt, version=0, topic="rides", **fields):
    """A set that moves `CELL` to one salt."""
    entry = Entry(topic=topic, cell=CELL, by="entity", salts=(salt,))
    return SaltedSet(topic=topic, version=version, entries=(entry,), **{"when": datetime.now(UTC), **fields})


async def put(broker, name, *records):
    """Each is a set, or a record's key and value."""
    pairs = [encode(record) if isinstance(record, SaltedSet) else record for record in records]
    await broker.write(name, [ProducerRecord(key, value, partition=0) for key, value in pairs])
