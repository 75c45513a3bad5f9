"""Shapefiles as they get passed around: zipped with their folder, short of a part, or cut off."""

import zipfile
from pathlib import Path, PurePosixPath

from geowatch.errors import BadInput

_LENGTH = slice(24, 28)
"""Where a .shp states its own length, in 16-bit words."""


def gdal_source(path: Path) -> str:
    """What GDAL must be told to open the file. Raises `BadInput` or `OSError`."""
    if path.suffix.lower() == ".shp":
        _need_whole(path)
    elif path.suffix.lower() == ".zip" and (folder := _folder_in(path)):
        return f"/vsizip/{path.absolute()}/{folder}"
    return str(path.absolute())


def _need_whole(path: Path) -> None:
    """GDAL reads a cut-off file without an error, and leaves out the areas at its end."""
    for suffix in (".shx", ".dbf"):
        if not (path.with_suffix(suffix).exists() or path.with_suffix(suffix.upper()).exists()):
            raise BadInput(f"{path} needs {path.stem}{suffix} beside it. Copy all the files of that name.")
    with path.open("rb") as file:
        stated = 2 * int.from_bytes(file.read(_LENGTH.stop)[_LENGTH])
    if path.stat().st_size < stated:
        raise BadInput(f"{path} is cut off or damaged. Copy it again.")


def _folder_in(archive: Path) -> str | None:
    """The one folder that holds the Shapefiles, unless that is the top."""
    try:
        with zipfile.ZipFile(archive) as opened:
            members = [PurePosixPath(name) for name in opened.namelist()]
    except (zipfile.BadZipFile, NotImplementedError, UnicodeError):
        raise BadInput(f"{archive} is a damaged or cut-off zip archive. Copy it again.") from None
    # macOS adds a `._name` for every file.
    folders = {str(m.parent) for m in members if m.suffix.lower() == ".shp" and not m.name.startswith("._")}
    if not folders or "." in folders:
        return None
    if len(folders) > 1:
        raise BadInput(f"{archive} has Shapefiles in several folders. Unpack it, and name one .shp.")
    return folders.pop()
