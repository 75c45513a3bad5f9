"""Losing the output's leader on three brokers."""

import asyncio

import pytest

from tests.support.kafka import KafkaCluster
from tests.support.pipeline import Pipeline
from tests.support.waiting import eventually
from tests.support.worker import working

pytestmark = pytest.mark.slow


@pytest.mark.timeout(900)
async def test_nothing_is_lost_when_a_leader_of_the_output_dies(tmp_path):
    quick_failover = {"broker.session.timeout.ms": 5000, "broker.heartbeat.interval.ms": 500}
    with KafkaCluster(tmp_path, brokers=3, properties=quick_failover, heap="384m") as kafka:
        async with kafka.settings.connect() as broker:
            pipeline = Pipeline(kafka, broker, "city").create(6, output_config={"min_insync_replicas": 2})
            await pipeline.send(40_000)
            victim = max(kafka.leaders(pipeline.output).values())
            assert victim > 0, "node 0 is the controller"

            async def begun():
                return await pipeline.committed()

            async with working(pipeline):
                await eventually(begun, every=0)
                kafka.kill(victim)
                await pipeline.drained()
            assert victim not in (await asyncio.to_thread(kafka.leaders, pipeline.output)).values()
            await pipeline.assert_nothing_lost()
