"""Checks that the cluster is reachable and grants what each feature needs. It changes nothing.

The broker reports the authorized operations, so no record is written to test them.
"""

import asyncio
import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from aiokafka.errors import TopicAuthorizationFailedError, TransactionalIdAuthorizationFailed

from geowatch.brokers.errors import BrokerError, Denied, LoginFailed, Unsupported
from geowatch.brokers.kafka.auth.aws import connect_statement, iam_statement
from geowatch.brokers.kafka.auth.principal import principal, read_certificate
from geowatch.brokers.kafka.client.admin import request_creation, state_replicas
from geowatch.brokers.kafka.client.cluster import Cluster
from geowatch.brokers.kafka.client.groups import Groups
from geowatch.brokers.kafka.errors import (
    Operation,
    Right,
    create_command,
    grant_command,
    transactional_prefix,
)
from geowatch.brokers.kafka.protocol.metadata import Address, MetadataCall, TopicMetadata
from geowatch.brokers.kafka.protocol.probes import ReplicasCall, TransactionProbe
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
_FIX_COORDINATOR = "Check that every partition of __consumer_offsets has a leader."
_OPERATION_BITS = {"Read": 3, "Write": 4, "Create": 5, "Describe": 8, "DescribeConfigs": 10}


async def diagnose(cluster: Cluster, groups: Groups, needs: Sequence[RequiredAccess]) -> list[Finding]:
    findings = [*_check_credentials(cluster.settings), *_iam_policy(cluster.settings.aws_region, needs)]
    try:
        metadata = await cluster.describe(
            {need.name for need in needs if need.kind == "topic"}, operations=True
        )
    except BrokerError as error:
        return [*findings, _cannot_connect(cluster.settings, error)]
    findings += await _check_brokers(cluster, metadata.nodes)
    findings += _check_topics(cluster.settings, needs, metadata.topics)
    findings += await _check_replicas(cluster, needs)
    for need in dict.fromkeys(needs):
        if need.kind == "transactional_id":
            need = replace(need, name=transactional_prefix(need.name))
        try:
            granted = await _is_granted(cluster, groups, need, metadata.topics.get(need.name))
        except Denied:
            granted = False
        except BrokerError as error:
            command = create_command(cluster.settings, need.name, 1, state_replicas(cluster))
            findings.append(_problem(need, str(error), command if need.kind == "topic" else _FIX_COORDINATOR))
            continue
        findings.append(_access_finding(cluster.settings, need, granted))
    return findings


def _check_credentials(settings: KafkaSettings) -> Iterator[Finding]:
    if settings.security_protocol == "SASL_PLAINTEXT" and settings.wire_mechanism in ("PLAIN", "OAUTHBEARER"):
        fix = 'Use a TLS listener, with security_protocol = "SASL_SSL".'
        yield Finding("warning", "login", "The secret crosses the network unencrypted.", fix)
    if settings.cert_file and (certificate := read_certificate(settings.cert_file)):
        left = certificate.expires - datetime.now(UTC)
        if left < EXPIRY_NOTICE:
            when = f"{'expires' if left > timedelta() else 'expired'} on {certificate.expires:%Y-%m-%d}"
            yield Finding(
                "warning", "login", f"The client certificate {when}.", f"Renew {settings.cert_file}."
            )


def _iam_policy(region: str | None, needs: Sequence[RequiredAccess]) -> Iterator[Finding]:
    """List what the IAM policy must allow. It comes first, since it helps most when the login fails."""
    if region is None:
        return
    yield Finding(
        "ok", "IAM policy", connect_statement(region, writes=any(need.access == "write" for need in needs))
    )
    for need in needs:
        name = transactional_prefix(need.name) if need.kind == "transactional_id" else need.name
        yield Finding("ok", "IAM policy", iam_statement(region, _OPERATIONS[need.access], need.kind, name))


def _cannot_connect(settings: KafkaSettings, error: BrokerError) -> Finding:
    if isinstance(error, LoginFailed):
        return Finding("failure", "login", str(error), "Correct [kafka], or the file that it names.")
    fix = f"Check that Kafka runs and listens for {settings.security_protocol} at {settings.bootstrap}."
    return Finding("failure", "connection", str(error), fix)


async def _check_brokers(cluster: Cluster, nodes: dict[int, Address]) -> list[Finding]:
    """Try each broker's advertised address, which may fail although the bootstrap address works."""
    settings = cluster.settings

    async def check(node: int, address: Address) -> Finding | None:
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
        *filter(None, await asyncio.gather(*(check(*node) for node in sorted(nodes.items())))),
    ]


def _check_topics(
    settings: KafkaSettings, needs: Sequence[RequiredAccess], layouts: dict[str, TopicMetadata]
) -> Iterator[Finding]:
    """Check that each topic exists and has leaders. One that a feature would create may be absent."""
    creatable = {need.name for need in needs if need.access == "create"}
    essential_last = sorted(
        (need for need in needs if need.kind == "topic"), key=lambda need: not need.optional
    )
    for name, need in {need.name: need for need in essential_last}.items():
        if (layout := layouts.get(name)) is None:
            yield _problem(need, "Kafka allows no such name.", "Use up to 249 letters, digits and . _ -")
        elif not layout.error:
            if leaderless := sorted(number for number, node in layout.leaders.items() if node < 0):
                message = (
                    f"No leader for {counted(len(leaderless), 'partition')}, from number {leaderless[0]}."
                )
                yield _problem(need, message, "Start the brokers that hold them.")
        elif layout.error != TopicAuthorizationFailedError.errno and name not in creatable:
            command = create_command(settings, name, SUGGESTED_PARTITIONS, None)
            yield _problem(need, "It does not exist. Correct the name, or create it.", command)


async def _check_replicas(cluster: Cluster, needs: Sequence[RequiredAccess]) -> list[Finding]:
    """Warn if a topic that geowatch keeps its state in has fewer replicas than the cluster allows."""
    findings, wanted = [], state_replicas(cluster)
    for name in dict.fromkeys(need.name for need in needs if need.access == "create" and wanted > 1):
        with contextlib.suppress(BrokerError):
            if 0 < (replicas := await cluster.ask_any(ReplicasCall(name))) < wanted:
                message = f"It has {counted(replicas, 'replica')}, so a lost broker can lose its records."
                fix = f"Raise its replication factor to {wanted} with kafka-reassign-partitions."
                findings.append(Finding("warning", f"topic {name}", message, fix))
    return findings


async def _is_granted(
    cluster: Cluster, groups: Groups, need: RequiredAccess, layout: TopicMetadata | None
) -> bool | None:
    """Return whether the permission is granted, or None if the broker does not report it."""
    if need.kind == "transactional_id":
        error = await cluster.ask_any(TransactionProbe(f"{need.name}check"))
        return bool(error != TransactionalIdAuthorizationFailed.errno)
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
    return None if operations is None else bool(operations >> _OPERATION_BITS[_OPERATIONS[need.access]] & 1)


def _access_finding(settings: KafkaSettings, need: RequiredAccess, granted: bool | None) -> Finding:
    operation = _OPERATIONS[need.access]
    if granted is False:
        message = f"{principal(settings)} lacks {operation}, for {need.feature}."
        return _problem(need, message, grant_command(settings, Right(operation, need.kind, need.name)))
    note = "" if granted else " (assumed: the broker does not report rights)"
    return Finding("ok", f"{need.kind} {need.name}", f"{operation}, for {need.feature}{note}.")


def _problem(need: RequiredAccess, message: str, fix: str) -> Finding:
    return Finding("warning" if need.optional else "failure", f"{need.kind} {need.name}", message, fix)
