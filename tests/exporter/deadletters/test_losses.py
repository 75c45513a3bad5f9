"""Replays whose ledger is deleted, or whose letters expire while they run."""

import asyncio

import pytest
from confluent_kafka import TopicPartition

from tests.support.letters import DlqTopics, delivered, event
from tests.support.waiting import eventually


async def test_after_the_ledger_is_deleted_a_dry_run_and_a_replay_agree_and_warn(scene, broker):
    async def is_gone():
        return not await harness.broker.topics([scene.ledger])

    await broker.write(scene.dlq, [scene.letter(number) for number in range(600)])
    async with scene.harness() as harness:
        for job in (await harness.replay(dry_run=True), await harness.replay()):
            assert (job.sent, "No earlier replay is on record" in job.summary) == (600, True)
        await harness.broker.delete_topic(scene.ledger)
        await eventually(is_gone)
        await broker.write(scene.dlq, [scene.letter(600)])

        for job in (await harness.replay(dry_run=True), await harness.replay()):
            assert (job.state, job.sent, job.skipped) == ("done", 1, {"already_replayed": 600})
            assert f"the ledger {scene.ledger} was deleted, and its record of replays is gone" in job.summary
        assert "deleted" not in (await harness.replay(dry_run=True)).summary
    async with scene.harness() as restarted:
        assert (await restarted.replay()).skipped == {"already_replayed": 601}
    assert sorted(await delivered(broker, scene.raw)) == list(range(601))


def delete_oldest(scene, kind, count, total):
    if kind == "redis":
        scene.backend.client().xtrim(f"{scene.dlq}:0", maxlen=total - count, approximate=False)
        return
    admin = scene.backend.admin()
    for deletion in admin.delete_records([TopicPartition(scene.dlq, 0, count)]).values():
        deletion.result()


@pytest.mark.parametrize("deleted", [450, 600], ids=["some remain", "none remains"])
async def test_letters_that_expire_during_a_replay_are_reported(
    backend, broker, name, tmp_path, monkeypatch, deleted
):
    scene = DlqTopics(backend, name, tmp_path).create(partitions=1)
    for first in range(0, 600, 50):
        numbers = range(3 * first, 3 * (first + 50), 3)
        await broker.write(scene.dlq, [scene.letter(number, value=event(number)) for number in numbers])
    monkeypatch.setattr("exporter.deadletters.replay.selection._READ_BYTES", 1000)
    async with scene.harness() as harness:
        write, writes = harness.broker.write, 0

        async def expire_at_the_first_batch(topic, records):
            nonlocal writes
            writes += topic == scene.raw
            if topic == scene.raw and writes == 1:
                await asyncio.to_thread(delete_oldest, scene, broker.kind, deleted, 600)
            return await write(topic, records)

        monkeypatch.setattr(harness.broker, "write", expire_at_the_first_batch)
        job = await harness.replay()
    expired = 600 - len(await delivered(broker, scene.raw))
    assert 0 < expired < deleted
    assert (job.state, job.matched, job.sent, job.skipped) == (
        "done",
        600,
        600 - expired,
        {"expired": expired},
    )
    assert f"of 600 letters to {scene.raw}. Skipped: {expired} deleted from the topic" in job.summary
