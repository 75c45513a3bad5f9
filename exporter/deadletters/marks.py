"""A set of letters' identities at eight bytes each, so that millions fit in the daemon."""

from hashlib import blake2b

import numpy as np

from exporter.deadletters.letter import Identity

_LOOSE = 50_000


class Marks:
    def __init__(self) -> None:
        self._sorted = np.empty(0, np.int64)
        self._loose: set[int] = set()

    def add(self, identity: Identity) -> None:
        self._loose.add(_mark(identity))
        if len(self._loose) >= _LOOSE:
            fresh = np.sort(np.fromiter(self._loose, np.int64))
            self._sorted = np.insert(self._sorted, self._sorted.searchsorted(fresh), fresh)
            self._loose = set()

    def __contains__(self, identity: Identity) -> bool:
        mark = _mark(identity)
        if mark in self._loose:
            return True
        index = self._sorted.searchsorted(mark)
        return bool(index < len(self._sorted) and self._sorted[index] == mark)


def _mark(identity: Identity) -> int:
    return int.from_bytes(blake2b(repr(tuple(identity)).encode(), digest_size=8).digest(), signed=True)
