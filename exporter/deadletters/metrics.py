"""The size of each dead-letter topic, and what replays have done."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from exporter.deadletters.jobs import Jobs
from exporter.deadletters.letter import plausible
from exporter.deadletters.report import Skip
from geowatch.brokers import Broker, BrokerError, Log, Partition

_PEEKS_A_POLL = 16


@dataclass(frozen=True)
class Extent:
    logs: Mapping[Partition, Log]
    newest_ms: int | None

    @property
    def records(self) -> int:
        return sum(log.end - log.start for log in self.logs.values())


async def extents(broker: Broker, names: Collection[str], earlier: Mapping[str, Extent]) -> dict[str, Extent]:
    """A topic with a silent partition is left out: a sum that dips would read as a counter's reset."""
    topics = await broker.topics(names)
    logs = await broker.logs(list(topics))
    found = {}
    for name, topic in topics.items():
        own = {partition: log for partition, log in logs.items() if partition.topic == name}
        if len(own) == len(topic.partitions):
            found[name] = Extent(own, await _newest(broker, own, earlier.get(name)))
    return found


async def _newest(broker: Broker, logs: Mapping[Partition, Log], earlier: Extent | None) -> int | None:
    """Any partition that grew since the last poll gives the time to within a poll."""
    held = {partition: log for partition, log in logs.items() if log.end > log.start}
    if not held:
        return None
    times = []
    if earlier is not None:
        times.append(earlier.newest_ms)
        grown = [
            one for one, log in held.items() if one not in earlier.logs or log.end != earlier.logs[one].end
        ]
        held = {partition: held[partition] for partition in grown[:_PEEKS_A_POLL]}
    with contextlib.suppress(BrokerError):
        for partition, log in held.items():
            run = await broker.read_back(partition, log.start_position, log.end_position, 1)
            times += [plausible(record.timestamp_ms) for record in run.records]
    return max(filter(None, times), default=None)


def families(topics: Collection[str], known: Mapping[str, Extent], jobs: Jobs) -> Iterator[Metric]:
    held = GaugeMetricFamily("spatial_dead_letters", "Records in the dead-letter topic.", labels=["topic"])
    written = CounterMetricFamily(
        "spatial_dead_letters_written", "Records ever written to it.", labels=["topic"]
    )
    newest = GaugeMetricFamily(
        "spatial_dead_letters_newest_timestamp_seconds", "The time of its newest record.", labels=["topic"]
    )
    sent = CounterMetricFamily("spatial_dead_letter_replayed", "Letters that replays sent.", labels=["topic"])
    skipped = CounterMetricFamily(
        "spatial_dead_letter_replay_skipped",
        "Letters that replays left, by cause.",
        labels=["topic", "cause"],
    )
    running = GaugeMetricFamily(
        "spatial_dead_letter_replays_running", "Replays in progress.", labels=["topic"]
    )
    totals = jobs.totals()
    for topic in topics:
        if extent := known.get(topic):
            held.add_metric([topic], extent.records)
            written.add_metric([topic], sum(log.end for log in extent.logs.values()))
            if extent.newest_ms is not None:
                newest.add_metric([topic], extent.newest_ms / 1000)
        sent.add_metric([topic], totals[topic, None])
        for cause in Skip:
            skipped.add_metric([topic, cause.value], totals[topic, cause])
        running.add_metric([topic], jobs.sending(topic))
    return (family for family in (held, written, newest, sent, skipped, running) if family.samples)
