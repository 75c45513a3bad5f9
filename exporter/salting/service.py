"""Keeps the salted sets, and changes them."""

from exporter.config import Config
from exporter.monitor.service import Monitor
from exporter.service import Service
from exporter.traffic.service import Traffic
from geowatch.brokers import Broker
from geowatch.routing.salted import SaltedSet


class Salting(Service):
    def __init__(self, config: Config, broker: Broker, monitor: Monitor, traffic: Traffic) -> None:
        super().__init__(config, broker)
        self._monitor = monitor
        self._traffic = traffic

    def known(self, topic: str) -> SaltedSet | None:
        """The set as last read, from memory; None until it has been read."""
        return None
