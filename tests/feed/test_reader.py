"""Files of events as people save them: the same events as a clean file, or a message with the cause."""

import gzip
import json
from datetime import UTC, datetime
from pathlib import Path

import pytest

from geowatch.config.rules import RuleSettings
from geowatch.errors import BadInput
from geowatch.feed.events import Hints
from geowatch.feed.reader import read_events
from geowatch.validation.checker import Checker
from tests.support.machine import data

CLEAN = "ts,lon,lat,vehicle_id\n2024-02-01T08:30:00,-73.98,40.75,007\n2024-02-13T20:05:00,-73.9,40.7,b\n"
EXPECTED = [
    (datetime(2024, 2, 1, 8, 30, tzinfo=UTC), -73.98, 40.75, "007"),
    (datetime(2024, 2, 13, 20, 5, tzinfo=UTC), -73.9, 40.7, "b"),
]


@pytest.fixture
def read(tmp_path):
    def events(content, problems=None, name="trips.csv", **hints):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(
            read_events(tmp_path / name, Hints(**hints), None if problems is None else problems.append)
        )

    return events


def dated(first, second):
    return CLEAN.replace("2024-02-01T08:30:00", f'"{first}"').replace("2024-02-13T20:05:00", f'"{second}"')


def headed(header):
    return CLEAN.replace("ts,lon,lat,vehicle_id", header)


VARIANTS = {
    "clean": CLEAN,
    "byte-order mark and CRLF": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "CR": CLEAN.replace("\n", "\r"),
    "UTF-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "UTF-16 without a byte-order mark": CLEAN.encode("utf-16-le"),
    "gzip under a plain name": gzip.compress(CLEAN.encode(), mtime=0),
    "semicolons and decimal commas": "sep=;\n" + CLEAN.replace(",", ";").replace(".", ","),
    "title and blank rows": "\nTrips, by lon and lat\n# lon, lat in degrees\n,,,\n" + CLEAN + "\n,,,\n",
    "padding": CLEAN.replace(",", " , ").replace("\n", ",\n"),
    "header repeated": CLEAN + "ts,lon,lat,vehicle_id\n",
    "capitals and units": headed("Timestamp (UTC),Longitude [deg],LATITUDE,Vehicle ID"),
    "lng": headed("time,lng,Lat,deviceId"),
    "prefixes": headed("tpep_pickup_datetime,pickup_longitude,pickup_latitude,entity_id"),
    "units after the name": headed("time_utc,longitude_deg,latitude_deg,vehicle"),
    "hemispheres": CLEAN.replace("-73.98", "73.98° W")
    .replace("40.75", "N 40.75")
    .replace("-73.9,", "−73.9,"),
    "date and time apart": headed("Date,Time,x,y,vehicle").replace("T0", ",0").replace("T2", ",2"),
    "WKT": "ts,WKT,vehicle\n2024-02-01 08:30,POINT (-73.98 40.75),007\n2024-02-13 20:05,POINT(-73.9 40.7),b",
    "day first, shown further on": dated("01/02/2024 08:30", "13/02/2024 20:05"),
    "month first, shown further on": dated("2/1/24 8:30:00 AM", "2/13/24 8:05:00 PM"),
    "dots": dated("01.02.2024 08:30", "13.2.2024 20:05:00"),
    "month names": dated("Feb 1, 2024 8:30 am", "Tue, 13-Feb-2024 21:05 +0100"),
    "year first": dated("2024/02/01 08:30", "2024-2-13 20:05"),
    "digits only": dated("20240201083000", "202402132005"),
    "epoch": dated("1706776200", "1707854700000"),
    "flat JSON Lines": '{"ts": 1706776200, "lat": 40.75, "lng": -73.98, "vehicle_id": "007"}\n\n'
    '{"ts": "2024-02-13T20:05", "lat": "40.7", "lng": "-73.9", "vehicle_id": "b"}',
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_same_events_come_from_every_way_of_saving_them(read, variant):
    events = read(VARIANTS[variant])
    assert [(event.time, event.lon, event.lat, event.entity) for event in events] == EXPECTED
    assert [event.event_id for event in events] == ["trips-1", "trips-2"]
    outcomes = Checker(RuleSettings(), entity_field=events[0].entity_field).check([e.value for e in events])
    assert [(outcome.position, outcome.entity) for outcome in outcomes] == [(e[1:3], e[3]) for e in EXPECTED]


def test_other_columns_go_along_and_cannot_replace_the_events_own(read):
    (event,) = read("id,when,ts,lon,lat,note,note\n9,2024-02-01,soon,1,2,a,b\n", time_column="when")
    assert json.loads(event.value) == {
        "event_id": "9",
        "ts": "2024-02-01T00:00:00",
        "crs": "EPSG:4326",
        "geometry": {"type": "Point", "coordinates": [1, 2]},
        "ts_3": "soon",
        "note": "a",
        "note_7": "b",
    }


def test_whole_events_go_on_byte_for_byte(read):
    line = b'{ "event_id": 1e0, "bus_id": 100000000000000000000001, "geometry": "POINT (1 2)" }'
    (event,) = read(b"\xef\xbb\xbf" + line + b"\r\n")
    assert (event.value, event.lat, event.entity) == (line, 2, "100000000000000000000001")


@pytest.mark.parametrize(
    ("row", "cause", "kept"),
    [
        (b"2024-02-01,,40.75,a", "longitude is empty", False),
        (b"2024-02-01,nan,40.75,a", "not a number", False),
        (b"2024-02-01,73.9 N,40.75,a", "not a number", False),
        (b"45323.35,-73.9,40.75,a", "the time is", False),
        (b"1 junk 2024,-73.9,40.75,a", "the time is", False),
        (b"2024/13/02,-73.9,40.75,a", "the time is", False),
        (b"Feb 2024,-73.9,40.75,a", "the time is", False),
        (b"1 Feb 2024 8:30 EST,-73.9,40.75,a", "the time is", False),
        (b"30 Feb 2024,-73.9,40.75,a", "the time is", False),
        (b"2024-02-01,-73,9,40,75,a", "6 fields and the header 4", False),
        (b"2024-02-01,-73.9,40.75,Z\xfcrich", "not UTF-8", False),
        (b'2024-02-01,-73.9,40.75,"a"b', "quote", False),
        (b"2024-02-01,-73.9,40.75," + b"a" * 3_000_000, "limit", False),
        (b'2024-02-01,-73.9,40.75,"' + b"a" * 3_000_000 + b'"', "past the limit", False),
        (b"2024-02-01,40.75,-120,a", "swapped", True),
    ],
    ids=lambda case: case if isinstance(case, str) else "",
)
def test_a_row_that_cannot_be_read_is_reported_and_the_rest_are_read(read, row, cause, kept):
    header, first, second = CLEAN.encode().splitlines(keepends=True)
    content, problems = header + first + row + b"\n" + second, []
    assert [event.line for event in read(content, problems)] == [2, 4]
    assert [(p.line, cause in p.reason, p.value is not None) for p in problems] == [(3, True, kept)]
    with pytest.raises(BadInput, match="line 3"):
        read(content)


@pytest.mark.parametrize("first", ["{", '[{"a": 1}]'])
def test_a_bad_first_line_does_not_make_json_lines_a_document(read, first):
    problems = []
    assert [event.line for event in read(first + '\n{"geometry": "POINT (1 2)"}\n', problems)] == [2]
    assert [problem.line for problem in problems] == [1]


def test_a_line_without_end_is_refused():
    with pytest.raises(BadInput, match="no header"):
        next(read_events(Path("/dev/zero")))


def test_an_open_quote_says_which_rows_it_hides(read):
    problems = []
    assert read(CLEAN.replace("007", '"007'), problems) == []
    assert "up to line 3" in problems[0].reason


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("\n\n", "is empty"),
        (CLEAN.split("\n", 1)[1], "no header"),
        (headed("ts,pickup_lon,dropoff_lon,lat"), "both pickup_lon and dropoff_lon.*--lon-column"),
        (dated("01/02/2024", "03/02/2024"), "01/02/2024.*--date-order"),
        (gzip.compress(CLEAN.encode())[:-9], "cut-off gzip"),
        ('{"features": [{"id": 1}], "type": "FeatureCollection"}\n', "not JSON Lines"),
        (b"PK\x03\x04...", "Excel"),
        ('[\n  {"lon": 1, "lat": 2}\n]', "not JSON Lines"),
        ('{"type": "FeatureCollection", "features": []}', "not JSON Lines"),
    ],
    ids=lambda case: str(case)[:12],
)
def test_a_file_that_cannot_be_read_names_the_cause(read, content, cause):
    with pytest.raises(BadInput, match=cause):
        read(content, [])


def test_hints_settle_what_the_file_leaves_open(read):
    content = "ts,from_lon,to_lon,lat,cab\n01/02/2024,1,2,3,c\n"
    (event,) = read(content, lon_column="to_lon", date_order="dmy", entity_field="cab")
    assert (event.time.month, event.lon, event.entity) == (2, 2, "c")


def test_one_date_order_holds_for_the_whole_file(read):
    problems = []
    assert len(read(dated("13/02/2024", "02/14/2024"), problems)) == 1
    assert problems[0].line == 3


@pytest.mark.parametrize(("name", "rows"), [("austin_bus_positions", 44_300), ("earthquakes", 23_412)])
def test_the_public_files_are_read_whole(name, rows):
    assert sum(1 for event in read_events(data(f"events/{name}.csv.gz")) if event.time) == rows
