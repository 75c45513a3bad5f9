"""Reads features from a file of areas. Formats other than GeoJSON need the `gis` extra."""

import gzip
import json
import warnings
import zipfile
import zlib
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
import shapely
from shapely.errors import ShapelyError
from shapely.geometry import shape

from geowatch.errors import BadInput
from geowatch.text import printable
from geowatch.textfile import encoding_of
from geowatch.validation.fields import crs_name, is_wgs84

_SHP_LENGTH = slice(24, 28)
"""Where a .shp states its own length, in 16-bit words."""

MAX_LAYER_BYTES = 256 << 20
GIS_SUFFIXES = (".gpkg", ".shp", ".fgb", ".zip")
_NEEDS_GIS = "needs an extra: pip install 'geowatch-streams[gis]'"


class Feature(NamedTuple):
    properties: dict[str, Any]
    geometry: shapely.Geometry | None
    """In WGS 84 longitude and latitude."""


def read_features(path: Path, layer: str | None = None) -> list[Feature]:
    try:
        if path.stat().st_size > MAX_LAYER_BYTES:
            raise _too_large(path)
        read = _read_gis(path, layer) if path.suffix.lower() in GIS_SUFFIXES else _read_geojson(path)
    except (OSError, EOFError, zlib.error) as error:
        raise BadInput(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None
    features, crs = read
    return features if crs is None or is_wgs84(crs) else _reprojected(path, features, crs)


def _too_large(path: Path) -> BadInput:
    return BadInput(f"{path} is larger than the limit of {MAX_LAYER_BYTES >> 20} MiB. Simplify the layer.")


def _read_geojson(path: Path) -> tuple[list[Feature], object]:
    documents = _json_documents(path, _text_of(path))
    features: list[Any] = []
    for document in documents:
        kind = document.get("type") if isinstance(document, dict) else None
        members = document.get("features") if kind == "FeatureCollection" else None
        if kind != "Feature" and not isinstance(members, list):
            raise BadInput(f"{path} is not a GeoJSON FeatureCollection. Export the layer as one.")
        features += [document] if members is None else members
    crs = crs_name(documents[0].get("crs")) if documents else None
    return [_feature(path, number, feature) for number, feature in enumerate(features, 1)], crs


def _text_of(path: Path) -> str:
    with path.open("rb") as file:
        source = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
        data = source.read(MAX_LAYER_BYTES + 1)
    if len(data) > MAX_LAYER_BYTES:
        raise _too_large(path)
    try:
        return data.decode(encoding_of(data))
    except UnicodeDecodeError as error:
        raise BadInput(
            f"{path} is not UTF-8 (byte {error.start}). Save it as GeoJSON in UTF-8, "
            f"or name it for its format: {', '.join(GIS_SUFFIXES)}."
        ) from None


def _json_documents(path: Path, text: str) -> list[Any]:
    """Parse one document, or one on each line as in GeoJSON sequences."""
    try:
        try:
            return [json.loads(text)]
        except json.JSONDecodeError as error:
            if error.msg != "Extra data" and not text.startswith("\x1e"):
                raise
            try:
                return [json.loads(line.strip()) for line in text.split("\n") if line.strip()]
            except json.JSONDecodeError:
                raise error from None
    except json.JSONDecodeError as error:
        where = f"{path}, line {error.lineno}, column {error.colno}"
        raise BadInput(
            f"{where}: not GeoJSON ({error.msg}). Export the layer as GeoJSON, {', '.join(GIS_SUFFIXES)}."
        ) from None
    except (RecursionError, ValueError):
        raise BadInput(f"{path} is not GeoJSON: it nests too deeply or holds a huge number.") from None


def _feature(path: Path, number: int, feature: Any) -> Feature:
    try:
        properties = dict(feature.get("properties") or {})
        if "id" in feature:
            properties.setdefault("id", feature["id"])
        geometry = feature.get("geometry")
        with np.errstate(invalid="ignore"):
            return Feature(properties, shape(_to_2d(geometry)) if geometry else None)
    except (
        ShapelyError,
        ArithmeticError,
        AttributeError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
    ):
        raise BadInput(f"{path}: feature {number} has no readable geometry. Fix or remove it.") from None


def _to_2d(geometry: dict[str, Any]) -> dict[str, Any]:
    """Drop heights and measures, because shapely needs them on all positions or on none."""

    def positions(items: list[Any]) -> list[Any]:
        return [positions(item) for item in items] if items and isinstance(items[0], list) else items[:2]

    if "geometries" in geometry:
        return geometry | {"geometries": [_to_2d(member) for member in geometry["geometries"]]}
    return geometry | {"coordinates": positions(geometry["coordinates"])}


def _read_gis(path: Path, layer: str | None) -> tuple[list[Feature], object]:
    try:
        import pyogrio
        from pyogrio import errors, raw
    except ModuleNotFoundError:
        raise BadInput(f"Reading {path} {_NEEDS_GIS}.") from None
    source = _gdal_source(path)
    try:
        with warnings.catch_warnings(action="ignore"):
            layers = [str(name) for name, kind in pyogrio.list_layers(source) if kind]
            if layer not in layers and (layer is not None or len(layers) != 1):
                names = printable(", ".join(layers), 300) or "none"
                raise BadInput(f"{path}: name the layer to read, as in {path.name}#LAYER. It has: {names}.")
            meta, numbers, blobs, columns = raw.read(
                source, layer=layer or layers[0], force_2d=True, return_fids=True
            )
            key = pyogrio.read_info(source, layer=layer or layers[0]).get("fid_column")
        geometries = shapely.from_wkb(blobs, on_invalid="fix")
    except (errors.DataSourceError, errors.DataLayerError, ShapelyError, UnicodeError) as error:
        raise BadInput(f"Cannot read {path}: {printable(str(error), 200)}") from None
    table = dict(zip(meta["fields"], (column.tolist() for column in columns), strict=True))
    if key:
        table.setdefault(key, numbers.tolist())
    rows = [{name: column[row] for name, column in table.items()} for row in range(len(geometries))]
    return list(map(Feature, rows, geometries)), meta["crs"]


def _gdal_source(path: Path) -> str:
    """Return the path that GDAL needs to open the file. Raise `BadInput` or `OSError`."""
    if path.suffix.lower() == ".shp":
        _check_shapefile(path)
    elif path.suffix.lower() == ".zip" and (folder := _folder_in(path)):
        return f"/vsizip/{path.absolute()}/{folder}"
    return str(path.absolute())


def _check_shapefile(path: Path) -> None:
    """Refuse an incomplete Shapefile. GDAL would read it without an error, and omit its last areas."""
    for suffix in (".shx", ".dbf"):
        if not (path.with_suffix(suffix).exists() or path.with_suffix(suffix.upper()).exists()):
            raise BadInput(f"{path} needs {path.stem}{suffix} beside it. Copy all the files of that name.")
    with path.open("rb") as file:
        stated = 2 * int.from_bytes(file.read(_SHP_LENGTH.stop)[_SHP_LENGTH])
    if path.stat().st_size < stated:
        raise BadInput(f"{path} is cut off or damaged. Copy it again.")


def _folder_in(archive: Path) -> str | None:
    """Return the one folder that holds the Shapefiles, or None if they are at the top."""
    try:
        with zipfile.ZipFile(archive) as opened:
            members = [PurePosixPath(name) for name in opened.namelist()]
    except (zipfile.BadZipFile, NotImplementedError, UnicodeError):
        raise BadInput(f"{archive} is a damaged or cut-off zip archive. Copy it again.") from None
    # macOS adds a `._name` for every file.
    folders = {
        str(member.parent)
        for member in members
        if member.suffix.lower() == ".shp" and not member.name.startswith("._")
    }
    if not folders or "." in folders:
        return None
    if len(folders) > 1:
        raise BadInput(f"{archive} has Shapefiles in several folders. Unpack it, and name one .shp.")
    return folders.pop()


def _reprojected(path: Path, features: list[Feature], crs: Any) -> list[Feature]:
    try:
        import pyproj
    except ModuleNotFoundError:
        raise BadInput(f"{path} is in {printable(str(crs), 60)}; converting it {_NEEDS_GIS}.") from None
    try:
        transformer = pyproj.Transformer.from_crs(crs, "OGC:CRS84", always_xy=True)
    except (pyproj.exceptions.ProjError, TypeError):
        raise BadInput(
            f"{path}: the CRS {printable(str(crs), 60)} is unknown. Export it in WGS 84."
        ) from None

    def to_degrees(points: Any) -> Any:
        degrees = np.column_stack(transformer.transform(points[:, 0], points[:, 1]))
        if not np.isfinite(degrees).all():
            raise BadInput(f"{path}: its coordinates do not match its CRS, {printable(str(crs), 60)}.")
        return degrees

    moved = shapely.transform(np.array([feature.geometry for feature in features], object), to_degrees)
    return [Feature(feature.properties, geometry) for feature, geometry in zip(features, moved, strict=True)]
