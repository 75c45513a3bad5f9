"""Stages thousands of consumer groups from one process, with Kafka's own requests and no client for each."""

import asyncio
import struct
from concurrent.futures import ThreadPoolExecutor

from geowatch.brokers.kafka.protocol.wire import Encoder, KafkaRequest
from tests.support.embedded import Embedded
from tests.support.stage import CELLS, producer
from tests.support.waiting import eventually

RECORDS_PER_STEP = 4
SESSION_MS = 1_800_000
SLOW_EVERY = 10
"""Every tenth group commits at half the rate at which records arrive."""


class Call(KafkaRequest):
    """A request with a finished body. Its answer is the undecoded reply."""

    FLEXIBLE_FROM = 99

    def __init__(self, key, version, body):
        self.KEY, self.VERSIONS, self._body = key, (version,), body

    def encode(self, out, version):
        out.data += self._body.data

    def decode(self, reply, version):
        return reply


def _with_blob(out, blob):
    out.count(len(blob.data)).data += blob.data
    return out


class Group:
    """A group on one topic. After `join` it has one member, which owns every partition."""

    def __init__(self, cluster, name, topic, partitions):
        self._cluster, self.name, self._topic, self._numbers = cluster, name, topic, range(partitions)
        self._generation, self._member = -1, ""

    async def join(self):
        subscription = Encoder().row("h", 0).texts([self._topic]).count(0)
        body = Encoder().text(self.name).row("ii", SESSION_MS, SESSION_MS).text("").text("consumer")
        reply = await self._ask(11, 2, _with_blob(body.count(1).text("range"), subscription))
        _throttle, error = reply.int32(), reply.int16()
        if error:
            return False  # The coordinator is still loading.
        self._generation, _protocol, self._member = reply.int32(), reply.text(), reply.text()
        assignment = Encoder().row("h", 0).count(1).text(self._topic).count(len(self._numbers))
        assignment.row(f"{len(self._numbers)}i", *self._numbers).count(0)
        reply = await self._ask(14, 1, _with_blob(self._header().count(1).text(self._member), assignment))
        return reply.data[4:6] == b"\0\0"

    async def commit(self, offset):
        body = self._header().row("q", -1).count(1).text(self._topic).count(len(self._numbers))
        body.data += b"".join(struct.pack(">iqh", number, offset, 0) for number in self._numbers)
        assert (await self._ask(8, 2, body)).data.endswith(b"\0\0"), f"{self.name} cannot commit"

    def _header(self):
        return Encoder().text(self.name).row("i", self._generation).text(self._member)

    async def _ask(self, key, version, body):
        return await self._cluster.ask_any(Call(key, version, body))


class Fleet:
    """Topics on one broker, each with an equal share of the groups. All names start with `prefix`."""

    def __init__(self, backend, cluster, prefix, *, topics, partitions, groups):
        self.backend, self._cluster, self.prefix, self.partitions = backend, cluster, prefix, partitions
        self.topics = [f"{prefix}-{index}" for index in range(topics)]
        self.groups = [
            Group(cluster, f"{prefix}-group-{index}", self.topics[index % topics], partitions)
            for index in range(groups)
        ]
        self._producers = {topic: producer(backend, **{"enable.idempotence": False}) for topic in self.topics}
        self._end = 0

    @property
    def size(self):
        """The number of lags that a monitor must report."""
        return len(self.groups) * self.partitions

    async def start(self):
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda topic: self.backend.create_topic(topic, self.partitions), self.topics))
        if not isinstance(self.backend, Embedded):
            # Looking for a coordinator makes a new cluster create its offsets topic.
            await self._cluster.ask_any(Call(10, 1, Encoder().text(self.prefix).row("b", 0)))
            for group in self.groups:
                await eventually(group.join)
        await self.step()
        return self

    async def step(self):
        """Write to every partition, and move every commit. All of them are left with some lag."""
        await asyncio.to_thread(self._write)
        self._end += RECORDS_PER_STEP
        for index, group in enumerate(self.groups):
            slow = index // len(self.topics) % SLOW_EVERY == SLOW_EVERY - 1
            await group.commit(self._end // 2 if slow else self._end - 1 - index % 3)

    def _write(self):
        for topic, client in self._producers.items():
            for number in list(range(self.partitions)) * RECORDS_PER_STEP:
                client.produce(topic, b"{}", CELLS[number % len(CELLS)], partition=number)
        assert not any(client.flush(90) for client in self._producers.values())

    def streams(self):
        """The `[[streams]]` tables that watch the fleet. The embedded broker cannot list groups."""
        if isinstance(self.backend, Embedded):
            names = [group.name for group in self.groups]
            return [
                {"topic": topic, "groups": names[index :: len(self.topics)], "sample": False}
                for index, topic in enumerate(self.topics)
            ]
        return [{"topic_pattern": f"{self.prefix}-.*", "group_pattern": f"{self.prefix}-.*", "sample": False}]
