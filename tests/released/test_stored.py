"""Data that the release stored still opens: the salted set with its history, dead letters and the ledger.

frozen/redis.json holds every Redis key that a released exporter left after `write_sample`.
"""

import json

from geowatch.api.deadletters import ReplayRequest
from geowatch.api.salting import Promotion
from geowatch.brokers import Outgoing
from geowatch.routing import Follower, Router
from tests.released import facts, scenario
from tests.released.scenario import CELL, VALID, eventually

SAMPLE = facts.FROZEN / "redis.json"
OTHER_CELL = "872a100d6ffffff"
# The header without a value and the timestamp need the reserved `gw1:` fields.
HEADERS = [("trace", b"a1"), ("empty", None)]
TIMESTAMP_MS = 1735689600000


def as_text(value):
    """Latin-1 maps each byte to one character, so that binary fields fit in JSON."""
    return value.decode("latin-1")


def as_bytes(text):
    return text.encode("latin-1")


def dump(client):
    keys = {}
    for key in sorted(client.keys("old.*")):
        kind = as_text(client.type(key))
        if kind == "stream":
            groups = client.xinfo_groups(key)
            value = {
                "entries": dict(client.xrange(key)),
                "groups": {g["name"]: [g["last-delivered-id"], g["entries-read"]] for g in groups},
            }
        else:
            value = (
                client.hgetall(key) if kind == "hash" else dict(client.zrange(key, 0, -1, withscores=True))
            )
        keys[key] = {kind: value}
    return decoded(keys)


def decoded(value):
    if isinstance(value, dict):
        return {decoded(key): decoded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [decoded(item) for item in value]
    return as_text(value) if isinstance(value, bytes) else value


def restore(client):
    for key, stored in json.loads(SAMPLE.read_text()).items():
        client.delete(key)
        if "hash" in stored:
            client.hset(key, mapping=stored["hash"])
        elif "zset" in stored:
            client.zadd(key, stored["zset"])
        else:
            client.xgroup_create(key, "temporary", mkstream=True)
            client.xgroup_destroy(key, "temporary")
            for entry_id, fields in stored["stream"]["entries"].items():
                client.xadd(key, {field: as_bytes(text) for field, text in fields.items()}, entry_id)
            for group, (entry_id, count) in stored["stream"]["groups"].items():
                client.xgroup_create(key, group, entry_id, entries_read=count)


async def finished_replay(client, **choices):
    job = await client.replay("old.dlq", ReplayRequest(include_failing=True, **choices))

    async def done():
        found = await client.replay_job("old.dlq", job.id)
        assert found.state == "done", found
        return found

    return await eventually(done)


async def write_sample(redis, start_exporter):
    """Reject two events, replay one of them, and change the salted set three times."""
    async with redis.settings.connect() as broker:
        await scenario.create_topics(broker, "old")
        events = [
            Outgoing(CELL.encode(), value, HEADERS, TIMESTAMP_MS) for value in (VALID, b"not JSON", b"{}")
        ]
        await broker.write("old.raw", events)
    exporter = start_exporter(scenario.config(redis, "old")).ready()

    async def rejected(count):
        assert exporter.metric("spatial_validator_events_total", outcome="rejected") == count

    async with exporter.client() as client:
        await eventually(lambda: rejected(2))
        await finished_replay(client, rule="STR_PARSE_001")
        await eventually(lambda: rejected(3))
        await client.promote("old.raw", CELL, Promotion(by="entity", salts=[1, 2], why="stadium"))
        await client.promote("old.raw", OTHER_CELL, Promotion(by="entity", salts=[3], why="station"))
        await client.undo("old.raw")
    SAMPLE.write_text(json.dumps(dump(redis.client()), indent=1) + "\n")
    exporter.stop()


async def assert_salted_set_opens(backend, client, salted_topic):
    changes = (await client.changes("old.raw")).changes
    assert [(change.version, change.added, change.removed, change.restores) for change in changes] == [
        (3, [], [OTHER_CELL], 1),
        (2, [OTHER_CELL], [], None),
        (1, [CELL], [], None),
    ]
    router = Router(7)
    async with Follower.broker(router, "old.raw", backend.settings, salted_topic=salted_topic):
        keys = {router.key_for_cell(CELL, f"bus{number}") for number in range(20)}
    assert keys == {f"{CELL}:1".encode(), f"{CELL}:2".encode()}


async def test_released_redis_keys(redis, start_exporter):
    if facts.FREEZING:
        await write_sample(redis, start_exporter)
    restore(redis.client())
    async with redis.settings.connect() as broker:
        [event] = [record for record in await records(broker, "old.raw") if record.value == VALID]
    assert (event.key, list(event.headers), event.timestamp_ms) == (CELL.encode(), HEADERS, TIMESTAMP_MS)

    exporter = start_exporter(scenario.config(redis, "old")).ready()
    async with exporter.client() as client:
        await assert_salted_set_opens(redis, client, "old.salted")
        letters = (await client.dead_letters("old.dlq")).records
        assert sorted((letter.rule, letter.retry_count, letter.replayed) for letter in letters) == [
            ("STR_PARSE_001", 0, True),
            ("STR_PARSE_001", 1, False),
            ("STR_SCHEMA_001", 0, False),
        ]
        assert {(letter.key, letter.source.topic) for letter in letters} == {(CELL, "old.raw")}
        job = await finished_replay(client, dry_run=True)
        assert (job.matched, job.sent) == (3, 2)
        await client.promote("old.raw", OTHER_CELL, Promotion(by="entity", salts=[3]))

    # A released follower must be able to read what this tree writes.
    async with redis.settings.connect() as broker:
        *_, released, written = [json.loads(record.value) for record in await records(broker, "old.salted")]
    assert (written["format"], written["topic"], written["version"]) == (1, "old.raw", 4)
    assert released["entries"][0].items() <= written["entries"][0].items()


async def records(broker, topic):
    partitions = await broker.logs([topic])
    return [record for partition in partitions for record in (await broker.read(partition, 0)).records]


async def test_released_salted_set_on_kafka(kafka, name, start_exporter):
    """A record of the salted set has the same key and value on both brokers."""
    entries = json.loads(SAMPLE.read_text())["old.salted:0"]["stream"]["entries"].values()
    async with kafka.settings.connect() as broker:
        await broker.create_topic(name, 1, compacted=True)
        await broker.write(
            name, [Outgoing(as_bytes(entry["key"]), as_bytes(entry["data"])) for entry in entries]
        )
        await broker.create_topic("old.raw", 2)
    exporter = start_exporter(f'{kafka.config}\n[[streams]]\ntopic = "old.raw"\n[salting]\ntopic = "{name}"')
    async with exporter.ready().client() as client:
        await assert_salted_set_opens(kafka, client, name)
