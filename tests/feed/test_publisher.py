"""Pacing, on a clock that the test holds."""

import threading

import pytest

from geowatch.brokers import ProducerRecord
from geowatch.errors import BadInput
from geowatch.feed import publisher
from geowatch.feed.publisher import read_in_thread


class Timeline:
    """The clock, the sleep and the broker in one."""

    def __init__(self, stall=0):
        self.now = 0.0
        self.writes = []
        self._stall = stall

    def monotonic(self):
        return self.now

    async def sleep(self, seconds):
        self.now += max(seconds, 0)

    async def write(self, topic, records):
        self.writes.append((self.now, len(records)))
        self.now += self._stall if len(self.writes) == 1 else 0.01


async def publish(monkeypatch, timeline, records, rate):
    monkeypatch.setattr(publisher, "time", timeline)
    monkeypatch.setattr(publisher, "asyncio", timeline)
    await publisher.publish(timeline, "topic", iter(records), rate, lambda _: None)


@pytest.mark.parametrize("rate", [0.5, 7, 1000])
async def test_the_rate_is_kept(monkeypatch, rate):
    timeline = Timeline()
    await publish(monkeypatch, timeline, [ProducerRecord(None, b"x")] * int(rate * 20), rate)
    assert timeline.now == pytest.approx(20)


async def test_a_stall_is_not_followed_by_a_flood(monkeypatch):
    timeline = Timeline(stall=60)
    await publish(monkeypatch, timeline, [ProducerRecord(None, b"x")] * 10_000, 100)
    assert sum(count for at, count in timeline.writes if 60 <= at < 61) <= 320


async def test_what_was_read_before_a_fault_in_the_file_is_sent(monkeypatch):
    def records():
        yield from [ProducerRecord(None, b"x")] * 3
        raise BadInput("cut off")

    timeline = Timeline()
    with pytest.raises(BadInput):
        await publish(monkeypatch, timeline, records(), None)
    assert timeline.writes == [(0, 3)]


async def test_a_silent_pipe_holds_back_nothing_and_its_fault_is_passed_on(monkeypatch):
    all_written = threading.Event()

    def pipe():
        yield from [ProducerRecord(None, b"x")] * 3
        raise BadInput("cut off" if all_written.wait(60) else "held back")

    class Watched(Timeline):
        async def write(self, topic, records):
            await super().write(topic, records)
            if sum(count for _, count in self.writes) == 3:
                all_written.set()

    with pytest.raises(BadInput, match="cut off"):
        await publish(monkeypatch, Watched(), read_in_thread(pipe()), None)
