"""What the daemon asks of each of its parts."""

from collections.abc import Iterable

from prometheus_client import Metric

from exporter.http.route import Route
from geowatch.brokers import Broker, RequiredAccess
from geowatch.config.daemon import Config


class Service:
    """Making a service does no I/O, so that `--check` can ask it for its needs."""

    def __init__(self, config: Config, broker: Broker) -> None:
        self.config = config
        self.broker = broker

    async def start(self) -> None:
        """Load local files, before the daemon reports ready. An error ends it; never wait for the broker."""

    async def run(self) -> None:
        """Background work, until cancelled. It rides out broker errors; after any other it is run again."""

    async def stop(self) -> None:
        """Finish what is in hand. Called after `run` is cancelled and before the broker closes."""

    async def reload(self, config: Config) -> None:
        """Take up a new config, whose broker and listening address are unchanged."""
        self.config = config

    def metrics(self) -> Iterable[Metric]:
        """Built afresh after each poll, from memory."""
        return ()

    def routes(self) -> Iterable[Route]:
        return ()

    def needs(self) -> Iterable[RequiredAccess]:
        """The rights that this service uses with this config."""
        return ()
