"""Exactly-once delivery through twenty seeded faults, on a Kafka broker of the test's own."""

import pytest

from tests.support.faults import TWENTY_FAULTS, FaultInjector, restartable_kafka
from tests.support.pipeline import Pipeline

pytestmark = pytest.mark.timeout(900)


async def test_a_committed_reader_gets_every_event_once_and_in_order(tmp_path, start_exporter):
    assert sum(TWENTY_FAULTS.values()) == 20
    with restartable_kafka(tmp_path / "kafka") as kafka:
        async with kafka.settings.connect() as broker:
            pipeline = Pipeline(kafka, broker, "city").create(partitions=6)
            injector = FaultInjector(
                pipeline, start_exporter, seed=3, broker_keys="timeout = 5", exactly_once=True
            )
            await injector.run(TWENTY_FAULTS, events=200_000)
            assert pipeline.sent == 200_000
            assert await pipeline.assert_nothing_lost() == 0
