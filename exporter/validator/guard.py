"""Trying a layer on a topic's latest events before it may decide anything."""

import asyncio
import random
import statistics
import time
from collections.abc import Sequence
from typing import NamedTuple

from geowatch.brokers import Broker, BrokerDown, Log, Partition, Record, Refused, Unsupported
from geowatch.validation.checker import Checker
from geowatch.validation.rules import OUTSIDE

SAMPLE_EVENTS = 6000
MAX_PARTITIONS = 64
MIN_EVIDENCE = 10
"""So few newly rejected events are no reason to refuse a layer, whatever their share."""


class Trial(NamedTuple):
    """One partition's latest events."""

    events: int
    lost: int
    """How many more of them the new layer rejects; negative where it rejects fewer."""
    middle_ms: float
    latest_ms: float


def added_share(trials: Sequence[Trial]) -> float:
    """Partitions count by their pace, so that one which fell idle long ago has next to no say."""
    if sum(max(0, trial.lost) for trial in trials) < MIN_EVIDENCE:
        return 0
    latest = max(trial.latest_ms for trial in trials)
    paces = [1 / (latest - trial.middle_ms + 1000) for trial in trials]
    lost = sum(pace * trial.lost for pace, trial in zip(paces, trials, strict=True))
    return lost / sum(pace * trial.events for pace, trial in zip(paces, trials, strict=True))


async def try_layer(broker: Broker, topic: str, new: Checker, old: Checker | None) -> float:
    """The added share of the topic's traffic that `new` finds outside; with no `old`, the whole share."""
    known = await broker.topics([topic])
    logs = await broker.logs(known)
    if known and not logs:
        raise BrokerDown(f"No partition of {topic} answers.")
    written = [(partition, log) for partition, log in logs.items() if log.end_position > log.start_position]
    chosen = random.sample(written, min(len(written), MAX_PARTITIONS))
    trials = []
    for partition, log in chosen:
        if records := await _latest(broker, partition, log, SAMPLE_EVENTS // len(chosen)):
            trials.append(await asyncio.to_thread(_trial, records, new, old))
    return added_share(trials)


async def _latest(broker: Broker, partition: Partition, log: Log, count: int) -> list[Record]:
    try:
        return (await broker.read_back(partition, log.start_position, log.end_position, count)).records
    except (Refused, Unsupported):
        return []  # An unreadable batch says nothing about the layer.


def _trial(records: list[Record], new: Checker, old: Checker | None) -> Trial:
    values = [record.value for record in records]
    now = time.time() * 1000
    stamps = [min(record.timestamp_ms or now, now) for record in records]
    lost = _outside(new, values) - (_outside(old, values) if old else 0)
    return Trial(len(records), lost, statistics.median(stamps), max(stamps))


def _outside(checker: Checker, values: list[bytes | None]) -> int:
    return sum(failure.rule == OUTSIDE for failure in checker.check(values).failures if failure)
