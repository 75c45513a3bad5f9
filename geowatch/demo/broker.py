"""Opens the demo's broker, and creates its topics."""

import contextlib
import secrets
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any, Self

from geowatch.brokers import Broker, BrokerError, BrokerSettings
from geowatch.config.kafka import KafkaSettings
from geowatch.config.section import check
from geowatch.demo.launcher import DemoOptions
from geowatch.errors import Unavailable

PARTITIONS = 12
TOPICS = {"raw": PARTITIONS, "validated": PARTITIONS, "dlq": 1, "salted": 1, "replayed": 1}
"""Partitions, by role."""
COMPACTED = ("salted", "replayed")

_REDIS_ENTRIES = 50_000
"""The limit for each shard: about 12 MB, or several minutes of the hottest shard's backlog."""


@dataclass(frozen=True, slots=True)
class DemoNames:
    prefix: str

    @classmethod
    def unique(cls) -> Self:
        """Return names with a random prefix, for a shared broker."""
        return cls(f"geowatch-demo-{secrets.token_hex(3)}.")

    def topic(self, role: str) -> str:
        return (self.prefix or ("geowatch." if role in ("salted", "replayed") else "spatial.")) + role

    @property
    def consumers(self) -> str:
        return f"{self.prefix}dispatch"

    @property
    def validators(self) -> str:
        return f"{self.prefix or 'geowatch-'}validator"


@dataclass(frozen=True)
class DemoBroker:
    settings: BrokerSettings
    broker: Broker
    names: DemoNames
    description: str


def open_demo_broker(options: DemoOptions) -> contextlib.AbstractAsyncContextManager[DemoBroker]:
    if options.redis is not None:
        return _external({"redis": {"url": options.redis, "max_entries": _REDIS_ENTRIES}})
    if options.bootstrap is not None:
        return _external({"kafka": {"bootstrap": options.bootstrap}})
    return _embedded()


@contextlib.asynccontextmanager
async def _embedded() -> AsyncIterator[DemoBroker]:
    from geowatch.demo.embedded import EmbeddedBroker

    names = DemoNames("")
    with EmbeddedBroker() as embedded:
        for role, partitions in TOPICS.items():
            embedded.create_topic(names.topic(role), partitions)
        settings = BrokerSettings(kafka=KafkaSettings(bootstrap=embedded.bootstrap))
        async with settings.connect() as broker:
            yield DemoBroker(settings, broker, names, f"an embedded Kafka broker at {embedded.bootstrap}")


@contextlib.asynccontextmanager
async def _external(sections: dict[str, dict[str, Any]]) -> AsyncIterator[DemoBroker]:
    """Use the user's broker. Create topics under a unique prefix, and delete them at the end."""
    names = DemoNames.unique()
    settings = check(BrokerSettings, sections, None)
    async with settings.connect() as broker:
        await broker.topics([names.topic("raw")])
        created = []
        try:
            for role, partitions in TOPICS.items():
                # Record the name first: an interrupted call may still create the topic.
                created.append(names.topic(role))
                await broker.create_topic(created[-1], partitions, compacted=role in COMPACTED)
            yield DemoBroker(settings, broker, names, f"{broker.kind.title()} at {broker.address}")
        finally:
            await _delete(broker, created, names)


async def _delete(broker: Broker, topics: list[str], names: DemoNames) -> None:
    try:
        for topic in await broker.topics(topics):
            await broker.delete_topic(topic)
    except BrokerError as error:
        raise Unavailable(
            f"The demo could not delete its topics: remove {names.prefix}* yourself. {error}"
        ) from None
