"""`geowatch-exporter --check`, on real brokers."""

import json
import shlex
import subprocess
import sys
import zlib

import h3
import pytest

from exporter.check.command import examine, report
from geowatch.brokers import Finding, ProducerRecord
from geowatch.config.loader import Sources
from tests.support.waiting import eventually

POINTS = [(40.6 + n / 200, -74.0) for n in range(60)]
CELLS = [h3.latlng_to_cell(*point, 7).encode() for point in POINTS]

on_kafka = pytest.mark.parametrize("backend", ["kafka"], indirect=True)
on_embedded = pytest.mark.parametrize("backend", ["embedded"], indirect=True)


def event(lat, lon):
    geometry = {"type": "Point", "coordinates": [lon, lat]}
    return json.dumps(
        {"event_id": "e", "ts": "2024-05-01T08:00:00Z", "crs": 4326, "geometry": geometry}
    ).encode()


@pytest.fixture
def write_config(backend, name, tmp_path):
    def write(text):
        own = f'[salting]\ntopic = "{name}.salted"\n[dead_letters]\nledger_topic = "{name}.ledger"\n'
        (tmp_path / "exporter.toml").write_text(backend.config + own + text)
        return tmp_path / "exporter.toml"

    return write


@pytest.fixture
def check(write_config):
    async def run(text):
        findings = await examine(Sources(write_config(text)).load({}))
        assert all(finding.fix for finding in findings if finding.level != "ok")
        return findings

    return run


def finding_for(findings, subject, level):
    (finding,) = {found for found in findings if (found.subject, found.level) == (subject, level)}
    return finding


def run_command(*arguments):
    command = [sys.executable, "-m", "exporter", "--check", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=180)


def validator(name, tmp_path, west):
    ring = [[west, 40], [west + 2, 40], [west + 2, 42], [west, 42], [west, 40]]
    area = {
        "type": "Feature",
        "properties": {"id": 1},
        "geometry": {"type": "Polygon", "coordinates": [ring]},
    }
    (tmp_path / "areas.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": [area]}))
    topics = f'input_topic = "{name}"\noutput_topic = "{name}.out"\ndlq_topic = "{name}.dlq"\n'
    return f'[validator]\n{topics}group = "{name}"\nareas = "areas.geojson"\narea_id = "id"\n'


async def fill(backend, broker, name):
    for topic in (name, f"{name}.out", f"{name}.dlq"):
        backend.create_topic(topic, 4)
    await broker.write(
        name, [ProducerRecord(cell, event(*point)) for cell, point in zip(CELLS, POINTS, strict=True)]
    )


async def test_a_correct_setup_is_ready_and_is_left_untouched(backend, broker, name, tmp_path, write_config):
    await fill(backend, broker, name)

    async def state():
        topics = [topic for topic in await broker.topics() if topic.startswith(name)]
        return await broker.watermarks(topics), name in await broker.groups(topics)

    before = await state()
    done = run_command("--config", write_config(validator(name, tmp_path, west=-75)))
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    for expected in (
        "1 area in",
        "100% of the last 60 are h3 cells at resolution 7",
        "match murmur2",
        "60 of the last 60",
    ):
        assert expected in done.stdout
    assert "\nReady: 0 failures" in done.stdout
    assert await state() == before


@on_embedded
async def test_an_absent_topic_fails_with_the_command_that_makes_it(backend, broker):
    done = run_command("--bootstrap", backend.bootstrap, "--topic", "tpyo")
    assert done.returncode == 1
    assert f"fix: kafka-topics --bootstrap-server {backend.bootstrap} --create --topic tpyo" in done.stdout
    assert "Not ready: 1 failure," in done.stdout
    assert await broker.topics() == {}


@on_embedded
async def test_local_files_are_checked_even_with_the_broker_down(backend, name, tmp_path, check):
    backend.down()
    (tmp_path / "token").write_text("\n")
    text = validator(name, tmp_path, west=-75).replace('"id"', '"ident"') + '[http]\ntoken_file = "token"\n'
    findings = await check(text)
    assert [found.subject for found in findings if found.level == "failure"] == ["API", "areas", "connection"]


@on_embedded
async def test_a_layer_that_would_reject_the_traffic_is_noticed(backend, broker, name, tmp_path, check):
    await fill(backend, broker, name)
    findings = await check(validator(name, tmp_path, west=10))
    assert (
        "0 of the last 60 are valid. 60 fail STR_AOI_001"
        in finding_for(findings, f"events of {name}", "warning").message
    )


@on_embedded
@pytest.mark.parametrize(
    ("record", "level", "expected"),
    [
        (lambda n: ProducerRecord(CELLS[n], b"\0", partition=zlib.crc32(CELLS[n]) % 4), "ok", "match crc32"),
        (lambda n: ProducerRecord(CELLS[n] + b":%d" % (n % 2), b"\0"), "ok", "100% are salted"),
        (lambda n: ProducerRecord(CELLS[n], b"\0", partition=n % 4), "warning", "No known partitioner"),
        (lambda n: ProducerRecord(b"bus-%d" % n, event(*POINTS[n])), "ok", "Places come from the events"),
        (
            lambda n: ProducerRecord(None, b"\0"),
            "warning",
            "Records have no keys, and no event has a position",
        ),
    ],
)
async def test_keys_are_described(backend, broker, name, check, record, level, expected):
    backend.create_topic(name, 4)
    await broker.write(name, [record(n) for n in range(60)])
    assert (
        expected
        in finding_for(await check(f'[[streams]]\ntopic = "{name}"'), f"keys of {name}", level).message
    )
    unsampled = await check(f'[[streams]]\ntopic = "{name}"\nsample = false')
    assert not [finding for finding in unsampled if finding.subject.startswith("keys")]


@on_kafka
async def test_a_salted_topic_that_expires_fails_until_its_fix_is_run(backend, name, check):
    backend.create_topic(name, 1)
    stream, subject = f'[[streams]]\ntopic = "{name}"', f"topic {name}.salted"
    backend.create_topic(f"{name}.salted", 1)
    failure = finding_for(await check(stream), subject, "failure")
    assert failure.message == "Retention deletes the salted set after 7.0 d."
    tool, *arguments = shlex.split(failure.fix)
    backend.tool({"kafka-configs": "org.apache.kafka.tools.ConfigCommand"}[tool], *arguments)

    async def fixed():
        return Finding("ok", subject, "It is compacted, so the salted set is kept.") in await check(stream)

    await eventually(fixed)


async def test_misspelt_groups_and_patterns_are_noticed(backend, broker, name, check):
    backend.create_topic(name, 1)
    await broker.write(name, [ProducerRecord(b"k", b"v")])
    consumer = broker.group_consumer(name, f"{name}-dispatch", "worker")
    try:
        await eventually(lambda: consumer.poll(0.2))
        await consumer.produce_and_commit({})
    finally:
        await consumer.close()
    findings = await check(f'[[streams]]\ntopic = "{name}"\ngroups = ["{name}-dispach"]')
    assert finding_for(findings, f"group {name}-dispach", "warning").fix.endswith(
        f"Committing: {name}-dispatch."
    )
    findings = await check(f'[[streams]]\ntopic_pattern = "{name}.*"\n[[streams]]\ntopic_pattern = "x{name}"')
    assert Finding("ok", f"topic {name}", f"Lag is watched for {name}-dispatch.") in findings
    assert finding_for(findings, f"pattern {name}.*", "ok").message == f"1 topic: {name}."
    assert "matches no visible topic" in finding_for(findings, f"pattern x{name}", "warning").message


def test_the_report_gives_each_fix_once_and_keeps_text_as_text():
    findings = [
        Finding("warning", "topic a", "No Read, for cells.", "grant"),
        Finding("failure", "topic a", "No Read, for the validator.", "grant"),
        Finding("ok", "keys of a", "such as \x1b[2J\n"),
    ]
    assert report(findings).splitlines() == [
        r"ok       keys of a: such as \x1b[2J\n",
        "failure  topic a: No Read, for the validator.",
        "           No Read, for cells.",
        "         fix: grant",
        "",
        "Not ready: 1 failure, 0 warnings.",
    ]
