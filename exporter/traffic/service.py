"""Samples the watched topics, and answers what their traffic is made of and how to even it out."""

from collections.abc import Mapping, Sequence

from exporter.config import Config
from exporter.monitor.service import HotCell, Monitor
from exporter.service import Service
from exporter.validator.service import Validator
from geowatch.api.cells import Cells
from geowatch.api.plan import Plan, Require
from geowatch.api.salting import Crowd, EntryAdoption, Promotion
from geowatch.brokers import Broker, Partition
from geowatch.routing.salted import Entry, SaltedSet


class Traffic(Service):
    def __init__(self, config: Config, broker: Broker, monitor: Monitor, validator: Validator) -> None:
        super().__init__(config, broker)
        self._monitor = monitor
        self._validator = validator

    def hot_cell(self, partition: Partition) -> HotCell | None:
        """From memory, quickly."""
        return None

    def place(self, lat: float, lon: float) -> str:
        raise NotImplementedError

    async def cells(self, topic: str, limit: int, partition: int | None = None) -> Cells:
        raise NotImplementedError

    async def plan(self, current: SaltedSet, require: Require | None = None) -> Plan:
        """Leaves `groups`, `costs` and `downstream` to the caller, as `preview` does."""
        raise NotImplementedError

    async def preview(
        self,
        current: SaltedSet,
        *,
        entries: Sequence[Entry] = (),
        promote: Mapping[str, Promotion] | None = None,
        removals: Sequence[str] = (),
        crowd: Crowd | None = None,
        partitions: int | None = None,
    ) -> Plan:
        """Predict `entries` as given, with salts chosen for `promote` and `crowd`.

        `partitions` predicts for a topic of that size that gets the same keys.
        """
        raise NotImplementedError

    async def adoption(self, current: SaltedSet) -> list[EntryAdoption]:
        """Measured on traffic since each entry's `when`. Leaves `flag` to the caller."""
        raise NotImplementedError
