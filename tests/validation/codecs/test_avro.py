"""Avro: its types as plain data, hostile records, and writing a changed event."""

import io
import json
from datetime import UTC, date, datetime, time
from decimal import Decimal
from uuid import UUID

import fastavro
import pytest
import shapely

from geowatch.config.rules import RuleSettings
from geowatch.errors import BadInput
from geowatch.validation.codecs.decoder import Decoder
from geowatch.validation.rules import InvalidEvent
from tests.support.schemas import array, avro, logical, record, zigzag
from tests.validation.codecs.samples import FLAT, decoder_for, judge
from tests.validation.samples import town

NOON = datetime(2024, 1, 31, 12, 0, 0, 250_000, tzinfo=UTC)
ID = UUID("12345678-1234-5678-1234-567812345678")
POSITION = record("geo.Position", lon="double", lat="double")
TYPES = [
    (logical("long", "timestamp-millis"), NOON, "2024-01-31T12:00:00.25Z"),
    (logical("long", "timestamp-micros"), NOON, "2024-01-31T12:00:00.25Z"),
    (logical("long", "timestamp-nanos"), 1_706_702_400_000_000_007, "2024-01-31T12:00:00.000000007Z"),
    (logical("long", "local-timestamp-millis"), NOON.replace(tzinfo=None), "2024-01-31T12:00:00.25"),
    (logical("long", "timestamp-millis"), -1, "1969-12-31T23:59:59.999Z"),
    (logical("long", "timestamp-millis"), 2**63 - 1, {"timestamp-millis": 2**63 - 1}),
    (logical("int", "date"), date(2024, 1, 31), "2024-01-31"),
    (logical("int", "time-millis"), time(8, 30, 1, 5000), "08:30:01.005"),
    (logical("bytes", "decimal", precision=9, scale=6), Decimal("-73.985428"), -73.985428),
    (logical("fixed", "decimal", precision=9, scale=0, size=8) | {"name": "D"}, Decimal(77), 77),
    (logical("string", "uuid"), ID, str(ID)),
    (logical("fixed", "uuid", size=16) | {"name": "U"}, ID.bytes, str(ID)),
    (logical("long", "not-yet-invented"), 5, 5),
    ("bytes", b"\xff\x00", "/wA="),
    ({"type": "enum", "name": "Mode", "symbols": ["BUS", "TRAM"]}, "TRAM", "TRAM"),
    (["null", "string", POSITION], {"lon": 1.5, "lat": 2.5}, {"lon": 1.5, "lat": 2.5}),
    (["null", logical("long", "timestamp-micros")], NOON, "2024-01-31T12:00:00.25Z"),
    (["null", "long"], None, None),
    ({"type": "map", "values": array("bytes")}, {"é": [b"a"]}, {"é": ["YQ=="]}),
]


@pytest.mark.parametrize(("kind", "written", "plain"), TYPES)
def test_each_type_becomes_plain_data_and_is_written_back_unchanged(registry, kind, written, plain):
    schema = record("Event", field=kind, count="int")
    prefix = registry.add(schema)
    value, decoder = prefix + avro(schema, {"field": written, "count": 1}), decoder_for(registry)
    assert decoder.decode(value) == {"field": plain, "count": 1}
    changed = decoder.encode({"field": plain, "count": 2}, value)
    assert changed == prefix + avro(schema, {"field": written, "count": 2})


@pytest.mark.parametrize(
    ("kind", "geometry"),
    [
        ("bytes", shapely.Point(1, 2).wkb),
        ("bytes", shapely.box(1, 2, 2, 2.5).wkb),
        (["null", "string"], "POINT (1 2)"),
        (record("Geo", wkb="bytes", srid=["null", "int"]), {"wkb": shapely.Point(1, 2).wkb, "srid": 4326}),
        (record("Geo", type="string", coordinates=array("double")), {"type": "Point", "coordinates": [1, 2]}),
    ],
)
def test_a_valid_event_keeps_its_bytes_whatever_its_geometry(registry, kind, geometry):
    schema = record(
        "Event", event_id="long", ts=logical("long", "timestamp-micros"), crs="int", geometry=kind
    )
    value = registry.add(schema) + avro(
        schema, {"event_id": 7, "ts": NOON, "crs": 4326, "geometry": geometry}
    )
    outcome = judge(registry, value, areas=town(), entity_field="bus")
    assert (outcome.failure, outcome.value, outcome.area_id, outcome.entity) == (None, value, "west", "7")


def test_references_and_a_union_of_event_types_are_resolved(registry):
    trip, stop = record("Trip", at="geo.Position"), record("Stop", name="string", at="geo.Position")
    prefix = registry.add(["Trip", "Stop"], references={"geo.Position": POSITION, "Trip": trip, "Stop": stop})
    value = prefix + zigzag(1) + avro("string", "Bank") + avro(POSITION, {"lon": 1, "lat": 2})
    assert judge(registry, value, lon_field="at.lon", lat_field="at.lat", required=("name",)).position == (
        1,
        2,
    )


def test_a_default_that_breaks_the_specification_does_not_matter(registry):
    schema = record("Event", lon="double", lat="double")
    value = avro(schema, {"lon": 1, "lat": 2})
    schema["fields"][0]["default"] = None
    assert judge(registry, registry.add(schema) + value, **FLAT).position == (1, 2)


CHAIN = record("Link", next=["null", "Link"])


def doubling(depth):
    """Return a schema whose every record takes no bytes, and has 2 ** depth values."""
    return record(f"R{depth}", a=doubling(depth - 1), b=f"R{depth - 1}") if depth else record("R0")


@pytest.mark.parametrize(
    ("kind", "payload", "rule", "cause"),
    [
        (array("null"), zigzag(2**62), "STR_LIMIT_001", "values"),
        (array(record("Empty")), zigzag(-(2**40)) + zigzag(0), "STR_LIMIT_001", "values"),
        (
            array(record("B", b="boolean")),
            zigzag(900_000) + bytes(900_001),
            "STR_LIMIT_001",
            "250,000 values",
        ),
        (doubling(60), b"", "STR_LIMIT_001", "values"),
        (CHAIN, zigzag(1) * 500_000 + zigzag(0), "STR_LIMIT_001", "max_depth"),
        ("string", zigzag(2**62), "STR_PARSE_001", "ends too soon"),
        ("bytes", zigzag(-1) + b"abc", "STR_PARSE_001", "negative"),
        (array("double"), zigzag(2**40) + bytes(8), "STR_PARSE_001", "ends too soon"),
        (["null", "int"], zigzag(-1) + zigzag(5), "STR_PARSE_001", "the index -1"),
        ("long", b"\xff" * 11, "STR_PARSE_001", "64 bits"),
        ("string", zigzag(1) + b"\xe9", "STR_PARSE_001", "UTF-8"),
        ("int", zigzag(1) + b"more", "STR_PARSE_001", "4 bytes follow"),
    ],
    ids=lambda case: case if isinstance(case, str) else "",
)
def test_a_hostile_or_broken_record_is_rejected(registry, kind, payload, rule, cause):
    prefix = registry.add(record("Event", lon="double", lat="double", extra=kind))
    failure = judge(registry, prefix + avro(POSITION, {"lon": 1, "lat": 2}) + payload, **FLAT).failure
    assert failure.rule == rule
    assert cause in failure.reason


def test_a_changed_event_is_read_by_a_stock_reader(registry):
    degrees = logical("bytes", "decimal", precision=9, scale=6)
    schema = record("Event", lon=degrees, lat=degrees, ts=["null", logical("long", "timestamp-millis")])
    value = registry.add(schema) + avro(
        schema, {"lon": Decimal("40.75"), "lat": Decimal("-73.98"), "ts": None}
    )
    changed = decoder_for(registry).encode(
        {"lon": -73.98, "lat": 40.75, "ts": "2024-01-31T13:00:00.25+01:00"}, value
    )
    read = fastavro.schemaless_reader(io.BytesIO(changed[5:]), schema)
    assert read == {"lon": Decimal("-73.98"), "lat": Decimal("40.75"), "ts": NOON}


@pytest.mark.parametrize("event", [{"lon": 1, "lat": 2, "lng": 1}, {"lon": "east", "lat": 2}, {"lon": 1}, []])
def test_a_change_that_the_schema_cannot_hold_is_refused(registry, event):
    value = registry.add(POSITION) + avro(POSITION, {"lon": 1, "lat": 2})
    with pytest.raises(InvalidEvent, match=r"Avro geo\.Position cannot hold the change"):
        decoder_for(registry).encode(event, value)


def test_a_record_is_not_written_again_if_that_would_round_another_field(registry):
    schema = record("Fare", amount=logical("bytes", "decimal", precision=30, scale=10), zone="int")
    value = registry.add(schema) + avro(schema, {"amount": Decimal("12345678901234.0123456789"), "zone": 1})
    decoder = decoder_for(registry)
    with pytest.raises(InvalidEvent, match="would change other fields"):
        decoder.encode(decoder.decode(value) | {"zone": 2}, value)


def test_unframed_values_are_read_with_a_schema_file(tmp_path):
    file = tmp_path / "events.avsc"
    file.write_text(json.dumps([POSITION, record("Trip", at="geo.Position")]))
    value = avro(POSITION, {"lon": 0, "lat": 2})
    assert judge(None, value, schema_file=file, message="geo.Position", **FLAT).position == (0, 2)
    assert judge(None, zigzag(0) + value, schema_file=file, **FLAT).position == (0, 2)
    with pytest.raises(BadInput, match=r"no type Bus\. It has: geo\.Position, Trip"):
        Decoder(RuleSettings(schema_file=file, message="Bus"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not an Avro schema"),
        ('{"type": "record"}', "not an Avro schema"),
        ("[" * 100_000, "not an Avro schema"),
        ('{"type": "fixed", "name": "F", "size": -1}', "size"),
        (json.dumps(record("Trip", at="Nowhere")), "undefined type Nowhere"),
    ],
    ids=range(5),
)
def test_a_bad_schema_file_is_named(tmp_path, text, cause):
    (tmp_path / "events.avsc").write_text(text)
    with pytest.raises(BadInput, match=rf"events\.avsc: .*{cause}"):
        Decoder(RuleSettings(schema_file=tmp_path / "events.avsc"))
