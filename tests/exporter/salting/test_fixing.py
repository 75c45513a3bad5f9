"""From a skewed topic to an even one, on real Kafka."""

from collections import Counter

import pytest
from confluent_kafka import Consumer, TopicPartition

from geowatch.routing import Follower, Router
from tests.support.city import EVENTS, PARTITIONS, City, cv
from tests.support.waiting import until


class Dispatch:
    """A consumer group that reads at most twice the mean rate from each partition.

    Its pace is set by what is written, not by the clock, so a slow machine changes nothing.
    """

    def __init__(self, kafka, topic, group):
        self._client = Consumer({"bootstrap.servers": kafka.bootstrap, "group.id": group, "log_level": 0})
        self._topic = topic
        self._done = Counter()
        self.ends = Counter()

    def work(self, pace=2):
        """Returns the lag that is left."""
        numbers = range(PARTITIONS)
        marks = [self._client.get_watermark_offsets(TopicPartition(self._topic, n), 90) for n in numbers]
        ends = Counter({number: end for number, (_, end) in enumerate(marks)})
        capacity = pace * (ends - self.ends).total() // PARTITIONS
        self.ends = ends
        self._done = Counter({n: min(ends[n], self._done[n] + capacity) for n in numbers})
        offsets = [TopicPartition(self._topic, n, self._done[n]) for n in numbers]
        self._client.commit(offsets=offsets, asynchronous=False)
        return (ends - self._done).total()

    def close(self):
        self._client.close()


def config(kafka, name, rekey):
    validator = f"""
        [validator]
        input_topic = "{name}.raw"
        output_topic = "{name}"
        dlq_topic = "{name}.dlq"
        group = "{name}.validator"
        rekey = true
    """
    return f"""{kafka.config}
        [monitor]
        interval = 0.25
        [sampler]
        window = 60
        bytes_per_second = 20000000
        [salting]
        topic = "{name}.sets"
        [[streams]]
        topic = "{name}"
        groups = ["{name}.dispatch"]
        entity_field = "vehicle_id"
        {validator if rekey else ""}
    """


@pytest.mark.parametrize("rekey", [False, True], ids=["the producer follows", "the validator rekeys"])
def test_a_plan_evens_out_the_topic_as_predicted_and_the_lag_drains(
    kafka, name, start_exporter, request, rekey
):
    for topic in (name, f"{name}.raw", f"{name}.dlq")[: 3 if rekey else 1]:
        kafka.create_topic(topic, PARTITIONS)
    exporter = start_exporter(config(kafka, name, rekey))
    router, dispatch = Router(7), Dispatch(kafka, name, f"{name}.dispatch")
    request.addfinalizer(dispatch.close)
    if not rekey:
        follower = Follower.kafka(router, name, kafka.bootstrap, salted_topic=f"{name}.sets")
        request.addfinalizer(follower.stop)
        follower.start()

    def good_plan():
        # However long the start takes, it leaves no backlog for the test to wait out.
        dispatch.work(pace=PARTITIONS)
        plan = exporter.get(f"/topics/{name}/plan")
        enough = plan and plan["sampled_records"] >= 4000
        return enough and plan["changes"] and plan["cv_after"] < 0.2 and plan["groups"] and plan

    def followed():
        dispatch.work()
        if rekey and not is_handed_over(exporter.get("/validator")["handover"]):
            return False
        return exporter.get(f"/topics/{name}/adoption")["state"] == "full"

    def is_handed_over(handover):
        return handover and handover["version"] == 1 and not handover["partitions"]

    def drained():
        return dispatch.work() == 0 and (dispatch.ends - since).total() >= len(EVENTS)

    def reported():
        dispatch.work()
        [topic] = [topic for topic in exporter.get("/state")["topics"] if topic["topic"] == name]
        measured = exporter.get(f"/topics/{name}/adoption")["measured_cv"]
        calm = topic["groups"][0]["verdict"] == "healthy"
        return calm and measured is not None and abs(measured - plan["cv_after"]) < 0.1

    with City(kafka.settings, f"{name}.raw" if rekey else name, [router]).running():
        plan = until(good_plan, lambda: exporter.get(f"/topics/{name}/plan"), every=0.3)
        assert cv(dispatch.ends) > 0.6
        until(lambda: dispatch.work() > 500, every=0.3)
        assert plan["groups"] == [f"{name}.dispatch"]
        assert any("No producer needs to change" in cost for cost in plan["costs"]) == rekey
        status, body = exporter.request("POST", f"/api/v1/topics/{name}/plan", plan)
        assert status == 200, body
        until(followed, lambda: exporter.get(f"/topics/{name}/adoption"), every=0.3)
        dispatch.work()
        since = dispatch.ends
        until(drained, every=0.3, timeout=200)
        print(f"CV predicted {plan['cv_after']:.3f}, measured {cv(dispatch.ends - since):.3f}")
        assert cv(dispatch.ends - since) == pytest.approx(plan["cv_after"], abs=0.1)
        until(reported, lambda: exporter.get("/state"), every=0.3)
    assert router.salted.version == (0 if rekey else 1)
