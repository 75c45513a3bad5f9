import asyncio

import pytest

from exporter.salting import history
from exporter.salting.journal import Journal
from exporter.salting.store import Store
from geowatch.brokers import BrokerDown, ProducerRecord
from geowatch.config.salting import SaltingSettings
from geowatch.errors import Conflict
from tests.support.salting import CELL, moved, put
from tests.support.waiting import eventually


def store_on(broker, name, **settings):
    return Store(broker, SaltingSettings(topic=name, **settings))


async def test_the_topic_is_made_by_the_first_change_and_by_nothing_before(broker, name):
    store = store_on(broker, name)
    assert store.known("rides") is None
    assert (await store.base("rides")).version == 0
    assert await broker.topics([name]) == {}

    stored = await store.commit(moved(1))
    assert stored.version == 1
    assert await store_on(broker, name).base("rides") == stored
    assert (await broker.topics([name]))[name].partitions == (0,)
    assert (await broker.limits([name]))[name].compacted
    assert await store.retention_warning() is None


async def test_of_two_writers_that_both_pass_the_check_the_earlier_wins(backend, broker, name, monkeypatch):
    both_checked = asyncio.Barrier(2)

    def held_back(write):
        async def write_together(*arguments):
            await both_checked.wait()
            return await write(*arguments)

        return write_together

    async with backend.settings.connect() as other_broker:
        stores = []
        for connection in (broker, other_broker):
            monkeypatch.setattr(connection, "write", held_back(connection.write))
            stores.append(store_on(connection, name))
        for version in range(3):
            commits = [store.commit(moved(salt, version)) for salt, store in enumerate(stores)]
            outcomes = await asyncio.gather(*commits, return_exceptions=True)
            [winner] = [outcome for outcome in outcomes if not isinstance(outcome, Conflict)]
            assert [await store.base("rides") for store in stores] == [winner, winner]
        assert len(stores[0].log.sets.ranked("rides")) == 6
        assert [stored.version for stored in stores[0].log.sets.history("rides")] == [3, 2, 1]


async def test_a_newer_format_is_never_written_over(broker, name):
    store = store_on(broker, name)
    await store.commit(moved(1))
    await put(broker, name, (b"rides/2/aa", b'{"format":2,"topic":"rides","version":2}'))
    with pytest.raises(Conflict, match=r"rides/2/aa.*format 2.*Upgrade"):
        await store.commit(moved(2, version=1))
    assert store.known("rides").version == 1
    assert (await store.commit(moved(1, topic="another"))).version == 1
    await put(broker, name, (b"rides/2/aa", None))
    assert (await store.commit(moved(2, version=1))).version == 2


async def test_old_versions_get_tombstones_but_a_damaged_one_is_reported_and_kept(broker, name):
    store = store_on(broker, name, history=3)
    current = await store.commit(moved(0))
    await store.commit(moved(0, topic="another"))
    await put(broker, name, (b"rides/2/aa", b"{"))
    await store.base("rides")
    assert "damaged" in store.problem("rides")
    for salt in range(1, 6):
        current = await store.commit(moved(salt, current.version))

    restarted = store_on(broker, name)
    assert await restarted.base("rides") == current
    changes = history.changes(restarted.log.sets.history("rides"))
    assert [change.version for change in changes] == [7, 6, 5, 2]
    assert changes[0].changed == [CELL]
    assert "damaged" in changes[-1].why
    assert restarted.problem("rides") is None
    assert restarted.known("another").version == 1


async def test_a_lost_topic_is_reported_and_the_next_change_stores_the_set_again(broker, name):
    store = store_on(broker, name)
    await store.commit(moved(1))
    await broker.delete_topic(name)

    async def noticed():
        await store.base("rides")
        return not store.log.exists

    await eventually(noticed)
    assert "held in memory" in store.problem("rides")
    stored = await store.commit(moved(2, version=1))
    assert await store_on(broker, name).base("rides", 2) == stored


@pytest.mark.parametrize("backend", ["redis"], indirect=True)
async def test_an_unacknowledged_change_is_not_reported_done(broker, name, monkeypatch):
    async def lost(*_):
        raise BrokerDown("No answer.")

    store = store_on(broker, name)
    monkeypatch.setattr(broker, "write", lost)
    with pytest.raises(BrokerDown, match="may or may not be stored"):
        await store.commit(moved(1))
    assert store.known("rides").version == 0


@pytest.mark.parametrize("backend", ["kafka"], indirect=True)
async def test_a_topic_that_retention_would_empty_gets_a_warning(backend, broker, name):
    backend.create_topic(name, 1)
    store = store_on(broker, name)
    await store.commit(moved(1))
    assert "cleanup.policy" in await store.retention_warning()


@pytest.mark.parametrize("backend", ["redis"], indirect=True)
async def test_a_read_that_fails_halfway_puts_no_old_version_in_use(broker, name, monkeypatch):
    await broker.create_topic(name, 1, compacted=True)
    await put(broker, name, *(moved(version, version) for version in range(1, 21)))
    store, read, fetched = store_on(broker, name), broker.read, []

    async def fail_after_one_fetch(partition, position, **_):
        if fetched:
            raise BrokerDown("No answer.")
        fetched.append(await read(partition, position, max_bytes=1))
        return fetched[0]

    with monkeypatch.context() as patch:
        patch.setattr(broker, "read", fail_after_one_fetch)
        with pytest.raises(BrokerDown):
            await store.base("rides")
    assert fetched[0].records
    assert store.log.current("rides").version == 0
    assert (await store.base("rides")).version == 20


async def test_opens_a_stored_decision_of_auto_salt(broker, name):
    value = (
        b'{"format": 1, "topic": "#auto_salt:rides", "version": 1, "entries": [], "decision": {"when": '
        b'"2026-01-01T03:00:00Z", "version": 4, "action": "off", "reason": "switch", "who": "oncall", '
        b'"why": "load test", "dry_run": false}}'
    )
    await broker.create_topic(name, 1, compacted=True)
    await broker.write(name, [ProducerRecord(b"#auto_salt:rides/0123456789abcdef", value)])
    store = store_on(broker, name)
    assert (await store.base("rides")).version == 0
    switch = Journal(store).switch("rides")
    assert (switch.action, switch.version, switch.who, switch.why) == ("off", 4, "oncall", "load test")
