"""Reads a topic's latest records and decodes them, for the commands that look at live events."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from geowatch.brokers import Broker, Record
from geowatch.config.rules import RuleSettings
from geowatch.errors import Unavailable
from geowatch.validation.codecs.json import parse
from geowatch.validation.detection import DecodedEvent
from geowatch.validation.rules import InvalidEvent


async def latest_records(
    broker: Broker, topic: str, count: int, max_partitions: int | None = None
) -> dict[int, list[Record]]:
    """Read about `count` of the newest records, by partition. It joins no group.

    Each partition gives its share of the records that the topic holds, so the result has the topic's skew.
    """
    watermarks = await broker.watermarks([topic])
    sizes = {partition: marks.end - marks.start for partition, marks in watermarks.items()}
    largest = sorted(filter(sizes.__getitem__, sizes), key=sizes.__getitem__, reverse=True)[:max_partitions]
    total = sum(sizes[partition] for partition in largest)
    latest: dict[int, list[Record]] = {}
    for partition in largest:
        wanted = math.ceil(count * sizes[partition] / total)
        floor, before = watermarks[partition].start_position, watermarks[partition].end_position
        records: list[Record] = []
        while len(records) < wanted and before > floor:
            read = await broker.read_back(partition, floor, before, wanted - len(records))
            records += read.records
            before = read.next_position
        if records:
            latest[partition.number] = records
    return latest


class DecodedRecords(NamedTuple):
    events: list[DecodedEvent]
    """One for each record. A value that cannot be decoded has no fields."""
    problem: str | None
    """Why no value could be decoded. None if any could."""

    @property
    def readable(self) -> list[DecodedEvent]:
        return [event for event in self.events if event.fields]


def decode_records(records: Iterable[Record], rules: RuleSettings) -> DecodedRecords:
    """Decode the values. It may wait for the schema registry, so the daemon calls it in a thread."""
    events, problem, registry_is_down = [], None, False
    for record in records:
        fields = None
        try:
            if not registry_is_down:
                fields = parse(record.value, rules)
        except InvalidEvent as error:
            problem = f"The values cannot be decoded: {error.failure.reason}."
        except Unavailable as error:
            problem, registry_is_down = str(error), True
        events.append(DecodedEvent(record.key, fields if isinstance(fields, dict) else {}))
    return DecodedRecords(events, None if any(event.fields for event in events) else problem)
