"""`routing.keys.entity_hash` for a whole batch. Event ids never repeat, so no cache would help."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from geowatch.routing.keys import entity_hash, id_bytes

_LONGEST = 64
_SEED, _MIX = np.uint32(0x9747B28C), np.uint32(0x5BD1E995)


def entity_hashes(ids: Sequence[str | None]) -> NDArray[np.uint32]:
    encoded = [each.encode("utf-8", "replace") if each else id_bytes(each) for each in ids]
    lengths = np.fromiter(map(len, encoded), np.uint32, len(encoded))
    width = min(int(lengths.max(initial=0)), _LONGEST) // 4 + 1
    words = np.array(encoded, f"S{4 * width}").view("<u4").reshape(len(encoded), width)
    whole = np.minimum(lengths // 4, width - 1)

    state = _SEED ^ lengths
    for column in range(width - 1):
        word = words[:, column] * _MIX
        state = np.where(column < whole, state * _MIX ^ (word ^ word >> 24) * _MIX, state)
    spare = words[np.arange(len(encoded)), whole]
    state = np.where(lengths % 4 > 0, (state ^ spare) * _MIX, state)
    state = (state ^ state >> 13) * _MIX
    hashes: NDArray[np.uint32] = ((state ^ state >> 15) & 0x7FFFFFFF).astype(np.uint32)

    for index in np.flatnonzero(lengths > _LONGEST).tolist():
        hashes[index] = entity_hash(encoded[index])
    return hashes
