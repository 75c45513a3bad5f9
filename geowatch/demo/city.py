"""A made-up city: named districts, and a fleet that crowds its centre."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import count, cycle
from typing import Any, NamedTuple

import msgspec
import numpy as np
import shapely

from geowatch.demo.mistakes import spoiled
from geowatch.feed.events import Event
from geowatch.validation.areas.index import Areas

ENTITY_FIELD = "vehicle_id"
AREA_ID = "id"
VEHICLES = 1500
BAD_SHARE = 0.03

# The middle of an H3 cell at resolution 7, on a plain.
_LAT, _LON = 38.50865, -97.99503
_KM_PER_DEGREE = 111.2
_RADIUS_KM = 13.0
_STEP = 0.05
"""How much of its way back to its district's middle a vehicle covers between two reports."""


class District(NamedTuple):
    name: str
    middle: tuple[float, float]
    """Longitude, latitude."""
    share: float
    """Of the fleet."""
    spread_km: float


def _moved(lon: float, lat: float, east_km: float, north_km: float) -> tuple[float, float]:
    lon += east_km / (_KM_PER_DEGREE * math.cos(math.radians(lat)))
    return round((lon + 180) % 360 - 180, 6), round(min(max(lat + north_km / _KM_PER_DEGREE, -90), 90), 6)


def _at(east_km: float, north_km: float) -> tuple[float, float]:
    return _moved(_LON, _LAT, east_km, north_km)


DISTRICTS = (
    District("Old Town", _at(0.0, 0.0), 0.24, 0.5),
    District("Central Station", _at(2.4, 0.6), 0.16, 0.5),
    District("University", _at(-2.6, 2.4), 0.07, 0.9),
    District("Market Quarter", _at(-1.2, -2.6), 0.06, 1.0),
    District("Airport", _at(8.0, -6.0), 0.06, 0.5),
    District("Riverside", _at(3.5, -3.5), 0.06, 1.4),
    District("Northgate", _at(0.5, 6.5), 0.06, 1.7),
    District("Millbrook", _at(-7.0, 0.0), 0.06, 1.7),
    District("Eastfield", _at(7.0, 2.5), 0.06, 1.7),
    District("Southbank", _at(-1.0, -7.5), 0.06, 1.6),
    District("Orchard Hill", _at(-5.5, 6.0), 0.06, 1.5),
    District("Foundry", _at(-6.0, -5.5), 0.05, 1.5),
)


def districts_in(areas: Areas) -> list[District]:
    """The same fleet, moved into the areas that lie nearest to the middle of a user's layer."""
    circles = shapely.maximum_inscribed_circle(areas.geometries)
    middles = shapely.get_coordinates(circles)[::2]
    nearest = np.argsort(np.hypot(*(middles - np.median(middles, axis=0)).T))
    room_km = shapely.length(circles) * _KM_PER_DEGREE * np.cos(np.radians(middles[:, 1]))
    return [
        District(areas.names[at], tuple(middles[at].tolist()), own.share, min(own.spread_km, room_km[at] / 3))
        for own, at in zip(DISTRICTS, cycle(nearest.tolist()))
    ]


def districts_layer() -> dict[str, Any]:
    """GeoJSON in which each district has the land that is nearest to its middle."""
    city = shapely.Polygon(
        [_at(*km) for km in shapely.get_coordinates(shapely.Point(0, 0).buffer(_RADIUS_KM)).tolist()]
    )
    middles = shapely.multipoints([district.middle for district in DISTRICTS])
    plots = shapely.get_parts(shapely.voronoi_polygons(middles, extend_to=city, ordered=True))
    features = [
        {
            "type": "Feature",
            "properties": {AREA_ID: district.name.lower().replace(" ", "-"), "name": district.name},
            "geometry": shapely.intersection(plot, city).__geo_interface__,
        }
        for district, plot in zip(DISTRICTS, plots, strict=True)
    ]
    return {"type": "FeatureCollection", "features": features}


@dataclass(slots=True)
class _Vehicle:
    name: str
    home: District
    east: float
    """From the middle of its district, in units of the district's spread."""
    north: float

    def drive(self, chance: random.Random) -> tuple[float, float]:
        jitter = math.sqrt(1 - (1 - _STEP) ** 2)
        self.east = (1 - _STEP) * self.east + chance.gauss(0, jitter)
        self.north = (1 - _STEP) * self.north + chance.gauss(0, jitter)
        home = self.home
        return _moved(*home.middle, self.east * home.spread_km, self.north * home.spread_km)


def traffic(districts: Sequence[District] = DISTRICTS, seed: int = 1) -> Iterator[Event]:
    """Position reports without end. A bad one is still keyed by where its vehicle really is."""
    chance = random.Random(seed)
    homes = [district for district in districts for _ in range(round(district.share * VEHICLES))]
    fleet = [
        _Vehicle(f"cab-{number:04}", home, chance.gauss(), chance.gauss())
        for number, home in enumerate(homes, 1)
    ]
    for number in count(1):
        vehicle = chance.choice(fleet)
        lon, lat = vehicle.drive(chance)
        now = datetime.now(UTC)
        event_id = f"e{number}"
        fields: dict[str, Any] = {
            "event_id": event_id,
            "ts": now.isoformat(timespec="milliseconds"),
            "crs": "EPSG:4326",
            "geometry": {"type": "Point", "coordinates": [lon, lat]},
            ENTITY_FIELD: vehicle.name,
        }
        bad = chance.random() < BAD_SHARE
        value = spoiled(fields, lon, lat, chance) if bad else msgspec.json.encode(fields)
        yield Event(number, lat, lon, now, event_id, vehicle.name, ENTITY_FIELD, value)
