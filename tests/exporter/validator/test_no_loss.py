"""200,000 events through 20 seeded faults, on a Kafka broker of the test's own."""

import pytest

from tests.support.faults import PROCESS_FAULTS, FaultInjector
from tests.support.kafka import KafkaCluster
from tests.support.pipeline import Pipeline, write_areas

FAULTS = PROCESS_FAULTS | {"kill_host": 1, "restart_broker": 1}


@pytest.mark.timeout(900)
async def test_every_event_gets_its_outcome_in_order_through_twenty_faults(tmp_path, start_exporter):
    assert sum(FAULTS.values()) == 20
    # A lone broker that was killed may register again only once its old session has run out.
    quick_return = {"broker.session.timeout.ms": 6000, "broker.heartbeat.interval.ms": 500}
    with KafkaCluster(tmp_path / "kafka", properties=quick_return) as kafka:
        async with kafka.settings.connect() as broker:
            pipeline = Pipeline(kafka, broker, "city").create(partitions=6)
            injector = FaultInjector(
                pipeline, start_exporter, seed=3, areas=write_areas(tmp_path / "areas.geojson")
            )
            await injector.run(FAULTS, events=200_000)
            assert pipeline.sent == 200_000
            print("repeated outcomes:", await pipeline.assert_nothing_lost())
