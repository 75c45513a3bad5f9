"""Avro, Protobuf and JSON Schema on a real exporter, Kafka and Apicurio, with Confluent's serializers."""

import contextlib
import json
from collections import Counter, defaultdict

import pytest
from confluent_kafka import OFFSET_BEGINNING, TopicPartition
from confluent_kafka.schema_registry import Schema, SchemaReference, SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer
from confluent_kafka.schema_registry.json_schema import JSONDeserializer, JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufDeserializer, ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext

from geowatch.brokers import ProducerRecord
from geowatch.config.registry import RegistrySettings
from geowatch.config.rules import RuleSettings
from geowatch.routing import Entry
from geowatch.validation.checker import Checker
from geowatch.validation.codecs.decoder import Decoder
from geowatch.validation.layers import load_areas
from geowatch.validation.outcomes import VALIDATED_BY
from geowatch.validation.rules import InvalidEvent
from tests.bench.binary_taxis import AVRO, PROTO, fields_of
from tests.bench.datasets import AREA_ID
from tests.bench.taxis import ZONES, Taxis
from tests.support import stage
from tests.support.pipeline import Pipeline, headers_of, store_salted
from tests.support.registry import Apicurio
from tests.support.schemas import Proto, record
from tests.support.waiting import eventually, until

pytestmark = pytest.mark.slow

EVENTS = 2000
JSON_SCHEMA = json.dumps(
    {"$schema": "http://json-schema.org/draft-07/schema#", "title": "Pickup", "type": "object"}
    | {
        "properties": {name: {} for name in ("event_id", "ts", "crs", "geometry")},
        "additionalProperties": False,
    }
)


@pytest.fixture(scope="module")
def apicurio(tmp_path_factory):
    with Apicurio(tmp_path_factory.mktemp("apicurio")) as registry:
        yield registry


@pytest.fixture
def client(apicurio):
    with SchemaRegistryClient({"url": apicurio.url, "timeout": 90}) as connected:
        yield connected


@pytest.fixture
async def pipeline(kafka, name):
    async with kafka.settings.connect() as broker:
        yield Pipeline(kafka, broker, name).create()


@pytest.fixture(scope="module")
def taxis():
    """The taxi events as JSON, without those that are cut off."""
    return [event for event in map(Taxis().event, range(EVENTS)) if fields_of(event.value)]


def value_context(topic):
    return SerializationContext(topic, MessageField.VALUE)


def read_output(pipeline, count):
    """Read with a stock consumer."""
    messages = []
    with contextlib.closing(stage.consumer(pipeline.backend, f"{pipeline.group}.reader")) as consumer:
        consumer.assign([TopicPartition(pipeline.output, number, OFFSET_BEGINNING) for number in range(3)])
        until(lambda: messages.extend(consumer.consume(5000, 0.2)) or len(messages) >= count)
    return messages


async def test_the_taxi_events_have_the_same_outcomes_and_keys_in_every_format(
    apicurio, client, pipeline, taxis, start_exporter
):
    pickup = PROTO["taxi.Pickup"]
    to_avro, to_protobuf = AvroSerializer(client, json.dumps(AVRO)), ProtobufSerializer(pickup, client)
    to_json = JSONSerializer(JSON_SCHEMA, client)
    writers = {
        "json": lambda value, _: value,
        "schema": lambda value, context: to_json(json.loads(value), context),
        "avro": lambda value, context: to_avro(fields_of(value), context),
        "protobuf": lambda value, context: to_protobuf(pickup(**fields_of(value)), context),
    }
    sent = {
        (kind, str(number)): write(event.value, value_context(f"{pipeline.input}.{kind}"))
        for number, event in enumerate(taxis)
        for kind, write in writers.items()
    }
    await pipeline.write(
        [
            ProducerRecord(
                taxis[int(number)].key, value, [("kind", kind.encode()), ("number", number.encode())]
            )
            for (kind, number), value in sent.items()
        ]
    )
    hot_cell = Counter(event.key for event in taxis).most_common(1)[0][0]
    salted = Entry(topic=pipeline.output, cell=hot_cell.decode(), by="entity", salts=(0, 1, 2, 3))
    await store_salted(pipeline, (salted,))
    config = pipeline.config(areas=ZONES, area_id=AREA_ID, rekey=True)
    start_exporter(config + f'[registry]\nurl = "{apicurio.url}"')
    await pipeline.drained()

    expected = list(
        Checker(RuleSettings(), load_areas(ZONES, AREA_ID)).check([event.value for event in taxis])
    )
    rules = Counter(outcome.failure and outcome.failure.rule for outcome in expected)
    assert rules.keys() >= {None, "STR_CRS_001", "STR_SCHEMA_001", "STR_RANGE_001"}
    found, keys = {}, defaultdict(set)
    for letter in await pipeline.records(pipeline.dlq):
        headers = headers_of(letter)
        assert letter.value == sent[headers["kind"], headers["number"]]
        found[headers["kind"], headers["number"]] = headers["rule"]

    from_protobuf = ProtobufDeserializer(pickup)
    readers = {
        "schema": JSONDeserializer(JSON_SCHEMA),
        "avro": AvroDeserializer(client),
        "protobuf": lambda value, context: {"event_id": from_protobuf(value, context).event_id},
    }
    for message in read_output(pipeline, len(writers) * rules[None]):
        headers = {name: value.decode() for name, value in message.headers()}
        kind, number = headers["kind"], headers["number"]
        if kind == "json":
            event = added = json.loads(message.value())
        else:
            assert message.value() == sent[kind, number]
            event, added = readers[kind](message.value(), value_context(pipeline.output)), headers
        assert event["event_id"] == json.loads(taxis[int(number)].value)["event_id"]
        assert added["validated_by"] == VALIDATED_BY
        found[kind, number] = added["area_id"]
        keys[int(number)].add(message.key())
    assert found == {
        (kind, str(number)): outcome.failure.rule if outcome.failure else outcome.area_id
        for number, outcome in enumerate(expected)
        for kind in writers
    }
    assert {len(own) for own in keys.values()} == {1}
    hot_keys = {key for number, own in keys.items() for key in own if taxis[number].key == hot_cell}
    assert len(hot_keys - {hot_cell}) == len(salted.salts)


async def test_an_outage_and_a_new_schema_version_lose_and_reject_nothing(
    apicurio, client, pipeline, start_exporter
):
    first = record("Fix", event_id="long", lon="double", lat="double")
    second = record("Fix", driver=["null", "string"], lat="double", lon="double", event_id="long")
    second["fields"][0]["default"] = None
    context = value_context(pipeline.input)

    def events(schema, numbers):
        serialize = AvroSerializer(client, json.dumps(schema))
        fields = ({"event_id": number, "lon": -120, "lat": 40, "driver": "d1"} for number in numbers)
        return [ProducerRecord(b"%d" % own["event_id"], serialize(own, context)) for own in fields]

    before, during = (
        events(first, range(100)),
        [*events(second, range(100, 200)), *events(first, range(200, 300))],
    )
    paths = {"lon_field": "lon", "lat_field": "lat", "required": ["event_id", "lon", "lat"]}
    config = pipeline.config(format="avro", **paths) + f'[registry]\nurl = "{apicurio.url}"\ntimeout = 2'
    exporter = start_exporter(config)
    await pipeline.write(before)
    await pipeline.drained()
    await eventually(lambda: exporter.get("/validator"))
    # A slow start may have logged the same words.
    logged = len(exporter.log)

    def shown():
        errors = [worker["error"] or "" for worker in exporter.get("/validator")["workers"]]
        reason = f"{apicurio.url} did not answer in time"
        return reason in exporter.log[logged:] and any(reason in error for error in errors)

    with apicurio.frozen():
        await pipeline.write(during)
        await eventually(shown, lambda: exporter.log)
        assert await eventually(pipeline.committed) < pipeline.sent
    await pipeline.drained()
    written = {copy.value for copy in await pipeline.records(pipeline.output)}
    assert written == {event.value for event in [*before, *during]}
    assert await pipeline.records(pipeline.dlq) == []


def test_references_and_proto_text_are_read_from_a_real_registry(apicurio, client, name):
    decoder = Decoder(RuleSettings(), RegistrySettings(url=apicurio.url, timeout=60))
    at = {"lon": 1.5, "lat": 2.5}

    position = record("geo.Position", lon="double", lat="double")
    client.register_schema(f"{name}.position", Schema(json.dumps(position), "AVRO"))
    references = [SchemaReference("geo.Position", f"{name}.position", 1)]
    trip = Schema(json.dumps(record("Trip", at="geo.Position")), "AVRO", references)
    assert decoder.decode(AvroSerializer(client, trip)({"at": at}, value_context(f"{name}.avro"))) == {
        "at": at
    }

    geo = 'syntax = "proto3"; package geo; message Position { double lon = 1; double lat = 2; }'
    text = 'syntax = "proto3"; import "geo.proto"; message Stop {} message Trip { geo.Position at = 1; }'
    message = Proto(text, geo=geo)["Trip"](at=at)
    value = ProtobufSerializer(type(message), client)(message, value_context(f"{name}.protobuf"))
    assert decoder.decode(value) == {"at": at}

    # Java's serializer registers text, and Apicurio gives it back as it is.
    schema_id = client.register_schema(f"{name}.text", Schema(geo, "PROTOBUF"))
    assert decoder.decode(b"\0" + schema_id.to_bytes(4) + b"\0" + message.at.SerializeToString()) == at

    for unknown, headers in ((b"\0\0\1\0\0x", None), (b"x", [("__value_schema_id", b"\1" + bytes(16))])):
        with pytest.raises(InvalidEvent, match="the registry has no schema"):
            decoder.decode(unknown, headers)
