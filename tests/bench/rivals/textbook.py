"""confluent-kafka, with an STRtree query and a GeoDataFrame lookup for each event."""

import json
import sys

import geopandas
import shapely
from confluent_kafka import Consumer, Producer

from tests.bench.rivals.rules import Rejected, validated


def main(bootstrap, source, output, dlq, zones, flush_every, **_):
    frame = geopandas.read_file(zones)
    tree = shapely.STRtree(frame.geometry.values)

    def find_zone(geometry):
        found = tree.query(geometry, predicate="covered_by")
        return str(frame.iloc[found[0]]["OBJECTID"]) if len(found) else None

    common = {"bootstrap.servers": bootstrap}
    consumer = Consumer(
        common | {"group.id": output, "auto.offset.reset": "earliest", "enable.auto.commit": False}
    )
    producer = Producer(common | {"enable.idempotence": True, "compression.type": "zstd"})
    consumer.subscribe([source])
    unflushed = 0
    while True:
        if (message := consumer.poll(0.1)) is not None and not message.error():
            try:
                producer.produce(output, validated(message.value(), find_zone), message.key())
            except Rejected as rule:
                producer.produce(dlq, message.value(), message.key(), headers={"rule": str(rule)})
            unflushed += 1
        if unflushed >= flush_every or (unflushed and message is None):
            producer.flush()
            consumer.commit(asynchronous=False)
            unflushed = 0


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
