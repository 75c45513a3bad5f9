"""Real producers, real brokers and the real exporter."""

import json
import uuid
from collections import Counter

import h3
import pytest
from aiokafka import AIOKafkaProducer
from confluent_kafka import Producer

from exporter.assembly import Assembly
from exporter.monitor.watchlist import Watchlist
from geowatch.brokers import BrokerSettings, ProducerRecord
from geowatch.config.daemon import Config
from geowatch.keys.partitioners import PARTITIONERS
from tests.support.exporter import exporters
from tests.support.machine import data
from tests.support.pipeline import write_areas
from tests.support.redis import RedisServer
from tests.support.traffic import city, city_cells, halves
from tests.support.waiting import eventually

HOT = city_cells()[0]
QUICK = "[monitor]\ninterval = 0.3\n[sampler]\n"


def record(event, key=None):
    value = {
        "event_id": event.event_id,
        "vehicle": event.entity,
        "geometry": {"type": "Point", "coordinates": [event.lon, event.lat]},
    }
    return (key or h3.latlng_to_cell(event.lat, event.lon, 7)).encode(), json.dumps(value).encode()


RECORDS = [record(event) for event in city(300, [0.4, 0.15])]
HOT_SHARE = Counter(key for key, _ in RECORDS)[HOT.encode()] / len(RECORDS)


def writer(broker, topic, records=RECORDS):
    return lambda: broker.write(topic, [ProducerRecord(*record) for record in records])


async def cells_when(exporter, topic, send, condition, query=""):
    """Keeps the traffic coming until the topic's cells satisfy the condition."""
    last = None

    async def satisfied():
        nonlocal last
        await send()
        last = exporter.get(f"/topics/{topic}/cells{query}")
        return last and condition(last) and last

    return await eventually(satisfied, lambda: f"the last reply was {str(last)[:1500]}", every=0.2)


def finds_the_hot_cell(reply):
    top = reply["cells"][:1]
    return (
        reply["sampled_records"] > 1500 and top[0]["cell"] == HOT and abs(top[0]["share"] - HOT_SHARE) < 0.02
    )


@pytest.fixture(scope="module")
def prefix():
    return f"t{uuid.uuid4().hex[:10]}"


@pytest.fixture(scope="module")
def watching(kafka, prefix, tmp_path_factory):
    """Its validator has no workers, and the topic `raw` is that validator's input."""
    directory = tmp_path_factory.mktemp("traffic")
    areas = write_areas(directory / "areas.geojson")
    for topic in ("raw", "confluent", "mixed", "ids", "foreign", "unsampled", "validated", "dlq"):
        kafka.create_topic(f"{prefix}.{topic}", 12)
    config = f"""
        [salting]
        topic = "{prefix}-salted"
        [[streams]]
        topic = "{prefix}.unsampled"
        sample = false
        [[streams]]
        topic_pattern = '{prefix}\\.(confluent|mixed|ids)'
        entity_field = "vehicle"
        [[streams]]
        topic = "{prefix}.foreign"
        [validator]
        input_topic = "{prefix}.raw"
        output_topic = "{prefix}.validated"
        dlq_topic = "{prefix}.dlq"
        group = "{prefix}.validator"
        workers = 0
        areas = "{areas}"
        area_id = "id"
    """
    with exporters(directory) as start:
        yield start(f"{kafka.config}\n{QUICK}window = 150{config}").ready()


@pytest.fixture
async def by_aiokafka(kafka):
    async with AIOKafkaProducer(bootstrap_servers=kafka.bootstrap, compression_type="gzip") as producer:

        async def send(topic, records=RECORDS):
            for delivery in [await producer.send(topic, value, key) for key, value in records]:
                await delivery

        yield send


@pytest.fixture
def by_confluent(kafka):
    producer = Producer({"bootstrap.servers": kafka.bootstrap, "compression.type": "zstd"})

    async def send(topic, records=RECORDS):
        for key, value in records:
            producer.produce(topic, value, key)
        assert producer.flush(60) == 0

    return send


@pytest.mark.parametrize(("topic", "partitioner"), [("raw", "murmur2"), ("confluent", "crc32")])
async def test_either_client_is_attributed_rightly_with_no_consumer_running(
    watching, prefix, by_aiokafka, by_confluent, topic, partitioner
):
    topic, send = f"{prefix}.{topic}", by_aiokafka if partitioner == "murmur2" else by_confluent
    reply = await cells_when(watching, topic, lambda: send(topic), finds_the_hot_cell)
    top, home = reply["cells"][0], PARTITIONERS[partitioner](HOT.encode(), 12)
    assert (reply["scheme"], reply["source"], reply["resolution"]) == ("h3", "key", 7)
    assert reply["partitioners"] == {partitioner: 1}
    assert [(part["partition"], part["share"]) for part in top["partitions"]] == [(home, pytest.approx(1))]
    assert (top["lat"], top["lon"], top["place"]) == (*h3.cell_to_latlng(HOT), "city")
    assert top["fair_shares"] == pytest.approx(12 * top["share"])

    def on_that_partition(reply):
        return [cell["partitions"][0]["partition"] for cell in reply["cells"]] == [home] * 3

    await cells_when(watching, topic, lambda: send(topic), on_that_partition, f"?partition={home}&limit=3")


async def test_both_clients_on_one_topic(watching, prefix, by_aiokafka, by_confluent):
    topic = f"{prefix}.mixed"

    async def send():
        await by_aiokafka(topic, RECORDS * 3)
        await by_confluent(topic, RECORDS * 2)

    def mixed(reply):
        return reply["partitioners"] == pytest.approx({"murmur2": 0.6, "crc32": 0.4}, abs=0.05)

    reply = await cells_when(watching, topic, send, lambda reply: finds_the_hot_cell(reply) and mixed(reply))
    homes = {PARTITIONERS[name](HOT.encode(), 12) for name in ("murmur2", "crc32")}
    assert {part["partition"] for part in reply["cells"][0]["partitions"]} == homes


async def test_other_keys_are_listed_and_cells_come_from_the_payload(watching, prefix, by_aiokafka):
    topic, keys = f"{prefix}.ids", ["bus123", "\x1b[2Jbus", "bus123", "12"]
    records = [record(event, keys[number % 4]) for number, event in enumerate(city(300, [0.4, 0.15]))]

    def found(reply):
        return reply["cells"] and reply["cells"][0]["cell"] == HOT and len(reply["keys"]) == 3

    reply = await cells_when(watching, topic, lambda: by_aiokafka(topic, records), found)
    assert reply["source"] == "payload"
    shown = watching.cli("cells", "--topic", topic).stdout
    assert "bus123" in shown and HOT in shown and "\\x1b[2Jbus" in shown and "\x1b" not in shown
    assert "not cells" in str(watching.get(f"/topics/{topic}/plan")["advice"])


async def test_foreign_events_are_placed_and_their_bytes_are_counted(watching, prefix, by_confluent):
    topic, heavy = f"{prefix}.foreign", city_cells()[1]

    def foreign(event):
        value = {"driver_id": event.entity, "lat": event.lat, "lng": event.lon, "timestamp": 1_800_000_000}
        photo = {"photo": "x" * 3000} if h3.latlng_to_cell(event.lat, event.lon, 7) == heavy else {}
        return event.entity.encode(), json.dumps(value | photo).encode()

    records = [foreign(event) for event in city(300, [0.4, 0.15])]
    sizes = [len(key) + len(value) for key, value in records]
    heavy_share = sum(size for size in sizes if size > 3000) / sum(sizes)

    def found(reply):
        top = reply["cells"][:1]
        return top and top[0]["cell"] == heavy and abs(top[0]["byte_share"] - heavy_share) < 0.03

    reply = await cells_when(watching, topic, lambda: by_confluent(topic, records), found, "?by=bytes")
    assert reply["fields"] == {
        "position": ["lng", "lat"],
        "time": "timestamp",
        "entity": "driver_id",
        "detected": ["position", "time", "entity"],
    }
    assert any(note.startswith("Found the position in lng and lat") for note in reply["notes"])
    assert watching.get(f"/topics/{topic}/cells")["cells"][0]["cell"] == HOT

    def exported(_):
        return watching.metric("spatial_cell_byte_rate", topic=topic, cell=heavy)

    await cells_when(watching, topic, lambda: by_confluent(topic, records), exported)


async def test_metrics_and_the_command_show_the_hottest_cells(watching, prefix, by_confluent):
    topic = f"{prefix}.confluent"

    def exported(reply):
        return finds_the_hot_cell(reply) and len(watching.samples("spatial_cell_rate", topic=topic)) == 10

    await cells_when(watching, topic, lambda: by_confluent(topic), exported)
    (top,) = watching.samples("spatial_cell_rate", topic=topic, cell=HOT)
    assert top.labels["place"] == "city"
    assert h3.latlng_to_cell(float(top.labels["lat"]), float(top.labels["lon"]), 7) == HOT
    assert watching.metric("spatial_cell_partition", topic=topic, cell=HOT) == PARTITIONERS["crc32"](
        HOT.encode(), 12
    )
    assert watching.metric("geowatch_sampler_bytes_total") > 0
    printed = json.loads(watching.cli("cells", "-t", topic, "--limit", "2", "--json").stdout)
    assert [cell["cell"] for cell in printed["cells"]] == city_cells()[:2]


async def test_a_topic_can_be_left_unsampled(watching, prefix, by_aiokafka):
    topic = f"{prefix}.unsampled"

    def has_traffic(_):
        return watching.metric("spatial_partition_rate", topic=topic)

    reply = await cells_when(watching, topic, lambda: by_aiokafka(topic), has_traffic)
    assert reply["cells"] == [] and "sample = false" in reply["notes"][0]
    plan = watching.get(f"/topics/{topic}/plan")
    assert plan["changes"] == [] and "sample = false" in plan["advice"][0]


@pytest.mark.parametrize(
    ("path", "status"), [("raw/cells?limit=-1", 400), ("raw/cells?partition=12", 404), ("other/cells", 404)]
)
def test_bad_requests_are_explained(watching, prefix, path, status):
    got, body = watching.request("GET", f"/api/v1/topics/{prefix}.{path}")
    assert got == status and json.loads(body)["error"]


@pytest.mark.parametrize("backend", ["redis"], indirect=True)
async def test_taxis_on_redis_name_midtown_and_a_reload_takes_effect(backend, broker, name, start_exporter):
    backend.create_topic(name, 12)
    areas = data("areas/nyc_taxi_zones.geojson")
    validator = f"""
        [validator]
        input_topic = "{name}"
        output_topic = "{name}-out"
        dlq_topic = "{name}-dlq"
        workers = 0
        areas = "{areas}"
        area_id = "OBJECTID"
    """
    exporter = start_exporter(f"{backend.config}\n{QUICK}{validator}").ready()
    send = writer(broker, name, [record(event) for event in halves("nyc_taxi_pickups")[0][::10]])

    def midtown(reply):
        return reply["sampled_records"] > 2000 and any("Midtown" in cell["place"] for cell in reply["cells"])

    assert (await cells_when(exporter, name, send, midtown, "?limit=3"))["partitioners"] == {"murmur2": 1}
    unsampled = f'[[streams]]\ntopic = "{name}"\nsample = false\n'
    exporter.write_config(f"{backend.config}\n{QUICK}bytes_per_second = 5000\n{unsampled}")
    exporter.reload()
    await cells_when(exporter, name, send, lambda reply: not reply["cells"])
    await eventually(lambda: exporter.metric("geowatch_sampler_budget_bytes_per_second") == 5000)
    await eventually(lambda: not exporter.samples("spatial_cell_rate"))


async def test_without_the_right_to_read_rates_remain_and_a_note_says_why(tmp_path, name, start_exporter):
    with RedisServer(tmp_path) as server:
        server.create_topic(name, 4)
        config = f'{server.config}\n{QUICK}window = 3\n[[streams]]\ntopic = "{name}"\n'
        async with server.settings.connect() as broker:
            send = writer(broker, name)
            server.client().execute_command("ACL", "SETUSER", "default", "-xrange")
            exporter = start_exporter(config).ready()

            def refused(reply):
                noted = any("cannot be sampled" in note for note in reply["notes"])
                return noted and exporter.metric("spatial_partition_rate", topic=name)

            assert (await cells_when(exporter, name, send, refused))["cells"] == []
            server.client().execute_command("ACL", "SETUSER", "default", "+xrange")
            await cells_when(exporter, name, send, lambda reply: reply["cells"] and not refused(reply))


def test_read_is_needed_only_on_the_topics_that_are_sampled():
    streams = [{"topic": "a"}, {"topic": "b", "sample": False}]
    config = Config.model_validate({"kafka": {"bootstrap": "127.0.0.1:1"}, "streams": streams})
    needs = list(Assembly(config, BrokerSettings.of(config).connect()).sampling.needs())
    assert [(need.name, need.access, need.optional) for need in needs] == [("a", "read", True)]


@pytest.mark.parametrize(("listed", "implied"), [("valid", "raw"), ("raw", "valid")])
def test_the_order_required_on_one_of_the_validators_topics_is_kept_on_the_other(listed, implied):
    stream = {"topic": listed, "groups": ["dispatch"], "entity_field": "bus", "require": "entity"}
    validator = {"input_topic": "raw", "output_topic": "valid", "dlq_topic": "dlq"}
    sections = {"kafka": {"bootstrap": "127.0.0.1:1"}, "streams": [stream], "validator": validator}
    [other] = Watchlist(Config.model_validate(sections)).streams(implied)
    assert (other.topic, other.entity_field, other.require, other.groups) == (implied, "bus", "entity", None)
