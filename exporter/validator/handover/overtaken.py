"""Counts the events that a group reads out of order after a change of the salted set.

It reads what the group has committed since the last look. An event is overtaken if it took its cell's old
route, and the group has already committed an event of the same entity that took the new route.
"""

import asyncio
from collections.abc import Iterator, Mapping

from h3.api.basic_int import latlng_to_cell

from exporter.validator.handover.groups import for_each
from exporter.validator.handover.protocol import GroupPositions
from exporter.validator.handover.versions import changed_cells, find_cell
from geowatch.api.handover import Overtaken
from geowatch.brokers import Broker, Partition, Record
from geowatch.config.registry import RegistrySettings
from geowatch.config.rules import RuleSettings
from geowatch.keys.salted import Entry, SaltedSet, salt_index
from geowatch.keys.spelling import CellKey
from geowatch.validation.checker import Checker

MAX_RECORDS = 500_000
"""A measurement that has read this many records ends, and its count is a lower bound."""
_CHECKED_TOGETHER = 1000

OrderKey = tuple[str, str | None, int | None]
"""What must stay in order: a cell, an entity in it, and the sub-area if the cell is split."""


class OvertakenMeter:
    """Measures one change for one group, from the group's position when the meter is made."""

    def __init__(
        self,
        broker: Broker,
        group: str,
        positions: Mapping[int, int],
        change: tuple[SaltedSet, SaltedSet],
        rules: RuleSettings,
        entity_field: str | None,
        registry: RegistrySettings | None = None,
    ) -> None:
        old, new = change
        self._broker, self._topic = broker, new.topic
        self._positions = dict(positions)
        self._cells, self._old, self._new = changed_cells(old, new), old.by_cell(), new.by_cell()
        self._checker = Checker(rules, entities=True, entity_field=entity_field, registry=registry)
        self._has_entities = entity_field is not None
        self._on_new_route: set[OrderKey] = set()
        self._fence: Mapping[int, int] | None = None
        self._budget = MAX_RECORDS
        self._checking = asyncio.Lock()
        """A checker serves one thread at a time."""
        self.result = Overtaken(version=new.version, group=group, events=0, final=False)

    def stop(self) -> None:
        """End the measurement, if it has not ended, and free its memory."""
        if not self.result.final:
            self.result = self.result.model_copy(update={"final": True, "complete": False})
        self._on_new_route.clear()

    async def update(self, progress: GroupPositions, switched: bool) -> None:
        """`switched` says that nothing has been written by the old routes since before `progress` began."""
        positions = progress.groups.get(self.result.group)
        if positions is None:
            self.stop()
            return
        overtaken, on_new_route = 0, set[OrderKey]()
        for counted, found in await for_each(lambda number: self._read(number, positions[number]), positions):
            overtaken += counted
            on_new_route |= found
        if self.result.final:
            return
        # Nothing is kept before all reads have succeeded, so that a retry counts no event twice.
        self._positions |= {number: max(end, self._positions[number]) for number, end in positions.items()}
        self._on_new_route |= on_new_route
        if switched and self._fence is None:
            self._fence = progress.ends
        fence = self._fence
        passed = fence is not None and all(end >= fence.get(number, 0) for number, end in positions.items())
        final = passed and self._budget > 0
        self.result = self.result.model_copy(
            update={"events": self.result.events + overtaken, "final": final}
        )
        if final or self._budget <= 0:
            self.stop()

    async def _read(self, number: int, end: int) -> tuple[int, set[OrderKey]]:
        """Read a partition up to a commit. Return the overtaken events, and what took the new route."""
        position, records = self._positions.setdefault(number, end), list[Record]()
        overtaken, on_new_route = 0, set[OrderKey]()
        while position < end and self._budget > 0:
            fetched = await self._broker.read(Partition(self._topic, number), position)
            records += [record for record in fetched.records if record.position < end]
            position = fetched.next_position if fetched.next_position > position else end
            if position >= end or len(records) >= _CHECKED_TOGETHER:
                self._budget -= len(records)
                async with self._checking:
                    found = await asyncio.to_thread(list, self._classify(records))
                on_new_route.update(key for key, is_new in found if is_new)
                overtaken += sum(key in self._on_new_route for key, is_new in found if not is_new)
                records = []
        return overtaken, on_new_route

    def _classify(self, records: list[Record]) -> Iterator[tuple[OrderKey, bool]]:
        """Yield the order key of each event whose route has changed, and whether it took the new route."""
        keys = {key: find_cell(key, self._cells) for key in {record.key for record in records}}
        changed = [(key, record) for record in records if (key := keys[record.key])]
        outcomes = self._checker.check(
            [record.value for _, record in changed], [record.headers for _, record in changed]
        )
        for (key, _), outcome in zip(changed, outcomes, strict=True):
            if outcome.failure is not None:
                continue
            old, new, fine = self._old.get(key.cell), self._new.get(key.cell), None
            if outcome.position and any(entry and entry.by == "child" for entry in (old, new)):
                fine = latlng_to_cell(*reversed(outcome.position), key.size + 1)
            took_old, took_new = (_follows(key, entry, outcome.entity, fine) for entry in (old, new))
            if not (took_old and took_new):
                entity = outcome.entity if self._has_entities else None
                yield (key.cell, entity, fine), took_new if new else not took_old


def _follows(key: CellKey, entry: Entry | None, entity: str | None, fine: int | None) -> bool:
    """Whether the entry gives an event this key."""
    if entry is None:
        return False
    return (key.separator, key.salt) == (entry.separator, entry.salts[salt_index(entry, entity, fine)])
