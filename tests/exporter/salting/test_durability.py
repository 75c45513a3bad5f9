"""The set outlives exporters, the broker and compaction, and exporters agree on it."""

import asyncio
import signal

import pytest
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource

from geowatch.api.plan import Plan
from geowatch.api.salting import Promotion
from geowatch.brokers import BrokerError, Partition
from geowatch.errors import Conflict, Unavailable
from geowatch.keys.stored import StoredSet
from geowatch.routing import Follower, Router
from tests.support.kafka import KafkaCluster
from tests.support.salting import CELL, POINT, moved, put
from tests.support.waiting import eventually

EAGER_CLEANER = {"segment.ms": "100", "min.cleanable.dirty.ratio": "0", "delete.retention.ms": "100"}


def config(backend, topic):
    return f"""{backend.config}
        [monitor]
        interval = 0.5
        [salting]
        topic = "{topic}.sets"
        [[streams]]
        topic = "{topic}"
    """


def version_is(exporter, topic, version):
    return eventually(lambda: (exporter.get(f"/topics/{topic}/salted") or {}).get("version") == version)


async def test_of_two_exporters_applying_at_once_one_gets_a_conflict(backend, name, start_exporter):
    backend.create_topic(name, 12)
    exporters = [start_exporter(config(backend, name), wait=False) for _ in range(2)]
    async with exporters[0].ready().client() as first, exporters[1].ready().client() as second:
        for version in range(3):
            for exporter in exporters:
                await version_is(exporter, name, version)
            plans = [
                Plan(base_version=version, partitions=12, changes=moved(salt, topic=name).entries)
                for salt in (2 * version, 2 * version + 1)
            ]
            applying = first.apply(name, plans[0]), second.apply(name, plans[1])
            outcomes = await asyncio.gather(*applying, return_exceptions=True)
            [winner] = [outcome for outcome in outcomes if not isinstance(outcome, Conflict)]
            for exporter in exporters:
                await version_is(exporter, name, version + 1)
            assert await first.salted(name) == await second.salted(name) == winner
        assert await first.changes(name) == await second.changes(name)


def compact_eagerly(kafka, topic):
    admin = kafka.admin()
    entries = [
        ConfigEntry(*pair, incremental_operation=AlterConfigOpType.SET) for pair in EAGER_CLEANER.items()
    ]
    [done] = admin.incremental_alter_configs(
        [ConfigResource("topic", topic, incremental_configs=entries)]
    ).values()
    done.result()


async def versions_in_the_log(broker, topic):
    try:
        records = [record async for record in broker.scan(Partition(topic, 0), 0, 10_000)]
    except BrokerError:
        return None
    return [StoredSet.read(r.position, r.key, r.value).version for r in records if r.value]


@pytest.mark.timeout(900)
async def test_the_set_and_its_history_survive_compaction_and_restarts(tmp_path, start_exporter):
    with KafkaCluster(tmp_path / "kafka") as kafka:
        kafka.create_topic("rides", 12)
        async with kafka.settings.connect() as broker:
            await broker.create_topic("rides.sets", 1, compacted=True)
            await put(broker, "rides.sets", *(moved(salt, version=salt) for salt in range(1, 201)))
        exporter = start_exporter(config(kafka, "rides"))
        await version_is(exporter, "rides", 200)
        async with (
            Follower.kafka(Router(7), "rides", kafka.bootstrap, salted_topic="rides.sets") as follower,
            exporter.client() as client,
        ):
            for salt in range(201, 206):
                await client.promote("rides", CELL, Promotion(salts=[salt], why=f"change {salt}"))
            before = await client.salted("rides"), await client.changes("rides")
            assert [change.version for change in before[1].changes] == list(range(205, 5, -1))

            compact_eagerly(kafka, "rides.sets")
            async with kafka.settings.connect() as broker:

                async def compacted():
                    # The cleaner leaves the open segment alone, and only a write closes it.
                    await put(broker, "rides.sets", (b"nudge", None))
                    return await versions_in_the_log(broker, "rides.sets") == list(range(6, 206))

                await eventually(compacted, every=0.3)
            await eventually(lambda: follower.router.salted.version == 205)

            kafka.stop()
            await eventually(lambda: follower.problem)
            assert follower.router.key(*POINT) == f"{CELL}:205".encode()
            assert await client.salted("rides") == before[0]
            with pytest.raises(Unavailable):
                await client.demote("rides", CELL)

            exporter.stop(signal.SIGKILL)
            kafka.start()
            await version_is(exporter.start(), "rides", 205)
            async with exporter.client() as restarted:
                assert (await restarted.salted("rides"), await restarted.changes("rides")) == before
                await restarted.undo("rides")
            await eventually(lambda: follower.router.key(*POINT) == f"{CELL}:204".encode())
