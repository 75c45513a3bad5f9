"""The config sections that choose a broker."""

from typing import Self

from pydantic import model_validator

from geowatch.brokers.interface import Broker
from geowatch.brokers.kafka.settings import KafkaSettings
from geowatch.brokers.redis.settings import RedisSettings
from geowatch.errors import BadInput
from geowatch.settings import Section


class BrokerSettings(Section):
    kafka: KafkaSettings | None = None
    redis: RedisSettings | None = None

    @model_validator(mode="after")
    def _exactly_one(self) -> Self:
        if (self.kafka is None) == (self.redis is None):
            raise ValueError("name one broker: [kafka] with bootstrap, or [redis] with url")
        return self

    def broker_only(self) -> "BrokerSettings":
        """These two sections, without whatever a subclass adds."""
        return BrokerSettings(kafka=self.kafka, redis=self.redis)

    def connect(self) -> Broker:
        """Load the one client library that is needed."""
        if self.kafka is not None:
            from geowatch.brokers.kafka.broker import KafkaBroker

            return KafkaBroker(self.kafka)
        assert self.redis is not None
        try:
            from geowatch.brokers.redis.broker import RedisBroker
        except ModuleNotFoundError as error:
            if error.name != "redis":
                raise
            raise BadInput("Redis needs an extra: pip install 'geowatch-streams[redis]'.") from None
        return RedisBroker(self.redis)
