"""Translates aiokafka's errors and Kafka's error codes into one line that says what to do."""

import os
import shlex
import socket
import ssl
from typing import Literal, NamedTuple

from aiokafka import errors as kafka

from geowatch.brokers.errors import (
    BrokerDown,
    BrokerError,
    Denied,
    LoginFailed,
    NoSuchTopic,
    Refused,
    TooLarge,
    Unsupported,
)
from geowatch.brokers.kafka.auth.aws import iam_statement
from geowatch.brokers.kafka.auth.principal import principal
from geowatch.config.kafka import KafkaSettings
from geowatch.text import printable

Operation = Literal["Describe", "DescribeConfigs", "Read", "Write", "Create", "Delete"]

INVALID_RECORD = 87

_TOO_LARGE = (kafka.MessageSizeTooLargeError, kafka.RecordListTooLargeError, kafka.RecordTooLargeError)
_REFUSED = (kafka.CorruptRecordException, kafka.InvalidTimestampError, kafka.UnsupportedForMessageFormatError)
_UNSUPPORTED = (kafka.IncompatibleBrokerVersion, kafka.UnsupportedVersionError, NotImplementedError)


class Right(NamedTuple):
    operation: Operation
    kind: Literal["topic", "group", "transactional_id"]
    name: str


def _tool(name: str, settings: KafkaSettings) -> list[str]:
    login = [] if settings.security_protocol == "PLAINTEXT" else ["--command-config", "admin.properties"]
    return [name, "--bootstrap-server", settings.bootstrap, *login]


def grant_command(settings: KafkaSettings, right: Right) -> str:
    if settings.aws_region is not None:
        return f"in the IAM policy, allow {iam_statement(settings.aws_region, *right)}"
    allow = ["--add", "--allow-principal", principal(settings), "--operation", right.operation]
    pattern = ["--resource-pattern-type", "prefixed"] if right.kind == "transactional_id" else []
    resource = [f"--{right.kind.replace('_', '-')}", right.name]
    return shlex.join([*_tool("kafka-acls", settings), *pattern, *allow, *resource])


def transactional_prefix(group: str) -> str:
    """Return the start of every transactional id of a group's members."""
    return f"{group}."


def create_command(settings: KafkaSettings, topic: str, partitions: int, state_replicas: int | None) -> str:
    """Return the command that creates a topic. With `state_replicas`, the topic is compacted."""
    create = ["--create", "--topic", topic, "--partitions", str(partitions)]
    if state_replicas is not None:
        create += ["--replication-factor", str(state_replicas)] if state_replicas > 1 else []
        create += ["--config", "cleanup.policy=compact"]
    return shlex.join([*_tool("kafka-topics", settings), *create])


def translate(
    error: BaseException | int,
    settings: KafkaSettings,
    *,
    topic: str | None = None,
    group: str | None = None,
    operation: Operation = "Describe",
    address: str | None = None,
) -> BrokerError:
    """Translate an exception or an error code. Raise the result `from None`: causes can hold secrets."""
    where = f"Kafka at {address or settings.bootstrap}"
    if isinstance(error, BrokerError):
        return error
    if error == INVALID_RECORD:
        return Refused(
            f"{where} refuses a record for topic {topic} (INVALID_RECORD): check its timestamp and its key."
        )
    if isinstance(error, int):
        error = kafka.for_code(error)()
        assert isinstance(error, BaseException)
    if isinstance(error, kafka.GroupAuthorizationFailedError):
        return denied(settings, Right(operation, "group", group or "GROUP"))
    if isinstance(error, kafka.TopicAuthorizationFailedError):
        return denied(settings, Right(operation, "topic", topic or "TOPIC"))
    if isinstance(error, kafka.ClusterAuthorizationFailedError):
        return Denied(
            f"{principal(settings)} lacks a right on the cluster for {operation}: ask its administrator."
        )
    if isinstance(error, kafka.UnknownTopicOrPartitionError | kafka.InvalidTopicError):
        return missing(topic or "")
    if isinstance(error, _TOO_LARGE):
        return TooLarge(f"A record is too large for topic {topic}: raise the topic's max.message.bytes.")
    if isinstance(error, _REFUSED):
        return Refused(f"{where} refuses records for topic {topic}: {_error_name(error)}.")
    if isinstance(error, _UNSUPPORTED):
        return Unsupported(f"{where} does not support this request.")
    return _login_failure(error, settings, where) or BrokerDown(f"{where} {_connection_problem(error)}.")


def denied(settings: KafkaSettings, right: Right) -> Denied:
    lack = f"{principal(settings)} lacks {right.operation} on {right.kind} {right.name}"
    return Denied(printable(f"{lack}. Grant it: {grant_command(settings, right)}"))


def missing(topic: str, partition: int | None = None) -> NoSuchTopic:
    what = "does not exist" if partition is None else f"has no partition {partition}"
    return NoSuchTopic(f"Topic {printable(topic, 260)} {what}: check the name, or create it.")


def _root_cause(error: BaseException) -> BaseException:
    while isinstance(error, kafka.KafkaError) and error.__cause__ is not None:
        error = error.__cause__
    return error


def _login_failure(error: BaseException, settings: KafkaSettings, where: str) -> LoginFailed | None:
    error = _root_cause(error)
    if isinstance(error, ssl.SSLCertVerificationError):
        why = error.verify_message.rstrip(".")
        if "mismatch" in why:
            return LoginFailed(
                f"{where} has a certificate for another name ({why}): connect by a name that it lists."
            )
        return LoginFailed(
            f"{where} has a certificate that is not trusted ({why}): set ca_file to the CA that signed it."
        )
    if isinstance(error, ssl.SSLError):
        why = (error.reason or "no reason given").lower().replace("_", " ")
        return LoginFailed(
            f"{where} ended the TLS handshake ({why}): check security_protocol, cert_file and key_file."
        )
    if isinstance(error, kafka.UnsupportedSaslMechanismError):
        return LoginFailed(f"{where} does not offer {settings.sasl_mechanism}: set another sasl_mechanism.")
    if isinstance(error, kafka.IllegalSaslStateError):
        return LoginFailed(f"{where} accepts no SASL login on this port: check security_protocol.")
    if isinstance(error, kafka.SaslAuthenticationFailed | kafka.AuthenticationFailedError):
        return login_refused(settings, where)
    return None


def login_refused(settings: KafkaSettings, where: str) -> LoginFailed:
    if settings.aws_region is not None:
        return LoginFailed(
            f"{where} refused the IAM login: check the keys, aws_region and kafka-cluster:Connect."
        )
    if settings.token_file is not None:
        return LoginFailed(f"{where} refused the token in {settings.token_file}: it may have expired.")
    if settings.token_url is not None:
        return LoginFailed(f"{where} refused the token from {settings.token_url}: check token_scope.")
    login = f"the {settings.sasl_mechanism} login of {settings.username}"
    return LoginFailed(
        f"{where} refused {login}: check username and the password in {settings.password_file}."
    )


def _connection_problem(error: BaseException) -> str:
    error = _root_cause(error)
    if isinstance(error, TimeoutError | kafka.RequestTimedOutError | kafka.KafkaTimeoutError):
        return "did not answer in time"
    if isinstance(error, socket.gaierror):
        return "cannot be reached: its name does not resolve"
    if isinstance(error, OSError):
        return f"cannot be reached: {os.strerror(error.errno).lower() if error.errno else 'no connection'}"
    if isinstance(error, EOFError | kafka.KafkaConnectionError | kafka.NodeNotReadyError):
        return "dropped the connection"
    return f"cannot serve the request now: {_error_name(error)}"


def _error_name(error: BaseException) -> str:
    """Return only the kind of error, because its text may quote a request."""
    return str(getattr(error, "message", type(error).__name__))
