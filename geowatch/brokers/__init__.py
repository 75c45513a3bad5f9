"""Gives one interface to Kafka and Redis Streams."""

from geowatch.brokers.consumer import ConsumerEvents, ConsumerOptions, GroupConsumer
from geowatch.brokers.deprecated import Log, Need, Outgoing, Run, Waiting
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
from geowatch.brokers.interface import Broker
from geowatch.brokers.settings import BrokerSettings
from geowatch.brokers.types import (
    Batch,
    Commit,
    FetchResult,
    Finding,
    Headers,
    HeadRecord,
    Membership,
    OpenTransaction,
    Partition,
    ProducerRecord,
    Record,
    RequiredAccess,
    Topic,
    TopicLimits,
    Watermarks,
    Written,
)

Relay = GroupConsumer  # deprecated

__all__ = [
    "Batch",
    "Broker",
    "BrokerDown",
    "BrokerError",
    "BrokerSettings",
    "Commit",
    "ConsumerEvents",
    "ConsumerOptions",
    "Denied",
    "FetchResult",
    "Finding",
    "GroupConsumer",
    "HeadRecord",
    "Headers",
    "Log",
    "LoginFailed",
    "Membership",
    "Need",
    "NoSuchTopic",
    "OpenTransaction",
    "Outgoing",
    "Partition",
    "ProducerRecord",
    "Record",
    "Refused",
    "Relay",
    "RequiredAccess",
    "Run",
    "TooLarge",
    "Topic",
    "TopicLimits",
    "Unsupported",
    "Waiting",
    "Watermarks",
    "Written",
]
