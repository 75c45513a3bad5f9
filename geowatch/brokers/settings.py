"""Connects to the broker that the settings name."""

from geowatch.brokers.interface import Broker
from geowatch.config.broker import BrokerSections
from geowatch.errors import BadInput


class BrokerSettings(BrokerSections):
    """A `[kafka]` or a `[redis]` section that can open its broker."""

    @staticmethod
    def of(config: BrokerSections) -> "BrokerSettings":
        """The broker's sections of a larger config."""
        return BrokerSettings(kafka=config.kafka, redis=config.redis)

    def broker_only(self) -> "BrokerSettings":
        """These two sections, without whatever a subclass adds."""
        return self.of(self)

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
