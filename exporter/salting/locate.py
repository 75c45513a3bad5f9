"""From a point to its key, its partition, and the lag that waits there."""

from collections.abc import Callable, Sequence

from exporter.monitor.snapshot import WatchedTopic
from geowatch.api.cells import Cells
from geowatch.api.salting import Destination, Spot
from geowatch.config.validator import ValidatorSettings
from geowatch.errors import Unavailable
from geowatch.keys.partitioners import PARTITIONERS
from geowatch.keys.salted import Entry, SaltedSet, entry_keys, salted_key
from geowatch.spatial.grids import GRIDS


def cell_at(spot: Spot, sampled: Cells) -> str:
    if sampled.source == "payload":
        raise Unavailable(f"The keys of {sampled.topic} are not cells, so a point has no one partition.")
    if sampled.scheme is None or sampled.resolution is None:
        raise Unavailable(
            f"No key of {sampled.topic} has been seen to be a cell: try again once it has traffic."
        )
    return GRIDS[sampled.scheme].cell(spot.lat, spot.lon, sampled.resolution)


def keying_topics(topic: str, validator: ValidatorSettings | None) -> list[str]:
    """The topics whose sets shape this topic's keys, the one with the last word first."""
    if validator is None or topic != validator.output_topic:
        return [topic]
    return [topic, validator.input_topic] if validator.rekey else [validator.input_topic]


def keys_at(
    spot: Spot, cell: str, sets: Sequence[SaltedSet], bare_key: Callable[[str], bytes]
) -> list[bytes]:
    entry = next(filter(None, (salted.by_cell().get(cell) for salted in sets)), None)
    if entry is None:
        return [bare_key(cell)]
    if entry.by == "entity" and spot.entity is None:
        return list(dict.fromkeys(entry_keys(entry)))
    return [salted_key(entry, spot.entity, _fine(spot, entry))]


def _fine(spot: Spot, entry: Entry) -> str | None:
    h3 = GRIDS["h3"]
    return h3.cell(spot.lat, spot.lon, (h3.size_of(entry.cell) or 0) + 1) if entry.by == "child" else None


def destinations(keys: list[bytes], sampled: Cells, watched: WatchedTopic) -> list[Destination]:
    """A key has one for each partition that the topic's partitioners send it to."""
    count = len(watched.topic.partitions)
    found = []
    for key in keys:
        text = key.decode() if key.isascii() and key.decode().isprintable() else f"0x{key.hex()}"
        numbers = sorted({PARTITIONERS[name](key, count) for name in sampled.partitioners or ()})
        found += [Destination(key=text, partition=number, lags=_lags(watched, number)) for number in numbers]
        if not numbers:
            found.append(Destination(key=text, partition=None))
    return found


def _lags(watched: WatchedTopic, number: int) -> dict[str, int | None]:
    return {
        group.group: next((one.lag for one in group.partitions if one.partition == number), None)
        for group in watched.state.groups
    }
