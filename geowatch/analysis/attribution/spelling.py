"""The ways in which a key can name a cell."""

import re
from typing import Literal, NamedTuple

from geowatch.routing.grids import GRIDS
from geowatch.routing.windows import split_prefix

Spelling = Literal["plain", "upper", "decimal", "bytes"]

_KEY = re.compile(rb"(\x08.{7}|[0-9A-Za-z]{1,32})(?:([:#])([0-9]{1,10}))?", re.DOTALL)
_DECIMAL_DIGITS = 18


class CellKey(NamedTuple):
    cell: str
    """As routers write it."""
    size: int
    prefix: str
    spelling: Spelling
    separator: str
    """Empty for a bare key."""
    salt: int | None


def read_key(key: bytes | None, grid: str) -> CellKey | None:
    """None for a key that names no cell of the grid."""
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
    """A cell's bare key. Decimal text and bytes are for H3 cells."""
    if spelling == "bytes":
        return prefix.encode() + int(cell, 16).to_bytes(8)
    text = str(int(cell, 16)) if spelling == "decimal" else cell.upper() if spelling == "upper" else cell
    return (prefix + text).encode()
