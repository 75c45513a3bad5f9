"""Reads and writes keys: cells in each spelling, version prefixes, and keys of a time window."""

import math
import re
from datetime import UTC, datetime
from typing import Literal, NamedTuple

from geowatch.errors import BadInput
from geowatch.keys.salted import Id, id_bytes
from geowatch.spatial.grids import GRIDS

_PREFIX = re.compile(rb"v[0-9]{1,9}:")
_KEY = re.compile(rb"(\x08.{7}|[0-9A-Za-z]{1,32})(?:([:#])([0-9]{1,10}))?", re.DOTALL)
_DECIMAL_DIGITS = 18

Spelling = Literal["plain", "upper", "decimal", "bytes"]


def version_prefix(version: int | None) -> str:
    """Return `v2:` for 2. Consumers can then tell new keys from old ones while both are in the topic."""
    if version is None:
        return ""
    prefix = f"v{version}:"
    if not _PREFIX.fullmatch(prefix.encode()):
        raise BadInput(f"A key version is a whole number from 0 to 999999999, not {version!r}.")
    return prefix


def split_prefix(key: bytes) -> tuple[str, bytes]:
    """Split a key into its version prefix, which may be empty, and the rest."""
    match = _PREFIX.match(key)
    return (match[0].decode(), key[match.end() :]) if match else ("", key)


def window_key(entity: Id, at: float | datetime, seconds: int, *, version: int | None = None) -> bytes:
    """Return a key such as `bus-7@1700000100`: the entity, and the start of its window in seconds since 1970.

    An entity is in order within a window and may change partition with the next, so that a
    busy entity does not stay on one partition. A time without an offset is in UTC.
    """
    if isinstance(at, datetime):
        at = (at if at.tzinfo else at.replace(tzinfo=UTC)).timestamp()
    if seconds < 1 or not math.isfinite(at):
        raise BadInput("A windowed key needs a finite time and a window of at least 1 second.")
    return b"%b%b@%d" % (version_prefix(version).encode(), id_bytes(entity), at // seconds * seconds)


class CellKey(NamedTuple):
    cell: str
    """The cell as routers write it."""
    size: int
    prefix: str
    spelling: Spelling
    separator: str
    """It is empty for an unsalted key."""
    salt: int | None


def read_key(key: bytes | None, grid: str) -> CellKey | None:
    """Parse a key. Return None if it names no cell of the grid."""
    if key is None:
        return None
    prefix, rest = split_prefix(key)
    match = _KEY.fullmatch(rest)
    if match is None:
        return None
    cell, spelling = _cell(match[1], grid)
    size = GRIDS[grid].size_of(cell)
    if size is None:
        return None
    if match[2] is None:
        return CellKey(cell, size, prefix, spelling, "", None)
    return CellKey(cell, size, prefix, spelling, match[2].decode(), int(match[3]))


def _cell(body: bytes, grid: str) -> tuple[str, Spelling]:
    if grid == "h3" and len(body) == 8:
        return f"{int.from_bytes(body):x}", "bytes"
    if grid == "h3" and len(body) == _DECIMAL_DIGITS and body.isdigit():
        return f"{int(body):x}", "decimal"
    text = body.decode("latin-1")
    cell = text.lower()
    return cell, "plain" if cell == text else "upper"


def spell(cell: str, spelling: Spelling, prefix: str = "") -> bytes:
    """Return a cell's unsalted key. The decimal and bytes spellings are for H3 cells."""
    if spelling == "bytes":
        return prefix.encode() + int(cell, 16).to_bytes(8)
    text = str(int(cell, 16)) if spelling == "decimal" else cell.upper() if spelling == "upper" else cell
    return (prefix + text).encode()
