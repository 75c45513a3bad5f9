"""The embedded broker as a test backend."""

from geowatch.brokers import BrokerSettings
from geowatch.demo.embedded import EmbeddedBroker


class Embedded(EmbeddedBroker):
    def __init__(self, brokers=1):
        super().__init__(brokers)
        self.settings = BrokerSettings(kafka={"bootstrap": self.bootstrap})
        self.config = f'[kafka]\nbootstrap = "{self.bootstrap}"\n'
