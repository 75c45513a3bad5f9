"""The messages between the daemon and a worker. They are pickled: only those two hold the socket pair."""

import asyncio
import pickle
import struct
from collections import Counter
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, Literal, NamedTuple

from exporter.validator.handover.policy import HandoverPolicy
from geowatch.brokers import BrokerSettings, ConsumerEvents, ConsumerOptions
from geowatch.config.registry import RegistrySettings
from geowatch.config.validator import ValidatorSettings

LATENCY_BOUNDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 15, 60, 300, 1800, 7200, 86400)
"""The upper bounds of the latency buckets, in seconds. One more bucket holds all higher values."""
LABELLED_PARTITIONS = 128
"""Partitions from this number on are counted together, which limits the number of series."""
ErrorKind = Literal["rejected", "refused", "delivery", "lost"]
_LENGTH = struct.Struct(">Q")
WorkerState = Literal["starting", "running", "waiting", "paused", "restarting"]


@dataclass
class WorkerCounts:
    valid: int = 0
    rejections: Counter[str] = field(default_factory=Counter)
    warnings: Counter[str] = field(default_factory=Counter)
    partition_rejections: Counter[int] = field(default_factory=Counter)
    latencies: Counter[int] = field(default_factory=Counter)
    """The number of events in each latency bucket, by bucket index."""
    latency_sum: float = 0
    rekeyed: int = 0
    pointers: int = 0
    delivery_errors: int = 0
    partition_latencies: Counter[tuple[int, int]] = field(default_factory=Counter)
    """The number of events by partition label and bucket index."""
    partition_latency_micros: Counter[int] = field(default_factory=Counter)
    partition_errors: Counter[tuple[int, ErrorKind]] = field(default_factory=Counter)
    """By partition label and kind."""
    resets: Counter[str] = field(default_factory=Counter)
    throttled_seconds: float = 0
    swapped: int = 0
    """The rejected events whose axes look swapped."""

    @property
    def rejected(self) -> int:
        return self.rejections.total()

    @property
    def events(self) -> int:
        return self.valid + self.rejected

    def reject(self, rule: str, partition: int) -> None:
        self.rejections[rule] += 1
        self.partition_rejections[partition] += 1
        self.count_error(partition, "rejected")

    def count_error(self, partition: int, kind: ErrorKind, count: int = 1) -> None:
        self.partition_errors[min(partition, LABELLED_PARTITIONS), kind] += count

    def count_events(self, events: ConsumerEvents) -> None:
        for partition, count in events.lost.items():
            self.count_error(partition, "lost", count)
        self.resets.update(events.resets)
        self.throttled_seconds += events.throttled_seconds

    @property
    def lost(self) -> int:
        return sum(count for (_, kind), count in self.partition_errors.items() if kind == "lost")

    @property
    def partition_labels(self) -> list[int]:
        return sorted({label for label, _ in (*self.partition_latencies, *self.partition_errors)})

    def latencies_of(self, label: int) -> "WorkerCounts":
        """Return counts that hold only the latencies of one partition label."""
        buckets = {index: self.partition_latencies[label, index] for index in range(len(LATENCY_BOUNDS) + 1)}
        return WorkerCounts(
            latencies=Counter(buckets), latency_sum=self.partition_latency_micros[label] / 1e6
        )

    def __add__(self, other: "WorkerCounts") -> "WorkerCounts":
        return WorkerCounts(**{name: count + getattr(other, name) for name, count in vars(self).items()})

    def __sub__(self, other: "WorkerCounts") -> "WorkerCounts":
        return WorkerCounts(**{name: count - getattr(other, name) for name, count in vars(self).items()})

    def latencies_up_to(self) -> list[int]:
        """Return the cumulative count at each bound, followed by the total."""
        return list(accumulate(self.latencies[index] for index in range(len(LATENCY_BOUNDS) + 1)))

    def latency(self, quantile: float) -> float | None:
        """Estimate a quantile by interpolation, as Prometheus does. It never exceeds the last bound."""
        rank = quantile * self.latencies.total()
        if not rank:
            return None
        floor, below = 0.0, 0
        for bound, count in zip(LATENCY_BOUNDS, self.latencies_up_to(), strict=False):
            if count >= rank:
                return floor + (bound - floor) * (rank - below) / (count - below)
            floor, below = bound, count
        return floor


class WorkerConfig(NamedTuple):
    broker: BrokerSettings
    settings: ValidatorSettings
    salted_topic: str
    entity_field: str | None
    pickled_areas: bytes
    """The daemon's `Areas` or None. Workers never read the file, because the guard may have refused it."""
    log_style: tuple[str, str] = ("info", "logfmt")
    serial: int = 0
    """Increases with each config, so that a report can say which config the worker uses."""
    handover: HandoverPolicy = HandoverPolicy()
    registry: RegistrySettings | None = None

    @property
    def consumer_options(self) -> ConsumerOptions:
        settings = self.settings
        return ConsumerOptions(
            settings.start, settings.exactly_once and not settings.shadow, settings.rebalance
        )

    @property
    def restart_keys(self) -> tuple[object, ...]:
        """The settings that can change only with a restart of the worker."""
        settings = self.settings
        topics = settings.input_topic, settings.output_topic, settings.dlq_topic, self.salted_topic
        keys = settings.rekey, settings.key_resolution
        return *topics, *keys, settings.reading_group, settings.shadow, self.consumer_options


class WorkerReport(NamedTuple):
    state: WorkerState
    error: str | None
    counts: WorkerCounts
    """What was counted since the last report."""
    salted_version: int | None = None
    applied_serial: int | None = None
    pause_rule: str | None = None
    """The rule that most events failed, while the breaker is open."""


def send(writer: asyncio.StreamWriter, message: WorkerConfig | WorkerReport) -> None:
    if not writer.is_closing():
        data = pickle.dumps(message)
        writer.write(_LENGTH.pack(len(data)) + data)


async def receive(reader: asyncio.StreamReader) -> Any:
    """Read the next message. Return None if the other process has ended."""
    try:
        (length,) = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
        return pickle.loads(await reader.readexactly(length))
    except (asyncio.IncompleteReadError, ConnectionError):
        return None
