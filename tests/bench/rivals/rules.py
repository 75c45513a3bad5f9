"""The rules as one would write them for a single event."""

import json
from datetime import datetime

import shapely
from shapely.errors import ShapelyError
from shapely.geometry import shape


class Rejected(Exception):
    """Its argument is the rule."""


def zone_finder(file):
    """Prepared polygons behind an STRtree: the fastest way that shapely offers for one event."""
    with open(file) as zones:
        features = json.load(zones)["features"]
    polygons = [shapely.make_valid(shape(feature["geometry"])) for feature in features]
    shapely.prepare(polygons)
    tree = shapely.STRtree(polygons)

    def find(geometry):
        for index in tree.query(geometry):
            if polygons[index].covers(geometry):
                return str(features[index]["properties"]["OBJECTID"])
        return None

    return find


def validated(value, find_zone):
    """The event with its zone, as JSON."""
    try:
        event = json.loads(value)
    except ValueError:
        raise Rejected("STR_PARSE_001") from None
    try:
        _, crs, drawn = event["event_id"], event["crs"], event["geometry"]
        datetime.fromisoformat(event["ts"])
    except (KeyError, TypeError, ValueError):
        raise Rejected("STR_SCHEMA_001") from None
    if crs != "EPSG:4326":
        raise Rejected("STR_CRS_001")
    if (zone := find_zone(_sound_geometry(drawn))) is None:
        raise Rejected("STR_AOI_001")
    return json.dumps(event | {"area_id": zone, "validated_by": "rival"}).encode()


def _sound_geometry(drawn):
    try:
        geometry = shape(drawn)
    except (ShapelyError, AttributeError, KeyError, TypeError, ValueError):
        raise Rejected("STR_GEOM_001") from None
    if geometry.is_empty:
        raise Rejected("STR_GEOM_002")
    west, south, east, north = geometry.bounds
    if not (-180 <= west <= east <= 180 and -90 <= south <= north <= 90):
        raise Rejected("STR_RANGE_001")
    if not geometry.is_valid:
        raise Rejected("STR_GEOM_003")
    return geometry
