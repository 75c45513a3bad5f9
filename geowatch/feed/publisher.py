"""Writing records at a chosen rate."""

import asyncio
import time
from collections.abc import Callable, Iterator

from geowatch.brokers import Broker
from geowatch.brokers.types import ProducerRecord

TICK = 0.2
"""Seconds between writes at a set rate."""

_MOST_RECORDS = 5000
_MOST_BYTES = 4 << 20
_MOST_CATCHING_UP = 2.0


async def publish(
    broker: Broker,
    topic: str,
    records: Iterator[ProducerRecord | None],
    rate: float | None,
    on_written: Callable[[int], None],
) -> None:
    """Records are drawn just before they are written, so their keys follow a changing salted set.

    After a stall it makes up at most two seconds' worth, so the rate never turns into a flood.
    None says that the source is silent for now: what is in hand goes out.
    """
    size = _MOST_RECORDS if rate is None else int(min(max(rate * TICK, 1), _MOST_RECORDS))
    due = time.monotonic()
    while True:
        batch: list[ProducerRecord] = []
        try:
            ended = _fill(batch, records, size)
        finally:
            # What was read before a fault in the file is still sent, so that the fault's line is the cut.
            if batch:
                await broker.write(topic, batch)
                on_written(len(batch))
        if ended and not batch:
            return
        if rate is not None:
            due = max(due + len(batch) / rate, time.monotonic() - _MOST_CATCHING_UP)
        await asyncio.sleep(due - time.monotonic())


def _fill(batch: list[ProducerRecord], records: Iterator[ProducerRecord | None], size: int) -> bool:
    """Whether the records have ended. A slow pipe gets small batches, not a long wait."""
    deadline = time.monotonic() + TICK
    held = 0
    for record in records:
        if record is None:
            return False
        batch.append(record)
        held += len(record.value or b"")
        if len(batch) == size or held >= _MOST_BYTES or time.monotonic() > deadline:
            return False
    return True
