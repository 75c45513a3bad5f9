"""Parsing, required fields, times and the CRS."""

import codecs
import gzip
import json
import subprocess
import sys
from datetime import UTC, datetime

import pytest
from pydantic import ValidationError

from geowatch.config.rules import RuleSettings
from geowatch.validation.checker import Checker
from geowatch.validation.fields import read_time
from geowatch.validation.position import read_position
from tests.validation.samples import ABSENT, event, judge, point, rule_of, town


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (None, "empty"),
        (b"", "empty"),
        (b" \n", "empty"),
        (b"\x00\x00\x00\x00\x2a\x04e1", "schema-registry framing (Avro or Protobuf, schema id 42)"),
        (b"Obj\x01\x04\x14avro.codec", "Avro"),
        (gzip.compress(event(), mtime=0), "gzip"),
        (event().decode().encode("utf-16"), "UTF-16"),
        (event().decode().encode("utf-16-le"), "UTF-16"),
        (event(note="X").replace(b"X", b"\xe9"), "encoding"),
        (event()[:40], "at character"),
        (event() + event(), "extra data"),
        (event(geometry=point(float("nan"), 2)), "NaN"),
        (event(geometry=point(1, float("-inf"))), "Infinity"),
    ],
)
def test_what_is_not_json_is_named(value, cause):
    rule, reason = judge(value).failure
    assert rule == "STR_PARSE_001"
    assert cause in reason


def test_a_byte_order_mark_is_harmless():
    assert judge(codecs.BOM_UTF8 + event() + b"\r\n").value == judge(event()).value


@pytest.mark.parametrize("value", [b"[]", b"3", b"null", b'"text"', b"{}"])
def test_an_event_is_an_object_with_fields(value):
    assert rule_of(value) == "STR_SCHEMA_001"


@pytest.mark.parametrize("field", ["event_id", "ts", "crs", "geometry"])
@pytest.mark.parametrize("wrong", [ABSENT, None, True, []])
def test_a_required_field_that_is_missing_null_or_of_the_wrong_kind_is_named(field, wrong):
    rule, reason = judge(event(**{field: wrong})).failure
    assert rule == "STR_SCHEMA_001"
    assert field in reason


@pytest.mark.parametrize(
    "ts",
    [
        "2024-01-31T08:30:00Z",
        "2024-01-31t08:30:00z",
        "2024-01-31 09:30:00+01",
        "2024-01-31T09:30:00.000000000+0100",
        "2024-01-31T08:30:00,0Z",
        "2024-01-31T08:30Z",
        "20240131T083000Z",
        "2024-W05-3T08:30:00Z",
        "2024-031T08:30:00Z",
        "2024-01-31 08:30:00 UTC",
        "2024-01-31 03:30:00 -0500",
        "2024-01-31T09:30:00+01:00[Europe/Paris]",
        "2024-01-31T08:29:60Z",
        "2024-01-30T24:00:00-08:30",
        1706689800,
        1706689800.0,
        1706689800000,
        "1706689800000",
        1706689800000000,
        1706689800000000000,
        "1706689800000000000",
        "2024-01-31 08:30:00.000000001 +0000 UTC",
        "2024-01-31 09:30:00 +0100 CET m=+0.000012001",
        "2024-01-31 05:30:00 -0300 -03",
    ],
)
def test_usual_spellings_of_a_time_are_valid_and_mean_the_same(ts):
    assert rule_of(event(ts=ts)) is None
    assert read_time(ts) == datetime(2024, 1, 31, 8, 30, tzinfo=UTC)


@pytest.mark.parametrize("ts", ["", "now", "2024-02-30T00:00:00Z", "2023-366", "31/01/2024", 10**19])
def test_a_ts_that_is_no_time_is_rejected(ts):
    assert rule_of(event(ts=ts)) == "STR_SCHEMA_001"


@pytest.mark.parametrize(
    "crs",
    [
        4326,
        "4326",
        "EPSG:4326",
        "epsg:4326",
        "CRS84",
        "OGC:CRS84",
        "WGS 84",
        "urn:ogc:def:crs:EPSG::4326",
        "urn:ogc:def:crs:EPSG:6.6:4326",
        "urn:ogc:def:crs:OGC:1.3:CRS84",
        "urn:ogc:def:crs:OGC::CRS84",
        "http://www.opengis.net/def/crs/EPSG/0/4326",
        "https://www.opengis.net/def/crs/OGC/1.3/CRS84",
        {"type": "name", "properties": {"name": "urn:ogc:def:crs:OGC:1.3:CRS84"}},
        {"type": "EPSG", "properties": {"code": 4326}},
    ],
)
def test_every_usual_spelling_of_wgs84_is_valid(crs):
    assert rule_of(event(crs=crs)) is None


@pytest.mark.parametrize("crs", [3857, "EPSG:3857", "EPSG:43260", "EPSG:14326", "", {}, "CRS83"])
def test_another_crs_is_rejected(crs):
    assert rule_of(event(crs=crs)) == "STR_CRS_001"


def test_the_first_failure_decides():
    assert rule_of(event(ts=None, crs=3857, geometry=point(999, 0))) == "STR_SCHEMA_001"
    assert rule_of(event(crs=3857, geometry=point(999, 0))) == "STR_CRS_001"
    assert rule_of(event(geometry=point(999, 0)), town()) == "STR_RANGE_001"


def test_fields_are_found_by_path():
    feature = {"type": "Feature", "properties": {"id": 7, "at": 1706689800}, "geometry": point(1, 2)}
    paths = {"id_field": "properties.id", "ts_field": "properties.at"}
    required = ("properties.id", "properties.at", "geometry")
    assert judge(json.dumps(feature).encode(), town(), **paths, required=required).area_id == "west"
    del feature["properties"]["id"]
    assert "properties.id" in judge(json.dumps(feature).encode(), **paths, required=required).failure.reason


def test_a_pair_of_fields_can_be_the_geometry():
    pair = {"lon_field": "gps.lon", "lat_field": "gps.lat"}
    assert judge(event(geometry=ABSENT, gps={"lon": 4, "lat": 2}), town(), **pair).area_id == "east"
    assert rule_of(event(gps={"lon": "4", "lat": 2}), **pair) == "STR_SCHEMA_001"
    assert rule_of(event(gps={"lon": 4, "lat": 95}), **pair) == "STR_RANGE_001"


def test_a_field_that_is_not_required_may_be_absent_but_a_crs_that_is_there_counts():
    assert rule_of(event(crs=ABSENT, ts="whenever"), required=("event_id",)) is None
    assert rule_of(event(crs=3857), required=("event_id",)) == "STR_CRS_001"
    assert rule_of(event(geometry=ABSENT), required=("event_id",)) == "STR_GEOM_001"


def test_a_warning_lets_the_event_go_on_to_the_later_rules():
    modes = {"STR_SCHEMA_001": "warn", "STR_CRS_001": "off"}
    outcome = judge(event(ts=None, crs=3857), town(), rules=modes)
    assert (outcome.failure, outcome.area_id) == (None, "west")
    assert [warning.rule for warning in outcome.warnings] == ["STR_SCHEMA_001"]
    assert rule_of(event(ts=None, geometry=point(50, 50)), town(), rules=modes) == "STR_AOI_001"


@pytest.mark.parametrize(("mode", "warnings"), [("warn", 1), ("off", 0)])
def test_an_event_let_through_outside_every_area_has_a_null_area(mode, warnings):
    outcome = judge(event(geometry=point(50, 50)), town(), rules={"STR_AOI_001": mode})
    assert len(outcome.warnings) == warnings
    assert json.loads(outcome.value)["area_id"] is None


@pytest.mark.parametrize(
    "settings",
    [
        {"rules": {"STR_PARSE_001": "off"}},
        {"rules": {"STR_AOI_002": "off"}},
        {"lon_field": "lon"},
        {"id_field": "properties..id"},
    ],
)
def test_invalid_settings_are_refused(settings):
    with pytest.raises(ValidationError):
        RuleSettings(**settings)


def test_an_area_id_that_is_present_is_kept_and_ours_goes_beside_it():
    fields = json.loads(judge(event(area_id=17, validated_by="upstream"), town()).value)
    assert (fields["area_id"], fields["validated_area_id"], fields["validated_by"]) == (
        17,
        "west",
        "upstream",
    )


def test_the_entity_is_the_field_asked_for_else_the_event_id():
    values = [event(bus=12), event(bus="b"), event(bus=None), event(), event(bus=1.5), b"no"]
    outcomes = Checker(RuleSettings(), entity_field="bus").check(values)
    assert outcomes.entities == ["12", "b", "e1", "e1", "e1", None]


def test_a_position_is_read_without_validating_the_event():
    rules = RuleSettings()
    assert read_position(event(ts=ABSENT, bus=12), rules, "bus") == (2, 1, "12")
    assert read_position(event(geometry="POLYGON((0 0,2 0,2 4,0 4,0 0))"), rules) == (2, 1, "e1")
    for value in (None, b"[]", event(crs=3857), event(geometry=point(1, 95)), event(geometry="POINT EMPTY")):
        assert read_position(value, rules) is None


def test_reasons_have_no_control_characters():
    reason = judge(event(crs="\x1b[2J\n\ud800" + "x" * 5000)).failure.reason
    assert reason.isprintable()
    assert len(reason) < 200


def test_the_settings_load_no_geometry_library():
    code = "import sys, geowatch.validation.settings; sys.exit('shapely' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
