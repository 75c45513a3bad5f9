"""Groups on real Redis whose streams lose entries: some delete their own, some are overtaken by trimming."""

import logging

import pytest

from tests.support import lockstep
from tests.support.lockstep import assert_healthy


class Stream:
    def __init__(self, case, role):
        self.client, self.key, self.group = case.backend.client(), case.name, case.group(role)
        self._clock = case.clock
        case.settings |= {"topic": case.name, "topic_pattern": None}
        case.cleanup.callback(self.client.close)
        self.client.xgroup_create(self.key, self.group, "0", mkstream=True)

    def write(self, count):
        for _ in range(count):
            self.client.xadd(self.key, {"data": "{}"}, f"{int(self._clock.time() * 1000)}-*")

    def work(self, count=None):
        """Read and acknowledge entries. Return their ids."""
        [(_, entries)] = self.client.xreadgroup(self.group, "worker", {self.key: ">"}, count)
        ids = [entry_id for entry_id, _ in entries]
        self.client.xack(self.key, self.group, *ids)
        return ids


def deletes_its_entries(case):
    stream = Stream(case, "queue")
    stream.write(2)
    for _ in case.steps():
        stream.write(5)
        stream.client.xdel(stream.key, *stream.work(5))
        yield


def deletes_then_hangs(case):
    stream = Stream(case, "queue")
    for now in case.steps():
        stream.write(5)
        if now < 100:
            stream.client.xdel(stream.key, *stream.work())
        yield


def overtaken_by_trimming(case):
    stream = Stream(case, "slow")
    for now in case.steps():
        stream.write(5)
        stream.client.xtrim(stream.key, maxlen=10, approximate=False)
        if not 100 <= now < 130:
            stream.work()
        yield


@pytest.fixture(scope="module")
def run(redis):
    """The recording, and the monitor's warnings."""
    warnings, handler, logger = [], logging.Handler(logging.WARNING), logging.getLogger("exporter.monitor")
    handler.emit = warnings.append
    logger.addHandler(handler)
    try:
        return lockstep.run(
            redis, [deletes_its_entries, deletes_then_hangs, overtaken_by_trimming], 300
        ), warnings
    finally:
        logger.removeHandler(handler)


def test_a_group_that_deletes_what_it_has_finished_loses_nothing(run):
    sightings = run[0].of(deletes_its_entries, "queue")
    assert_healthy(sightings)
    partitions = [partition for seen in sightings for partition in seen.group.partitions]
    assert {(each.lag, each.lost or 0, each.retention_seconds) for each in partitions} == {(2, 0, None)}


def test_such_a_group_is_caught_when_it_hangs(run):
    """A silent consumer counts as gone after `member_timeout` of real time, so either verdict is right."""
    sightings = run[0].of(deletes_then_hangs, "queue")
    assert [seen for seen in sightings if seen.seconds < 100 and seen.group.level == "critical"] == []
    assert {seen.group.verdict for seen in sightings if seen.seconds >= 200} <= {"stalled", "stopped"}
    assert sightings[-1].group.recently_lost == 0


def test_trimmed_entries_are_a_warning_and_a_log_line_also_after_the_group_has_caught_up(run):
    recording, warnings = run
    group = recording.of(overtaken_by_trimming, "slow")[-1].group
    assert (group.lag, group.level, group.cause, group.recently_lost) == (0, "warning", "records_lost", 10)
    assert {record.group for record in warnings if "deleted" in record.getMessage()} == {group.group}
