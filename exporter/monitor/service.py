"""Polls the broker into snapshots."""

import asyncio
import time
from collections.abc import Callable
from typing import NamedTuple

from exporter.config import Config
from exporter.monitor.snapshot import Snapshot, WatchedTopic
from exporter.service import Service
from geowatch.brokers import Broker, Partition
from geowatch.errors import NotFound, Unavailable
from geowatch.text import printable


class HotCell(NamedTuple):
    cell: str
    place: str
    share: float
    """Of the partition's traffic."""


class Monitor(Service):
    def __init__(self, config: Config, broker: Broker) -> None:
        super().__init__(config, broker)
        self.snapshot: Snapshot | None = None
        self.hot_cell: Callable[[Partition], HotCell | None] = lambda _: None
        self.turned_at = time.monotonic()
        """When the poll loop last came round, whether or not the broker answered."""
        self._polled = asyncio.Event()

    async def next_poll(self) -> None:
        """Returns after each poll, a failed one too."""
        await self._polled.wait()

    @property
    def fresh(self) -> bool:
        """Whether a recent poll reached the broker."""
        return self.snapshot is not None and self.snapshot.state.broker.up

    def watched(self, topic: str) -> WatchedTopic:
        if self.snapshot is None:
            raise Unavailable("The first poll has not finished: try again in a few seconds.")
        if topic not in self.snapshot.topics:
            raise NotFound(
                f"Topic {printable(topic, 80)} is not watched: `geowatch status` lists those that are."
            )
        return self.snapshot.topics[topic]
