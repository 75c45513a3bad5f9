"""Renders the `/metrics` page once per poll, and keeps it for the scrapes."""

import asyncio
import itertools
import logging
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray
from prometheus_client import Metric, generate_latest

from exporter.http.packed import PackedBody
from exporter.runtime.service import Service

log = logging.getLogger(__name__)

CHUNK_BYTES = 1 << 18
"""Rendering yields to other tasks after about this much text."""


class Block(NamedTuple):
    """Series whose labels differ only at the end. Their lines are made without a Python step for each."""

    shared: str
    """The start of the labels."""
    endings: Sequence[bytes]
    """For each value, the rest of its labels with the closing brace and a space."""
    values: NDArray[Any]
    present: NDArray[np.bool_]
    """Which values have a series."""

    def text(self, name: str) -> bytes:
        values, endings = self.values[self.present].tolist(), self.endings
        if not values:
            return b""
        if len(values) < len(endings):
            endings = list(itertools.compress(endings, self.present.tolist()))
        start = f"{name}{{{self.shared}".encode(errors="replace")
        # Each line has three pieces: its start, its ending from `endings`, and its number.
        pieces = [b"\n" + start] * (3 * len(values) + 1)
        pieces[0], pieces[-1] = start, b"\n"
        pieces[1::3] = endings
        # Prometheus reads JSON's numbers, and msgspec formats them several times faster than `repr`.
        pieces[2::3] = msgspec.json.encode(values)[1:-1].split(b",")
        return b"".join(pieces)


Rows = Iterable[tuple[str, float | None] | Block]
"""The labels of each series, as `labels` formats them, and its value. A value of None omits the series."""


def labels(**values: str) -> str:
    return ",".join([f'{name}="{_escaped(value)}"' for name, value in values.items()])


def _escaped(value: str) -> str:
    return value.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")


class GaugeTable(Metric):
    """A gauge that goes straight to text, at a tenth of the cost of an object for each sample.

    Once the monotonic clock passes `fresh_until`, scrapes get `afterwards` in place of `rows`.
    """

    def __init__(
        self, name: str, documentation: str, rows: Rows, fresh_until: float, afterwards: Rows = ()
    ) -> None:
        super().__init__(name, documentation, "gauge")
        self.rows = rows
        self.fresh_until = fresh_until
        self.afterwards = afterwards

    def text(self, rows: Rows) -> Iterator[bytes]:
        name = self.name
        # Prometheus reserves the suffix for summaries and histograms, unless the metric is untyped.
        kind = "untyped" if name.endswith("_sum") else "gauge"
        head = f"# HELP {name} {self.documentation}\n# TYPE {name} {kind}\n".encode()
        chunk, size = [head], 0
        for row in rows:
            if isinstance(row, Block):
                lines = row.text(name)
            elif row[1] is None:
                continue
            else:
                series = f"{name}{{{row[0]}}}" if row[0] else name
                lines = f"{series} {row[1] + 0}\n".encode(errors="replace")
            chunk.append(lines)
            size += len(lines)
            if size >= CHUNK_BYTES:
                yield b"".join(chunk)
                chunk, size = [], 0
        if size:
            yield b"".join(chunk)


@dataclass(frozen=True)
class _SingleCollector:
    family: Metric

    def collect(self) -> list[Metric]:
        return [self.family]


@dataclass
class _PageBuilder:
    fresh: PackedBody = field(default_factory=PackedBody)
    stale: PackedBody = field(default_factory=PackedBody)
    fresh_until: float = math.inf

    async def add(self, family: Metric) -> None:
        if not isinstance(family, GaugeTable):
            text = generate_latest(_SingleCollector(family))
            self.fresh.append(text)
            self.stale.append(text)
            return
        self.fresh_until = min(self.fresh_until, family.fresh_until)
        for chunk in family.text(family.afterwards):
            self.stale.append(chunk)
        for chunk in family.text(family.rows):
            self.fresh.append(chunk)
            await asyncio.sleep(0)


class Exposition:
    def __init__(self, services: Sequence[Service]) -> None:
        self._services = services
        self._fresh = self._stale = PackedBody()
        self._fresh_until = math.inf

    async def render(self) -> None:
        """Render a new page. It yields between chunks, so scrapes still get the previous page."""
        builder = _PageBuilder()
        for service in self._services:
            try:
                for family in list(service.metrics()):
                    await builder.add(family)
            except Exception:
                log.exception("metrics of %s left out", type(service).__name__)
        self._fresh, self._stale = builder.fresh, builder.stale
        self._fresh_until = builder.fresh_until

    def packed_page(self) -> PackedBody:
        """Return the page. Its age is checked here, because a hung poll loop renders no new one."""
        return self._fresh if time.monotonic() < self._fresh_until else self._stale
