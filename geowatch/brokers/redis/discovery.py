"""Finding streams by pattern, at a bounded cost to a server that holds much else."""

import asyncio
import math
import time

from geowatch.brokers.errors import Unsupported
from geowatch.brokers.redis.link import Link

MAX_STREAMS = 20_000
_KEYS_A_PAGE = 1000
_PAGES_A_CALL = 100


class Discovery:
    """One SCAN, resumed from call to call on a large keyspace, and rested between passes."""

    def __init__(self, link: Link, pattern: bytes, interval: float) -> None:
        self._link, self._pattern, self._interval = link, pattern, interval
        self._numbers: dict[bytes, int] = {}
        self._next_number = 0
        self._seen: set[bytes] = set()
        self._cursor = b"0"
        self._due = -math.inf
        self._lock = asyncio.Lock()

    def hurry(self) -> None:
        self._due = -math.inf

    async def streams(self) -> dict[int, bytes]:
        """A stream keeps its number while it exists, and a number is never given twice."""
        async with self._lock:
            if time.monotonic() >= self._due:
                await self._advance()
        return {number: key for key, number in self._numbers.items()}

    async def _advance(self) -> None:
        options = ("MATCH", self._pattern, "COUNT", _KEYS_A_PAGE, "TYPE", "stream")
        for _ in range(_PAGES_A_CALL):
            self._cursor, keys = await self._link.call("SCAN", self._cursor, *options)
            self._seen.update(keys)
            if len(self._seen) > MAX_STREAMS:
                self._cursor, self._seen = b"0", set()
                raise Unsupported(
                    f"More than {MAX_STREAMS:,} streams match {self._pattern.decode(errors='replace')}. "
                    "Name the topics, or use a narrower pattern."
                )
            if self._cursor == b"0":
                break
        for key in sorted(self._seen - self._numbers.keys()):
            self._numbers[key] = self._next_number
            self._next_number += 1
        if self._cursor == b"0":
            self._numbers = {key: number for key, number in self._numbers.items() if key in self._seen}
            self._seen = set()
            self._due = time.monotonic() + self._interval
