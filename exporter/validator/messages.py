"""What the daemon and a worker tell each other, over a socket pair that only the two of them hold."""

import asyncio
import pickle
import struct
from collections import Counter
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, Literal, NamedTuple

from geowatch.brokers import BrokerSettings
from geowatch.config.validator import ValidatorSettings

LATENCY_BOUNDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 15, 60, 300, 1800, 7200, 86400)
"""In seconds; one more bucket holds the rest."""


@dataclass
class WorkerCounts:
    valid: int = 0
    rejections: Counter[str] = field(default_factory=Counter)
    warnings: Counter[str] = field(default_factory=Counter)
    partition_rejections: Counter[int] = field(default_factory=Counter)
    latencies: Counter[int] = field(default_factory=Counter)
    """By the index of the bucket."""
    latency_sum: float = 0
    rekeyed: int = 0
    pointers: int = 0
    delivery_errors: int = 0

    @property
    def rejected(self) -> int:
        return self.rejections.total()

    @property
    def events(self) -> int:
        return self.valid + self.rejected

    def reject(self, rule: str, partition: int) -> None:
        self.rejections[rule] += 1
        self.partition_rejections[partition] += 1

    def __add__(self, other: "WorkerCounts") -> "WorkerCounts":
        return WorkerCounts(**{name: mine + getattr(other, name) for name, mine in vars(self).items()})

    def __sub__(self, other: "WorkerCounts") -> "WorkerCounts":
        return WorkerCounts(**{name: mine - getattr(other, name) for name, mine in vars(self).items()})

    def latencies_up_to(self) -> list[int]:
        """The count at or below each bound, and last the count of all."""
        return list(accumulate(self.latencies[index] for index in range(len(LATENCY_BOUNDS) + 1)))

    def latency(self, quantile: float) -> float | None:
        """Interpolated within its bucket, as Prometheus does; at most the last bound."""
        wanted = quantile * self.latencies.total()
        if not wanted:
            return None
        floor, below = 0.0, 0
        for bound, count in zip(LATENCY_BOUNDS, self.latencies_up_to(), strict=False):
            if count >= wanted:
                return floor + (bound - floor) * (wanted - below) / (count - below)
            floor, below = bound, count
        return floor


State = Literal["starting", "running", "waiting", "paused", "restarting"]

_LENGTH = struct.Struct(">Q")


class WorkerConfig(NamedTuple):
    broker: BrokerSettings
    settings: ValidatorSettings
    salted_topic: str
    entity_field: str | None
    layer: bytes
    """The daemon's `Areas` or None, pickled. Workers never read the file, which may have been refused."""
    log_style: tuple[str, str] = ("info", "logfmt")
    serial: int = 0
    """Counts the daemon's orders, so that a report can say which are in force."""

    @property
    def wiring(self) -> tuple[object, ...]:
        """What a running worker cannot change."""
        own = self.settings
        topics = own.input_topic, own.output_topic, own.dlq_topic, self.salted_topic
        return *topics, own.reading_group, own.shadow, own.rekey


class WorkerReport(NamedTuple):
    state: State
    error: str | None
    tally: WorkerCounts
    """Since the last report."""
    salted_version: int | None = None
    obeyed: int | None = None


def send(writer: asyncio.StreamWriter, message: WorkerConfig | WorkerReport) -> None:
    if not writer.is_closing():
        data = pickle.dumps(message)
        writer.write(_LENGTH.pack(len(data)) + data)


async def receive(reader: asyncio.StreamReader) -> Any:
    """None once the other process is gone."""
    try:
        (length,) = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
        return pickle.loads(await reader.readexactly(length))
    except (asyncio.IncompleteReadError, ConnectionError):
        return None
