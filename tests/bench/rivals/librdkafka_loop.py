"""The least that any Python program on confluent-kafka must do: consume, produce, flush and commit.

With `copy`, it looks at no event. Otherwise it calls geowatch's rules. It is not a validator: it drops
timestamps and headers, gives no reason for a rejection, and notices neither a failed write nor a gap.
"""

import gc
import json
import sys
from pathlib import Path

from confluent_kafka import Consumer, Message, Producer

from geowatch.validation.checker import Checker
from geowatch.validation.layers import load_areas
from geowatch.validation.settings import RuleSettings

BATCH = 20_000


def main(bootstrap, source, output, dlq, zones, copy, **_):
    checker = Checker(RuleSettings(), load_areas(Path(zones), "OBJECTID"))
    reading = {
        "group.id": output,
        "auto.offset.reset": "earliest",
        "enable.auto.commit": False,
        "fetch.queue.backoff.ms": 20,
    }
    writing = {
        "enable.idempotence": True,
        "compression.type": "zstd",
        "compression.level": 1,
        "linger.ms": 1000,
        "batch.num.messages": BATCH,
    }
    consumer, producer = (
        kind({"bootstrap.servers": bootstrap} | own)
        for kind, own in [(Consumer, reading), (Producer, writing)]
    )
    consumer.subscribe([source])
    produce = producer.produce
    gc.disable()
    while True:
        if not (messages := consumer.consume(BATCH, 0.1)):
            continue
        values = list(map(Message.value, messages))
        for message, value in zip(messages, values if copy else checker.check(values).values, strict=True):
            if value:
                produce(output, value, message.key(), message.partition())
            else:
                produce(dlq, message.value(), message.key(), 0)
        producer.flush()
        consumer.commit()


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
