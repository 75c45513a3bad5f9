"""The base class of the daemon's services."""

from collections.abc import Iterable

from prometheus_client import Metric

from exporter.http.route import Route
from geowatch.brokers import Broker, RequiredAccess
from geowatch.config.daemon import Config


class Service:
    """One part of the daemon. The constructor does no I/O, so that `--check` can call `needs`."""

    def __init__(self, config: Config, broker: Broker) -> None:
        self.config = config
        self.broker = broker

    async def start(self) -> None:
        """Load local files before the daemon is ready.

        An error ends the daemon. Do not wait for the broker.
        """

    async def run(self) -> None:
        """Work until cancelled. Handle broker errors here; after any other error, `run` is called again."""

    async def stop(self) -> None:
        """Finish current work. This is called after `run` is cancelled and before the broker closes."""

    async def reload(self, config: Config) -> None:
        """Apply a new config. Its broker and listening address are the same as before."""
        self.config = config

    def metrics(self) -> Iterable[Metric]:
        """Build the metrics from memory. This is called after each poll."""
        return ()

    def routes(self) -> Iterable[Route]:
        return ()

    def needs(self) -> Iterable[RequiredAccess]:
        """Return the broker permissions that this service needs with its config."""
        return ()
