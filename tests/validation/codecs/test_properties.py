"""Seeded properties: in every codec any bytes get an outcome, and the fast path agrees with the reference."""

import json
import math
import random

import pytest
import shapely
from google.protobuf import json_format
from hypothesis import given, settings
from hypothesis import strategies as st

from geowatch.config.rules import RULES, RuleSettings
from geowatch.validation.checker import Checker
from geowatch.validation.codecs.codec import bytes_text
from geowatch.validation.reference import ReferenceChecker
from tests.support.registry import StubRegistry
from tests.support.schemas import Proto, array, avro, logical, record, varint
from tests.validation.samples import event, town

AREAS = town()
GPS = {"lon_field": "gps.lon", "lat_field": "gps.lat"}
SETTINGS = [
    RuleSettings(),
    RuleSettings(**GPS),
    RuleSettings(rules=dict.fromkeys(list(RULES)[2:], "warn")),
    RuleSettings(required=("bus", "gps", "tags"), geometry_field="wkb", rules={"STR_RANGE_002": "reject"}),
    RuleSettings(required=("ts",), ts_field="seen", geometry_field="debezium", id_field="gps.lon"),
    RuleSettings(
        required=("seen", "bus"), ts_field="seen", id_field="bus", max_depth=4, max_bytes=250, **GPS
    ),
    RuleSettings(required=("tags.line",), crs_field="srid", quoted_degrees=True, **GPS),
    RuleSettings(required=(), geometry_field="wkt", crs_field="tags.crs", id_field="wkb"),
    RuleSettings(required=("srid",), geometry_field="wkt", crs_field="srid", id_field="ts"),
]

ORDINATE = ["double", "int", "string", "null", logical("bytes", "decimal", precision=20, scale=3)]
KIND = {"type": "enum", "name": "Kind", "symbols": ["Point", "LineString"]}
AVRO = record(
    "Event",
    event_id="string",
    bus=["null", "long", "string", "boolean"],
    ts=["null", logical("long", "timestamp-millis")],
    seen=["long", "string", "double"],
    crs=["null", "string"],
    srid=["null", "int"],
    geometry=[
        "null",
        record("Geometry", type=KIND, coordinates=array("double"), bbox=["null", array("float")]),
    ],
    gps=["null", record("Gps", lon=ORDINATE, lat=["float", "null"])],
    wkb="bytes",
    wkt="string",
    debezium=["null", record("Debezium", wkb="bytes", srid=["null", "int"])],
    tags=["null", {"type": "map", "values": "string"}],
    chain=["null", record("Link", next=["null", "Link"], marks=array("null"))],
)
_FIELDS = """
    package test;
    import "google/protobuf/timestamp.proto";
    import "google/protobuf/wrappers.proto";
    message Event {
      enum Kind { Point = 0; LineString = 1; }
      message Geometry {
        LABEL Kind type = 1; repeated double coordinates = 2 [packed = true]; repeated float bbox = 3;
      }
      message Gps { LABEL double lon = 1; LABEL float lat = 2; }
      message Debezium { LABEL bytes wkb = 1; LABEL int32 srid = 2; }
      message Link { LABEL Link next = 1; repeated sint32 steps = 2 [packed = true]; }
      LABEL string event_id = 1; LABEL int64 bus = 2; LABEL google.protobuf.Timestamp ts = 3;
      LABEL int64 seen = 4; LABEL string crs = 5; LABEL google.protobuf.Int32Value srid = 6;
      LABEL Geometry geometry = 7; LABEL Gps gps = 8; LABEL bytes wkb = 9; LABEL string wkt = 10;
      LABEL Debezium debezium = 11; map<string, string> tags = 12; LABEL Link chain = 13;
      oneof number {
        int32 n0 = 20; uint32 n1 = 21; sint32 n2 = 22; uint64 n3 = 23; sint64 n4 = 24; fixed32 n5 = 25;
        sfixed32 n6 = 26; fixed64 n7 = 27; sfixed64 n8 = 28; bool n9 = 29;
      }
    }
"""
PROTO3 = Proto('syntax = "proto3";' + _FIELDS.replace("LABEL", ""))
PROTO2 = Proto(
    'syntax = "proto2";' + _FIELDS.replace("LABEL", "optional").replace("= 5;", '= 5 [default = "4326"];')
)


@pytest.fixture(scope="module")
def registry():
    with StubRegistry() as stub:
        yield stub


@pytest.fixture(scope="module")
def prefixes(registry):
    return {
        "avro": registry.add(AVRO),
        "proto3": registry.add(PROTO3.serialized, "PROTOBUF") + b"\0",
        "proto2": registry.add(PROTO2.serialized, "PROTOBUF") + b"\0",
        "json schema": registry.add({"type": "object"}, "JSON"),
    }


def some_fields(chance):
    """Return fields that are mostly valid. A field that is None is left out."""

    def mostly(usual, *others):
        return usual if chance.random() < 0.85 else chance.choice([*others, None])

    lon, lat = mostly((chance.uniform(0, 7), chance.uniform(0.8, 4.2)), (0, 2), (2, 95), (math.nan, 2)) or (
        0,
        0,
    )
    point = shapely.Point(lon, lat)
    wkb = mostly(point.wkb, shapely.box(1, 2, 2, 3).wkb, point.wkb[:-1]) or b""
    chain = None
    for _ in range(mostly(0, 2, 3, 4) or 0):
        chain = {"next": chain, "marks": [None] * chance.choice([0, 1, 40]), "steps": [-300, 2]}
    geometry = {
        "type": mostly("Point") or "LineString",
        "coordinates": mostly([lon, lat], [lon, lat, 9]) or [],
    }
    return {
        "event_id": mostly("e1", "é" * 70, "trip-0123456789-é") or "",
        "bus": mostly(7, 0, -(2**63)),
        "ts": mostly(1_706_689_800_123, 0, -1, 2**60),
        "seen": mostly(1_706_689_800, 1_706_689_800_123_456, -(2**62)) or 0,
        "crs": mostly("EPSG:4326", "crs84", "3857", "4326", ""),
        "srid": mostly(4326, 0, 3857),
        "geometry": mostly(geometry, geometry | {"bbox": [1.0]}),
        "gps": mostly({"lon": lon, "lat": lat}, {"lon": lon, "lat": None}, {"lon": None, "lat": lat}),
        "wkb": wkb,
        "wkt": mostly(point.wkt, "LINESTRING (1 2, 2 2)", "x") or "",
        "debezium": mostly({"wkb": wkb, "srid": mostly(4326, 0, 3857)}),
        "tags": mostly({"line": "5"}, {}, {"crs": "3857"}),
        "chain": chain,
    }


def as_avro(chance):
    fields = some_fields(chance)
    if chance.random() < 0.3:
        fields["bus"] = chance.choice(["b", "", True])
        fields["seen"] = chance.choice(["2024-01-31", "soon", 1.7e9, math.inf])
    if fields["gps"] and chance.random() < 0.3:
        fields["gps"]["lon"] = chance.choice([2, 400, "2.5", "east", (2500).to_bytes(2)])
    return avro(AVRO, fields)


def as_protobuf(proto, chance):
    fields = some_fields(chance)
    ts = fields.pop("ts")
    plain = json.loads(json.dumps(fields, default=bytes_text), parse_constant=str)
    message = json_format.ParseDict(plain, proto["test.Event"](), ignore_unknown_fields=True)
    if ts is not None:
        message.ts.seconds, message.ts.nanos = ts // 1000, chance.choice([0] * 9 + [-1])
    return message.SerializeToString()


WRITERS = {
    "avro": as_avro,
    "proto3": lambda chance: as_protobuf(PROTO3, chance),
    "proto2": lambda chance: as_protobuf(PROTO2, chance),
    "json schema": lambda chance: event(gps={"lon": chance.uniform(0, 7), "lat": 2}, bus=7),
}


def damaged(payload, chance):
    payload = bytearray(payload)
    while chance.random() < 0.25 and payload:
        at = chance.randrange(len(payload))
        payload[at : at + chance.randint(0, 2)] = chance.choice(
            [b"", b"\0", b"\1", b"\2", b"\xff", b"\x80" * 9]
        )
    return bytes(payload)


@pytest.mark.parametrize("number", range(len(SETTINGS)))
def test_the_fast_path_agrees_with_the_reference_path(registry, prefixes, number):
    chance = random.Random(number)
    values = [prefixes[name] + damaged(WRITERS[name](chance), chance) for name in WRITERS for _ in range(250)]
    values += [event(), None]
    chance.shuffle(values)
    options = {"entity_field": ("bus", None, "gps", "wkb")[number % 4], "registry": registry.settings()}
    areas = AREAS if number % 3 != 2 else None
    reference = ReferenceChecker(SETTINGS[number], areas, **options)
    outcomes = Checker(SETTINGS[number], areas, **options).check(values)
    for value, outcome in zip(values, outcomes, strict=True):
        assert outcome == reference.check(value), value
    assert 0.02 < outcomes.failures.count(None) / len(values) < 0.95


@pytest.mark.parametrize("number", range(10))
def test_each_protobuf_integer_type_gives_the_same_entity_on_both_paths(registry, prefixes, number):
    chance, start = random.Random(number), prefixes["proto3"]
    start += PROTO3["test.Event"](gps={"lon": 1, "lat": 2}).SerializeToString()
    wire_type = {5: 5, 6: 5, 7: 1, 8: 1}.get(number, 0)
    values = []
    for bits in [0, 1, 2**31, 2**32 - 1, 2**32, 2**63, 2**64 - 1, chance.getrandbits(64)]:
        encoded = bits.to_bytes(8, "little")[: 4 if wire_type == 5 else 8] if wire_type else varint(bits)
        value = start + varint((20 + number) << 3 | wire_type) + encoded
        values += [value, value + varint(20 << 3) + b"\7"]
    rules, options = (
        RuleSettings(required=(), **GPS),
        {"entity_field": f"n{number}", "registry": registry.settings()},
    )
    outcomes = list(Checker(rules, **options).check(values))
    assert outcomes == list(map(ReferenceChecker(rules, **options).check, values))
    assert number == 9 or all(outcome.entity for outcome in outcomes[::2])


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("rules", SETTINGS[:2], ids=["geometry", "pair"])
def test_valid_points_do_not_take_the_reference_path(registry, prefixes, name, rules, monkeypatch):
    chance = random.Random(1)
    values = [prefixes[name] + damaged(WRITERS[name](chance), chance) for _ in range(200)]
    read, slow = ReferenceChecker.read, set()
    monkeypatch.setattr(
        ReferenceChecker, "read", lambda self, value, headers: slow.add(value) or read(self, value, headers)
    )
    outcomes = Checker(rules, registry=registry.settings()).check(values)
    valid = [value for value in outcomes.values if value]
    assert len(valid) > 30
    assert sum(value in slow for value in valid) < 0.25 * len(valid)


@pytest.mark.parametrize("name", WRITERS)
@settings(max_examples=60)
@given(
    payloads=st.lists(
        st.binary(max_size=80) | st.lists(st.integers(0, 18), max_size=60).map(bytes), max_size=6
    )
)
def test_any_bytes_get_exactly_one_outcome(registry, prefixes, name, payloads):
    values = [prefixes[name][:size] + payload for payload in payloads for size in (5, 6)]
    for rules in SETTINGS[1:3]:
        outcomes = Checker(rules, AREAS, registry=registry.settings()).check(values)
        assert len(outcomes) == len(values)
        assert all((outcome.failure is None) != (outcome.value is None) for outcome in outcomes)
