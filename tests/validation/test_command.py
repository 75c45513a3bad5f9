"""`geowatch validate` on unusual events, layers and config files, and on Avro and Protobuf."""

import json

import fastavro
import pytest
import shapely
from google.protobuf import descriptor_pb2
from google.transit import gtfs_realtime_pb2
from typer.testing import CliRunner

from geowatch.cli.main import app
from geowatch.errors import BadInput
from tests.support.machine import data
from tests.support.schemas import avro, logical, record
from tests.validation.samples import event, point

PAIR = 'lon_field = "lon"\nlat_field = "lat"\n'
TRIP = record("Trip", event_id="long", ts=logical("long", "timestamp-millis"), crs="int", geometry="bytes")


@pytest.fixture
def validate(tmp_path):
    def run(events, *arguments, validator=None, areas=None, area_id="id"):
        (tmp_path / "events").write_bytes(events if isinstance(events, bytes) else b"\n".join(events))
        if validator is not None:
            (tmp_path / "exporter.toml").write_text(f"[validator]\n{validator}" if validator else "")
            arguments += ("--config", tmp_path / "exporter.toml")
        if areas is not None:
            features = [
                {"type": "Feature", "properties": properties, "geometry": shape.__geo_interface__}
                for properties, shape in areas
            ]
            (tmp_path / "areas.json").write_text(
                json.dumps({"type": "FeatureCollection", "features": features})
            )
            arguments += ("--areas", tmp_path / "areas.json", "--area-id", area_id)
        command = ["validate", tmp_path / "events", *arguments]
        return CliRunner().invoke(app, list(map(str, command)), catch_exceptions=False)

    return run


def column(result, name):
    return [json.loads(line).get(name) for line in result.stdout.splitlines()]


def at(*positions):
    return [event(geometry=point(*position)) for position in positions]


@pytest.mark.parametrize(
    "world",
    [
        shapely.box(-179.9999, -85, 179.9999, 85),
        shapely.box(-179, -85, 179, 85),
        shapely.Polygon([(-150, 5), (150, 4), (160, 60), (-140, 61)]),
    ],
)
def test_an_area_around_most_of_the_world_is_not_turned_inside_out(validate, world):
    areas = [({"id": "elsewhere"}, world - shapely.box(11, 47, 12, 48))]
    result = validate(at((11.5, 47.5), (12.5, 47.5), (-100, 40)), "--json", areas=areas)
    assert column(result, "area_id") == [None, "elsewhere", "elsewhere"]
    assert result.stderr == ""


@pytest.mark.parametrize(
    ("area", "inside"),
    [
        (shapely.box(-179.9999, -85, 179.9999, 85), [True, False]),
        (shapely.box(-179.99, -17, 179.99, -16), [False, True]),
        (shapely.box(-170, -60, 170, 60), [False, True]),
    ],
)
def test_a_box_goes_the_short_way_unless_that_makes_it_a_tall_thin_strip(validate, area, inside):
    result = validate(at((20, -16.5), (180, -16.5)), "--json", areas=[({"id": 1}, area)])
    assert column(result, "ok") == inside
    assert ("antimeridian" in result.stderr) == inside[1]


@pytest.mark.parametrize(("name", "kind"), [([{"text": "Port"}], "a list"), ({"en": "Port"}, "an object")])
def test_an_id_that_is_not_text_is_named_and_areas_can_be_numbered_instead(validate, name, kind):
    areas = [({"name": name}, shapely.box(0, 1, 2, 3)), ({"name": name}, shapely.box(4, 1, 6, 3))]
    with pytest.raises(BadInput, match=f'the name of feature 1 is {kind}.* "#"'):
        validate(at((1, 2)), areas=areas, area_id="name")
    assert column(validate(at((5, 2), (1, 2)), "--json", areas=areas, area_id="#"), "area_id") == ["2", "1"]


def test_null_island_gives_a_warning_unless_its_rule_is_changed(validate):
    events = [*at((0, 0), (0, 0, 5)), event(geometry="POINT Z (0 0 1)"), *at((0, 1))]
    events.append(event(geometry=shapely.box(-1, -1, 1, 1).wkt))
    warned = validate(events, "--json")
    assert warned.exit_code == 0
    rules = ["STR_RANGE_002"] * 3 + [None] * 2
    assert [warnings and warnings[0]["rule"] for warnings in column(warned, "warnings")] == rules
    assert column(validate(events, "--json", validator='rules.STR_RANGE_002 = "reject"'), "rule") == rules
    assert not any(column(validate(events, "--json", validator='rules.STR_RANGE_002 = "off"'), "warnings"))


def test_microseconds_and_the_time_text_of_go_are_valid(validate):
    times = [1_735_689_600_000_123, 1_735_689_600_000_123_456, "2025-01-01 01:00:00.000123456 +0100 CET"]
    assert column(validate([event(ts=ts) for ts in times], "--json"), "ok") == [True] * 3


def test_quoted_degrees_need_a_setting_which_the_reason_names(validate):
    events = [event(lon="-3.7", lat=lat) for lat in ("40.4", 40.4, "40,4", "AmjC", "nan", "95")]
    assert "quoted_degrees = true" in column(validate(events, "--json", validator=PAIR), "reason")[0]
    result = validate(events, "--json", validator=PAIR + "quoted_degrees = true")
    assert column(result, "rule") == [None, None, *["STR_SCHEMA_001"] * 3, "STR_RANGE_001"]


@pytest.mark.parametrize("arguments", [(), ("--json",)])
def test_an_empty_file_or_config_gives_a_warning(validate, arguments):
    assert "no event to check" in validate(b"\n", *arguments).stderr
    assert "no settings under [validator]" in validate([event()], *arguments, validator="").stderr
    assert validate([event()], *arguments, validator="max_depth = 9").stderr == ""


def test_the_rules_of_an_avro_topic_can_check_json_lines(validate):
    assert validate([event()], validator='format = "avro"').exit_code == 0


def trip(number, lat=2):
    return {"event_id": number, "ts": 1_735_689_600_000, "crs": 4326, "geometry": shapely.Point(1, lat).wkb}


@pytest.fixture
def avro_file(tmp_path):
    with (tmp_path / "trips.avro").open("wb") as file:
        fastavro.writer(file, TRIP, [trip(n, 95 if n == 2100 else 2) for n in range(1, 2501)], "deflate")
    return (tmp_path / "trips.avro").read_bytes()


def test_an_avro_file_is_read_with_its_own_schema(validate, avro_file):
    result = validate(avro_file)
    assert result.exit_code == 1
    assert "record 2100: STR_RANGE_001" in result.stdout
    assert "2,500 events: 2,499 valid, 1 rejected." in result.stdout


@pytest.mark.parametrize("length", [4, 60, -30])
def test_an_avro_file_that_is_cut_off_is_refused(validate, avro_file, length):
    with pytest.raises(BadInput, match="events: The Avro file is damaged"):
        validate(avro_file[:length])


def test_one_record_is_read_with_the_schema_file(validate, tmp_path):
    (tmp_path / "trip.avsc").write_text(json.dumps(TRIP))
    assert "1 event: 1 valid" in validate(avro(TRIP, trip(1)), validator='schema_file = "trip.avsc"').stdout
    with pytest.raises(BadInput, match="--container needs --config, with a Protobuf schema_file"):
        validate(b"", "--container", "Trips", validator='schema_file = "trip.avsc"')


def test_a_gtfs_realtime_feed_gives_each_vehicle_position(validate, tmp_path):
    feed = data("gtfs-realtime/mbta_vehicle_positions.pb").read_bytes()
    files = descriptor_pb2.FileDescriptorSet()
    gtfs_realtime_pb2.DESCRIPTOR.CopyToProto(files.file.add())
    (tmp_path / "gtfs.desc").write_bytes(files.SerializeToString())
    validator = """
        schema_file = "gtfs.desc"
        message = "transit_realtime.VehiclePosition"
        id_field = "vehicle.id"
        ts_field = "timestamp"
        lon_field = "position.longitude"
        lat_field = "position.latitude"
        required = ["vehicle.id", "timestamp", "position.longitude", "position.latitude"]
    """
    options = {"validator": validator, "areas": [({"id": "New England"}, shapely.box(-73, 41, -70, 43))]}
    container = ("--container", "transit_realtime.FeedMessage")
    assert "48 events: 48 valid, 0 rejected." in validate(feed, *container, **options).stdout
    with pytest.raises(BadInput, match="cut off"):
        validate(feed[:-3], *container, **options)
    with pytest.raises(BadInput, match=r"no message Feed\. Set --container .*transit_realtime\.FeedMessage"):
        validate(feed, "--container", "Feed", **options)
