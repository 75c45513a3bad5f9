"""The published vectors, in all three routers, and our partitioners against the clients themselves."""

import json
import random
import shutil
from pathlib import Path

import confluent_kafka
import h3
import pytest

from geowatch.keys.partitioners import PARTITIONERS
from geowatch.keys.stored import StoredSets
from geowatch.routing import Router, SaltedSet
from tests.support import jvm
from tests.support.machine import CACHE, ROOT, locked, needs

pytestmark = pytest.mark.slow

ASSETS = ROOT / "assets" / "routing"
CLIENTS = Path(__file__).with_name("clients")
VECTORS = json.loads((ASSETS / "vectors.json").read_bytes())
GO_MODULE = "module answers\n\ngo 1.24\n\nrequire github.com/IBM/sarama v1.62.0\n"


def random_keys(count):
    chance = random.Random(7)
    return [chance.randbytes(chance.randint(1, 40)) for _ in range(count)]


QUESTIONS = VECTORS["partitions"] + [
    {"key_hex": key.hex(), "count": 1 + number % 300} for number, key in enumerate(random_keys(3000))
]


def our_partitions(partitioner):
    return [PARTITIONERS[partitioner](bytes.fromhex(asked["key_hex"]), asked["count"]) for asked in QUESTIONS]


def expected(case):
    return {"version": case["version"], "keys": [event["key"] for event in case["events"]]}


def ask(*command):
    return json.loads(jvm.run(*command, stdin=json.dumps({**VECTORS, "partitions": QUESTIONS})))


@pytest.fixture(scope="module")
def java(tmp_path_factory):
    needs("javac")
    classes = tmp_path_factory.mktemp("java")
    sources = ASSETS / "SaltedRouter.java", CLIENTS / "Answers.java"
    jvm.run(
        "javac", *(f"-J{flag}" for flag in jvm.QUICK_START), "-cp", jvm.classpath(), "-d", classes, *sources
    )
    return ask("java", *jvm.QUICK_START, "-cp", f"{jvm.classpath()}:{classes}", "Answers")


@pytest.fixture(scope="module")
def go():
    needs("go")
    module = CACHE / "go-answers"
    with locked(CACHE / "go.lock"):
        (module / "routing").mkdir(parents=True, exist_ok=True)
        shutil.copy(ASSETS / "router.go", module / "routing")
        shutil.copy(CLIENTS / "answers.go", module)
        (module / "go.mod").write_text(GO_MODULE)
        jvm.run("go", "build", "-C", module, "-mod=mod", "-buildvcs=false", "-o", "answers", timeout=850)
        return ask(module / "answers")


def python_router(case):
    ledger = StoredSets()
    for position, record in enumerate(case["records"]):
        text = record if record is None or isinstance(record, str) else json.dumps(record)
        ledger.add(position, b"%d" % position, text and text.encode())
    winner = ledger.winner(case["topic"])
    salted = winner.parse() if winner else SaltedSet(topic=case["topic"])
    return Router(7, salted, version=2 if case["prefix"] == "v2:" else None)


@pytest.mark.parametrize("case", VECTORS["cases"], ids=lambda case: case["name"])
def test_the_python_router_passes_the_vectors(case):
    router = python_router(case)
    keys = [router.key_for_cell(e["cell"], e.get("entity"), fine=e.get("fine")) for e in case["events"]]
    assert {"version": router.salted.version, "keys": [key.decode() for key in keys]} == expected(case)
    for event in case["events"]:
        if "lat" in event:
            by_point = Router(h3.get_resolution(event["cell"]), router.salted)
            assert by_point.key(event["lat"], event["lon"]).decode() == event["key"]


def test_the_vectors_hold_points_whose_finer_cell_has_another_parent():
    events = [event for case in VECTORS["cases"] for event in case["events"] if "fine" in event]
    assert any(h3.cell_to_parent(event["fine"]) != event["cell"] for event in events)


@pytest.mark.parametrize("partitioner", PARTITIONERS)
def test_our_partitioners_pass_the_vectors(partitioner):
    published = [vector[partitioner] for vector in VECTORS["partitions"]]
    assert our_partitions(partitioner)[: len(published)] == published


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(("language", "partitioner"), [("java", "murmur2"), ("go", "fnv1a")])
def test_the_one_file_router_passes_the_vectors_and_its_client_partitions_as_we_do(
    request, language, partitioner
):
    answers = request.getfixturevalue(language)
    assert answers["cases"] == [expected(case) for case in VECTORS["cases"]]
    assert answers["partitions"] == our_partitions(partitioner)


@pytest.mark.parametrize(
    ("config", "partitioner"),
    [({}, "crc32"), ({"partitioner": "murmur2_random"}, "murmur2"), ({"partitioner": "fnv1a"}, "fnv1a")],
)
def test_librdkafka_partitions_as_we_do(config, partitioner):
    producer = confluent_kafka.Producer({"test.mock.num.brokers": 1, "log_level": 0, **config})
    count = len(producer.list_topics("keys", timeout=90).topics["keys"].partitions)
    keys = [bytes.fromhex(asked["key_hex"]) for asked in QUESTIONS]
    seen = {}
    for key in keys:
        producer.produce(
            "keys", b"", key, on_delivery=lambda _, sent: seen.update({sent.key(): sent.partition()})
        )
    assert producer.flush(90) == 0
    assert count > 1
    assert seen == {key: PARTITIONERS[partitioner](key, count) for key in keys}
