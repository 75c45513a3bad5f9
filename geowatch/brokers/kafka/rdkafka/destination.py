"""Decides how records go to a topic: their partitions, their batches, and which of them it would refuse."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import count
from operator import length_hint

import cramjam
import msgspec
import numpy as np
from numpy.typing import NDArray

from geowatch.brokers.columns import ANY_PARTITION, ProducerColumns
from geowatch.brokers.errors import Refused, TooLarge
from geowatch.brokers.interface import MAX_EXPANDED_BYTES
from geowatch.brokers.kafka.client.admin import WriteRules, write_rules
from geowatch.brokers.kafka.client.cluster import Cluster
from geowatch.brokers.kafka.client.retry import retry
from geowatch.brokers.kafka.errors import missing
from geowatch.brokers.kafka.protocol.batches import HEADER
from geowatch.keys.partitioners import cached_murmur2_partition

BATCH_BYTES = 1_000_000
"""The limit of a batch before compression. It is just under Kafka's default limit."""
RULES_SECONDS = 30
KEYLESS_RUN = 500
"""This many records without a key go to one partition, which keeps batches large."""
_RECORD_OVERHEAD = 20
_COMPRESSORS: dict[str, Callable[[bytes], cramjam.Buffer]] = {
    "gzip": cramjam.gzip.compress,
    "lz4": cramjam.lz4.compress_block,
    "snappy": cramjam.snappy.compress_raw,
    "zstd": lambda data: cramjam.zstd.compress(data, 1),
}

Ints = NDArray[np.int64]
Round = dict[int, Ints]
"""At most one batch for each partition, as rows."""


class DestinationTopic:
    """What a producer knows about one topic."""

    def __init__(self, cluster: Cluster, topic: str) -> None:
        self.topic = topic
        self.identity: str | None = None
        self.partition_count = 0
        self.batch_bytes = BATCH_BYTES
        self.checks_timestamps = False
        """Set after the broker refuses a record. Until then, this host's clock must not decide."""
        self._cluster = cluster
        self._rules, self._rules_expire = WriteRules(), 0.0
        self._keyless = count(0, KEYLESS_RUN)

    async def refresh(self, max_age: float) -> bool:
        """Read the topic's layout and settings. Return whether it was recreated or resized."""
        cluster, before = self._cluster, (self.identity, self.partition_count)
        layout = await retry(lambda: cluster.layout(self.topic, "Write", max_age), cluster.settings.timeout)
        self.identity, self.partition_count = now = layout.identity, len(layout.leaders)
        if now != before or time.monotonic() >= self._rules_expire:
            self._rules = await write_rules(cluster, self.topic)
            self._rules_expire = time.monotonic() + RULES_SECONDS
            self.batch_bytes = min(BATCH_BYTES, (self._rules.max_bytes or BATCH_BYTES) - HEADER.size)
        return before[1] > 0 and now != before

    def expire_rules(self) -> None:
        """Read the settings again soon, because the user may change them after a refusal."""
        self._rules_expire = min(self._rules_expire, time.monotonic() + 1)

    def partitions(self, records: ProducerColumns) -> Ints:
        found, total = np.array(records.partitions), self.partition_count
        found[list(records.skipped)] = 0  # A skipped row is not written, so its partition need not exist.
        if open_rows := np.flatnonzero(found == ANY_PARTITION).tolist():
            first, chosen = next(self._keyless), []
            for row in open_rows:
                if (key := records.keys[row]) is None:
                    chosen.append((first + row) // KEYLESS_RUN % total)
                else:
                    chosen.append(cached_murmur2_partition(key, total))
            found[open_rows] = chosen
        if len(unknown := found[(found < 0) | (found >= total)]):
            raise missing(self.topic, int(unknown[0]))
        return found

    def refusals(self, records: ProducerColumns, times: Ints, sizes: Ints) -> dict[int, Refused]:
        """Find the records that the topic's settings forbid. A refusal by the broker costs far more."""
        rules, refused = self._rules, {}
        if self.checks_timestamps and rules.timestamp_range_ms is not None:
            now, (before, after) = time.time_ns() // 1_000_000, rules.timestamp_range_ms
            times = np.where(times == 0, now, times)
            error = Refused(
                f"Topic {self.topic} refuses the record's timestamp (INVALID_TIMESTAMP): "
                "see its message.timestamp.before.max.ms and after.max.ms."
            )
            outside = (now - times > before) | (times - now > after)
            refused = dict.fromkeys(np.flatnonzero(outside).tolist(), error)
        if rules.compacted:
            error = Refused(f"Topic {self.topic} is compacted, so Kafka refuses a record without a key.")
            refused |= {index: error for index, key in enumerate(records.keys) if key is None}
        limit = min(rules.max_bytes or MAX_EXPANDED_BYTES, MAX_EXPANDED_BYTES)
        for index in np.flatnonzero(sizes > limit).tolist():
            too_large_to_read = sizes[index] > MAX_EXPANDED_BYTES
            if too_large_to_read or self._compressed_size(records, index) > limit:
                refused[index] = TooLarge(
                    f"A record of {sizes[index]:,} bytes is too large for topic {self.topic}, which takes "
                    f"{MAX_EXPANDED_BYTES if too_large_to_read else limit:,}: "
                    "raise the topic's max.message.bytes."
                )
        return {row: error for row, error in refused.items() if row not in records.skipped}

    def rounds(self, indexes: Ints, partitions: Ints, sizes: Ints) -> list[Round]:
        """Cut each partition's records into batches. A record that is larger than a batch goes alone."""
        indexes = indexes[np.argsort(partitions[indexes], kind="stable")]
        numbers, totals = partitions[indexes], np.cumsum(sizes[indexes])
        rounds: defaultdict[int, Round] = defaultdict(dict)
        start = 0
        for end in np.searchsorted(numbers, np.flatnonzero(np.bincount(numbers)), "right").tolist():
            for turn in count():
                room = totals[start] - sizes[indexes[start]] + self.batch_bytes
                stop = min(end, max(start + 1, int(totals.searchsorted(room, "right"))))
                rounds[turn][int(numbers[start])] = indexes[start:stop]
                if (start := stop) == end:
                    break
        return list(rounds.values())

    def _compressed_size(self, records: ProducerColumns, row: int) -> int:
        """Estimate the least size of a batch with only this record. Kafka limits the compressed size."""
        headers = (part for name, value in records.headers[row] or () for part in (name.encode(), value))
        data = b"".join(filter(None, (records.keys[row], records.values[row], *headers)))
        compress = _COMPRESSORS.get(self._cluster.settings.compression)
        return len(compress(data) if compress else data)


def record_sizes(records: ProducerColumns) -> Ints:
    """Estimate each record's size in a batch before compression, a little too high."""
    sizes = _lengths(records.keys) + _lengths(records.values)
    if any(records.headers):
        # Headers are a little larger in MessagePack than in Kafka's format, so that is a safe estimate.
        # The encoder also raises for a name that is not valid Unicode, which would crash confluent-kafka.
        sizes += _lengths(map(msgspec.msgpack.Encoder().encode, records.headers))
    return sizes + _RECORD_OVERHEAD


def _lengths(items: Iterable[object]) -> Ints:
    return np.fromiter(map(length_hint, items), np.int64)  # Unlike `len`, it takes None.
