"""Three real brokers, one of which dies."""

from tests.support.kafka import KafkaCluster
from tests.support.stage import fill
from tests.support.waiting import until
from tests.support.watching import QUICK, await_group, await_polls, await_topic


def test_one_dead_broker_of_three_leaves_a_marked_gap(tmp_path, start_exporter):
    with KafkaCluster(tmp_path, brokers=3, heap="256m") as kafka:
        kafka.replicas = 1
        kafka.create_topic("t", 6)
        fill(kafka, "t", 6, ["g"])
        lost = sorted(number for number, leader in kafka.leaders("t").items() if leader == 2)
        assert 0 < len(lost) < 6
        exporter = start_exporter(f'{kafka.config}{QUICK}[[streams]]\ntopic = "t"\nsample = false\n')
        await_group(exporter, "t", "g", lambda group: group["lag"] == 36)

        def gap_is_marked(topic):
            silent = [
                partition["partition"] for partition in topic["partitions"] if partition["end_offset"] is None
            ]
            lags = [partition["lag"] for partition in topic["groups"][0]["partitions"]]
            return silent == lost and lags == [None if number in lost else 6 for number in range(6)]

        kafka.kill(2)
        topic = await_topic(exporter, "t", gap_is_marked)
        assert "No answer from partition" in " ".join(topic["notes"])
        assert topic["skew_cv"] is None
        await_polls(exporter, 3)
        until(lambda: exporter.metric("spatial_topic_unreadable_partitions") == len(lost))
        until(lambda: len(exporter.samples("spatial_consumer_lag")) == 6 - len(lost))
