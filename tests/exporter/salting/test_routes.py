"""The routes and commands, against one exporter that watches a topic for each test."""

import contextlib
import json
import uuid
from datetime import UTC, datetime, timedelta
from http.client import HTTPConnection

import h3
import pytest
from confluent_kafka import Consumer, TopicPartition
from confluent_kafka.admin import NewPartitions

from geowatch.keys.partitioners import murmur2_partition
from geowatch.routing import Follower, Router
from tests.support.city import PARTITIONS, City
from tests.support.exporter import exporters
from tests.support.salting import CELL, OTHER_CELL, POINT
from tests.support.waiting import until

PREFIX = f"r{uuid.uuid4().hex[:8]}"
SETS = f"{PREFIX}-sets"


@pytest.fixture(scope="module")
def exporter(kafka, tmp_path_factory):
    for topic, partitions in (("raw", PARTITIONS), ("valid", 5), ("dlq", 1), ("city", PARTITIONS)):
        kafka.create_topic(f"{PREFIX}.{topic}", partitions)
    kafka.create_topic(f"{PREFIX}.compacted", 3, cleanup_policy="compact")
    for number in range(5):
        kafka.create_topic(f"{PREFIX}.quiet{number}", 3)
    with exporters(tmp_path_factory.mktemp("salting")) as start:
        yield start(f"""{kafka.config}
            [monitor]
            interval = 0.5
            [sampler]
            window = 8
            bytes_per_second = 20000000
            [salting]
            topic = "{SETS}"
            [validator]
            input_topic = "{PREFIX}.raw"
            output_topic = "{PREFIX}.valid"
            dlq_topic = "{PREFIX}.dlq"
            group = "{PREFIX}.validator"
            workers = 0
            [[streams]]
            topic_pattern = '{PREFIX}\\.(raw|valid|city|compacted|quiet.*)'
            groups = ["{PREFIX}.dispatch"]
            entity_field = "vehicle_id"
        """)


class Topic:
    def __init__(self, exporter, suffix):
        self.exporter, self.name = exporter, f"{PREFIX}.{suffix}"
        until(lambda: self.get("salted"))

    def get(self, route):
        return self.exporter.get(f"/topics/{self.name}/{route}")

    def send(self, method, route, body=None):
        status, reply = self.exporter.request(method, f"/api/v1/topics/{self.name}/{route}", body)
        return status, json.loads(reply)

    def salts(self):
        return {entry["cell"]: entry["salts"] for entry in self.get("salted")["entries"]}

    def cli(self, *arguments):
        done = self.exporter.cli(*arguments, "--topic", self.name)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def metric(self, name, **labels):
        return self.exporter.metric(name, topic=self.name, **labels)


@pytest.fixture(scope="module")
def quiet_suffixes():
    return (f"quiet{number}" for number in range(5))


@pytest.fixture
def quiet(exporter, quiet_suffixes):
    return Topic(exporter, next(quiet_suffixes))


def plan_for(topic, **entry):
    change = {"topic": topic.name, "cell": CELL, "by": "entity", "salts": [1], **entry}
    return {"base_version": 0, "partitions": 3, "changes": [change], "removals": []}


def test_undo_walks_back_through_the_history(quiet):
    quiet.send("PUT", f"salted/{CELL.upper()}", {"salts": [1], "why": "first"})
    _, salted = quiet.send("PUT", f"salted/{OTHER_CELL}", {"salts": [2, 3], "separator": "#"})
    assert [entry["separator"] for entry in salted["entries"]] == [":", "#"]
    quiet.send("DELETE", f"salted/{CELL}?why=cooled")
    assert quiet.send("POST", "undo", {"base_version": 2})[0] == 409
    for salts in ({CELL: [1], OTHER_CELL: [2, 3]}, {CELL: [1]}):
        assert quiet.send("POST", "undo", {})[0] == 200
        assert quiet.salts() == salts
    quiet.send("PUT", f"salted/{CELL}", {"salts": [9]})
    for salts in ({CELL: [1]}, {}):
        assert quiet.send("POST", "undo", {})[0] == 200
        assert quiet.salts() == salts
    assert quiet.send("POST", "undo", {})[0] == 409

    changes = quiet.get("changes")["changes"][::-1]
    assert [change["restores"] for change in changes] == [None, None, None, 2, 1, None, 1, 0]
    assert (changes[0]["added"], changes[0]["why"]) == ([CELL], "first")
    assert (changes[2]["removed"], changes[2]["why"], changes[5]["changed"]) == ([CELL], "cooled", [CELL])
    assert {change["who"] for change in changes} == {quiet.exporter.get("/whoami")["name"]}


def test_a_wrong_change_is_refused_and_stores_nothing(quiet):
    good = plan_for(quiet)
    for status, method, route, body in [
        (400, "PUT", "salted/882a100d6ffffff", {"salts": [1]}),
        (400, "PUT", "salted/not-a-cell", {}),
        (400, "PUT", f"salted/{CELL}", {"salts": []}),
        (400, "PUT", f"salted/{CELL}", {"salts": [-1]}),
        (400, "PUT", f"salted/{CELL}", {"salts": [True]}),
        (400, "PUT", f"salted/{CELL}", {"by": "child", "salts": [1, 2]}),
        (404, "DELETE", f"salted/{CELL}", None),
        (400, "POST", "plan", plan_for(quiet, cell="882a100d6ffffff")),
        (400, "POST", "plan", {**good, "topic": "another"}),
        (400, "POST", "plan", {**good, "changes": [{**good["changes"][0], "topic": "another"}]}),
        (400, "POST", "plan", {**good, "changes": good["changes"] * 2}),
        (409, "POST", "plan", {**good, "base_version": 1}),
        (409, "POST", "plan", {**good, "partitions": 12}),
        (400, "POST", "preview", {"undo": True, "demote": [CELL]}),
    ]:
        answer = quiet.send(method, route, body)
        assert (answer[0], list(answer[1])) == (status, ["error"]), (route, body, answer)
    assert quiet.send("POST", "plan", {**good, "changes": []})[1]["version"] == 0
    assert quiet.exporter.request("PUT", f"/api/v1/topics/{SETS}/salted/{CELL}", {"salts": [1]})[0] == 404
    assert [quiet.send("POST", "plan", good)[0] for _ in range(2)] == [200, 409]


def test_a_compacted_topic_is_refused(exporter):
    topic = Topic(exporter, "compacted")
    for status, reply in (
        topic.send("POST", "plan", plan_for(topic)),
        topic.send("PUT", f"salted/{CELL}", {"salts": [1]}),
    ):
        assert (status, "is compacted" in reply["error"]) == (400, True)
    until(lambda: "is compacted" in str(topic.get("plan")["advice"]))


def test_entries_for_another_partition_count_are_flagged_and_can_be_removed(kafka, quiet):
    quiet.send("POST", "plan", plan_for(quiet))
    until(lambda: quiet.metric("spatial_salted_flagged_cells") == 0)
    admin = kafka.admin()
    admin.create_partitions([NewPartitions(quiet.name, 4)])[quiet.name].result()
    until(lambda: quiet.metric("spatial_salted_flagged_cells") == 1)
    assert "Placed for 3 partitions, and the topic has 4" in quiet.cli("salt", "list")
    assert quiet.send("DELETE", f"salted/{CELL}")[1]["entries"] == []
    until(lambda: quiet.metric("spatial_salted_flagged_cells") is None)


def test_an_unchanged_set_costs_a_304(quiet):
    exporter, path = quiet.exporter, f"/api/v1/topics/{quiet.name}/salted"
    headers = {"Authorization": f"Bearer {exporter.token}"}
    with contextlib.closing(HTTPConnection("127.0.0.1", exporter.port)) as connection:
        connection.request("GET", path, headers=headers)
        headers["If-None-Match"] = connection.getresponse().headers["ETag"]
    assert exporter.request("GET", path, headers=headers) == (304, b"")
    quiet.send("POST", "plan", plan_for(quiet))
    assert exporter.request("GET", path, headers=headers)[0] == 200


def test_the_commands_change_the_set_and_show_text_as_text(quiet):
    assert "Nothing was changed" in quiet.cli("salt", "add", CELL, "--salts", "1,2", "--dry-run")
    added = quiet.cli("salt", "add", CELL, "--salts", "1, 2", "--pin", "2h", "--why", "\x1b[2Jparade")
    assert "Stored as version 1" in added
    assert "in order only for each vehicle_id" in added
    [entry] = quiet.get("salted")["entries"]
    assert datetime.fromisoformat(entry["pinned_until"]) > datetime.now(UTC) + timedelta(hours=1)
    assert json.loads(quiet.cli("salt", "remove", CELL, "--json"))["entries"] == []
    quiet.cli("salt", "undo")
    assert quiet.salts() == {CELL: [1, 2]}
    assert f"+{CELL}  \\x1b[2Jparade" in quiet.cli("salt", "history")


def test_adoption_shows_when_none_some_and_all_producers_follow(kafka, exporter):
    topic, deaf, listening = Topic(exporter, "city"), Router(7), Router(7)
    city = City(kafka.settings, topic.name, [deaf])
    with city.running(), Follower.http(listening, topic.name, exporter.url, token=exporter.token):
        until(lambda: (topic.get("plan") or {}).get("changes"), every=0.3)
        until(lambda: topic.send("PUT", f"salted/{CELL}", {})[0] == 200)
        until(lambda: listening.salted.version)
        for state, routers, words in (
            ("none", [deaf], "No producer follows"),
            ("partial", [deaf, listening], "order is broken"),
            ("full", [listening], "All producers follow"),
        ):
            city.routers = routers
            until(lambda state=state: topic.metric("spatial_salt_adoption", state=state), every=0.3)
            until(lambda words=words: words in topic.get("adoption")["summary"])

        found = until(lambda: topic.get("locate?lat={}&lon={}&entity=bus-7".format(*POINT)))
        key = listening.key(*POINT, "bus-7")
        [destination] = found["destinations"]
        assert (destination["key"], destination["partition"]) == (
            key.decode(),
            murmur2_partition(key, PARTITIONS),
        )
        assert h3.latlng_to_cell(-33.86, -70.5, 7) in topic.cli("locate", "-33.86,", "-70.5")

        topic.cli("salt", "add", "--at", "-33.86,-70.5", "--ring", "1", "--rate", "9000", "--pin", "1d")
        pinned = {entry["cell"] for entry in topic.get("salted")["entries"] if entry["pinned_until"]}
        assert pinned == set(h3.grid_disk(h3.latlng_to_cell(-33.86, -70.5, 7), 1))


def test_a_plan_for_the_validators_input_predicts_its_output_and_can_be_saved(kafka, exporter, tmp_path):
    raw = Topic(exporter, "raw")
    with contextlib.closing(
        Consumer({"bootstrap.servers": kafka.bootstrap, "group.id": f"{PREFIX}.dispatch"})
    ) as group:
        group.commit(offsets=[TopicPartition(f"{PREFIX}.valid", 0, 0)], asynchronous=False)
    with City(kafka.settings, raw.name, [Router(7)]).running():

        def saved():
            plan = json.loads(raw.cli("plan", "--json"))
            return plan["changes"] and plan["downstream"] and len(plan["groups"]) > 1 and plan

        until(lambda: (raw.get("plan") or {}).get("changes"), every=0.3)
        plan = until(saved)
    [output] = plan["downstream"]
    assert output["topic"] == f"{PREFIX}.valid"
    assert output["cv_before"] not in (None, plan["cv_before"])
    assert plan["groups"] == [f"{PREFIX}.dispatch", f"{PREFIX}.validator"]
    (tmp_path / "plan.json").write_text(json.dumps(plan), encoding="utf-16")
    assert "Stored as version 1" in raw.cli("plan", "--from", tmp_path / "plan.json", "--apply")
    assert raw.salts() == {entry["cell"]: entry["salts"] for entry in plan["changes"]}

    _, preview = Topic(exporter, "valid").send("POST", "preview", {"promote": {CELL: {"salts": [1]}}})
    assert "has no effect there" in preview["costs"][0]
