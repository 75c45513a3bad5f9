"""The spellings of WGS 84 longitude and latitude."""

import re

from geowatch.validation.rules import quoted

# 4979 and CRS84h are the same with a height.
_WGS84 = re.compile(
    r"""
    ( epsg::? | srid= | urn:(x-)?ogc:def:crs:epsg:([0-9.]*:)?
    | https?://(www\.)?opengis\.net/(def/crs/epsg/[0-9.]+/ | gml/srs/epsg\.xml\#)
    )? \ ?(4326|4979)
    | ( ogc::? | urn:(x-)?ogc:def:crs:ogc:([0-9.]*:)? | https?://(www\.)?opengis\.net/def/crs/ogc/[0-9.]+/ )?
      crs:?84h?
    | wgs[ _-]?(19)?84
    """,
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)


def crs_name(crs: object) -> object:
    """The name or code inside the `crs` object of GeoJSON before RFC 7946; anything else as it is."""
    if isinstance(crs, dict) and isinstance(properties := crs.get("properties"), dict):
        return properties.get("name") or properties.get("code") or properties.get("href")
    return crs


def is_wgs84(crs: object) -> bool:
    name = crs_name(crs)
    if isinstance(name, str):
        return _WGS84.fullmatch(name.strip()) is not None
    return name in (4326, 4979)


def other_crs(what: str, crs: object) -> str:
    return f"{what} is {quoted(crs_name(crs))}, not WGS 84 longitude and latitude (EPSG:4326)"
