"""The commands that an administrator runs to grant a right or make a topic."""

import shlex
from typing import Literal, NamedTuple

from geowatch.brokers.kafka.identity import principal
from geowatch.brokers.kafka.settings import KafkaSettings

Operation = Literal["Describe", "DescribeConfigs", "Read", "Write", "Create", "Delete"]


class Right(NamedTuple):
    operation: Operation
    kind: Literal["topic", "group"]
    name: str


def _tool(name: str, settings: KafkaSettings) -> list[str]:
    login = [] if settings.security_protocol == "PLAINTEXT" else ["--command-config", "admin.properties"]
    return [name, "--bootstrap-server", settings.bootstrap, *login]


def grant_command(settings: KafkaSettings, right: Right) -> str:
    allow = ["--add", "--allow-principal", principal(settings), "--operation", right.operation]
    return shlex.join([*_tool("kafka-acls", settings), *allow, f"--{right.kind}", right.name])


def create_command(settings: KafkaSettings, topic: str, partitions: int, compacted: bool) -> str:
    policy = ["--config", "cleanup.policy=compact"] if compacted else []
    create = ["--create", "--topic", topic, "--partitions", str(partitions), *policy]
    return shlex.join([*_tool("kafka-topics", settings), *create])
