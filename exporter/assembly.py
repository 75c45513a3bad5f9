"""The daemon's services, and who is given whom."""

from exporter.config import Config
from exporter.deadletters.service import DeadLetters
from exporter.maps import Maps
from exporter.monitor.service import Monitor
from exporter.salting.service import Salting
from exporter.service import Service
from exporter.traffic.service import Traffic
from exporter.validator.service import Validator
from geowatch.brokers import Broker


class Assembly:
    def __init__(self, config: Config, broker: Broker) -> None:
        self.monitor = Monitor(config, broker)
        self.validator = Validator(config, broker)
        self.traffic = Traffic(config, broker, self.monitor, self.validator)
        self.salting = Salting(config, broker, self.monitor, self.traffic)
        self.dead_letters = DeadLetters(config, broker, self.monitor, self.validator)
        self.monitor.hot_cell = self.traffic.hot_cell
        self.monitor.salted_set = self.salting.known
        # The validator comes first: if it refuses a reload for its areas, no service has changed yet.
        self.services: list[Service] = [
            self.validator,
            self.monitor,
            self.traffic,
            self.salting,
            self.dead_letters,
            Maps(config, broker, self.traffic, self.salting, self.validator),
        ]
