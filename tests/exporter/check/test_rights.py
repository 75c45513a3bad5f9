"""Real exporters with the least rights that docs/kafka.md lists, on a Kafka with an authorizer."""

import json
import re
import shlex
import tomllib

import h3
import pytest

from exporter.check.command import examine
from geowatch.brokers import ProducerRecord
from geowatch.config.kafka import KafkaSettings
from geowatch.config.loader import Sources
from tests.support.commits import commit
from tests.support.machine import ROOT
from tests.support.secured import PASSWORD, SecuredKafka
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

MANUAL = (ROOT / "docs" / "kafka.md").read_text()
MIDTOWN = (40.755, -73.985)
CELL = h3.latlng_to_cell(*MIDTOWN, 7)
EVENT = {
    "event_id": "e",
    "ts": "2024-05-01T08:00:00Z",
    "crs": 4326,
    "geometry": {"type": "Point", "coordinates": MIDTOWN[::-1]},
}
VALID = ProducerRecord(CELL.encode(), json.dumps(EVENT).encode())

RESOURCES = {
    "topic": {
        "watched": ["raw", "valid"],
        "input": ["raw"],
        "output": ["valid"],
        "dead-letter": ["dlq"],
        "salted": ["geowatch.salted"],
        "ledger": ["geowatch.replayed"],
    },
    "group": {"watched": ["dispatch", "geowatch-validator"], "validator": ["geowatch-validator"]},
}
EVERY_FEATURE = """
[monitor]
interval = 0.3
[[streams]]
topic = "valid"
groups = ["dispatch"]
[validator]
input_topic = "raw"
output_topic = "valid"
dlq_topic = "dlq"
"""


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    with SecuredKafka(tmp_path_factory.mktemp("secured")) as cluster:
        for topic in ("raw", "valid", "dlq", "watched"):
            cluster.create_topic(topic, 4)
        for topic in ("valid", "watched"):
            commit(cluster, "dispatch", topic, dict.fromkeys(range(4), 0))
        yield cluster


@pytest.fixture
def problems(tmp_path):
    async def check(config):
        (tmp_path / "checked.toml").write_text(config)
        findings = await examine(Sources(tmp_path / "checked.toml").load({}))
        return [finding for finding in findings if finding.level != "ok"]

    return check


def documented_rights():
    rows = re.findall(r"^\| [^|]+ \| (\w+) \| (topic|group) \| ([^|]+) \|$", MANUAL, re.MULTILINE)
    return {
        (operation, kind, name)
        for operation, kind, which in rows
        for role in which.split(", ")
        for name in RESOURCES[kind][role]
    }


def right_in(command):
    *_, operation, kind, name = shlex.split(command)
    return operation, kind.removeprefix("--"), name


def test_the_manual_lists_every_key_and_its_examples_are_valid():
    reference = (ROOT / "docs" / "reference" / "config.md").read_text()
    settings = reference.partition("## `[kafka]`")[2].partition("\n## ")[0]
    assert re.findall(r"^\| `(\w+)` \|", settings, re.MULTILINE) == list(KafkaSettings.model_fields)
    examples = re.findall(r"```toml\n(.*?)```", MANUAL, re.DOTALL)
    assert len([KafkaSettings(**tomllib.loads(example)["kafka"]) for example in examples]) == 6


async def test_the_check_asks_for_the_documented_rights_and_no_others(secured, problems):
    found = await problems(secured.toml(username="nobody") + EVERY_FEATURE)
    assert {right_in(finding.fix) for finding in found} == documented_rights()
    assert ("Write", "topic", "dlq") in {right_in(item.fix) for item in found if item.level == "failure"}


async def test_a_wrong_password_is_the_one_finding_and_stays_out_of_the_daemon(
    secured, problems, tmp_path, start_exporter
):
    (tmp_path / "wrong").write_text("wrong-battery-77e1")
    stream = '[log]\nlevel = "debug"\n[monitor]\ninterval = 0.3\n[[streams]]\ntopic = "watched"\n'
    config = secured.toml(password_file=tmp_path / "wrong") + stream
    (finding,) = await problems(config)
    assert (finding.level, finding.subject) == ("failure", "login")
    exporter = start_exporter(config)
    state = await eventually(lambda: (state := exporter.get("/state")) and state["broker"]["error"] and state)
    assert "refused the SCRAM-SHA-512 login of app" in state["broker"]["error"]
    (tmp_path / "wrong").write_text(PASSWORD)
    await eventually(lambda: exporter.metric("geowatch_up") == 1, lambda: exporter.log)
    shown = exporter.log + json.dumps(state) + repr(finding)
    assert not [text for text in ("wrong-battery-77e1", PASSWORD, "Traceback") if text in shown]


async def test_describe_alone_gives_lag_and_skew(secured, problems, start_exporter):
    config = secured.toml(username="watcher") + '[monitor]\ninterval = 0.3\n[[streams]]\ntopic = "watched"\n'

    async def asks_for_groups():
        return [item.fix for item in await problems(config) if item.fix.endswith("Describe --group '*'")]

    secured.grant("User:watcher", "Describe", "topic", "watched")
    secured.run_grant(*await eventually(asks_for_groups))
    exporter = start_exporter(config)
    written = 0
    async with secured.connect() as producer:

        async def skewed():
            nonlocal written
            written += len(await producer.write("watched", [VALID] * 500))
            return (exporter.metric("spatial_partition_skew_cv", topic="watched") or 0) > 1

        await eventually(skewed, lambda: exporter.log, every=0.2)
    await eventually(lambda: exporter.metric("spatial_consumer_lag", group="dispatch") == written)
    assert {finding.level for finding in await problems(config)} == {"warning"}
    assert "Traceback" not in exporter.log


async def test_every_feature_works_with_the_documented_rights(secured, problems, start_exporter):
    config = secured.toml(username="least") + EVERY_FEATURE
    for right in documented_rights():
        secured.grant("User:least", *right)

    missing = []

    async def nothing_is_missing():
        missing[:] = await problems(config)
        return not missing

    await eventually(nothing_is_missing, lambda: missing)
    exporter = start_exporter(config).ready()
    async with secured.connect() as producer:
        await producer.write("raw", [ProducerRecord(CELL.encode(), b"not JSON")])

        async def hot_cell_is_named():
            await producer.write("raw", [VALID] * 200)
            return [
                item["cell"] for item in (exporter.get("/topics/valid/cells") or {}).get("cells", ())
            ] == [CELL]

        await eventually(hot_cell_is_named, lambda: exporter.log, every=0.2)
    await eventually(lambda: exporter.metric("spatial_consumer_lag", group="dispatch"))
    await eventually(
        lambda: [topic["compacted"] for topic in exporter.get("/state")["topics"]] == [False, False]
    )
    await eventually(lambda: (exporter.get("/dlq/dlq/records") or {}).get("records"))

    status, body = exporter.request(
        "PUT", f"/api/v1/topics/raw/salted/{CELL}", {"by": "entity", "salts": [0, 1]}
    )
    assert status == 200, body
    assert [entry["cell"] for entry in exporter.get("/topics/raw/salted")["entries"]] == [CELL]

    status, body = exporter.request("POST", "/api/v1/dlq/dlq/replays", {"include_failing": True})
    assert status in (200, 202), body
    job = f"/dlq/dlq/replays/{json.loads(body)['id']}"
    await eventually(lambda: exporter.get(job)["state"] != "running")
    assert (exporter.get(job)["state"], exporter.get(job)["sent"]) == ("done", 1)
    assert "kafka-acls" not in exporter.log
