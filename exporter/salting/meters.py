"""Counts the events read out of order after a change that producers follow.

Under `rekey`, the validator service does that.
"""

import time
from collections.abc import Collection
from dataclasses import dataclass, field

from exporter.sampling.cells import TrafficView
from exporter.validator.handover.groups import by_number
from exporter.validator.handover.overtaken import OvertakenMeter
from exporter.validator.handover.protocol import GroupPositions
from exporter.validator.handover.status import MEASURED_GROUPS
from exporter.validator.handover.versions import changed_cells
from geowatch.api.handover import Overtaken
from geowatch.brokers import Broker, Denied
from geowatch.config.registry import RegistrySettings
from geowatch.config.rules import LIMIT, PARSE, RULES
from geowatch.keys.salted import SaltedSet

_NO_RULES = {rule: "off" for rule in RULES if rule not in (LIMIT, PARSE)}
"""Consumers read invalid events too, so every event that can be decoded counts."""


@dataclass
class _Measured:
    salted: SaltedSet
    meters: list[OvertakenMeter] = field(default_factory=list)


class ProducerMeters:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._topics: dict[str, _Measured] = {}

    def keep_only(self, topics: Collection[str]) -> None:
        self._topics = {topic: measured for topic, measured in self._topics.items() if topic in topics}

    def results(self, topic: str) -> list[Overtaken]:
        return [meter.result for meter in self._topics[topic].meters] if topic in self._topics else []

    async def update(
        self, view: TrafficView, salted: SaltedSet, registry: RegistrySettings | None, *, switched: bool
    ) -> None:
        """Read what the groups have committed since the last call. `switched`: no producer uses old keys."""
        measured = self._topics.setdefault(salted.topic, _Measured(salted))
        if measured.salted.version != salted.version:
            meters = await self._start(view, (measured.salted, salted), registry)
            measured = self._topics[salted.topic] = _Measured(salted, meters)
        for meter in measured.meters:
            if not meter.result.final:
                try:
                    await meter.update(await self._progress(salted.topic, meter.result.group), switched)
                except Denied:
                    meter.stop()

    async def _start(
        self, view: TrafficView, change: tuple[SaltedSet, SaltedSet], registry: RegistrySettings | None
    ) -> list[OvertakenMeter]:
        """Measure the groups with the most lag, unless the sampler cannot or may not read the events."""
        if view.layout is None or not view.watched.stream.sample or not changed_cells(*change):
            return []
        rules = view.layout.rules.model_copy(update={"rules": _NO_RULES, "required": ()})
        reading = [group for group in view.watched.outline.groups if group.verdict != "stopped"]
        meters = []
        for group in sorted(reading, key=lambda group: group.lag or 0)[-MEASURED_GROUPS:]:
            positions = (await self._progress(view.watched.topic.name, group.group)).groups[group.group]
            entity_field = view.watched.stream.entity_field
            meters.append(
                OvertakenMeter(self._broker, group.group, positions, change, rules, entity_field, registry)
            )
        return meters

    async def _progress(self, topic: str, group: str) -> GroupPositions:
        started = time.time()
        watermarks = by_number(await self._broker.watermarks([topic]), topic)
        commits = by_number(await self._broker.commits(group, [topic]), topic)
        ends = {number: marks.end_position for number, marks in watermarks.items()}
        return GroupPositions(
            started, ends, {group: {number: commit.position for number, commit in commits.items()}}
        )
