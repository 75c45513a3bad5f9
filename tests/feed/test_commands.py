"""`geowatch validate` and `geowatch feed`."""

import gzip
import json
import os
import subprocess
import sys

import h3
import pytest
import shapely
from typer.testing import CliRunner

from geowatch.brokers import ProducerRecord
from geowatch.cli.main import app
from geowatch.errors import BadInput
from geowatch.keys.stored import encode
from geowatch.routing import Entry, SaltedSet
from tests.support.exporter import geowatch
from tests.support.machine import free_port
from tests.validation.samples import event, point

pytestmark = pytest.mark.slow

ROWS = "ts,lon,lat,vehicle_id\n2024-02-01,-73.98,40.75,a\n2024-02-01,2.35,48.85,b\n2024-02-01,1,95,c\n"
MIDTOWN, PARIS = h3.latlng_to_cell(40.75, -73.98, 7), h3.latlng_to_cell(48.85, 2.35, 7)
GEOWATCH = (sys.executable, "-m", "geowatch")


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def zones(tmp_path):
    feature = {
        "type": "Feature",
        "properties": {"no": 7},
        "geometry": shapely.box(0, 0, 5, 5).__geo_interface__,
    }
    (tmp_path / "zones.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": [feature]}))
    return tmp_path / "zones.geojson"


def test_validate_gives_each_line_its_outcome(tmp_path, zones):
    lines = [
        event(),
        b"",
        b'{"bad": "\xff"}',
        event(note="x" * 3_000_000),
        event(geometry=point(9, 9)),
        event(),
    ]
    (tmp_path / "events").write_bytes(gzip.compress(b"\xef\xbb\xbf" + b"\r\n".join(lines)))
    result = invoke("validate", tmp_path / "events", "--areas", zones, "--area-id", "no", "--json")
    rows = [json.loads(line) for line in result.stdout.splitlines()]
    assert result.exit_code == 1
    assert rows[0] == {"line": 1, "ok": True, "rule": None, "reason": None, "area_id": "7"}
    assert [(row["line"], row["ok"], row["rule"]) for row in rows[1:]] == [
        (3, False, "STR_PARSE_001"),
        (4, False, "STR_LIMIT_001"),
        (5, False, "STR_AOI_001"),
        (6, True, None),
    ]


def test_validate_takes_rules_and_areas_from_a_config_file_and_sums_up_by_rule(tmp_path, zones):
    (tmp_path / "events").write_bytes(b"\n".join([event(), *[event(geometry=point(9, 9))] * 5]))
    (tmp_path / "exporter.toml").write_text(
        '[validator]\ninput_topic = "in"\nareas = "zones.geojson"\narea_id = "no"\nrules.STR_AOI_001 = "warn"'
    )
    result = invoke("validate", tmp_path / "events", "--config", tmp_path / "exporter.toml")
    assert result.exit_code == 0
    assert "STR_AOI_001 0 5 outside" in " ".join(result.stdout.split())
    assert "6 events: 6 valid, 0 rejected." in result.stdout


def test_a_command_checks_only_the_config_keys_that_it_uses(tmp_path, zones, monkeypatch):
    monkeypatch.delenv("CREDENTIALS_DIRECTORY", raising=False)
    (tmp_path / "events").write_bytes(event())
    config = tmp_path / "exporter.toml"
    config.write_text('[kafka]\nnew_key = 1\n[validator]\nareas = "$CREDENTIALS_DIRECTORY/a"\narea_id = "no"')
    assert invoke("feed", tmp_path / "events", "--config", config, "--dry-run").exit_code == 0
    assert invoke("validate", tmp_path / "events", "--config", config, "--areas", zones).exit_code == 0
    config.write_text('[validator]\nrequired = ["driver"]')
    assert '"driver" is missing' in invoke("validate", tmp_path / "events", "--config", config).stdout


def test_validate_says_why_it_cannot_run(tmp_path, zones):
    (tmp_path / "rows.csv").write_text(ROWS)
    for arguments, cause in (((), "is a table"), (("--areas", zones), "needs --area-id")):
        with pytest.raises(BadInput, match=cause):
            invoke("validate", tmp_path / "rows.csv", *arguments)
    result = geowatch("validate", tmp_path / "none.jsonl")
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)


def test_a_table_can_be_piped_through_feed_into_validate():
    events = geowatch("feed", "-", "--dry-run", input=ROWS).stdout
    assert "3 events: 2 valid, 1 rejected." in geowatch("validate", "-", input=events).stdout


def test_output_that_cannot_be_written_is_not_taken_for_invalid_events(tmp_path):
    (tmp_path / "events").write_bytes(event())
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as closed_pipe, open("/dev/full", "wb") as full_disk:
        for output, said in ((closed_pipe, ""), (full_disk, "geowatch: Cannot write the output")):
            command = [*GEOWATCH, "validate", tmp_path / "events", "--json"]
            result = subprocess.run(command, stdout=output, stderr=subprocess.PIPE, text=True, check=False)
            assert (result.returncode, result.stderr.rpartition(":")[0]) == (2, said)


def test_feed_says_when_it_makes_up_the_time(tmp_path):
    (tmp_path / "rows.csv").write_text(ROWS.replace("ts,", "when,"))
    assert "--time-column" in invoke("feed", tmp_path / "rows.csv", "--dry-run").stderr


def test_feed_finds_a_file_missing_before_it_asks_the_broker_for_anything(tmp_path):
    with pytest.raises(BadInput, match="No such file"):
        invoke("feed", tmp_path / "none.csv", "--bootstrap", f"127.0.0.1:{free_port()}", "--partitions", 1)


async def keys_by_vehicle(broker, topic):
    logs = await broker.watermarks([topic])
    return {
        json.loads(record.value)["vehicle_id"]: record.key
        for partition, log in logs.items()
        async for record in broker.scan(partition, log.start_position, log.end_position)
    }


async def test_feed_keys_by_cell_follows_the_salted_set_and_accounts_for_every_row(
    backend, broker, name, tmp_path
):
    salted_topic = f"{name}.salted"
    await broker.create_topic(salted_topic, 1, compacted=True)
    salted = SaltedSet(
        topic=name, version=1, entries=(Entry(topic=name, cell=MIDTOWN, by="entity", salts=(5,)),)
    )
    await broker.write(salted_topic, [ProducerRecord(*encode(salted), partition=0)])
    (tmp_path / "rows.csv").write_text(ROWS + "2024-02-01,east,north,d\n")
    (tmp_path / "exporter.toml").write_text(f'{backend.config}\n[salting]\ntopic = "{salted_topic}"\n')
    arguments = ("feed", tmp_path / "rows.csv", "--config", tmp_path / "exporter.toml", "--topic", name)

    result = geowatch(*arguments, "--partitions", 3, "--json")

    assert result.returncode == 1, result.stderr
    assert json.loads(result.stdout) == {"topic": name, "published": 3, "unkeyed": 1, "skipped": 1}
    assert "line 4: lon 1, lat 95 is out of range" in result.stderr
    assert 'line 5: the longitude is "east"' in result.stderr
    assert await keys_by_vehicle(broker, name) == {
        "a": f"{MIDTOWN}:5".encode(),
        "b": PARIS.encode(),
        "c": None,
    }


def test_feed_creates_no_topic_unasked_and_explains_a_broker_that_is_down(kafka, name, tmp_path):
    (tmp_path / "rows.csv").write_text(ROWS)
    for bootstrap, cause in ((kafka.bootstrap, "--partitions"), (f"127.0.0.1:{free_port()}", "127.0.0.1")):
        result = geowatch("feed", tmp_path / "rows.csv", "--bootstrap", bootstrap, "--topic", name)
        assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
        assert cause in result.stderr
