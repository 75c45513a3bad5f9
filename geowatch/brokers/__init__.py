"""One small interface in the domain's words, with Kafka and Redis Streams behind it."""

from geowatch.brokers.choice import BrokerSettings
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
from geowatch.brokers.interface import Batch, Broker, Relay
from geowatch.brokers.types import (
    Commit,
    Finding,
    Headers,
    Log,
    Membership,
    Need,
    Outgoing,
    Partition,
    Record,
    Run,
    Topic,
    TopicLimits,
    Waiting,
    Written,
)

__all__ = [
    "Batch",
    "Broker",
    "BrokerDown",
    "BrokerError",
    "BrokerSettings",
    "Commit",
    "Denied",
    "Finding",
    "Headers",
    "Log",
    "LoginFailed",
    "Membership",
    "Need",
    "NoSuchTopic",
    "Outgoing",
    "Partition",
    "Record",
    "Refused",
    "Relay",
    "Run",
    "TooLarge",
    "Topic",
    "TopicLimits",
    "Unsupported",
    "Waiting",
    "Written",
]
