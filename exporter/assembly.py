"""Builds the daemon's services. Each service calls only those that are built before it."""

from exporter.deadletters.service import DeadLetters
from exporter.history.service import HistoryService
from exporter.maps import Maps
from exporter.monitor.facts import Facts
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
        facts = Facts()
        self.monitor = Monitor(config, broker, facts)
        validator = Validator(config, broker, facts)
        self.sampling = Sampling(config, broker, self.monitor, validator, facts)
        salting = Salting(config, broker, self.monitor, validator, self.sampling, facts)
        dead_letters = DeadLetters(config, broker, self.monitor, validator)
        self.history = HistoryService(
            config, broker, self.monitor, validator, self.sampling, salting, dead_letters
        )
        # The validator comes first: if it refuses a reload for its areas, no service has changed yet.
        self.services: list[Service] = [
            validator,
            self.monitor,
            self.sampling,
            salting,
            dead_letters,
            self.history,
            Maps(config, broker, self.sampling, salting, validator),
        ]


async def serve(sources: Sources, config: Config) -> None:
    async with BrokerSettings.of(config).connect() as broker:
        assembly = Assembly(config, broker)
        await Daemon(sources, config, assembly.services, assembly.monitor).run()
