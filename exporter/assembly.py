"""The daemon's services, and who is given whom."""

from exporter.deadletters.service import DeadLetters
from exporter.maps import Maps
from exporter.monitor.service import Monitor
from exporter.runtime.daemon import Daemon
from exporter.runtime.service import Service
from exporter.salting.service import Salting
from exporter.sampling.service import Sampling
from exporter.validator.supervisor.service import Validator
from geowatch.brokers import Broker, BrokerSettings
from geowatch.config.daemon import Config
from geowatch.config.loader import Sources


class Assembly:
    def __init__(self, config: Config, broker: Broker) -> None:
        self.monitor = Monitor(config, broker)
        self.validator = Validator(config, broker)
        self.traffic = Sampling(config, broker, self.monitor, self.validator)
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


async def serve(sources: Sources, config: Config) -> None:
    async with BrokerSettings.of(config).connect() as broker:
        assembly = Assembly(config, broker)
        await Daemon(sources, config, assembly.services, assembly.monitor).run()
