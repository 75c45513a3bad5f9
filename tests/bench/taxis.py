"""The taxi pickups as events, about 2% of them bad, and a salted set for their busiest cells."""

import csv
import gzip
import json
import math
from collections import Counter
from itertools import cycle

import h3

from geowatch.brokers import ProducerRecord
from geowatch.routing import Entry
from tests.bench.datasets import city_files

PICKUPS, ZONES = city_files()
FLAWS = [{"crs": "EPSG:3857"}, {"ts": None}, {"geometry": {"type": "Point", "coordinates": [583e3, 4507e3]}}]
FLAW_EVERY = 93
"""With the 0.9% that lie in no zone, this makes 2%."""


def point(lon, lat):
    return {"type": "Point", "coordinates": [lon, lat]}


def hexagon(lon, lat):
    """About 20 m across."""
    turns = [step * math.pi / 3 for step in (*range(6), 0)]
    ring = [[round(lon + 1e-4 * math.cos(turn), 6), round(lat + 1e-4 * math.sin(turn), 6)] for turn in turns]
    return {"type": "Polygon", "coordinates": [ring]}


class Taxis:
    def __init__(self, draw=point):
        with gzip.open(PICKUPS, "rt") as file:
            rows = [(row["ts"], float(row["lon"]), float(row["lat"])) for row in csv.DictReader(file)]
        self.keys = [h3.latlng_to_cell(lat, lon, 7).encode() for _, lon, lat in rows]
        self._tails = []
        for number, (ts, lon, lat) in enumerate(rows):
            turn, flawed = divmod(number, FLAW_EVERY)
            event = {"ts": ts, "crs": "EPSG:4326", "geometry": draw(lon, lat)}
            flaw = {} if flawed else FLAWS[turn % len(FLAWS)]
            tail = json.dumps(event | flaw, separators=(",", ":")).encode()[1:]
            self._tails.append(tail[:40] if not flawed and turn % 4 == 0 else tail)

    def event(self, number, extra=b""):
        row = number % len(self.keys)
        return ProducerRecord(
            self.keys[row], b'{"event_id":"trip-%d",%s%s' % (number, extra, self._tails[row])
        )

    def hot_entries(self, topic, share):
        """Splits, entity salts and moves in turn, for the busiest cells up to a share of the traffic."""
        kinds = cycle([("child", tuple(range(7))), ("entity", (0, 1, 2, 3)), ("entity", (5,))])
        left = share * len(self.keys)
        for (key, count), (by, salts) in zip(Counter(self.keys).most_common(), kinds, strict=False):
            if left > 0:
                yield Entry(topic=topic, cell=key.decode(), by=by, salts=salts)
            left -= count
