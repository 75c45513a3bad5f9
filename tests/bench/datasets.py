"""The benchmarks' events and areas: New York's taxi data if it is present, else the demo's generated city."""

import csv
import functools
import gzip
import json
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from geowatch.api.export import new_file
from geowatch.demo import city
from tests.support.machine import CACHE, DATA

AREA_ID = "OBJECTID"
GENERATED = "generated_city"
GENERATED_EVENTS = 20_000


class Files(NamedTuple):
    events: Path
    """Gzipped CSV with `ts`, `lon` and `lat`."""
    areas: Path
    """GeoJSON whose features have the property `AREA_ID`."""


def has_public_data():
    return DATA.is_dir()


@functools.cache
def city_files():
    if has_public_data():
        return Files(DATA / "events/nyc_taxi_pickups.csv.gz", DATA / "areas/nyc_taxi_zones.geojson")
    print("../shared/data is absent, so this run uses the generated city. Its figures are not the manual's.")
    files = Files(CACHE / "generated_city.csv.gz", CACHE / "generated_city.geojson")
    CACHE.mkdir(exist_ok=True)
    # Test processes run this at the same time. With `new_file`, none reads a half-written file.
    with new_file(files.events, overwrite=True) as packed, gzip.open(packed, "wt", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["ts", "lon", "lat", "entity_id"])
        for event in islice(city.traffic(), GENERATED_EVENTS):
            writer.writerow([event.time.isoformat(), event.lon, event.lat, event.entity])
    layer = city.districts_layer()
    for number, feature in enumerate(layer["features"], 1):
        feature["properties"][AREA_ID] = number
    with new_file(files.areas, overwrite=True) as file:
        file.write(json.dumps(layer).encode())
    return files
