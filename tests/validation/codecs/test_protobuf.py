"""Protobuf: its types as plain data, unset fields, schema files, hostile records, and writing."""

import struct

import pytest
import shapely
from google.protobuf import descriptor_pb2, json_format
from google.transit import gtfs_realtime_pb2

from geowatch.config.rules import RuleSettings
from geowatch.errors import BadInput, Unavailable
from geowatch.validation.checker import Checker
from geowatch.validation.codecs.decoder import Decoder
from geowatch.validation.rules import InvalidEvent
from tests.support.machine import data
from tests.support.schemas import Proto, varint, zigzag
from tests.validation.codecs.samples import FLAT, decoder_for, judge
from tests.validation.samples import town

FLEET = Proto("""
    syntax = "proto3";
    package fleet;
    import "google/protobuf/struct.proto";
    import "google/protobuf/timestamp.proto";
    import "google/protobuf/wrappers.proto";
    import "google/type/latlng.proto";
    message Fix {
      double lon = 1; double lat = 2; int64 bus = 3; int64 ts = 4; int32 crs = 5; double speed = 6;
      google.type.LatLng at = 7; optional double x = 8; optional double y = 9; bytes geometry = 10;
    }
    message Trip {
      message Leg { double lon = 1; double lat = 2; Leg next = 3; repeated Fix fixes = 4; }
      enum Mode { WALK = 0; TRAM = 1; }
      string trip_id = 1; google.protobuf.Timestamp ts = 2; Mode mode = 3; map<int32, bytes> notes = 4;
      google.protobuf.StringValue driver = 5; google.protobuf.Struct extra = 6; repeated Leg legs = 7;
      oneof end { string stop = 8; Leg last = 9; }
    }
""")
FIX, TRIP, LEG = b"\0", zigzag(1) + zigzag(1), zigzag(2) + zigzag(1) + zigzag(0)


@pytest.fixture
def prefix(registry):
    return registry.add(FLEET.serialized, "PROTOBUF")


def fix(**fields):
    return FIX + FLEET["fleet.Fix"](**fields).SerializeToString()


def test_each_type_becomes_plain_data(registry, prefix):
    fields = {"trip_id": "t", "ts": "2024-01-31T08:30:00.000000007Z", "mode": "TRAM", "notes": {"4": "/wA="}}
    fields |= {"driver": "", "extra": {"a": [1.5, None, {"b": "c"}]}, "legs": [{"lon": 1.0, "lat": 0.0}]}
    value = prefix + TRIP + json_format.ParseDict(fields, FLEET["fleet.Trip"]()).SerializeToString()
    assert decoder_for(registry).decode(value) == fields
    assert decoder_for(registry).describe(value) == "Protobuf fleet.Trip, schema id 1"


def test_the_framing_chooses_the_message_type(registry, prefix):
    leg = FLEET["fleet.Trip.Leg"](lon=3, lat=4).SerializeToString()
    bad_indexes = [zigzag(1) + zigzag(9), zigzag(-1), zigzag(2**40) + bytes(200), b""]
    values = [prefix + rest for rest in [fix(lon=1, lat=2), LEG + leg, *bad_indexes, fix(lon=5, lat=6)]]
    outcomes = list(Checker(RuleSettings(**FLAT), registry=registry.settings()).check(values))
    assert [outcome.position for outcome in outcomes] == [(1, 2), (3, 4), *[None] * 4, (5, 6)]
    assert all("names no message type" in outcome.failure.reason for outcome in outcomes[2:6])


@pytest.mark.parametrize(
    ("paths", "fields", "position"),
    [
        (("lon", "lat"), {"speed": 5}, None),
        (("lon", "lat"), {"lat": 51.48}, (0, 51.48)),
        (("lon", "lat"), {"lon": 36.8}, (36.8, 0)),
        (("at.longitude", "at.latitude"), {"speed": 5}, None),
        (("at.longitude", "at.latitude"), {"at": {}}, None),
        (("at.longitude", "at.latitude"), {"at": {"latitude": 51.48}}, (0, 51.48)),
        (("x", "y"), {"y": 51.48}, None),
        (("x", "y"), {"x": 0, "y": 0}, (0, 0)),
    ],
)
def test_an_absent_position_is_missing_and_not_zero(registry, prefix, paths, fields, position):
    outcome = judge(registry, prefix + fix(**fields), lon_field=paths[0], lat_field=paths[1], required=paths)
    assert outcome.position == position
    assert position or outcome.failure == ("STR_SCHEMA_001", f'the required field "{paths[0]}" is missing')


def test_a_zero_is_a_value_except_as_a_time_or_a_crs(registry, prefix):
    value, paths = prefix + fix(lon=1, lat=2), {"lon_field": "lon", "lat_field": "lat", "id_field": "bus"}
    outcome = judge(registry, value, entity_field="bus", required=("bus", "speed"), **paths)
    assert (outcome.failure, outcome.entity) == (None, "0")
    for path in ("ts", "crs"):
        assert f'"{path}" is missing' in judge(registry, value, required=(path,), **paths).failure.reason


@pytest.mark.parametrize("shape", [shapely.Point(1, 2), shapely.box(1, 2, 2, 2.5)])
def test_geometry_can_be_bytes(registry, prefix, shape):
    value = prefix + fix(geometry=shape.wkb)
    outcome = judge(registry, value, areas=town(), required=("geometry",))
    assert (outcome.area_id, outcome.value) == ("west", value)


def nested_legs(depth):
    payload = b""
    for _ in range(depth - 1):
        payload = b"\x1a" + varint(len(payload)) + payload
    return payload


@pytest.mark.parametrize(
    ("extra", "max_depth", "rule"),
    [
        (nested_legs(10), 10, None),
        (nested_legs(11), 10, "STR_LIMIT_001"),
        (nested_legs(5000), 200, "STR_LIMIT_001"),
        (b"\x7b" * 500_000, 100, "STR_PARSE_001"),
        (b"\x22\x00" * 500_000, 100, "STR_LIMIT_001"),
        (b"\x22\x00" * 1000, 100, None),
        (b"\x1a" + varint(2**62), 100, "STR_PARSE_001"),
        (b"\xff" * 300, 100, "STR_PARSE_001"),
    ],
    ids=["deep", "too deep", "far too deep", "groups", "too many", "many", "long", "endless varint"],
)
def test_hostile_lengths_and_nesting_are_rejected(registry, prefix, extra, max_depth, rule):
    value = prefix + LEG + FLEET["fleet.Trip.Leg"](lon=1, lat=2).SerializeToString() + extra
    failure = judge(registry, value, max_depth=max_depth, **FLAT).failure
    assert (failure and failure.rule) == rule


def test_a_map_key_that_is_not_utf8_is_rejected_also_where_the_parser_allows_it(registry):
    proto = Proto('syntax = "proto2"; message Event { map<string, int32> counts = 1; }')
    payload = proto["Event"](counts={"X": 1}).SerializeToString().replace(b"X", b"\xe9")
    failure = judge(registry, registry.add(proto.serialized, "PROTOBUF") + b"\0" + payload).failure
    assert failure == ("STR_PARSE_001", "not Protobuf Event: a key of a map is not UTF-8")


def test_a_change_leaves_other_and_unknown_fields_alone(registry, prefix):
    unknown = b"\xf8\x01\x07"
    value = prefix + fix(at={"latitude": -73.98, "longitude": 40.75}, x=1, bus=7) + unknown
    decoder = decoder_for(registry)
    event = decoder.decode(value) | {"at": {"latitude": 40.75, "longitude": -73.98}, "x": None, "ts": 9}
    expected = fix(at={"latitude": 40.75, "longitude": -73.98}, bus=7, ts=9)
    assert decoder.encode(event, value) == prefix + expected + unknown


@pytest.mark.parametrize("change", [{"lng": 1}, {"lon": "east"}, {"at": {"lng": 1}}, {"crs": 2**40}])
def test_a_change_that_the_schema_cannot_hold_is_refused(registry, prefix, change):
    value, decoder = prefix + fix(lon=1, at={}), decoder_for(registry)
    with pytest.raises(InvalidEvent, match=r"Protobuf fleet\.Fix cannot hold the change"):
        decoder.encode(decoder.decode(value) | change, value)


@pytest.mark.slow
def test_text_from_a_registry_is_compiled_with_its_references_and_the_usual_imports(registry):
    text = """
        syntax = "proto3";
        import "geo/position.proto"; import "confluent/meta.proto"; import "confluent/type/decimal.proto";
        message Fare {
          geo.Position at = 1 [(confluent.field_meta) = {tags: ["PII"]}];
          confluent.type.Decimal amount = 2;
        }
    """
    position = """
        syntax = "proto3"; package geo; import "google/type/latlng.proto";
        message Position { google.type.LatLng wgs84 = 1; }
    """
    prefix = registry.add(text, "PROTOBUF", {"geo/position.proto": position})
    at, amount = b"\x0a\x0b\x0a\x09\x09" + struct.pack("<d", 2), b"\x12\x05\x0a\x01\x7d\x18\x01"
    event = decoder_for(registry).decode(prefix + b"\0" + at + amount)
    assert event == {"at": {"wgs84": {"latitude": 2, "longitude": 0}}, "amount": 12.5}


def test_a_schema_that_does_not_compile_is_no_fault_of_the_event(registry):
    prefix = registry.add('syntax = "proto3";\nmessage A { Missing b = 1; }', "PROTOBUF")
    with pytest.raises(Unavailable, match=r'Cannot use schema 1 .*line 2:.*"Missing" is not defined'):
        decoder_for(registry).decode(prefix + b"\0")


def test_a_proto_file_finds_its_imports_beside_it(tmp_path):
    (tmp_path / "geo.proto").write_text('syntax = "proto3"; message At { double lon = 1; double lat = 2; }')
    (tmp_path / "fix.proto").write_text('syntax = "proto3"; import "geo.proto"; message Fix { At at = 1; }')
    decoder = Decoder(RuleSettings(schema_file=tmp_path / "fix.proto"))
    assert decoder.decode(b"\x0a\x09\x09" + struct.pack("<d", 3)) == {"at": {"lon": 3, "lat": 0}}


@pytest.mark.parametrize(
    ("content", "message", "cause"),
    [
        (None, None, r"Set message .* has: fleet\.Fix, fleet\.Trip"),
        (None, "Fix", "no message Fix"),
        (b'{"type": "record"}', None, r"not a descriptor set\. An Avro schema must end in \.avsc"),
        (b"", None, "not a descriptor set"),
    ],
)
def test_a_bad_schema_file_or_message_is_named(tmp_path, content, message, cause):
    (tmp_path / "fleet.desc").write_bytes(FLEET.descriptor_set if content is None else content)
    with pytest.raises(BadInput, match=rf"fleet\.desc: .*{cause}"):
        Decoder(RuleSettings(schema_file=tmp_path / "fleet.desc", message=message))


def test_the_mbta_feed_gives_its_48_vehicle_positions(tmp_path):
    feed = gtfs_realtime_pb2.FeedMessage.FromString(
        data("gtfs-realtime/mbta_vehicle_positions.pb").read_bytes()
    )
    files = descriptor_pb2.FileDescriptorSet()
    gtfs_realtime_pb2.DESCRIPTOR.CopyToProto(files.file.add())
    (tmp_path / "gtfs.desc").write_bytes(files.SerializeToString())
    settings = RuleSettings(
        schema_file=tmp_path / "gtfs.desc",
        message="transit_realtime.VehiclePosition",
        id_field="vehicle.id",
        ts_field="timestamp",
        lon_field="position.longitude",
        lat_field="position.latitude",
        required=("vehicle.id", "timestamp", "position.longitude", "position.latitude"),
    )
    vehicles = [entity.vehicle for entity in feed.entity]
    parked = gtfs_realtime_pb2.VehiclePosition(vehicle={"id": "y1"}, timestamp=1)
    values = [vehicle.SerializeToString() for vehicle in [*vehicles, parked]]
    *outcomes, last = Checker(settings, entities=True).check(values)
    assert len(outcomes) == 48
    assert [(outcome.failure, outcome.position, outcome.entity) for outcome in outcomes] == [
        (None, (vehicle.position.longitude, vehicle.position.latitude), vehicle.vehicle.id)
        for vehicle in vehicles
    ]
    assert last.failure.reason == 'the required field "position.longitude" is missing'
