"""Reads topic settings, and creates and deletes topics."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from aiokafka import errors as kafka

from geowatch.brokers.errors import Denied, NoSuchTopic, Refused, Unsupported
from geowatch.brokers.kafka.auth.principal import principal
from geowatch.brokers.kafka.client.cluster import Cluster
from geowatch.brokers.kafka.client.offsets import watermarks
from geowatch.brokers.kafka.client.retry import RetriableError, retry
from geowatch.brokers.kafka.errors import create_command
from geowatch.brokers.kafka.protocol.internals import (
    CreateTopicsRequest,
    DeleteTopicsRequest,
    DescribeConfigsRequest,
)
from geowatch.brokers.kafka.protocol.metadata import TOPIC_NAME
from geowatch.brokers.types import TopicLimits
from geowatch.text import printable

TOPIC_CHANGE_TIMEOUTS = 3
"""Creating or deleting a topic is slow, so it may take this many times the request timeout."""
STATE_REPLICAS = 3
"""A compacted topic holds state that exists nowhere else, so it gets up to this many replicas."""

_TOPIC_RESOURCE = 2
_BROKER_DEFAULT = -1
_KEYS = ["cleanup.policy", "retention.ms", "max.message.bytes"]
_TIMESTAMP_KEYS = [
    f"message.timestamp.{key}" for key in ("type", "before.max.ms", "after.max.ms", "difference.max.ms")
]


class WriteRules(NamedTuple):
    """The settings by which a topic refuses records. None means unknown."""

    max_bytes: int | None = None
    compacted: bool | None = None
    timestamp_range_ms: tuple[int, int] | None = None
    """How far a timestamp may be before and after the broker's time."""


async def limits(cluster: Cluster, topics: Collection[str]) -> dict[str, TopicLimits]:
    return {topic: _limits(config) for topic, config in (await _configs(cluster, topics, _KEYS)).items()}


async def write_rules(cluster: Cluster, topic: str) -> WriteRules:
    config = (await _configs(cluster, [topic], [*_KEYS, *_TIMESTAMP_KEYS])).get(topic, {})
    kind, before, after, either = (config.get(key) for key in _TIMESTAMP_KEYS)
    before, after = before or either, after or either  # Kafka 3.6 split one setting in two.
    allowed = (int(before), int(after)) if kind == "CreateTime" and before and after else None
    found = _limits(config)
    return WriteRules(found.max_record_bytes, found.compacted, allowed)


async def _configs(
    cluster: Cluster, topics: Collection[str], keys: list[str]
) -> dict[str, dict[str, str | None]]:
    resources = [(_TOPIC_RESOURCE, topic, keys) for topic in set(topics) if TOPIC_NAME.fullmatch(topic)]
    try:
        reply = await cluster.ask_any(DescribeConfigsRequest(resources))
    except Unsupported:
        return {}
    return {
        topic: {entry[0]: entry[1] for entry in entries}
        for error, _, _, topic, entries in reply.resources
        if not error
    }


def _limits(config: Mapping[str, str | None]) -> TopicLimits:
    policy, retention, size = (config.get(key) or "" for key in _KEYS)
    deletes = "delete" in policy if policy else None
    return TopicLimits(
        compacted="compact" in policy if policy else None,
        deletes=deletes,
        retention_seconds=int(retention) / 1000 if retention.isdecimal() and deletes is not False else None,
        max_record_bytes=int(size) if size.isdecimal() else None,
    )


async def create_topic(cluster: Cluster, name: str, partitions: int, compacted: bool) -> None:
    """Create a topic, and wait until every partition answers."""
    if not TOPIC_NAME.fullmatch(name):
        raise Refused(
            f"Kafka allows no topic {printable(name, 260)!r}: use up to 249 letters, digits and . _ -"
        )
    layout = (await cluster.describe([name])).topics.get(name)
    if layout is not None and not layout.error:
        return
    try:
        await request_creation(cluster, name, partitions, compacted)
    except (Denied, Unsupported, Refused) as error:
        command = create_command(
            cluster.settings, name, partitions, state_replicas(cluster) if compacted else None
        )
        why = f"{principal(cluster.settings)} lacks Create on it." if isinstance(error, Denied) else error
        raise type(error)(f"Cannot create topic {name}. {why} Create it with: {command}") from None

    async def ready() -> None:
        try:
            expected = len((await cluster.layout(name, "Describe", max_age=0)).leaders)
        except NoSuchTopic:
            expected = -1
        if len(await watermarks(cluster, [name])) != expected:
            raise RetriableError(
                f"Topic {name} was created, but not all of its partitions have a leader yet."
            )

    await retry(ready, TOPIC_CHANGE_TIMEOUTS * cluster.settings.timeout)


def state_replicas(cluster: Cluster) -> int:
    return max(1, min(STATE_REPLICAS, len(cluster.nodes)))


async def request_creation(
    cluster: Cluster, name: str, partitions: int, compacted: bool, *, validate_only: bool = False
) -> None:
    config = [("cleanup.policy", "compact")] if compacted else []
    topic: tuple[Any, ...] = (
        name,
        partitions,
        state_replicas(cluster) if compacted else _BROKER_DEFAULT,
        [],
        config,
    )
    request = CreateTopicsRequest([topic], _timeout_ms(cluster), validate_only)

    async def attempt() -> None:
        _, code, error_message = (await _ask_controller(cluster, request)).topic_errors[0]
        if code in (0, kafka.TopicAlreadyExistsError.errno):
            return
        failure = cluster.failure(code, "Create", topic=name)
        if isinstance(failure, RetriableError | Denied):
            raise failure
        raise Refused(
            f"Kafka says: {printable(error_message or kafka.for_code(code).message, 300).rstrip('.')}."
        )

    await retry(attempt, cluster.settings.timeout)


async def delete_topic(cluster: Cluster, name: str) -> None:
    """Delete a topic, and wait until it is no longer listed. An absent topic is not an error."""
    if not TOPIC_NAME.fullmatch(name):
        return

    async def attempt() -> None:
        reply = await _ask_controller(cluster, DeleteTopicsRequest([name], _timeout_ms(cluster)))
        if (code := reply.topic_error_codes[0][1]) not in (0, kafka.UnknownTopicOrPartitionError.errno):
            raise cluster.failure(code, "Delete", topic=name)

    async def gone() -> None:
        if not (await cluster.describe([name])).topics[name].error:
            raise RetriableError(f"Topic {name} is still being deleted.")

    await retry(attempt, cluster.settings.timeout)
    await retry(gone, TOPIC_CHANGE_TIMEOUTS * cluster.settings.timeout)


async def _ask_controller(cluster: Cluster, request: Any) -> Any:
    controller = (await cluster.describe([])).controller
    if controller not in cluster.nodes:
        return await cluster.ask_any(request)
    return await cluster.ask(controller, request, wait=cluster.settings.timeout)


def _timeout_ms(cluster: Cluster) -> int:
    return round(cluster.settings.timeout * 1000)
