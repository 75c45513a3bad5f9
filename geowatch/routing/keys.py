"""The key that an entry of the salted set gives an event."""

from functools import lru_cache

from geowatch.errors import BadInput
from geowatch.routing.partitioners import murmur2
from geowatch.routing.salted import Entry

Id = str | bytes | int
"""An entity's or an event's id. A number counts as its decimal text."""

_LONGEST_CACHED_ID = 64


def id_bytes(identity: Id | None) -> bytes:
    """What is hashed for an id. No id counts as the empty one, so such events stay in order."""
    if isinstance(identity, bytes):
        return identity
    return b"" if identity is None else str(identity).encode("utf-8", "replace")


# A fleet's ids come again and again, and murmur2 is the dearest step of routing.
_remembered_murmur2 = lru_cache(maxsize=1 << 16)(murmur2)


def entity_hash(identity: Id | None) -> int:
    """The number whose remainder, by the count of salts, picks an entity's salt."""
    data = id_bytes(identity)
    return (_remembered_murmur2(data) if len(data) <= _LONGEST_CACHED_ID else murmur2(data)) & 0x7FFFFFFF


def child_index(fine: int, resolution: int) -> int:
    """Which of seven sub-areas of a cell at `resolution` holds the point whose next finer cell is `fine`."""
    return (fine >> 3 * (14 - resolution)) & 7


def salt_index(entry: Entry, entity: Id | None = None, fine: int | str | None = None) -> int:
    """Which of the entry's salts an event takes.

    `fine` is the H3 cell of the event's point, one resolution finer than the entry's. In a split,
    an event without one counts as being at the centre.
    """
    if entry.by == "entity":
        return entity_hash(entity) % len(entry.salts) if len(entry.salts) > 1 else 0
    if fine is None:
        return 0
    resolution = int(entry.cell[1], 16)
    index = child_index(int(fine, 16) if isinstance(fine, str) else fine, resolution)
    if index == len(entry.salts):
        raise BadInput(f"To split {entry.cell}, give the point's H3 cell at resolution {resolution + 1}.")
    return index


def salt_key(cell: str, salt: int, separator: str = ":", prefix: str = "") -> bytes:
    return f"{prefix}{cell}{separator}{salt}".encode()


def entry_keys(entry: Entry) -> tuple[bytes, ...]:
    """The key for each of the entry's salts, in their order."""
    return tuple(salt_key(entry.cell, salt, entry.separator, entry.prefix) for salt in entry.salts)


def salted_key(entry: Entry, entity: Id | None = None, fine: int | str | None = None) -> bytes:
    """The key of an event in the entry's cell. `entity` is the event's id where there is no entity."""
    salt = entry.salts[salt_index(entry, entity, fine)]
    return salt_key(entry.cell, salt, entry.separator, entry.prefix)
