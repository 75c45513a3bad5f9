"""Keys of an entity and a time window, and the version prefix that any key may carry."""

import math
import re
from datetime import UTC, datetime

from geowatch.errors import BadInput
from geowatch.routing.keys import Id, id_bytes

_PREFIX = re.compile(rb"v[0-9]{1,9}:")


def version_prefix(version: int | None) -> str:
    """`v2:` for 2. It lets consumers tell a new keying from the old while both are in the topic."""
    if version is None:
        return ""
    prefix = f"v{version}:"
    if not _PREFIX.fullmatch(prefix.encode()):
        raise BadInput(f"A key version is a whole number from 0 to 999999999, not {version!r}.")
    return prefix


def split_prefix(key: bytes) -> tuple[str, bytes]:
    """A key's version prefix, or the empty text, and the rest of the key."""
    match = _PREFIX.match(key)
    return (match[0].decode(), key[match.end() :]) if match else ("", key)


def window_key(entity: Id, at: float | datetime, seconds: int, *, version: int | None = None) -> bytes:
    """`bus-7@1700000100`: the entity, and the start of its window in seconds since 1970.

    An entity is in order within a window and may change partition with the next, so that no
    partition is stuck with a busy one. A time without an offset is in UTC.
    """
    if isinstance(at, datetime):
        at = (at if at.tzinfo else at.replace(tzinfo=UTC)).timestamp()
    if seconds < 1 or not math.isfinite(at):
        raise BadInput("A windowed key needs a finite time and a window of at least 1 second.")
    return b"%b%b@%d" % (version_prefix(version).encode(), id_bytes(entity), at // seconds * seconds)
