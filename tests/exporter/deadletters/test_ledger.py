"""Tests the ledger's format, the ReplayLease, and replays that crash or run at the same time."""

import asyncio
import signal
from collections import Counter

import pytest

from exporter.deadletters.letter import DeadLetter
from exporter.deadletters.replay import job as replay
from exporter.deadletters.replay import ledger as stored
from exporter.deadletters.replay.lease import ReplayLease
from exporter.deadletters.replay.ledger import Ledger
from exporter.deadletters.replay.sender import MAX_BATCH
from geowatch.api.deadletters import ReplayRequest
from geowatch.brokers import BrokerDown, Partition, ProducerRecord, Record
from geowatch.errors import Conflict
from tests.support.letters import contents, delivered, ended, wait_for_job
from tests.support.waiting import eventually

on_one_broker = pytest.mark.parametrize("backend", ["redis"], indirect=True)

FROZEN_SENT = (
    b'{"kind":"sent","format":1,"job":"5f0c","topic":"spatial.dlq","partition":2,"end":90,'
    b'"at_ms":1767225600000,"who":"admin","letters":[["spatial.raw",2,"41","688946c402a997b2"]]}'
)


def test_opens_the_records_of_the_first_release():
    headers = [("source_topic", b"spatial.raw"), ("source_partition", b"2"), ("source_offset", b"41")]
    letter = DeadLetter.of(Partition("spatial.dlq", 2), Record(7, None, b"key", b"{}", headers))
    assert stored.decode(FROZEN_SENT).letters == [letter.identity]
    claim = b'{"kind":"claim","format":1,"job":"5f0c","topic":"spatial.dlq","since":"1767225600000-3"}'
    assert stored.decode(claim) == stored.Claim(job="5f0c", topic="spatial.dlq", since="1767225600000-3")
    assert stored.decode(b'{"kind":"eviction","format":1,"job":"5f0c","heard":12}').heard == 12


def test_opens_stored_repairs_and_dismissals():
    repairs = b',"repairs":[{"op":"swap_axes"}],"repaired":{"0":"swap_axes"}}'
    repaired = stored.decode(FROZEN_SENT[:-1] + repairs)
    assert (repaired.repairs, repaired.repaired) == ([{"op": "swap_axes"}], {0: "swap_axes"})
    dismissed = stored.decode(FROZEN_SENT[:-1].replace(b'"sent"', b'"dismissed"') + b',"why":"a drill"}')
    assert (type(dismissed), dismissed.why, dismissed.letters) == (
        stored.Dismissed,
        "a drill",
        repaired.letters,
    )


@on_one_broker
async def test_junk_in_the_ledger_is_ignored_but_a_newer_format_stops_replays(scene, broker):
    await broker.create_topic(scene.ledger, 1, compacted=True)
    await broker.write(
        scene.ledger, [ProducerRecord(b"a", b"\xffjunk"), ProducerRecord(None, b'{"format":1}')]
    )
    await broker.write(scene.dlq, [scene.letter(0)])
    async with scene.harness() as harness:
        assert (await harness.replay()).sent == 1
        await broker.write(scene.dlq, [scene.letter(3)])
        await broker.write(scene.ledger, [ProducerRecord(b"b", b'{"format":2}')])
        job = await harness.replay()
        assert (job.state, job.sent) == ("failed", 0)
        assert "upgrade" in job.error
        assert [letter.replayed for letter in await harness.letters()] == [None, True]


@pytest.mark.parametrize("backend", ["kafka"], indirect=True)
async def test_a_ledger_that_retention_would_empty_gets_a_warning(scene, broker):
    await asyncio.to_thread(scene.backend.create_topic, scene.ledger, 1)
    async with scene.harness() as harness:
        assert f"Retention can delete from {scene.ledger}" in (await harness.replay()).summary


async def test_two_exporters_at_once_send_each_event_once(scene, broker):
    await broker.write(scene.dlq, [scene.letter(number) for number in range(450)])
    async with scene.harness("lease = 60") as first, scene.harness("lease = 60") as other:
        jobs = await asyncio.gather(first.replay(), other.replay())
    assert sorted((job.state, job.sent) for job in jobs) == [("done", 0), ("done", 450)]
    assert sorted(await delivered(broker, scene.raw)) == list(range(450))


async def test_a_job_that_does_not_renew_is_evicted_and_fails(scene, broker):
    expired = ReplayLease(broker, Ledger(broker, scene.ledger), scene.dlq, "expired", seconds=3600)
    ledger = Ledger(broker, scene.ledger)
    async with expired:
        assert await expired.try_acquire()
        async with ReplayLease(broker, ledger, scene.dlq, "waiting", seconds=3600) as waiting:
            assert not await waiting.try_acquire()
        async with ReplayLease(broker, ledger, scene.other, "elsewhere", seconds=3600) as elsewhere:
            assert await elsewhere.try_acquire()
        async with ReplayLease(broker, ledger, scene.dlq, "next", seconds=0.5) as successor:
            await eventually(successor.try_acquire)
            await expired._renew()
            with pytest.raises(Conflict, match="took over"):
                await expired.confirm()
            assert await successor.try_acquire()


@on_one_broker
async def test_an_eviction_written_after_a_renewal_has_no_effect(scene, broker):
    ledger = Ledger(broker, scene.ledger)
    async with ReplayLease(broker, ledger, scene.dlq, "slow", seconds=3600) as slow:
        (queued,) = ledger.queue(scene.dlq)
        await slow._renew()
        eviction = stored.Eviction(job="slow", heard=broker.spell_position(queued.position))
        await ledger.append([(stored.eviction_key("slow"), stored.encode(eviction))])
        assert await slow.try_acquire()


@on_one_broker
@pytest.mark.parametrize("failing", ["raw", "ledger"])
async def test_an_outage_in_mid_replay_loses_nothing(scene, broker, monkeypatch, failing):
    monkeypatch.setattr(replay, "_LEDGER_TRIES", 1)
    await broker.write(scene.dlq, [scene.letter(3 * number) for number in range(350)])
    async with scene.harness() as harness:
        write, batches = harness.broker.write, Counter()

        async def flaky(topic, records):
            batches[topic] += not records[0].key.startswith(b"claim")
            if topic == getattr(scene, failing) and batches[topic] == 2:
                batches[topic] += 1
                raise BrokerDown("The broker is down.")
            return await write(topic, records)

        monkeypatch.setattr(harness.broker, "write", flaky)
        jobs = [await harness.replay() for _ in range(2)]
    assert [job.state for job in jobs] == ["failed", "done"]
    assert "100 letters" in jobs[0].error
    arrived = await delivered(broker, scene.raw)
    assert list(dict.fromkeys(arrived)) == list(range(0, 1050, 3))
    assert len(arrived) <= 350 + (MAX_BATCH if failing == "ledger" else 0)


async def test_a_killed_exporter_loses_nothing_and_repeats_at_most_a_batch(scene, broker, start_exporter):
    await broker.write(scene.dlq, [scene.letter(number) for number in range(900)])
    exporter = await asyncio.to_thread(start_exporter, scene.config())
    async with exporter.client() as client:
        job = await client.replay(scene.dlq, ReplayRequest(rate=8))
        await wait_for_job(client, job, lambda job: job.sent)
    exporter.stop(signal.SIGKILL)
    async with scene.harness("lease = 1") as harness:
        job = await harness.replay()
    arrived = await delivered(broker, scene.raw)
    assert (job.state, sorted(set(arrived))) == ("done", list(range(900)))
    assert len(arrived) <= 900 + 2


@on_one_broker
async def test_stopping_finishes_the_batch_and_releases_the_lease(scene, broker):
    await broker.write(scene.dlq, [scene.letter(number) for number in range(300)])
    async with scene.harness("lease = 3600") as harness:
        await harness.watch(await harness.start(rate=1), lambda job: job.sent)
    async with scene.harness("lease = 3600") as harness:
        assert (await harness.watch(await harness.start(), ended)).state == "done"
    assert sorted(await delivered(broker, scene.raw)) == list(range(300))


@on_one_broker
async def test_a_batch_is_forgotten_only_once_its_letters_are_gone(scene, broker):
    async def remembered():
        latest = {record.key: record.value for _, record in await contents(broker, scene.ledger)}
        return [stored.decode(value).partition for value in latest.values() if value is not None]

    await broker.write(scene.dlq, [scene.letter(0), scene.letter(1)])
    async with scene.harness("remember_days = 0") as harness:
        await harness.replay()
        assert await remembered() == [0, 1]
        scene.backend.client().xtrim(f"{scene.dlq}:0", maxlen=0, approximate=False)
        await harness.replay()
        assert await remembered() == [1]
