"""Browses and replays the configured dead-letter topics."""

from exporter.config import Config
from exporter.monitor.service import Monitor
from exporter.service import Service
from exporter.validator.service import Validator
from geowatch.brokers import Broker


class DeadLetters(Service):
    def __init__(self, config: Config, broker: Broker, monitor: Monitor, validator: Validator) -> None:
        super().__init__(config, broker)
        self._monitor = monitor
        self._validator = validator
