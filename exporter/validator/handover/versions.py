"""Finds versions of the salted set, and the cells whose routes differ between two of them."""

import zlib
from collections.abc import Container, Iterable

from exporter.validator.handover.protocol import Version
from geowatch.keys.salted import Entry, HandoverMode, SaltedSet
from geowatch.keys.spelling import CellKey, read_key
from geowatch.routing.log import SaltedLog
from geowatch.spatial.grids import GRIDS

LONGEST_CELL_KEY = 100


def _route(entry: Entry) -> str:
    salts = ",".join(map(str, entry.salts))
    return f"{entry.cell} {entry.by} {entry.separator} {salts} {entry.partitioner or 'murmur2'}\n"


def version_of(salted: SaltedSet) -> Version:
    """The checksum is stored in commits, so its formula must not change."""
    routes = "".join(sorted(map(_route, salted.entries)))
    return Version(salted.version, zlib.crc32(routes.encode(errors="replace")))


def changed_cells(old: SaltedSet, new: SaltedSet) -> frozenset[str]:
    before, after = ({(entry.cell, _route(entry)) for entry in salted.entries} for salted in (old, new))
    return frozenset(cell for cell, _ in before ^ after)


def ordered_cells(
    old: SaltedSet, new: SaltedSet, between: Iterable[SaltedSet], default: HandoverMode
) -> frozenset[str]:
    """Return the changed cells that must keep their order. `between` has the skipped versions, newest first.

    The last version that changed a cell decides. So an immediate change of one cell does not break the
    order of another, whose handover is still pending.
    """
    undecided, ordered = set(changed_cells(old, new)), set[str]()
    earlier_versions, later = iter(between), new
    while undecided:
        earlier = next(earlier_versions, old)
        decided = undecided & changed_cells(earlier, later)
        if (later.handover or default) == "ordered":
            ordered |= decided
        undecided -= decided
        later = earlier
    return frozenset(ordered)


def find_cell(key: bytes | None, cells: Container[str]) -> CellKey | None:
    """Parse a key if it names one of the cells, in any grid and spelling."""
    if key is not None and len(key) <= LONGEST_CELL_KEY:
        for grid in GRIDS:
            if (read := read_key(key, grid)) is not None and read.cell in cells:
                return read
    return None


def stored_set(log: SaltedLog, topic: str, version: Version) -> SaltedSet | None:
    """Return a version of a topic's set, or None if the log does not hold it."""
    stored = (record.parse() for record in log.sets.ranked(topic) if record.version == version.number)
    for salted in (log.current(topic), SaltedSet(topic=topic), *stored):
        if salted is not None and version_of(salted) == version:
            return salted
    return None


def sets_between(log: SaltedLog, old: SaltedSet, new: SaltedSet) -> Iterable[SaltedSet]:
    """Yield the stored versions between two sets, newest first."""
    for stored in log.sets.history(new.topic):
        if old.version < (stored.version or 0) < new.version and (salted := stored.parse()):
            yield salted
