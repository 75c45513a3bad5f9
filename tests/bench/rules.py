"""The rules alone, with no broker: `python -m tests.bench.rules [--quick]`.

Each row is the taxi pickups in one form, checked against the taxi zones in batches of 2,000. About 1%
of them lie outside every zone, and a further 1% are corrupted, so that 2% are bad. A figure is the best
of several passes, in events per second of CPU time. The last column is the reference path, which takes
one event at a time, on the first 1,000 events.

The second table has layers of separate geofences at the same density, and 2,000 lines of which half
leave their geofence. A figure is the CPU time of a line in the first pass over a new layer.
"""

import base64
import json
import math
import sys
import time
from itertools import cycle

import numpy as np
import shapely

from geowatch.cli.output import print_table
from geowatch.config.rules import RuleSettings
from geowatch.feed.reader import read_events
from geowatch.validation.areas.index import Areas
from geowatch.validation.checker import Checker
from geowatch.validation.layers import load_areas
from geowatch.validation.reference import ReferenceChecker
from tests.bench.datasets import AREA_ID, city_files

BATCH = 2000

FORMS = {
    "GeoJSON points": shapely.geometry.mapping,
    "WKT points": lambda point: point.wkt,
    "hex WKB points": lambda point: point.wkb_hex,
    "Debezium points": lambda point: {"wkb": base64.b64encode(point.wkb).decode(), "srid": 4326},
    "GeoJSON polygons, 9 vertices, 40 m": lambda point: shapely.geometry.mapping(point.buffer(0.0002, 2)),
    "WKT polygons, 9 vertices, 40 m": lambda point: point.buffer(0.0002, 2).wkt,
}
CORRUPTIONS = (
    lambda value: value[:60],
    lambda value: value.replace(b"EPSG:4326", b"EPSG:3857"),
    lambda value: value.replace(b'"ts"', b'"time"'),
    lambda value: value.replace(b'"geometry"', b'"geometry":"POINT (-273.9 40.7)","was"'),
)


def values_in(form, events):
    values = [
        json.dumps(
            json.loads(event.value) | {"geometry": form(shapely.Point(event.lon, event.lat))},
            separators=(",", ":"),
        ).encode()
        for event in events
    ]
    for number, index in enumerate(range(50, len(values), 93)):
        values[index] = CORRUPTIONS[number % len(CORRUPTIONS)](values[index])
    return values


def best_rate(check, batches, passes):
    def seconds():
        start = time.process_time()
        for batch in batches:
            check(batch)
        return time.process_time() - start

    return sum(map(len, batches)) / min(seconds() for _ in range(passes))


def geofence_microseconds(count):
    """Return the best time for a line, on new layers of `count` squares that are 100 m wide and apart."""
    rows, columns = np.divmod(np.arange(count), math.isqrt(count))
    lons, lats = 2 + 0.002 * columns, 48 + 0.002 * rows
    squares = shapely.box(lons, lats, lons + 0.001, lats + 0.001)
    chosen = np.random.default_rng(0).integers(count, size=BATCH)
    # A line stays inside, ends between two geofences, or ends in the next one.
    lines = [
        shapely.LineString([(lon + 0.0002, lat + 0.0005), (lon + reach, lat + 0.0005)]).wkt
        for lon, lat, reach in zip(lons[chosen], lats[chosen], cycle([0.0008, 0.0015, 0.0008, 0.0025]))
    ]
    values = [json.dumps({"geometry": line}).encode() for line in lines]

    def microseconds():
        ids = list(map(str, range(count)))
        checker = Checker(RuleSettings(required=()), Areas(ids, ids, squares))
        return 1e6 / best_rate(checker.check, [values], 1)

    return min(microseconds() for _ in range(2))


def compare_geofences(count):
    few, many = geofence_microseconds(count // 10), geofence_microseconds(count)
    print()
    print_table(
        (">GEOFENCES", ">µs A LINE"), [(f"{count // 10:,}", f"{few:.0f}"), (f"{count:,}", f"{many:.0f}")]
    )
    verdict = "met   " if many <= 2 * few else "MISSED"
    print(f"\n{verdict} ten times the areas cost a shape at most twice the time: {many / few:.2f}×")


def main():
    quick = "--quick" in sys.argv
    events = list(read_events(city_files().events))[: 4000 if quick else None]
    areas = load_areas(city_files().areas, AREA_ID)
    checker, reference = Checker(RuleSettings(), areas), ReferenceChecker(RuleSettings(), areas)
    rows = []
    for name, form in FORMS.items():
        values = values_in(form, events)
        rejected = sum(map(bool, checker.check(values).failures)) / len(values)
        batches = [values[start : start + BATCH] for start in range(0, len(values), BATCH)]
        batched = best_rate(checker.check, batches, 10 if "JSON points" in name else 3)
        singly = best_rate(lambda batch: list(map(reference.check, batch)), [values[:1000]], 2)
        rows.append((name, f"{rejected:.1%}", f"{batched:,.0f}", f"{singly:,.0f}"))
    print_table(("EVENTS", ">REJECTED", ">BATCHED /CPU-s", ">ONE BY ONE /CPU-s"), rows)
    compare_geofences(50_000)


if __name__ == "__main__":
    main()
