"""The sampler over minutes of made-up traffic, on a made-up clock."""

import bisect
import random
from collections import Counter, defaultdict

import pytest

from exporter.sampling.sampler import MAX_RECORDS, SampledTopic, Sampler
from exporter.sampling.window import Window
from geowatch.analysis.attribution.cells import attribute
from geowatch.analysis.attribution.sample import SampledRecord
from geowatch.brokers import BrokerDown, Denied, FetchResult, Partition, Record, Watermarks
from geowatch.config.salting import SamplerSettings
from geowatch.keys.partitioners import murmur2_partition
from tests.support.traffic import city_cells

KEYS = [cell.encode() for cell in city_cells()]
POLL = 5


class Cluster:
    """Logs of batches, each a count and a function that gives its keys. A fetch is charged whole batches."""

    def __init__(self, topics, record_bytes=20, **settings):
        self.now = 0
        self.failure = None
        self.expanded_bytes = 0
        self.one_batch_a_fetch = False
        self.fetched = Counter()
        self._record_bytes = record_bytes
        self._ends = {Partition(topic, n): [0] for topic, count in topics.items() for n in range(count)}
        self._keys = defaultdict(list)
        self.sampler = Sampler(self, SamplerSettings(**settings), random.Random(1), lambda: self.now)
        for topic, count in topics.items():
            self.sampler.sources[topic] = SampledTopic(
                Window(count), lambda records: [SampledRecord(record.key) for record in records], 7
            )

    def write(self, partition, count, key_at, topic="t"):
        ends = self._ends[Partition(topic, partition)]
        ends.append(ends[-1] + count)
        self._keys[Partition(topic, partition)].append(key_at)

    async def sample(self, partition, earlier, later, at, count):
        self.fetched[partition.topic] += 1
        if self.failure:
            raise self.failure
        ends, first = self._ends[partition], earlier.end + int(at * (later.end - earlier.end))
        batches = [(n, bisect.bisect(ends, n) - 1) for n in range(first, min(first + count, later.end))]
        batches = [batch for batch in batches if batch[1] == batches[0][1] or not self.one_batch_a_fetch]
        records = [Record(n, None, self._keys[partition][batch](n), None) for n, batch in batches]
        cost = (ends[batches[-1][1] + 1] - ends[batches[0][1]]) * self._record_bytes
        return FetchResult(records, first + len(records), cost, self.expanded_bytes)

    async def poll(self, write=None, times=1):
        for _ in range(times):
            if write and self.now:
                write()
            self.now += POLL
            logs = {partition: Watermarks(0, ends[-1], 0, ends[-1]) for partition, ends in self._ends.items()}
            await self.sampler.sample(logs, self.now, POLL)

    def traffic(self, topic="t"):
        return attribute(self.sampler.sources[topic].window.contents().sample())


def mixed(cluster, counts, partitions, topic="t"):
    """A writer of each key's count a poll, shuffled within its partition in small batches."""
    chance, homes = random.Random(2), defaultdict(dict)
    for key, count in counts.items():
        homes[murmur2_partition(key, partitions)][key] = count

    def write():
        for partition, here in homes.items():
            keys = list(Counter(here).elements())
            for first in range(0, len(keys), 100):
                cluster.write(
                    partition, min(100, len(keys) - first), lambda _, k=keys: chance.choice(k), topic
                )

    return write


async def test_the_top_ten_shares_are_within_two_points():
    counts = {key: 20_000 // rank for rank, key in enumerate(KEYS[:300], 1)}
    cluster = Cluster({"t": 12})
    await cluster.poll(mixed(cluster, counts, 12), times=13)
    traffic, total = cluster.traffic(), sum(counts.values())
    assert traffic.sample.rates.sum() == pytest.approx(total / POLL)
    assert len(traffic.sample) < total * 12 / 5
    for key in KEYS[:10]:
        assert traffic.rate(key.decode()) * POLL / total == pytest.approx(counts[key] / total, abs=0.005)


async def test_margins_cover_the_truth_under_regional_producers_with_large_batches():
    cluster, chance, truth = Cluster({"t": 6}), random.Random(3), Counter()

    def write():
        for region in chance.choices(range(20), [1 / (1 + n) for n in range(20)], k=200):
            cluster.write(murmur2_partition(KEYS[region], 6), 5000, lambda _, key=KEYS[region]: key)
            truth[KEYS[region].decode()] += 5000 / 60

    await cluster.poll()
    covered = []
    for _ in range(4):
        truth.clear()
        await cluster.poll(write, times=12)
        traffic = cluster.traffic()
        margins = dict(zip(traffic.cells, traffic.by_cell.margin, strict=True))
        covered += [abs(traffic.rate(cell) - truth[cell]) <= margin for cell, margin in margins.items()]
        assert margins[KEYS[0].decode()] < 0.25 * truth[KEYS[0].decode()]
    assert len(covered) > 70 and sum(covered) >= 0.9 * len(covered)


@pytest.mark.parametrize("batch", [2_000, 20_000, 200_000])
async def test_whole_batches_are_charged_to_one_budget(batch):
    cluster = Cluster({"t": 4, "u": 4}, bytes_per_second=100_000)

    def write():
        for number in range(80):
            cluster.write(number % 4, batch, lambda _: KEYS[0], "tu"[number // 40])

    await cluster.poll(write, times=100)
    assert 0.5 * 100_000 * cluster.now < cluster.sampler.usage.bytes <= 100_000 * cluster.now + 2 * 20 * batch


async def test_small_batches_that_expand_to_32_mb_use_up_the_budget():
    cluster = Cluster({"t": 1})
    cluster.expanded_bytes = 32 << 20
    await cluster.poll(lambda: [cluster.write(0, 64, lambda _: KEYS[0]) for _ in range(POLL)], times=40)
    assert 10 < cluster.fetched["t"] <= 40 * POLL / 8 + 2


async def test_the_budget_goes_by_rate_and_a_small_topic_is_still_seen():
    cluster = Cluster({"t": 4, "u": 4}, fetches_per_second=5)

    def write():
        for number in range(800):
            cluster.write(number % 4, 500, lambda _: KEYS[0], "t")
        cluster.write(0, 3, lambda _: KEYS[1], "u")

    await cluster.poll(write, times=6)
    assert cluster.fetched["t"] > 10 * cluster.fetched["u"]
    assert cluster.traffic("u").rate(KEYS[1].decode()) == pytest.approx(3 / POLL)


async def test_a_sudden_crowd_on_one_of_256_partitions_is_named_within_two_polls():
    cluster, crowd = Cluster({"t": 256}, fetches_per_second=10), KEYS[-1]
    await cluster.poll(mixed(cluster, dict.fromkeys(KEYS[:-1], 50), 256), times=14)
    await cluster.poll(mixed(cluster, dict.fromkeys(KEYS, 50) | {crowd: 2000}, 256), times=2)
    traffic = cluster.traffic()
    assert traffic.cells[traffic.by_cell.busiest(1)[0]] == crowd.decode()


@pytest.mark.parametrize("window", [60, 600])
async def test_the_window_is_bounded_on_millions_of_distinct_keys(window, monkeypatch):
    monkeypatch.setattr("exporter.sampling.sampler.MAX_RECORDS", most := MAX_RECORDS // 10)
    cluster = Cluster({"t": 1}, window=window, bytes_per_second=1 << 40, fetches_per_second=10_000)
    await cluster.poll(lambda: cluster.write(0, 1_000_000, lambda n: b"%d" % n), times=2 * window // POLL)
    assert 0.8 * most < len(cluster.traffic().sample.keys) < 1.1 * most


async def test_short_replies_do_not_favour_the_producer_that_writes_just_after_a_poll():
    cluster = Cluster({"t": 1})
    cluster.one_batch_a_fetch = True

    def write():
        for key in KEYS[:4]:
            cluster.write(0, 10, lambda _, key=key: key)

    await cluster.poll(write, times=40)
    traffic = cluster.traffic()
    assert len(traffic.cells) == 4 and max(traffic.by_cell.rate) < 0.5 * 40 / POLL


async def test_a_thin_sample_does_not_favour_the_producer_that_writes_just_before_a_poll():
    cluster = Cluster({"t": 1}, window=1000, fetches_per_second=1 / POLL)

    def write():
        for key in KEYS[:2]:
            cluster.write(0, 64, lambda _, key=key: key)

    await cluster.poll(write, times=200)
    assert cluster.traffic().rate(KEYS[0].decode()) == pytest.approx(64 / POLL, rel=0.2)


async def test_a_quiet_topic_is_read_whole_and_forgotten_once_it_stops():
    cluster = Cluster({"t": 1})
    await cluster.poll(times=8)
    await cluster.poll(lambda: cluster.write(0, 301, lambda n: KEYS[n]))
    traffic = cluster.traffic()
    assert (len(traffic.sample), len(traffic.cells), traffic.sample.seconds) == (301, 301, POLL)
    await cluster.poll(times=12)
    assert cluster.traffic().cells == []


@pytest.mark.parametrize(
    ("failure", "tried_again"), [(Denied("No Read."), False), (BrokerDown("Gone."), True)]
)
async def test_sampling_recovers_from_failures_and_pauses_after_a_refusal(failure, tried_again):
    cluster = Cluster({"t": 2})
    write, cluster.failure = mixed(cluster, dict.fromkeys(KEYS[:9], 50), 2), failure
    await cluster.poll(write, times=5)
    assert cluster.sampler.sources["t"].problem == str(failure)
    assert (cluster.sampler.usage.errors > 1) == tried_again
    cluster.failure = None
    await cluster.poll(write, times=5)
    assert cluster.sampler.sources["t"].problem is None
    assert len(cluster.traffic().cells) == 9
