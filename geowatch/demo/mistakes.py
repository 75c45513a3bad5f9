"""The mistakes that real producers make, so that the demo's dead letters show every rule."""

import random
from typing import Any

import msgspec

_METRES_PER_DEGREE = 111_320


def spoiled(fields: dict[str, Any], lon: float, lat: float, chance: random.Random) -> bytes:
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
    return chance.choices(list(weights), list(weights.values()))[0]
