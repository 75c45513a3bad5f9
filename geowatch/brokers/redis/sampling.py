"""Reading from the n-th entry of a range, which Redis has no command for.

Picking a time would favour whatever follows a pause, and miss a producer that writes in bursts. So
the range between two polls is surveyed once on the server, and samples are placed by count.
"""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

from geowatch.brokers.errors import Denied, Unsupported
from geowatch.brokers.redis.entries import SEQUENCE_BITS, Fields, id_of, position_of, size_of
from geowatch.brokers.redis.link import Link, script
from geowatch.brokers.types import Log, Run

_PAGE = 32
_PAGES = 256
_PAGES_A_CALL = 32
_REMEMBERED = 1024
_SURVEY = script("survey")


class Stretch(NamedTuple):
    first: int
    paged: int
    """How many entries were counted one by one. The rest share the last one's millisecond."""
    last_paged: int
    last: int

    @property
    def entries(self) -> int:
        return self.paged + self.last - self.last_paged


def place(stretches: Sequence[Stretch], at: float) -> tuple[int, int]:
    """Where to read from, and how many entries to skip there."""
    total = sum(stretch.entries for stretch in stretches)
    index = min(int(at * total), total - 1)
    for stretch in stretches:
        if index < stretch.entries:
            break
        index -= stretch.entries
    if index < stretch.paged:
        return stretch.first, index
    return stretch.last_paged + 1 + index - stretch.paged, 0


class Sampler:
    def __init__(self, link: Link, fields: Fields) -> None:
        self._link, self._fields = link, fields
        self._surveys: dict[bytes, tuple[tuple[int, int], list[Stretch]]] = {}
        self._surveying = asyncio.Lock()

    async def sample(self, key: bytes, earlier: Log, later: Log, at: float, count: int) -> Run:
        low, high = max(earlier.end_position, later.start_position), later.end_position - 1
        if low > high or count < 1:
            return Run([], later.end_position, 0)
        stretches = await self._stretches(key, low, high, later.end - earlier.end, at)
        start, skip = place(stretches, at) if stretches else (_by_time(low, high, at), 0)
        entries = await self._link.call("XRANGE", key, id_of(start), id_of(high), "COUNT", skip + count)
        records = self._fields.records(entries[skip:])
        return Run(records, records[-1].position + 1 if records else high + 1, sum(map(size_of, entries)))

    async def _stretches(self, key: bytes, low: int, high: int, written: int, at: float) -> list[Stretch]:
        async with self._surveying:
            window, stretches = self._surveys.pop(key, (None, []))
            if window != (low, high):
                # A range that may be too long is surveyed from a random time on, and round to its start.
                pivot = low if written <= _PAGE * _PAGES else _by_time(low, high, at)
                stretches = await self._survey(key, pivot, high, _PAGES)
                stretches = await self._survey(key, low, pivot - 1, _PAGES - len(stretches)) + stretches
            self._surveys[key] = ((low, high), stretches)
            if len(self._surveys) > _REMEMBERED:
                del self._surveys[next(iter(self._surveys))]
            return stretches

    async def _survey(self, key: bytes, low: int, high: int, pages: int) -> list[Stretch]:
        """Empty where the user may not run scripts. Each call is short, since it holds up the server."""
        stretches: list[Stretch] = []
        while low <= high and (asked := min(pages - len(stretches), _PAGES_A_CALL)):
            try:
                found = await self._link.call(
                    "EVAL_RO", _SURVEY, 1, key, id_of(low), id_of(high), _PAGE, asked
                )
            except (Denied, Unsupported):
                return []
            stretches += [Stretch(position_of(a), n, position_of(b), position_of(c)) for a, n, b, c in found]
            if len(found) < asked:
                break
            low = stretches[-1].last + 1
        return stretches


def _by_time(low: int, high: int, at: float) -> int:
    first, last = low >> SEQUENCE_BITS, high >> SEQUENCE_BITS
    return max(low, first + int(at * (last - first)) << SEQUENCE_BITS)
