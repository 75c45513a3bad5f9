"""The choice between the `[kafka]` and `[redis]` sections."""

from typing import Self

from pydantic import model_validator

from geowatch.config.kafka import KafkaSettings
from geowatch.config.redis import RedisSettings
from geowatch.config.section import Section


class BrokerSections(Section):
    kafka: KafkaSettings | None = None
    """The Kafka cluster. Give this section or `[redis]`. A key that the chosen protocol would ignore is an
    error."""
    redis: RedisSettings | None = None
    """The Redis server. Give this section or `[kafka]`."""

    @model_validator(mode="after")
    def _exactly_one(self) -> Self:
        if (self.kafka is None) == (self.redis is None):
            raise ValueError("name one broker: [kafka] with bootstrap, or [redis] with url")
        return self
