"""Dead letters of Spring's retry topics, Kafka Streams and SmallRye, and keys in other spellings."""

import pytest

from geowatch.brokers import ProducerRecord
from tests.support.letters import contents, event

on_kafka = pytest.mark.parametrize("backend", ["kafka"], indirect=True)
OWN = [("trace", b"t1"), ("dead-letter-policy", b"the producer's")]
SECRET = b"no seat for Ada"


def spring_retry(topic):
    def original(source, partition, offset):
        return [
            ("kafka_original-topic", source.encode()),
            ("kafka_original-partition", partition.to_bytes(4)),
            ("kafka_original-offset", offset.to_bytes(8)),
            ("kafka_original-timestamp-type", b"CreateTime"),
        ]

    return [
        *original(topic, 2, 431),
        ("retry_topic-attempts", (2).to_bytes(4)),
        *original(f"{topic}-retry-0", 0, 5),
        ("kafka_exception-fqcn", b"org.springframework.kafka.listener.ListenerExecutionFailedException"),
        ("kafka_exception-cause-fqcn", b"com.example.FullException"),
        ("kafka_exception-message", SECRET),
        ("retry_topic-backoff-timestamp", (1_700_000_000_000).to_bytes(6)),
        ("kafka_dlt-original-consumer-group", b"bookings"),
    ]


def streams(topic):
    fields = {"exception": b"com.example.FullException: see example.org, " + SECRET, "message": SECRET}
    fields |= {"stacktrace": b"at Main", "topic": topic.encode(), "partition": b"2", "offset": b"431"}
    return [(f"__streams.errors.{name}", value) for name, value in fields.items()]


def smallrye(topic):
    fields = {"exception-class-name": b"com.example.FullException", "reason": SECRET}
    fields |= {"topic": topic.encode(), "partition": b"2", "offset": b"431"}
    return [(f"dead-letter-{name}", value) for name, value in fields.items()]


@on_kafka
async def test_they_are_read_and_replayed_without_their_errors(scene, broker):
    tools = (spring_retry, streams, smallrye)
    letters = [ProducerRecord(b"k", event(n), [*OWN, *tool(scene.raw)]) for n, tool in enumerate(tools)]
    await broker.write(scene.dlq, letters)
    async with scene.harness() as harness:
        listed = await harness.letters(rule="com.example.FullException")
        assert [
            (letter.rule, letter.reason, letter.source.topic, letter.source.partition, letter.source.offset)
            for letter in listed
        ] == [("FullException", SECRET.decode(), scene.raw, 2, 431)] * 3
        for letter in listed:
            hidden = await harness.viewer.dead_letter(scene.dlq, letter.partition, letter.offset)
            assert "Ada" not in hidden.model_dump_json()
        assert [(await harness.replay(include_failing=True)).sent for _ in range(2)] == [3, 0]
    assert [
        (partition, record.value, list(record.headers[:-1]))
        for partition, record in await contents(broker, scene.raw)
    ] == [(2, event(number), [*OWN, ("retry_count", b"1")]) for number in range(3)]


@on_kafka
async def test_a_cell_is_found_in_every_spelling_of_its_key(scene, broker):
    cell, other = "872a100d2ffffff", "872a100d3ffffff"
    binary = int(cell, 16).to_bytes(8)
    keys = [binary, binary + b":3", b"%d" % int(cell, 16), cell.upper().encode(), int(other, 16).to_bytes(8)]
    await broker.write(scene.dlq, [scene.letter(3 * number, key=key) for number, key in enumerate(keys)])
    async with scene.harness() as harness:
        shown = [letter.key for letter in await harness.letters(key=cell)]
        assert shown == [cell.upper(), str(int(cell, 16)), f"{cell}:3", cell]
        assert len(await harness.letters(key=f"{cell}:3")) == 1
