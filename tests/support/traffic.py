"""Traffic for attribution and planning, without a broker."""

import csv
import functools
import gzip
import random
from collections import defaultdict
from datetime import UTC, datetime
from typing import NamedTuple

import h3
import numpy as np

from geowatch.analysis.attribution.cells import attribute
from geowatch.analysis.attribution.sample import SampledRecord, fetch_of, pool
from geowatch.analysis.planning.model import Constraints
from geowatch.keys.partitioners import PARTITIONERS
from geowatch.routing import Router, SaltedSet
from tests.bench.datasets import GENERATED, city_files
from tests.support.machine import data

START = 1_800_000_000
SECONDS = 60
NOW = datetime.fromtimestamp(START + SECONDS, UTC)
LONG_AGO = datetime.fromtimestamp(START - 3600, UTC)
EMPTY = SaltedSet(topic="t")
MIDTOWN = (40.7549, -73.984)


class Event(NamedTuple):
    lat: float
    lon: float
    entity: str | None
    event_id: str


def constraints(**changes):
    return Constraints(now=NOW, **changes)


@functools.cache
def halves(name):
    """A public file's events, or the generated city's, cut in two by time."""
    path = city_files().events if name == GENERATED else data(f"events/{name}.csv.gz")
    with gzip.open(path, "rt") as file:
        rows = sorted(csv.DictReader(file), key=lambda row: row["ts"])
    events = [Event(float(r["lat"]), float(r["lon"]), r.get("entity_id"), str(n)) for n, r in enumerate(rows)]
    return events[: len(events) // 2], events[len(events) // 2 :]


def city(count, hot=(), *, seed=1, vehicles=2000, resolution=7):
    """Events over 1,261 cells. `hot` gives the share of each of the first few, and the rest is even."""
    chance = random.Random(seed)
    cells = city_cells(resolution)
    weights = [*hot, *[(1 - sum(hot)) / (len(cells) - len(hot))] * (len(cells) - len(hot))]
    points = functools.cache(
        lambda cell: [h3.cell_to_latlng(c) for c in h3.cell_to_children(cell, resolution + 1)]
    )
    return [
        Event(*chance.choice(points(cell)), f"bus-{chance.randrange(vehicles)}", f"{seed}-{number}")
        for number, cell in enumerate(chance.choices(cells, weights, k=count))
    ]


def crowd(place=None, share=0.3, vehicles=2000):
    """Sixty cells with even traffic, and a crowd in one of them."""
    shares = [share if number == place else (1 - share * (place is not None)) / 61 for number in range(60)]
    return city(1500, shares, vehicles=vehicles)


@functools.cache
def city_cells(resolution=7):
    centre = h3.latlng_to_cell(*MIDTOWN, resolution)
    return [cell for ring in range(21) for cell in sorted(h3.grid_ring(centre, ring))]


def routed(events, salted=EMPTY, *, resolution=7, partitions=12, mix=None, **router_options):
    """Route each event to `(partition, SampledRecord)`. Each producer has one partitioner."""
    router = Router(resolution, salted, **router_options)
    mix = mix or {"murmur2": 1}
    home = functools.cache(lambda name, key: PARTITIONERS[name](key, partitions))
    chance = random.Random(len(events))
    of_entity = functools.cache(lambda entity: random.Random(entity).choices(list(mix), mix.values())[0])
    records = []
    for lat, lon, entity, event_id in events:
        key = router.key(lat, lon, entity, event_id=event_id)
        name = of_entity(entity) if entity else chance.choices(list(mix), mix.values())[0]
        records.append((home(name, key), SampledRecord(key, (lat, lon), entity)))
    return records


def loads(records, partitions=12):
    return np.bincount([partition for partition, _ in records], minlength=partitions).astype(float)


def full_sample(records, partitions=12, polls=12):
    """A sample of every record, as if they came evenly over a minute."""
    runs = defaultdict(list)
    for number, (partition, seen) in enumerate(records):
        runs[number * polls // len(records), partition].append(seen)
    fetches = [
        fetch_of(partition, START + poll * SECONDS / polls, len(part), part, 7)
        for (poll, partition), run in runs.items()
        for part in (run[first : first + 64] for first in range(0, len(run), 64))
    ]
    return pool(fetches, loads(records, partitions) / SECONDS, START, SECONDS)


def attributed(records, partitions=12, **options):
    return attribute(full_sample(records, partitions), **options)


def applied(plan, current=EMPTY, when=LONG_AGO):
    entries = {cell: entry for cell, entry in current.by_cell().items() if cell not in plan.removals}
    entries |= {entry.cell: entry.model_copy(update={"when": when}) for entry in plan.changes}
    return SaltedSet(topic="t", version=current.version + 1, entries=tuple(entries.values()), when=when)
