"""The demo with the taxi data, and on brokers that are someone else's."""

import asyncio

import pytest
import redis as redis_client

from tests.support.demo import run_demo
from tests.support.machine import data
from tests.support.waiting import until

pytestmark = pytest.mark.slow


def taxis():
    events, areas = data("events/nyc_taxi_pickups.csv.gz"), data("areas/nyc_taxi_zones.geojson")
    return "--resolution", 7, "--events", events, "--areas", areas, "--area-id", "OBJECTID"


def midtown_floods_the_hottest_partition(demo):
    def places_on_it():
        partitions = (demo.topic_state() or {"partitions": ()})["partitions"]
        if not partitions or any(partition["rate"] is None for partition in partitions):
            return []
        hottest = max(partitions, key=lambda partition: partition["rate"])["partition"]
        cells = demo.get(f"/topics/{demo.topic}/cells?partition={hottest}&limit=2") or {"cells": ()}
        return [cell["place"] for cell in cells["cells"]]

    demo.wait_for_verdict("skewed")
    until(lambda: any("Midtown" in (place or "") for place in places_on_it()), places_on_it, every=0.3)


def topics_of(backend):
    async def names():
        async with backend.settings.connect() as broker:
            return list(await broker.topics())

    return asyncio.run(names())


def test_taxis_on_the_embedded_broker():
    with run_demo(*taxis()) as demo:
        midtown_floods_the_hottest_partition(demo)


def test_taxis_on_real_kafka_leave_no_topic(kafka):
    with run_demo(*taxis(), "--bootstrap", kafka.bootstrap) as demo:
        midtown_floods_the_hottest_partition(demo)
        assert sum(topic.startswith(demo.prefix) for topic in topics_of(kafka)) == 5
    assert demo.process.returncode == 0
    until(lambda: not any(topic.startswith(demo.prefix) for topic in topics_of(kafka)), every=0.5)


def test_on_redis_it_keeps_to_its_own_prefix_and_leaves_no_key(redis):
    client = redis_client.Redis.from_url(redis.url)
    client.set("someone-elses", "value")
    before = set(client.scan_iter())
    # The server itself holds the demo to its prefix, and logs any attempt beyond.
    client.execute_command("ACL SETUSER demo on >secret ~geowatch-demo-* +@all")
    client.acl_log_reset()
    with client, run_demo("--redis", redis.url.replace("://", "://demo:secret@")) as demo:
        demo.wait_for_verdict("skewed")
        made = set(client.scan_iter()) - before
        assert made
        assert all(key.startswith(demo.prefix.encode()) for key in made)
        assert "secret" not in demo.log
        assert not any("secret" in " ".join(process.cmdline()) for process in demo.family())
    assert not set(client.scan_iter()) - before
    assert client.get("someone-elses") == b"value"
    assert client.acl_log() == []
