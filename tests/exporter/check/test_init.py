"""A new user's first steps, with events that are unlike the demo's."""

import json
import re
import stat
import subprocess
import sys
from collections import Counter

import h3
import pytest
from confluent_kafka import Producer

from exporter.check.command import examine
from geowatch.brokers import ProducerRecord
from geowatch.config.loader import Sources
from geowatch.routing import Follower, Router
from geowatch.validation.checker import Checker
from tests.support.city import EVENTS, PARTITIONS, cv
from tests.support.exporter import Exporter, geowatch
from tests.support.waiting import until

on_embedded = pytest.mark.parametrize("backend", ["embedded"], indirect=True)


def driver_event(lat, lon, driver, **more):
    return json.dumps(
        {"driver_id": driver, "lat": lat, "lng": lon, "timestamp": 1_800_000_000, **more}
    ).encode()


def init(directory, *flags, env=None):
    command = [sys.executable, "-m", "exporter", "--init", "geowatch.toml", *flags]
    return subprocess.run(
        command, cwd=directory, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )


async def fill(backend, broker, name, key=lambda lat, lon, driver: h3.latlng_to_cell(lat, lon, 7), **more):
    backend.create_topic(name, 4)
    records = [
        ProducerRecord(key(lat, lon, driver).encode(), driver_event(lat, lon, driver, **more))
        for lat, lon, driver, _ in EVENTS[:300]
    ]
    await broker.write(name, records)
    return records


def test_from_init_to_an_applied_plan_that_comes_true(kafka, name, tmp_path, request, monkeypatch):
    kafka.create_topic(name, PARTITIONS)
    router, written = Router(7), Counter()
    producer = Producer({"bootstrap.servers": kafka.bootstrap})

    def produce():
        for lat, lon, driver, _ in EVENTS:
            key, value = router.key(lat, lon, driver), driver_event(lat, lon, driver)
            producer.produce(
                name, value, key, on_delivery=lambda _, record: written.update([record.partition()])
            )
        assert producer.flush(120) == 0

    produce()
    monkeypatch.setenv("GEOWATCH_SALTING_TOPIC", f"{name}.sets")
    done = init(tmp_path, "--bootstrap", kafka.bootstrap, "--topic", name)
    monkeypatch.delenv("GEOWATCH_SALTING_TOPIC")
    assert done.returncode == 0, done.stderr
    assert "match crc32" in done.stdout and "geowatch --token-file geowatch.token" in done.stdout
    assert stat.S_IMODE((tmp_path / "geowatch.token").stat().st_mode) == 0o600
    text = (tmp_path / "geowatch.toml").read_text()
    assert len(text.splitlines()) < 45

    exporter = Exporter(tmp_path, text, token=False, env={"GEOWATCH_MONITOR_INTERVAL": "0.5"})
    exporter.token = (tmp_path / "geowatch.token").read_text().strip()
    request.addfinalizer(exporter.discard)
    exporter.start()
    with Follower.kafka(router, name, kafka.bootstrap, salted_topic=f"{name}.sets"):

        def well_sampled():
            produce()
            return (exporter.get(f"/topics/{name}/cells") or {}).get("sampled_records", 0) > 15_000

        until(well_sampled, lambda: exporter.log, every=1, timeout=200)
        assert cv(written) > 0.6
        applied = exporter.cli("plan", "--topic", name, "--apply")
        assert applied.returncode == 0, applied.stdout + applied.stderr
        until(lambda: router.salted.version == 1)
    written.clear()
    produce()
    print(f"CV predicted {router.salted.predicted_cv:.3f}, measured {cv(written):.3f}")
    assert cv(written) == pytest.approx(router.salted.predicted_cv, abs=0.05)
    assert router.salted.predicted_cv < 0.2


@on_embedded
async def test_the_commented_validator_accepts_the_events(backend, broker, name, tmp_path):
    records = await fill(backend, broker, name)
    assert init(tmp_path, "--bootstrap", backend.bootstrap, "--topic", name).returncode == 0
    file = tmp_path / "geowatch.toml"
    head, validator = file.read_text().split("# [validator]")
    file.write_text(f"{head}[validator]{re.sub(r'(?m)^# ', '', validator)}")
    config = Sources(file).load({})
    assert config.validator.rekey and config.streams[0].entity_field == "driver_id"
    assert not any(Checker(config.validator).check([record.value for record in records]).failures)

    again = init(tmp_path, "--bootstrap", backend.bootstrap, "--topic", name)
    assert again.returncode == 2 and "exists already" in again.stderr
    assert Sources(file).load({}) == config


@on_embedded
async def test_two_readings_are_left_to_the_user(backend, broker, name, tmp_path):
    await fill(
        backend, broker, name, key=lambda lat, lon, driver: driver, home_lat=1.5, home_lng=2.5, vehicle_id=7
    )
    done = init(tmp_path, "--bootstrap", backend.bootstrap, "--topic", name)
    assert "Which is the position?" in done.stdout and "Which is the entity?" in done.stdout
    (stream,) = Sources(tmp_path / "geowatch.toml").load({}).streams
    assert (stream.own_paths, stream.entity_field) == ({"ts_field": "timestamp"}, None)
    assert '# lon_field = "home_lng"' in (tmp_path / "geowatch.toml").read_text()


@on_embedded
def test_an_absent_topic_writes_nothing(backend, tmp_path):
    done = init(tmp_path, "--bootstrap", backend.bootstrap, "--topic", "tpyo")
    assert done.returncode == 2 and "no topic tpyo" in done.stderr
    assert list(tmp_path.iterdir()) == []


@on_embedded
async def test_the_check_tries_each_path_on_real_events(backend, broker, name, tmp_path):
    await fill(backend, broker, name)
    stream = f'[[streams]]\ntopic = "{name}"\nentity_field = "driverId"\nts_field = "timestamp"\n'
    (tmp_path / "exporter.toml").write_text(backend.config + stream)
    findings = await examine(Sources(tmp_path / "exporter.toml").load({}))
    assert [
        (found.level, found.message, found.fix) for found in findings if found.subject == f"fields of {name}"
    ] == [
        ("warning", 'entity_field = "driverId" is in 0 of 300 events.', 'Did you mean "driver_id"?'),
        ("ok", 'ts_field = "timestamp" is in 300 of 300 events.', None),
        ("ok", "Found the position in lng and lat.", None),
    ]


async def test_advise_reads_a_live_topic_as_it_reads_a_file(backend, broker, name, tmp_path):
    records = await fill(backend, broker, name)
    (tmp_path / "events.jsonl").write_bytes(b"\n".join(record.value for record in records))
    (tmp_path / "exporter.toml").write_text(backend.config)
    live = geowatch("advise", "--topic", name, "--config", tmp_path / "exporter.toml", "--json")
    assert live.returncode == 0, live.stderr
    from_file = geowatch("advise", tmp_path / "events.jsonl", "--partitions", 4, "--json")
    live, from_file = json.loads(live.stdout), json.loads(from_file.stdout)
    assert (live["events"], live["partitions"]) == (300, 4)
    assert live["strategies"] == from_file["strategies"]
