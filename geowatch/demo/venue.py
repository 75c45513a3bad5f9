"""The broker that a demo runs on, and its topics there."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

from geowatch.brokers import Broker, BrokerError, BrokerSettings
from geowatch.config.section import check
from geowatch.demo.script import COMPACTED, TOPICS, DemoNames, DemoOptions
from geowatch.errors import Unavailable

_REDIS_ENTRIES = 50_000
"""In each shard: about 12 MB, and several minutes of the hottest one's backlog."""


@dataclass(frozen=True)
class DemoBroker:
    sections: dict[str, dict[str, Any]]
    """The broker's part of a config file."""
    settings: BrokerSettings
    broker: Broker
    names: DemoNames
    description: str


def open_demo_broker(script: DemoOptions) -> contextlib.AbstractAsyncContextManager[DemoBroker]:
    if script.redis is not None:
        return _borrowed({"redis": {"url": script.redis, "max_entries": _REDIS_ENTRIES}})
    if script.bootstrap is not None:
        return _borrowed({"kafka": {"bootstrap": script.bootstrap}})
    return _embedded()


@contextlib.asynccontextmanager
async def _embedded() -> AsyncIterator[DemoBroker]:
    from geowatch.demo.embedded import EmbeddedBroker

    names = DemoNames("")
    with EmbeddedBroker() as embedded:
        for role, partitions in TOPICS.items():
            embedded.create_topic(names.topic(role), partitions)
        sections = {"kafka": {"bootstrap": embedded.bootstrap}}
        settings = check(BrokerSettings, sections, None)
        async with settings.connect() as broker:
            yield DemoBroker(
                sections, settings, broker, names, f"an embedded Kafka broker at {embedded.bootstrap}"
            )


@contextlib.asynccontextmanager
async def _borrowed(sections: dict[str, dict[str, Any]]) -> AsyncIterator[DemoBroker]:
    """Someone else's broker: the demo makes topics under a name of its own, and deletes them again."""
    names = DemoNames.unique()
    settings = check(BrokerSettings, sections, None)
    async with settings.connect() as broker:
        await broker.topics([names.topic("raw")])
        made = []
        try:
            for role, partitions in TOPICS.items():
                # Noted first: a call that is interrupted may have made the topic all the same.
                made.append(names.topic(role))
                await broker.create_topic(made[-1], partitions, compacted=role in COMPACTED)
            yield DemoBroker(sections, settings, broker, names, f"{broker.kind.title()} at {broker.address}")
        finally:
            await _delete(broker, made, names)


async def _delete(broker: Broker, topics: list[str], names: DemoNames) -> None:
    try:
        for topic in await broker.topics(topics):
            await broker.delete_topic(topic)
    except BrokerError as error:
        raise Unavailable(
            f"The demo could not delete its topics: remove {names.prefix}* yourself. {error}"
        ) from None
