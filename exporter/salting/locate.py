"""Finds a point's key, its partition, and the lag on that partition."""

from collections.abc import Callable, Collection, Sequence

from exporter.monitor.snapshot import WatchedTopic
from exporter.sampling.cells import TrafficView
from geowatch.analysis.planning.loads import Hashing, SaltChoice
from geowatch.api.salting import Destination, Location, Spot
from geowatch.errors import Unavailable
from geowatch.keys.partitioners import PARTITIONERS
from geowatch.keys.salted import SaltedSet, entry_keys, salted_key
from geowatch.spatial.grids import GRIDS


def locate(spot: Spot, view: TrafficView, sets: Sequence[SaltedSet], rekeyed: bool) -> Location:
    """`sets` are the salted sets that decide the topic's keys, in order of priority."""
    topic, traffic = view.watched.topic.name, view.traffic
    if traffic.source == "payload":
        raise Unavailable(f"The keys of {topic} are not cells, so a point has no one partition.")
    if traffic.grid is None or traffic.size is None:
        raise Unavailable(f"No key of {topic} has been seen to be a cell: try again once it has traffic.")
    cell = GRIDS[traffic.grid].cell(spot.lat, spot.lon, traffic.size)
    hashing, entry = Hashing.of(traffic, rekeyed), sets[0].by_cell().get(cell) if sets else None
    partitioners = hashing.placing(SaltChoice.of(entry) if entry else None) if hashing else ()
    destinations = _destinations(keys_at(spot, cell, sets, traffic.bare_key), partitioners, view.watched)
    return Location(
        topic=topic, cell=cell, place=view.places.name(spot.lat, spot.lon), destinations=destinations
    )


def keys_at(
    spot: Spot, cell: str, sets: Sequence[SaltedSet], bare_key: Callable[[str], bytes]
) -> list[bytes]:
    entry = next(filter(None, (salted.by_cell().get(cell) for salted in sets)), None)
    if entry is None:
        return [bare_key(cell)]
    if entry.by == "entity" and spot.entity is None:
        return list(dict.fromkeys(entry_keys(entry)))
    h3 = GRIDS["h3"]
    child = h3.cell(spot.lat, spot.lon, (h3.size_of(cell) or 0) + 1) if entry.by == "child" else None
    return [salted_key(entry, spot.entity, child)]


def _destinations(
    keys: list[bytes], partitioners: Collection[str], watched: WatchedTopic
) -> list[Destination]:
    """List each partition to which one of the partitioners sends one of the keys."""
    count = len(watched.topic.partitions)
    found = []
    for key in keys:
        text = key.decode() if key.isascii() and key.decode().isprintable() else f"0x{key.hex()}"
        numbers = sorted({PARTITIONERS[name](key, count) for name in partitioners})
        found += [Destination(key=text, partition=number, lags=_lags(watched, number)) for number in numbers]
        if not numbers:
            found.append(Destination(key=text, partition=None))
    return found


def _lags(watched: WatchedTopic, number: int) -> dict[str, int | None]:
    return {
        group.group: next((state.lag for state in group.partitions if state.partition == number), None)
        for group in watched.state.groups
    }
