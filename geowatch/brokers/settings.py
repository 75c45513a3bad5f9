"""Connects to the broker that the settings name."""

from geowatch.brokers.interface import Broker
from geowatch.config.broker import BrokerSections
from geowatch.errors import BadInput


class BrokerSettings(BrokerSections):
    """A `[kafka]` or a `[redis]` section that can open its broker."""

    @staticmethod
    def of(config: BrokerSections) -> "BrokerSettings":
        """Take the `[kafka]` or `[redis]` section from a larger config."""
        return BrokerSettings(kafka=config.kafka, redis=config.redis)

    def broker_only(self) -> "BrokerSettings":
        """Return these settings without the fields that a subclass adds."""
        return self.of(self)

    def connect(self) -> Broker:
        """Make the broker. Only its own client library is imported."""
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
