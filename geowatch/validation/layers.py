"""Loads a layer of areas. It repairs what it can, because real layers have invalid polygons."""

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from geowatch.errors import BadInput
from geowatch.text import counted, printable
from geowatch.validation.areas.files import Feature, read_features
from geowatch.validation.areas.index import Areas
from geowatch.validation.geometry.antimeridian import cut, simple_parts, unwrapped

NUMBERED = "#"
"""As the id property, it gives each area the number of its feature in the file, from 1."""

_NAME_PROPERTIES = ("name", "zone", "label", "title", "district", "neighbourhood", "neighborhood", "admin")
_HOW_TO_NUMBER = f'use "{NUMBERED}" as the id to number the areas'
_REPAIRED = "invalid, and repaired"
_CROSSING = "across the antimeridian, and read the short way round"
_NO_POLYGON = "without a polygon, and left out"
_REPEATED = "with an id that another has too, and kept under it"


def load_areas(path: Path, id_property: str, name_property: str | None = None) -> Areas:
    """Load a layer, or raise `BadInput`. `file.gpkg#layer` selects one layer of several."""
    file, layer = layer_file(path)
    features = read_features(file, layer)
    if id_property == NUMBERED and not any(NUMBERED in feature.properties for feature in features):
        features = [
            feature._replace(properties=feature.properties | {NUMBERED: number})
            for number, feature in enumerate(features, 1)
        ]
    _require_property(path, features, id_property)
    if name_property is not None:
        _require_property(path, features, name_property)
    name_property = name_property or _likely_name(features) or id_property

    ids, names, polygons = [], [], []
    notes: dict[str, list[str]] = {_REPAIRED: [], _CROSSING: [], _NO_POLYGON: []}
    for number, feature in enumerate(features, 1):
        area_id = _text(feature.properties.get(id_property))
        polygon, note = _repaired(path, number, feature.geometry)
        if note:
            notes[note].append(area_id or f"feature {number}")
        if polygon is None:
            continue
        if area_id is None:
            raise _no_id(path, number, printable(id_property), feature.properties.get(id_property))
        ids.append(area_id)
        names.append(_text(feature.properties.get(name_property)) or area_id)
        polygons.append(polygon)
    if not polygons:
        raise BadInput(f"{path} holds no polygon. Areas must be polygons or multipolygons.")
    notes[_REPEATED] = [area_id for area_id, count in Counter(ids).items() if count > 1]
    return Areas(ids, names, polygons, [_warning(path, *item) for item in notes.items() if item[1]])


def layer_file(path: Path) -> tuple[Path, str | None]:
    """Return the file on disk, and the layer that the path names inside it."""
    name, _, layer = path.name.rpartition("#")
    return (path.with_name(name), layer) if name and not path.exists() else (path, None)


def _no_id(path: Path, number: int, name: str, value: object) -> BadInput:
    problem = f"feature {number} has no {name}. Give every area an id"
    if isinstance(value, list | dict):
        kind = "a list" if isinstance(value, list) else "an object"
        problem = f"the {name} of feature {number} is {kind}, not text or a number. Choose another property"
    return BadInput(f"{path}: {problem}, or {_HOW_TO_NUMBER}.")


def _warning(path: Path, note: str, ids: Sequence[str]) -> str:
    shown = ", ".join(printable(area_id, 40) for area_id in ids[:8]) + (", …" if len(ids) > 8 else "")
    return f"{path.name}: {counted(len(ids), 'area')} {note}: {shown}."


def _require_property(path: Path, features: list[Feature], name: str) -> None:
    known = dict.fromkeys(key for feature in features for key in feature.properties)
    if features and name not in known:
        choice = printable(", ".join(sorted(known, key=lambda key: key.lower() != name.lower())), 300)
        hint = "" if choice else f" Without one, {_HOW_TO_NUMBER}."
        raise BadInput(
            f"{path}: no feature has the property {printable(name)}. It has: {choice or 'none'}.{hint}"
        )


def _likely_name(features: list[Feature]) -> str | None:
    texts = {
        key.lower(): key
        for feature in features
        for key, value in feature.properties.items()
        if isinstance(value, str)
    }
    likely = [*_NAME_PROPERTIES, *(key for key in texts if key.endswith("name") or key.startswith("name"))]
    return next((texts[key] for key in likely if key in texts), None)


def _text(value: object) -> str | None:
    """Return a property as text. GIS tools turn integers into floats, and 7 must not become `7.0`."""
    if isinstance(value, float):
        return str(int(value) if value.is_integer() else value) if math.isfinite(value) else None
    if value is None or isinstance(value, dict | list):
        return None
    return str(value).encode(errors="replace").decode() or None


def _repaired(
    path: Path, number: int, geometry: shapely.Geometry | None
) -> tuple[shapely.Geometry | None, str | None]:
    """Return a valid geometry within ±180°, and a note on what was changed."""
    original = [] if geometry is None else _polygons_in(geometry)
    if not (np.abs(shapely.get_coordinates(original)) <= (360, 90.000001)).all():
        raise BadInput(
            f"{path}: feature {number} is not in degrees of longitude and latitude. "
            "Export the layer in WGS 84 (EPSG:4326), or with its CRS, which a Shapefile keeps in its .prj."
        )
    whole = [unwrapped(polygon) for polygon in original]
    valid = bool(shapely.is_valid(whole).all())
    repaired = whole if valid else shapely.make_valid(whole, method="structure", keep_collapsed=False)
    pieces = [piece for polygon in repaired for part in _polygons_in(polygon) for piece in cut(part)]
    if not pieces:
        return None, _NO_POLYGON
    joined: Any = pieces[0] if len(pieces) == 1 else shapely.multipolygons(pieces)
    crossing = not shapely.equals_exact(whole, original).all()
    if not joined.is_valid:
        joined, valid = shapely.union_all(pieces), valid and crossing
    return joined, _REPAIRED if not valid else _CROSSING if crossing else None


def _polygons_in(geometry: shapely.Geometry) -> list[shapely.Geometry]:
    return [part for part in simple_parts(geometry) if isinstance(part, shapely.Polygon)]
