"""Files that invite a wrong guess: each gives the right events, or says what is unclear."""

import json
import sys

import pytest

from geowatch.cli.main import main
from geowatch.config.rules import RuleSettings
from geowatch.errors import BadInput
from geowatch.feed import reader
from geowatch.feed.events import Hints
from geowatch.validation.checker import Checker

TIME = "2024-05-06T07:08:09Z"


@pytest.fixture
def read(tmp_path):
    def events(content, problems=None, **hints):
        (tmp_path / "fixes.txt").write_text(content)
        on_problem = None if problems is None else problems.append
        return list(reader.read_events(tmp_path / "fixes.txt", Hints(**hints), on_problem))

    return events


@pytest.fixture
def feed(tmp_path, monkeypatch, capfd):
    """Runs `feed --dry-run`, and gives its exit code, events and errors."""

    def run(content, *flags):
        (tmp_path / "fixes.txt").write_text(content)
        monkeypatch.setattr(
            sys, "argv", ["geowatch", "feed", str(tmp_path / "fixes.txt"), "--dry-run", *flags]
        )
        with pytest.raises(SystemExit) as ended:
            main()
        output, errors = capfd.readouterr()
        return ended.value.code or 0, [json.loads(line) for line in output.splitlines()], errors

    return run


def lines(*objects):
    return "".join(json.dumps(fields) + "\n" for fields in objects)


def places(events):
    return [(event.lon, event.lat) for event in events]


@pytest.mark.parametrize(
    "content",
    [
        "lat,lat_dir,lon,lon_dir\n33.45,S,70.66,W",
        "lon_hemisphere,lat_hemisphere,latitude,longitude\nwest,South,33.45,70.66",
        "GPSLatitudeRef,GPSLongitudeRef,GPS Latitude,GPS Longitude\nS,W,33.45,70.66",
        "N/S,E/W,lat,lon\nS,W,-33.45,70.66",
        "lat,a,lon,b\n33.45,S,70.66,W",
        "hemisphere,lat,lon\nS,33.45,-70.66",
        "lat,lon,ns,lat_ref\n-33.45,-70.66,1500,12.5",
        "lat,lon,heading,wind_dir\n-33.45,-70.66,N,E",
        lines({"lat": 33.45, "latDir": "S", "lng": 70.66, "lngDir": "W"}),
    ],
)
def test_hemisphere_columns_give_the_signs(read, content):
    assert places(read(content)) == [(-70.66, -33.45)]


@pytest.mark.parametrize(
    ("row", "cause"), [("33,,70,W", "hemisphere is empty"), ("33,X,70,W", '"X"'), ("-33,N,70,W", "not agree")]
)
def test_a_doubtful_hemisphere_is_reported(read, row, cause):
    with pytest.raises(BadInput, match=f"line 2: .*{cause}"):
        read(f"lat,lat_dir,lon,lon_dir\n{row}\n")


@pytest.mark.parametrize(
    "other",
    [
        {"lat_err": 12.0, "lon_err": 9.0},
        {"lat_cpr": 51, "lon_cpr": 17},
        {"delta_lat": 0.1, "delta_lon": 0.2},
        {"home_lat": 1.0, "home_lon": 2.0},
        {"x": 0.3, "y": 0.4},
        {"lat": 1.0, "home_lon": 2.0},
    ],
    ids=lambda fields: "+".join(fields),
)
def test_a_line_without_its_position_does_not_give_other_numbers(read, other):
    problems, fix = [], {"lat": 59.9, "lon": 10.7}
    assert places(read(lines(fix, other, fix), problems)) == [(10.7, 59.9)] * 2
    assert [problem.line for problem in problems] == [2]


def test_errors_are_no_position_even_in_the_first_line(read):
    problems = []
    assert read(lines({"lat_err": 12.0, "lon_err": 9.0}), problems) == []
    assert len(problems) == 1


def test_a_plainer_position_in_a_later_line_stops_the_reading(read):
    content = lines({"x": 0.3, "y": 0.4}, {"lat": 59.9, "lon": 10.7})
    with pytest.raises(BadInput, match=r"line 2: it has lon and lat.*x and y.*--lon-column"):
        read(content, [])
    assert places(read(content, [], lon_column="lon", lat_column="lat")) == [(10.7, 59.9)]


SHIPS = "Id,ts,lon,lat\n" + "".join(f"{ship},{TIME},4,52\n" for ship in (7, 8, 7, 9))


def test_an_id_that_repeats_is_not_the_event_id(feed):
    code, events, errors = feed(SHIPS)
    assert [(event["event_id"], event["Id"]) for event in events] == [
        (f"fixes-{row}", ship) for row, ship in enumerate("7879", 1)
    ]
    assert (code, "--entity-field" in errors) == (0, True)
    _, events, errors = feed(SHIPS, "--id-column", "Id")
    assert ([event["event_id"] for event in events], errors) == (list("7879"), "")


def test_ids_stay_distinct_when_the_first_repeat_comes_late(read, monkeypatch):
    monkeypatch.setattr(reader, "ID_CHECK_ROWS", 2)
    assert [event.event_id for event in read(SHIPS)] == ["7", "8", "fixes-3", "fixes-4"]


def test_a_comment_that_looks_like_a_header_gives_way_to_the_real_one(read):
    rows = f"when,lon,lat\n{TIME},1,2\n"
    assert places(read(f"# lon, lat in degrees\n{rows}", time_column="when")) == [(1, 2)]
    with pytest.raises(BadInput, match="there is no column at"):
        read(f"# {rows}", time_column="at")


@pytest.mark.parametrize("above", ["", "# The lon, lat of each ship\n"])
def test_a_header_written_as_a_comment(read, above):
    content = f"{above}# Timestamp,Ship type,MMSI,Latitude,Longitude\n\n{TIME},Tug boat,219000001,56.1,11.2\n"
    (event,) = read(content)
    assert (event.line, event.entity, event.lon) == (content.count("\n"), "219000001", 11.2)


@pytest.mark.parametrize(
    ("row", "hint"),
    [("91,10", "not available"), ("91,181", "not available"), ("99.9,0", ""), ("151,-33", "swapped")],
)
def test_axes_are_called_swapped_only_with_evidence(read, row, hint):
    problems = []
    read(f"lat,lon\n{row}\n", problems)
    assert hint in problems[0].reason
    assert ("swapped" in problems[0].reason) == (hint == "swapped")


def test_options_can_name_nested_fields(read):
    tram = {"trip": {"at": TIME, "unit": {"no": "t4"}, "where": {"north": 47.4, "east": 8.5}}}
    paths = {"lon_column": "trip.where.east", "lat_column": "trip.where.north", "time_column": "trip.at"}
    problems = []
    (event,) = read(lines(tram, {"trip": {}}), problems, entity_field="trip.unit.no", **paths)
    assert (event.lon, event.lat, event.time.year, event.entity) == (8.5, 47.4, 2024, "t4")
    (outcome,) = Checker(RuleSettings(), entity_field=event.entity_field).check([event.value])
    assert (outcome.position, outcome.entity) == ((8.5, 47.4), "t4")
    assert "no position in trip.where.east and trip.where.north" in problems[0].reason


def test_options_win_over_a_geometry_that_the_line_also_has(read):
    content = lines({"geometry": "POINT (1 2)", "drop": {"lon": 3, "lat": 4}})
    assert places(read(content, lon_column="drop.lon", lat_column="drop.lat")) == [(3, 4)]


def test_the_geometry_column_can_be_named(feed):
    content = f'ts,track\n{TIME},"LINESTRING (5 50, 6 51)"\n'
    assert "--geometry-column" in feed(content)[2]
    code, (event,), _ = feed(content, "--geometry-column", "track")
    assert (code, event["geometry"]) == (0, "LINESTRING (5 50, 6 51)")


def test_a_file_can_be_said_to_have_no_time(feed):
    content = "lat,lon,Build date\n50,5,1998\n"
    assert "--no-time" in feed(content)[2]
    code, (event,), errors = feed(content, "--no-time")
    assert (code, event["Build date"], errors) == (0, "1998", "")


def test_a_dry_run_totals_the_skipped_rows(feed):
    code, events, errors = feed(f"ts,lat,lon\n{TIME},1,2\n" + "2023-04-31 10:00,1,2\n" * 14)
    assert (code, len(events), errors.splitlines()[-1]) == (1, 1, "14 rows skipped.")


def test_a_geojson_feature_becomes_a_valid_event(read):
    feature = {
        "type": "Feature",
        "id": "ak7",
        "properties": {"time": 1714979289000, "mag": 2.5, "id": "other", "lat": 0, "lon": 0},
        "geometry": {"type": "Point", "coordinates": [-150.1, 61.2, 33]},
    }
    (event,) = read(lines(feature))
    (outcome,) = Checker(RuleSettings()).check([event.value])
    assert (outcome.failure, outcome.position, event.event_id) == (None, (-150.1, 61.2), "ak7")
    kept = {"ts": "2024-05-06T07:08:09+00:00", "mag": 2.5, "properties_id": "other"}
    assert json.loads(event.value).items() >= kept.items()

    (unchanged,) = read(lines(feature), rules=RuleSettings(id_field="id", ts_field="properties.time"))
    assert json.loads(unchanged.value) == feature
