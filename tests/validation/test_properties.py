"""Seeded properties that tie the batch path to the reference path."""

import base64
import json
import random
from collections import deque

import pytest
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st

from geowatch.config.rules import RULES, RuleSettings
from geowatch.validation.checker import Checker
from geowatch.validation.fast import CHUNK_EVENTS
from geowatch.validation.position import read_position
from geowatch.validation.reference import UNCHECKED, ReferenceChecker
from tests.validation.samples import ABSENT, event, point, town

AREAS = town()
PLOT = shapely.box(2.8, 2, 3.2, 2.2)
LENIENT = list(RULES)[2:]
SETTINGS = [
    RuleSettings(),
    RuleSettings(rules=dict.fromkeys(LENIENT, "warn")),
    RuleSettings(rules=dict.fromkeys(LENIENT, "off")),
    RuleSettings(required=("bus", "gps.lon"), max_depth=5, max_bytes=300, max_vertices=4),
    RuleSettings(lon_field="gps.lon", lat_field="gps.lat", rules={"STR_AOI_001": "warn"}),
    RuleSettings(required=("geometry", "geometry.type"), rules={"STR_RANGE_002": "reject"}),
    RuleSettings(lon_field="gps.lon", lat_field="gps.lat", quoted_degrees=True),
]
ODD = [ABSENT, None, True, "", "x", "é\ud800", 0, -1.5, 10**30, [], [[[[[[1]]]]]], {}, {"lon": 1}]
TIMES = ["2024-01-31", "2024-01-31t08:30:00z", "2024-01-31T08:30:00+0100", "2024-02-30", 1.7e9, 17e11, 1e19]


def some_ordinate(chance):
    return chance.choice([chance.uniform(0, 7)] * 8 + [chance.randrange(7)] * 4 + [179, -179, 180, -180, 95])


def some_shape(chance):
    def positions(count):
        return [(some_ordinate(chance), chance.uniform(0.8, 4.2)) for _ in range(count)]

    return chance.choice(
        [
            *[lambda: shapely.Point(some_ordinate(chance), some_ordinate(chance))] * 8,
            lambda: shapely.Point(*positions(1)[0], 9),
            lambda: shapely.Point(0, 0),
            lambda: shapely.LineString(positions(chance.randint(2, 4))),
            lambda: shapely.Polygon(positions(chance.randint(3, 5))),
            lambda: shapely.MultiPoint(positions(2)),
            lambda: shapely.MultiPolygon([shapely.Polygon(positions(3)) for _ in range(2)]),
            lambda: shapely.GeometryCollection([some_shape(chance), some_shape(chance)]),
            shapely.Polygon,
        ]
    )()


def some_geometry(chance):
    shape = some_shape(chance)
    tagged = shapely.to_wkb(shapely.set_srid(shape, chance.choice([4326, 4326, 3857])), include_srid=True)
    text = base64.b64encode(chance.choice([shape.wkb, tagged])).decode()
    geojson = json.loads(shapely.to_geojson(shape))
    odd_member = {chance.choice(["bbox", "crs", "type", "wkb", "srid"]): chance.choice(ODD[1:])}
    debezium = {"wkb": text, "srid": 4326}
    return chance.choice(
        [*[geojson] * 5, geojson | odd_member, shape.wkt, tagged.hex(), text, debezium, debezium | odd_member]
    )


def some_value(chance):
    fields = {
        "geometry": some_geometry(chance),
        "gps": {"lon": some_ordinate(chance), "lat": some_ordinate(chance)},
        "bus": chance.choice(["b", 12, ABSENT]),
    }
    if chance.random() < 0.2:
        fields["gps"][chance.choice(["lon", "lat"])] = chance.choice(["2.5", "-0", "+3", "1e0", "nan", "2,5"])
    if chance.random() < 0.3:
        fields |= {"ts": chance.choice(TIMES), "crs": chance.choice([4326, "crs84", "3857"])}
    if chance.random() < 0.3:
        fields[chance.choice([*fields, "event_id", "ts", "crs", "area_id", "validated_by"])] = chance.choice(
            ODD
        )
    value = bytearray(event(**fields))
    while chance.random() < 0.2:
        at = chance.randrange(len(value))
        value[at : at + chance.randint(0, 2)] = chance.choice(
            [b"", b"0", b"-", b"9e9", b"F", b"(", b",", b"\xff"]
        )
    return bytes(value) + chance.choice([b"", b"", b" \n"])


@pytest.mark.parametrize("rules", SETTINGS, ids=range(len(SETTINGS)))
@pytest.mark.parametrize("areas", [AREAS, None], ids=["areas", "no areas"])
def test_the_batch_path_agrees_with_the_reference_path(rules, areas):
    chance = random.Random(SETTINGS.index(rules))
    values = [some_value(chance) for _ in range(500)]
    plain = ReferenceChecker(rules, areas, entity_field="bus")
    outcomes = Checker(rules, areas, entity_field="bus").check(values)
    for value, outcome in zip(values, outcomes, strict=True):
        assert outcome == plain.check(value), value
        assert UNCHECKED not in str(outcome.failure), value
    assert 0.02 < outcomes.failures.count(None) / len(values) < 0.95


def some_small_shape(chance):
    """A GeoJSON line or polygon near the town's borders. About half have a flaw."""
    x, y = chance.uniform(0, 6.5), chance.uniform(0.5, 4.5)

    def ring(size):
        return [
            [x - size, y - size],
            [x + size, y - size],
            [x + size, y + size],
            [x, y + size],
            [x - size, y - size],
        ]

    rings = [ring(0.3), ring(0.1)][: chance.randint(1, 2)]
    shape = chance.choice(
        [{"type": "Polygon", "coordinates": rings}, {"type": "LineString", "coordinates": rings[0]}]
    )
    path, at = chance.choice(rings), chance.randrange(5)
    flaws = [
        lambda: path.pop(),
        lambda: path.__delitem__(slice(at, 4)),
        lambda: path.insert(1, path.pop(2)),
        lambda: path[at].append(chance.choice([9, None])),
        lambda: path[at].__setitem__(0, chance.choice([*ODD[1:], -179, 181, 2])),
        lambda: path.clear(),
        lambda: rings.reverse(),
        lambda: shape.update(
            {chance.choice(["bbox", "crs", "type", "wkb"]): chance.choice([*ODD[1:], "3857"])}
        ),
    ]
    if chance.random() < 0.5:
        chance.choice(flaws)()
    return shape


@pytest.mark.parametrize("rules", [*SETTINGS[:4], RuleSettings(max_vertices=9)], ids=range(5))
@pytest.mark.parametrize("areas", [AREAS, None], ids=["areas", "no areas"])
def test_lines_and_polygons_get_the_outcomes_of_the_reference_path(rules, areas):
    chance, extras = random.Random(1), [*[{}] * 9, {"crs": 3857}, {"ts": "now"}, {"area_id": 1}, {"bus": 7}]
    values = [event(geometry=some_small_shape(chance), **chance.choice(extras)) for _ in range(600)]
    plain = ReferenceChecker(rules, areas, entity_field="bus")
    assert list(Checker(rules, areas, entity_field="bus").check(values)) == list(map(plain.check, values))


@pytest.mark.parametrize(
    "odd",
    [
        event(note=json.loads("[" * 100 + "]" * 100)),
        event(note="é").replace(b"\\u00e9", b"\xc3"),
        event(note="x" * 900),
    ],
    ids=["deep", "not UTF-8", "large"],
)
@pytest.mark.parametrize("padding", ["", "[é" * 40], ids=["short", "long"])
def test_one_event_past_a_limit_is_found_anywhere_in_a_batch(odd, padding):
    checker = Checker(RuleSettings(max_bytes=800), AREAS)
    for place in (0, 1, CHUNK_EVENTS - 1, CHUNK_EVENTS, 2 * CHUNK_EVENTS):
        values = [event(note=padding)] * (2 * CHUNK_EVENTS)
        values.insert(place, odd)
        assert [row for row, failure in enumerate(checker.check(values).failures) if failure] == [place]


def test_the_generated_events_reach_every_rule():
    chance = random.Random(0)
    values = [some_value(chance) for _ in range(700)]
    rules = RuleSettings(max_depth=6, rules={"STR_RANGE_002": "reject"})
    failures = Checker(rules, AREAS).check(values).failures
    assert {failure.rule for failure in failures if failure} == set(RULES)


def test_other_events_do_not_push_ordinary_ones_onto_the_reference_path(monkeypatch):
    read, seen = ReferenceChecker.read, []
    monkeypatch.setattr(
        ReferenceChecker, "read", lambda self, value, _: seen.append(value) or read(self, value)
    )
    others = [b"{", event(crs=3857), event(ts="now"), event(geometry="LINESTRING (1 2, 2 2)")]
    shapes = [event(geometry=json.loads(shapely.to_geojson(shape))) for shape in (PLOT, PLOT.exterior)]
    points = [event(), event(geometry="POINT (1 2)"), event(ts="2024-01-31"), event(geometry=point(50, 50))]
    Checker(RuleSettings(), AREAS).check(points * 10 + others + shapes + points * 10)
    assert seen == others


def test_any_sequence_of_byte_strings_can_be_checked():
    checker, values = Checker(RuleSettings(), AREAS), [event(), event(crs=3857)]
    assert list(checker.check(deque(map(bytearray, values)))) == list(checker.check(values))


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=8,
)
TYPES = st.sampled_from(["Point", "LineString", "Polygon", "MultiPolygon", "GeometryCollection", "Feature"])
WKT_WORDS = st.sampled_from(
    ["POINT", "MULTIPOLYGON", "GEOMETRYCOLLECTION", "Z", "EMPTY", "(", ")", ",", "1 2", "nan"]
)
GEOMETRIES = st.one_of(
    st.builds(
        lambda kind, a, b: {"type": kind, "coordinates": a, "geometries": a, "geometry": b}, TYPES, JSON, JSON
    ),
    st.lists(WKT_WORDS, max_size=12).map(" ".join),
    st.builds(lambda kind, rest: (bytes([1, kind, 0, 0, 0]) + rest).hex(), st.integers(0, 9), st.binary()),
)


@settings(max_examples=150)
@given(
    st.lists(st.none() | st.binary() | GEOMETRIES.map(lambda geometry: event(geometry=geometry)), max_size=6)
)
def test_any_bytes_get_exactly_one_outcome(values):
    for rules in SETTINGS[:2]:
        outcomes = Checker(rules, AREAS).check(values)
        assert len(outcomes) == len(values)
        assert all((outcome.failure is None) != (outcome.value is None) for outcome in outcomes)
    for value in values:
        found = read_position(value, SETTINGS[0])
        assert found is None or abs(found.lat) <= 90


NAMES = st.sampled_from(["area_id", "validated_by", "validated_area_id", "note", "é"])
LITERALS = st.sampled_from(
    ["1" + "0" * 30, "9" * 5000, "1.10", "1E400", "-0.0", '"\\u00e9\\ud800é"', "null", "{ }"]
)


@given(st.dictionaries(NAMES, LITERALS), st.sampled_from(["", " ", "\r\n"]))
def test_a_valid_events_own_bytes_survive_and_no_name_is_repeated(extras, space):
    own = event()[:-1] + "".join(f',"{name}":{space}{text}' for name, text in extras.items()).encode()
    stamped = Checker(RuleSettings(), AREAS).check([own + f"{space}}}{space}".encode()]).values[0]
    assert stamped.startswith(own)
    members = json.loads(stamped, object_pairs_hook=list, parse_int=str)
    names = [name for name, _ in members]
    assert len(names) == len(set(names))
    assert {"area_id", "validated_by"} <= set(names)
    assert "area_id" in extras or dict(members)["area_id"] == "west"
