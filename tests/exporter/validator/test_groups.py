"""Workers that share a Kafka group: with each rebalance protocol, and with a worker of the last release."""

import pytest

from tests.support.release import released_exporter
from tests.support.waiting import eventually
from tests.support.worker import working

pytestmark = pytest.mark.parametrize("backend", ["kafka"], indirect=True)


async def send_until(pipeline, condition):
    """Keep events flowing, so that each rebalance meets batches in hand."""

    async def step():
        await pipeline.send(100)
        return await condition()

    await eventually(step, every=0.1)


async def has_owners(pipeline, count):
    group = await pipeline.broker.members(pipeline.group)
    return group and len(group.owners) == 4 and len(set(group.owners.values())) == count


@pytest.mark.parametrize(
    ("rebalance", "exactly_once"), [("cooperative", False), ("cooperative", True), ("consumer", True)]
)
async def test_workers_join_and_leave_under_load(pipeline, rebalance, exactly_once):
    async def both_work():
        return await has_owners(pipeline, 2) and second.counts.events

    keys = {"rebalance": rebalance, "exactly_once": exactly_once}
    pipeline.create(partitions=4)
    async with working(pipeline, member="first", **keys):
        await send_until(pipeline, pipeline.committed)
        async with working(pipeline, member="second", **keys) as second:
            await send_until(pipeline, both_work)
            admin = pipeline.backend.admin()
            group = admin.describe_consumer_groups([pipeline.group], request_timeout=90)[
                pipeline.group
            ].result()
        await pipeline.send(100)
        await pipeline.drained()
    protocols = {"cooperative": ("CLASSIC", "cooperative-sticky"), "consumer": ("CONSUMER", "uniform")}
    assert (group.type.name, group.partition_assignor) == protocols[rebalance]
    assert await pipeline.assert_nothing_lost() == 0 or not exactly_once


async def test_a_paused_worker_does_not_hold_up_a_rebalance(pipeline):
    await pipeline.create(partitions=4).send(200, crs="EPSG:2263")
    async with working(pipeline, member="paused", breaker_share=0.1, breaker_window=10) as paused:
        await eventually(lambda: paused.state == "paused")
        async with working(pipeline, member="other"):
            await eventually(pipeline.committed)


async def test_a_worker_of_the_last_release_shares_its_group_with_a_new_one(pipeline, tmp_path):
    old = released_exporter(tmp_path, pipeline.create(partitions=4).config()).start()

    async def share_the_work(new):
        async def both_work():
            return new.counts.events > before[0] and old.get("/validator")["valid"] > before[1]

        await send_until(pipeline, lambda: has_owners(pipeline, 2))
        await pipeline.drained()
        before = new.counts.events, old.get("/validator")["valid"]
        await send_until(pipeline, both_work)

    try:
        assert "exactly_once" not in old.get("/validator")
        await send_until(pipeline, pipeline.committed)
        async with working(pipeline) as new:
            await share_the_work(new)  # The old worker leads the group.
            old.stop()
            await send_until(pipeline, lambda: has_owners(pipeline, 1))
            old.start()
            await share_the_work(new)  # The new worker leads it.
        await pipeline.send(100)
        await pipeline.drained()
    finally:
        old.discard()
    await pipeline.assert_nothing_lost()
