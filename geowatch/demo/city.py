"""Simulates a city: named districts, and a fleet of vehicles that crowds the centre."""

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

from geowatch.feed.events import Event
from geowatch.validation.areas.index import Areas

_METRES_PER_DEGREE = 111_320


ENTITY_FIELD = "vehicle_id"
AREA_ID = "id"
VEHICLES = 1500
BAD_SHARE = 0.03

# The centre of an H3 cell at resolution 7, on a plain.
_LAT, _LON = 38.50865, -97.99503
_KM_PER_DEGREE = 111.2
_RADIUS_KM = 13.0
_STEP = 0.05
"""The share of the distance to its district's centre that a vehicle travels between two reports."""


class District(NamedTuple):
    name: str
    centre: tuple[float, float]
    """Longitude, latitude."""
    share: float
    """The district's share of the fleet."""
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
_CROWD_ROUTE = (4, 2, 0)
"""The indexes of the districts that a moving crowd visits: the Airport, the University and the Old Town."""


def districts_in(areas: Areas) -> list[District]:
    """Move the districts into the areas that are nearest to the centre of a user's layer."""
    circles = shapely.maximum_inscribed_circle(areas.geometries)
    centres = shapely.get_coordinates(circles)[::2]
    nearest = np.argsort(np.hypot(*(centres - np.median(centres, axis=0)).T))
    radius_km = shapely.length(circles) * _KM_PER_DEGREE * np.cos(np.radians(centres[:, 1]))
    return [
        District(
            areas.names[index],
            tuple(centres[index].tolist()),
            district.share,
            min(district.spread_km, radius_km[index] / 3),
        )
        for district, index in zip(DISTRICTS, cycle(nearest.tolist()))
    ]


def districts_layer() -> dict[str, Any]:
    """Return the districts as GeoJSON: the Voronoi cells of their centres."""
    city = shapely.Polygon(
        [_at(*km) for km in shapely.get_coordinates(shapely.Point(0, 0).buffer(_RADIUS_KM)).tolist()]
    )
    centres = shapely.multipoints([district.centre for district in DISTRICTS])
    cells = shapely.get_parts(shapely.voronoi_polygons(centres, extend_to=city, ordered=True))
    features = [
        {
            "type": "Feature",
            "properties": {AREA_ID: district.name.lower().replace(" ", "-"), "name": district.name},
            "geometry": shapely.intersection(cell, city).__geo_interface__,
        }
        for district, cell in zip(DISTRICTS, cells, strict=True)
    ]
    return {"type": "FeatureCollection", "features": features}


@dataclass(slots=True)
class _Vehicle:
    name: str
    home: District
    east: float
    """The distance from the district's centre, in units of the district's spread."""
    north: float

    def drive(self, rng: random.Random) -> tuple[float, float]:
        jitter = math.sqrt(1 - (1 - _STEP) ** 2)
        self.east = (1 - _STEP) * self.east + rng.gauss(0, jitter)
        self.north = (1 - _STEP) * self.north + rng.gauss(0, jitter)
        home = self.home
        return _moved(*home.centre, self.east * home.spread_km, self.north * home.spread_km)


def traffic(
    districts: Sequence[District] = DISTRICTS, seed: int = 1, crowd_moves_after: int | None = None
) -> Iterator[Event]:
    """Yield position reports for ever. A bad event is still keyed by its vehicle's real position.

    After every `crowd_moves_after` events, the first district's vehicles move to the next of `_CROWD_ROUTE`.
    """
    rng = random.Random(seed)
    homes = [district for district in districts for _ in range(round(district.share * VEHICLES))]
    fleet = [
        _Vehicle(f"cab-{number:04}", home, rng.gauss(), rng.gauss()) for number, home in enumerate(homes, 1)
    ]
    crowd = [vehicle for vehicle in fleet if vehicle.home is districts[0]]
    places = (districts[0]._replace(centre=districts[index].centre) for index in cycle(_CROWD_ROUTE))
    for number in count(1):
        if crowd_moves_after and number % crowd_moves_after == 0:
            place = next(places)
            for vehicle in crowd:
                vehicle.home = place
        vehicle = rng.choice(fleet)
        lon, lat = vehicle.drive(rng)
        now = datetime.now(UTC)
        event_id = f"e{number}"
        fields: dict[str, Any] = {
            "event_id": event_id,
            "ts": now.isoformat(timespec="milliseconds"),
            "crs": "EPSG:4326",
            "geometry": {"type": "Point", "coordinates": [lon, lat]},
            ENTITY_FIELD: vehicle.name,
        }
        bad = rng.random() < BAD_SHARE
        value = _bad_event(fields, lon, lat, rng) if bad else msgspec.json.encode(fields)
        yield Event(number, lat, lon, now, event_id, vehicle.name, ENTITY_FIELD, value)


def _bad_event(fields: dict[str, Any], lon: float, lat: float, rng: random.Random) -> bytes:
    """Return the event with a typical producer mistake, so that the dead letters show every rule."""

    def changed(**changes: object) -> bytes:
        return msgspec.json.encode(fields | changes)

    def at(*coordinates: float, **changes: object) -> bytes:
        return changed(geometry={"type": "Point", "coordinates": coordinates}, **changes)

    metres = round(lon * _METRES_PER_DEGREE), round(lat * _METRES_PER_DEGREE)
    east, north = round(lon + 0.001, 6), round(lat + 0.001, 6)
    bow_tie = f"POLYGON(({lon} {lat}, {east} {north}, {east} {lat}, {lon} {north}, {lon} {lat}))"
    weights: dict[bytes, int] = {
        at(0, 0): 24,
        at(round(lon + 0.5, 6), lat): 10,
        at(lat, lon): 12,
        at(*metres): 4,
        at(*metres, crs="EPSG:3857"): 12,
        changed(ts=None): 8,
        changed(ts="just now"): 5,
        changed()[:70]: 7,
        b"\x00\x00\x00\x00\x2a" + fields["event_id"].encode(): 4,
        changed(geometry={"type": "Point", "coordinates": [str(lon), str(lat)]}): 5,
        changed(geometry="POINT EMPTY"): 4,
        changed(geometry=bow_tie): 4,
        changed(trace=msgspec.Raw(b"[" * 150 + b"]" * 150)): 1,
    }
    return rng.choices(list(weights), list(weights.values()))[0]
