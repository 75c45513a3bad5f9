"""Reads a topic's latest records and decodes them, for the commands that look at live events."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from geowatch.brokers import Broker, BrokerSettings, Record
from geowatch.config.fields import FieldPaths
from geowatch.config.registry import RegistrySettings
from geowatch.config.rules import RuleSettings
from geowatch.errors import BadInput, Unavailable
from geowatch.feed.events import Event
from geowatch.feed.rows import with_offset
from geowatch.text import printable
from geowatch.validation.codecs.decoder import Decoder
from geowatch.validation.detection import DecodedEvent, detect_layout
from geowatch.validation.fields import find, id_text, read_time
from geowatch.validation.position import position_of
from geowatch.validation.rules import InvalidEvent

_EVENTS_TO_DETECT = 500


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


def decode_records(records: Iterable[Record], decoder: Decoder) -> DecodedRecords:
    """Decode the values. It may wait for the schema registry, so the daemon calls it in a thread."""
    events, problem, registry_is_down = [], None, False
    for record in records:
        fields = None
        try:
            if not registry_is_down:
                fields = decoder.decode(record.value, record.headers)
        except InvalidEvent as error:
            problem = f"The values cannot be decoded: {error.failure.reason}."
        except Unavailable as error:
            problem, registry_is_down = str(error), True
        events.append(DecodedEvent(record.key, fields if isinstance(fields, dict) else {}))
    return DecodedRecords(events, None if any(event.fields for event in events) else problem)


class TopicEvents(NamedTuple):
    events: list[Event]
    skipped: int
    """The records that have no position."""
    partitions: int
    notes: list[str]


async def read_topic(
    settings: BrokerSettings,
    topic: str,
    count: int,
    paths: FieldPaths,
    defaults: RuleSettings,
    entity_field: str | None,
    registry: RegistrySettings | None,
) -> TopicEvents:
    """Read about `count` of a topic's latest events. An event without a time gets its record's."""
    async with settings.connect() as broker:
        found = (await broker.topics([topic])).get(topic)
        if found is None:
            raise BadInput(f"The broker shows no topic {printable(topic)}: check the name.")
        records = [record for run in (await latest_records(broker, topic, count)).values() for record in run]
    decoded = decode_records(records, Decoder(paths.rules(defaults), registry))
    layout = detect_layout(
        decoded.readable[:: len(records) // _EVENTS_TO_DETECT + 1], paths, defaults, entity_field
    )
    events = []
    for record, (_, fields) in zip(records, decoded.events, strict=True):
        if position := position_of(fields, layout.rules):
            time = read_time(find(fields, layout.rules.ts_field)) or read_time(record.timestamp_ms)
            entity = id_text(find(fields, layout.entity_field)) if layout.entity_field else None
            events.append(
                Event(0, position[1], position[0], with_offset(time), None, entity, layout.entity_field, b"")
            )
    notes = [decoded.problem] if decoded.problem else list(layout.notes())
    return TopicEvents(events, len(records) - len(events), len(found.partitions), notes)
