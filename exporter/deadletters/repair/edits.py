"""Applies repairs to a decoded event."""

import copy
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from exporter.deadletters.repair.coordinates import CannotRepair, Move, declared_crs, move_event
from geowatch.api.repairs import Rename, Repair, Reproject, SetField, SwapAxes, crs_code
from geowatch.config.rules import RuleSettings
from geowatch.errors import BadInput
from geowatch.validation.fields import find

_DECIMALS = 9
"""Degrees are rounded to about 0.1 mm, so that a conversion's error does not show as more digits."""


def apply_repairs(event: dict[str, Any], repairs: Sequence[Repair], rules: RuleSettings) -> list[str]:
    """Change the event in place, and return the `op` of each repair that changed it."""
    return [repair.op for repair in repairs if _apply(event, repair, rules)]


def _apply(event: dict[str, Any], repair: Repair, rules: RuleSettings) -> bool:
    match repair:
        case SwapAxes():
            return move_event(event, rules, lambda x, y: (y, x))
        case Reproject():
            declared = declared_crs(event, rules)
            if declared is not None and crs_code(declared) != repair.crs:
                return False
            return move_event(event, rules, to_wgs84(repair.crs), reprojects=True)
        case Rename():
            return _rename(event, repair.from_, repair.to)
        case SetField():
            old = find(event, repair.path)
            if (old == repair.value and type(old) is type(repair.value)) or (
                repair.if_missing and old is not None
            ):
                return False
            _put(event, repair.path, copy.deepcopy(repair.value))
            return True


def _rename(event: dict[str, Any], old: str, new: str) -> bool:
    # A field may move into an object of its own name, or replace the object that holds it alone.
    holder = find(event, new)
    replaces_holder = old.rpartition(".")[0] == new and isinstance(holder, dict) and len(holder) == 1
    if find(event, old) is None or (holder is not None and not replaces_holder):
        return False
    parent, _, name = old.rpartition(".")
    _put(event, new, (find(event, parent) if parent else event).pop(name))
    return True


def _put(event: dict[str, Any], path: str, value: object) -> None:
    *parents, name = path.split(".")
    for parent in parents:
        if event.get(parent) is None:
            event[parent] = {}
        event = event[parent]
        if not isinstance(event, dict):
            raise CannotRepair(f"{parent} is not an object, so it cannot hold {name}")
    event[name] = value


@lru_cache(16)
def to_wgs84(crs: str) -> Move:
    """Return the conversion from a CRS. Raise `BadInput` if this exporter cannot make it."""
    try:
        import pyproj
    except ModuleNotFoundError:
        raise BadInput("To reproject, the exporter needs: pip install 'geowatch-streams[gis]'") from None
    try:
        source = pyproj.CRS(crs)
        if not (source.is_projected or source.is_geographic):
            raise BadInput(f"{crs} is a {source.type_name}, which has no horizontal positions.")
        transformer = pyproj.Transformer.from_crs(source, "OGC:CRS84", always_xy=True)
    except pyproj.exceptions.ProjError:
        raise BadInput(f"The CRS {crs} is unknown, or cannot be converted to WGS 84.") from None

    def move(x: Any, y: Any) -> tuple[float, float]:
        try:
            lon, lat = transformer.transform(float(x), float(y))
        except (TypeError, ValueError, OverflowError):
            raise CannotRepair("a coordinate is not a number") from None
        if not (math.isfinite(lon) and math.isfinite(lat)):
            raise CannotRepair(f"the coordinates are not a position in {crs}")
        return round(lon, _DECIMALS), round(lat, _DECIMALS)

    return move
