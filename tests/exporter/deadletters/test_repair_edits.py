"""Repairs of single events, and the text in which people type them. No broker is needed."""

import base64
import copy
import json
import struct
import sys

import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from exporter.deadletters.letter import DeadLetter
from exporter.deadletters.payloads import Payloads
from exporter.deadletters.recheck import Recheck, ReplayRecord
from exporter.deadletters.repair.coordinates import CannotRepair
from exporter.deadletters.repair.edits import apply_repairs, to_wgs84
from exporter.deadletters.repair.proposals import FailingSample
from exporter.deadletters.repair.repairer import Repairer
from geowatch.api.deadletters import ReplayRequest
from geowatch.api.repairs import Reproject, SetField, SwapAxes, parse_repair, parse_repairs, repairs_text
from geowatch.brokers import Partition, Record
from geowatch.config.daemon import Config
from geowatch.config.rules import RuleSettings
from geowatch.deadletters import writing
from geowatch.errors import BadInput
from geowatch.validation.checker import Checker

LINE = shapely.LineString([(10.5, 50.25, 7), (10.75, 50.5, 8)])
SWAPPED = shapely.LineString([(50.25, 10.5, 7), (50.5, 10.75, 8)])
ENCODINGS = {
    "GeoJSON": lambda shape: json.loads(shapely.to_geojson(shape)) | {"bbox": list(shape.bounds)},
    "Feature": lambda shape: {"type": "Feature", "geometry": json.loads(shapely.to_geojson(shape))},
    "collection": lambda shape: json.loads(shapely.to_geojson(shapely.GeometryCollection([shape]))),
    "GeoJSON as text": lambda shape: json.dumps(json.loads(shapely.to_geojson(shape)), separators=",:"),
    "WKT": lambda shape: shape.wkt,
    "EWKT": lambda shape: f"SRID=4326;{shape.wkt}",
    "hex WKB": lambda shape: shape.wkb_hex,
    "big-endian ISO WKB": lambda shape: "\\x" + shapely.to_wkb(shape, byte_order=0, flavor="iso").hex(),
    "EWKB": lambda shape: shapely.to_wkb(shapely.set_srid(shape, 4326), hex=True, include_srid=True),
    "Debezium": lambda shape: {"wkb": base64.b64encode(shape.wkb).decode(), "srid": None},
}
# 10° east and 45° north, by the spherical Mercator formulas.
MERCATOR = [1113194.907932736, 5621521.486192066]


def repaired(event, text, **rules):
    event = copy.deepcopy(event)
    apply_repairs(event, parse_repairs(text), RuleSettings(**rules))
    return event


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_swapping_keeps_the_encoding_and_the_heights(encoding):
    encode = ENCODINGS[encoding]
    assert repaired({"geometry": encode(SWAPPED)}, "swap_axes") == {"geometry": encode(LINE)}


def test_swapping_a_pair_of_fields():
    paths = {"lon_field": "at.lng", "lat_field": "at.lat"}
    assert repaired({"at": {"lng": 50, "lat": 10}}, "swap_axes", **paths) == {"at": {"lng": 10, "lat": 50}}


@pytest.mark.parametrize(
    "geometry",
    [
        "POINT M (1 2 3)",
        (struct.pack("<I", 4326) + shapely.Point(1, 2).wkb).hex(),
        {"type": "Point", "coordinates": ["1", "2"]},
        [1, 2],
    ],
    ids=["measures", "MySQL", "text", "array"],
)
def test_a_geometry_that_would_lose_something_is_not_repaired(geometry):
    with pytest.raises(CannotRepair):
        repaired({"geometry": geometry}, "swap_axes")


def test_reprojecting_also_corrects_the_named_crs():
    point = {"type": "Point", "coordinates": MERCATOR}
    assert repaired({"crs": "urn:ogc:def:crs:EPSG::3857", "geometry": point}, "reproject:3857") == {
        "crs": "EPSG:4326",
        "geometry": {"type": "Point", "coordinates": [10, 45]},
    }
    ewkt = "SRID=3857;POINT({} {})".format(*MERCATOR)
    assert repaired({"geometry": ewkt}, "reproject:EPSG:3857") == {"geometry": "SRID=4326;POINT (10 45)"}


@pytest.mark.parametrize("named", [{"crs": 25832}, {"geometry": "SRID=25832;POINT(500000 5500000)"}])
def test_an_event_in_another_crs_is_not_reprojected(named):
    event = {"geometry": "POINT(500000 5500000)"} | named
    assert repaired(event, "reproject:EPSG:3857") == event


def test_reprojecting_says_what_it_lacks(monkeypatch):
    with pytest.raises(BadInput, match="EPSG:999999 is unknown"):
        to_wgs84("EPSG:999999")
    monkeypatch.setitem(sys.modules, "pyproj", None)
    with pytest.raises(BadInput, match=r"geowatch-streams\[gis\]"):
        to_wgs84("EPSG:2154")


@pytest.mark.parametrize(
    ("before", "text", "after"),
    [
        ({"a": {"b": 1}}, "rename:a.b=c.d", {"a": {}, "c": {"d": 1}}),
        ({"a": {"b": 1}}, "rename:a.b=a", {"a": 1}),
        ({"a": 1}, "rename:a=a.b", {"a": {"b": 1}}),
        ({"a": 1, "b": 2}, "rename:a=b", {"a": 1, "b": 2}),
        ({"a": 1, "b": None}, "rename:a=b", {"b": 1}),
        ({"a": 1}, "set:a=2 set:b.c=007 'set:d=\"3\"'", {"a": 2, "b": {"c": "007"}, "d": "3"}),
        ({"a": 1, "b": None}, "default:a=2 default:b=3", {"a": 1, "b": 3}),
    ],
)
def test_renaming_and_setting(before, text, after):
    assert repaired(before, text) == after


@pytest.mark.parametrize(
    "text",
    [
        "swap",
        "swap_axes:x",
        "rename:a",
        "rename:a=a",
        "set:a=",
        "set:a=null",
        "set:a=NaN",
        "set:.a=1",
        "reproject:+init=/etc/x",
    ],
)
def test_a_mistyped_repair_is_refused(text):
    with pytest.raises(BadInput, match="is not a repair"):
        parse_repair(text)


@given(st.text(max_size=20) | st.integers() | st.booleans() | st.lists(st.text(max_size=5), max_size=3))
def test_the_text_of_repairs_reads_back(value):
    repairs = [SwapAxes(), SetField(path="a.b", value=value), Reproject(crs="epsg:2263")]
    assert parse_repairs(repairs_text(repairs)) == repairs


def test_a_request_uses_the_documented_names_and_omits_what_a_released_exporter_would_refuse():
    body = {"repairs": [{"op": "rename", "from": "lng", "to": "lon"}, {"op": "swap_axes"}]}
    assert ReplayRequest.model_validate(body).model_dump(mode="json")["repairs"] == body["repairs"]
    assert ReplayRequest().model_dump(exclude_none=True).keys() == {"dry_run", "include_failing", "force"}


NAMES = [
    "type",
    "coordinates",
    "geometry",
    "geometries",
    "bbox",
    "wkb",
    "srid",
    "crs",
    "x",
    "y",
    "properties",
    "name",
]
TEXTS = [
    "Feature",
    "Point",
    "POINT(1 200)",
    "POINT EMPTY",
    "SRID=3857;POINT(1e999 2)",
    "{",
    "{}",
    "\ud800",
    "00" * 21,
]
VALUES = st.recursive(
    st.none() | st.booleans() | st.sampled_from([*TEXTS, 10**400, 1e308, 3857, 95, 10.5]),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from(NAMES), inner, max_size=4),
    max_leaves=12,
)
EVENTS = st.dictionaries(st.sampled_from(["geometry", "crs", "timestamp", "eventId", "location"]), VALUES)


@given(EVENTS.map(json.dumps).map(str.encode) | st.binary(max_size=20) | st.none())
def test_any_letter_gets_an_outcome_from_repairs_and_proposals(value):
    topics = {"input_topic": "raw", "output_topic": "out", "dlq_topic": "dlq"}
    config = Config.model_validate({"kafka": {"bootstrap": "127.0.0.1:9092"}, "validator": topics})
    repairer = Repairer(Payloads(config), Recheck(config.validator, Checker(config.validator)))
    event = Record(0, None, b"872a100d2ffffff", value)
    headers = writing.letter(event, writing.SourcePosition("raw", 0, "0"), "STR_RANGE_001", "").headers
    letter = DeadLetter.of(Partition("dlq", 0), Record(0, None, event.key, value, headers))
    record, sample = ReplayRecord(letter, letter.identity, event, "raw"), FailingSample()
    for text in ("swap_axes", "reproject:3857", "rename:location=geometry.geometry set:crs.name=1"):
        (result,) = repairer.repair_and_check([record], parse_repairs(text))
        assert result.status in ("invalid", "unrepairable")
        assert json.loads(repairer.example(result, 0).model_dump_json())["still_fails"]
    sample.add(record)
    assert all(proposal.rescued == 1 for proposal in sample.proposals(repairer))
