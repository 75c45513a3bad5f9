"""Whether the cluster can be reached and grants what each feature needs. Nothing is changed.

Rights are read from what the broker reports as authorised, so not even a record is written to try them.
"""

import asyncio
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta

from aiokafka.errors import TopicAuthorizationFailedError

from geowatch.brokers.errors import BrokerError, Denied, LoginFailed, Unsupported
from geowatch.brokers.kafka.auth.principal import principal, read_certificate
from geowatch.brokers.kafka.client.admin import request_creation
from geowatch.brokers.kafka.client.cluster import Cluster
from geowatch.brokers.kafka.client.groups import Groups
from geowatch.brokers.kafka.errors import Operation, Right, create_command, grant_command
from geowatch.brokers.kafka.protocol.metadata import Address, MetadataCall, TopicMetadata
from geowatch.brokers.types import Finding, RequiredAccess
from geowatch.config.kafka import KafkaSettings
from geowatch.text import counted

EXPIRY_NOTICE = timedelta(days=14)
SUGGESTED_PARTITIONS = 12

_OPERATIONS: dict[str, Operation] = {
    "describe": "Describe",
    "configs": "DescribeConfigs",
    "read": "Read",
    "write": "Write",
    "create": "Create",
}
_MEND_COORDINATOR = "Check that every partition of __consumer_offsets has a leader."
_BITS = {"Read": 3, "Write": 4, "Create": 5, "Describe": 8, "DescribeConfigs": 10}


async def diagnose(cluster: Cluster, groups: Groups, needs: Sequence[RequiredAccess]) -> list[Finding]:
    findings = list(_credentials(cluster.settings))
    try:
        metadata = await cluster.describe(
            {need.name for need in needs if need.kind == "topic"}, operations=True
        )
    except BrokerError as error:
        return [*findings, _cannot_connect(cluster.settings, error)]
    findings += await _connection(cluster, metadata.nodes)
    findings += _topics(cluster.settings, needs, metadata.topics)
    for need in dict.fromkeys(needs):
        try:
            granted = await _granted(cluster, groups, need, metadata.topics.get(need.name))
        except Denied:
            granted = False
        except BrokerError as error:
            by_hand = create_command(cluster.settings, need.name, 1, compacted=True)
            findings.append(
                _lacking(need, str(error), by_hand if need.kind == "topic" else _MEND_COORDINATOR)
            )
            continue
        findings.append(_right(cluster.settings, need, granted))
    return findings


def _credentials(settings: KafkaSettings) -> Iterator[Finding]:
    if settings.security_protocol == "SASL_PLAINTEXT" and settings.sasl_mechanism in ("PLAIN", "OAUTHBEARER"):
        fix = 'Use a TLS listener, with security_protocol = "SASL_SSL".'
        yield Finding("warning", "login", "The secret crosses the network unencrypted.", fix)
    if settings.cert_file and (certificate := read_certificate(settings.cert_file)):
        left = certificate.expires - datetime.now(UTC)
        if left < EXPIRY_NOTICE:
            when = f"{'expires' if left > timedelta() else 'expired'} on {certificate.expires:%Y-%m-%d}"
            yield Finding(
                "warning", "login", f"The client certificate {when}.", f"Renew {settings.cert_file}."
            )


def _cannot_connect(settings: KafkaSettings, error: BrokerError) -> Finding:
    if isinstance(error, LoginFailed):
        return Finding("failure", "login", str(error), "Correct [kafka], or the file that it names.")
    fix = f"Check that Kafka runs and listens for {settings.security_protocol} at {settings.bootstrap}."
    return Finding("failure", "connection", str(error), fix)


async def _connection(cluster: Cluster, nodes: dict[int, Address]) -> list[Finding]:
    """The bootstrap address may work while the addresses that brokers give for themselves do not."""
    settings = cluster.settings

    async def trouble(node: int, address: Address) -> Finding | None:
        try:
            await cluster.connections.ask(address, MetadataCall([]))
        except BrokerError as error:
            fix = (
                f"Start it, or make its advertised.listeners ({address}) an address that this host can reach."
            )
            return Finding("failure", f"broker {node}", str(error), fix)
        return None

    login = settings.security_protocol + (f" with {settings.sasl_mechanism}" if settings.uses_sasl else "")
    return [
        Finding("ok", "connection", f"Kafka at {settings.bootstrap} has {counted(len(nodes), 'broker')}."),
        Finding("ok", "login", f"{principal(settings)}, over {login}."),
        *filter(None, await asyncio.gather(*(trouble(*node) for node in sorted(nodes.items())))),
    ]


def _topics(
    settings: KafkaSettings, needs: Sequence[RequiredAccess], layouts: dict[str, TopicMetadata]
) -> Iterator[Finding]:
    """A topic that some feature would create may be absent."""
    creatable = {need.name for need in needs if need.access == "create"}
    essential_last = sorted(
        (need for need in needs if need.kind == "topic"), key=lambda need: not need.optional
    )
    for name, need in {need.name: need for need in essential_last}.items():
        if (layout := layouts.get(name)) is None:
            yield _lacking(need, "Kafka allows no such name.", "Use up to 249 letters, digits and . _ -")
        elif not layout.error:
            if leaderless := sorted(number for number, node in layout.leaders.items() if node < 0):
                message = (
                    f"No leader for {counted(len(leaderless), 'partition')}, from number {leaderless[0]}."
                )
                yield _lacking(need, message, "Start the brokers that hold them.")
        elif layout.error != TopicAuthorizationFailedError.errno and name not in creatable:
            command = create_command(settings, name, SUGGESTED_PARTITIONS, compacted=False)
            yield _lacking(need, "It does not exist. Correct the name, or create it.", command)


async def _granted(
    cluster: Cluster, groups: Groups, need: RequiredAccess, layout: TopicMetadata | None
) -> bool | None:
    """None where the broker does not tell."""
    if need.kind == "group":
        try:
            operations = (await groups.describe(need.name, operations=True)).operations
        except Unsupported:
            operations = None
    elif layout is None:
        return None
    elif need.access == "create":
        if layout.error:
            await request_creation(cluster, need.name, 1, compacted=True, validate_only=True)
        return True
    elif layout.error == TopicAuthorizationFailedError.errno:
        return False
    else:
        operations = layout.operations
    if need.access == "describe":
        return True
    return None if operations is None else bool(operations >> _BITS[_OPERATIONS[need.access]] & 1)


def _right(settings: KafkaSettings, need: RequiredAccess, granted: bool | None) -> Finding:
    operation = _OPERATIONS[need.access]
    if granted is False:
        message = f"{principal(settings)} lacks {operation}, for {need.feature}."
        return _lacking(need, message, grant_command(settings, Right(operation, need.kind, need.name)))
    told = "" if granted else " (assumed: the broker does not report rights)"
    return Finding("ok", f"{need.kind} {need.name}", f"{operation}, for {need.feature}{told}.")


def _lacking(need: RequiredAccess, message: str, fix: str) -> Finding:
    return Finding("warning" if need.optional else "failure", f"{need.kind} {need.name}", message, fix)
