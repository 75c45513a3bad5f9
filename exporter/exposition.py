"""The `/metrics` page, rendered once a poll and served as bytes."""

import asyncio
import itertools
import logging
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from prometheus_client import Metric, generate_latest

from exporter.service import Service

log = logging.getLogger(__name__)

LINES_AT_ONCE = 1000

Rows = Iterable[tuple[str, float | None]]
"""Each series' labels, as `labels` spells them, and its value. None leaves the series out."""

_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


def labels(**values: str) -> str:
    return ",".join(f'{name}="{value.translate(_ESCAPES)}"' for name, value in values.items())


class Table(Metric):
    """A gauge that goes straight to text, at a tenth of the cost of an object for each sample.

    Once the monotonic clock passes `fresh_until`, scrapes get `afterwards` in place of `rows`.
    """

    def __init__(
        self, name: str, documentation: str, rows: Rows, fresh_until: float = math.inf, afterwards: Rows = ()
    ) -> None:
        super().__init__(name, documentation, "gauge")
        self.rows = rows
        self.fresh_until = fresh_until
        self.afterwards = afterwards

    def text(self, rows: Rows) -> Iterator[bytes]:
        name = self.name
        # Prometheus reserves the suffix for summaries and histograms, unless no type is claimed.
        kind = "untyped" if name.endswith("_sum") else "gauge"
        head = f"# HELP {name} {self.documentation}\n# TYPE {name} {kind}\n"
        lines = (
            f"{name}{{{series}}} {value + 0}\n" if series else f"{name} {value + 0}\n"
            for series, value in rows
            if value is not None
        )
        while piece := "".join(itertools.islice(lines, LINES_AT_ONCE)):
            yield (head + piece).encode(errors="replace")
            head = ""


@dataclass(frozen=True)
class _Family:
    family: Metric

    def collect(self) -> list[Metric]:
        return [self.family]


@dataclass(frozen=True)
class _Pages:
    fresh: bytes = b""
    stale: bytes = b""
    fresh_until: float = math.inf


class Exposition:
    def __init__(self, services: Sequence[Service]) -> None:
        self._services = services
        self._pages = _Pages()

    async def render(self) -> None:
        """Gives way between pieces, so that scrapes are answered meanwhile from the last page."""
        parts = []
        for service in self._services:
            try:
                parts.append(await _render(list(service.metrics())))
            except Exception:
                log.exception("metrics of %s left out", type(service).__name__)
        self._pages = _Pages(
            b"".join(part.fresh for part in parts),
            b"".join(part.stale for part in parts),
            min((part.fresh_until for part in parts), default=math.inf),
        )

    def page(self) -> bytes:
        """If the poll loop hangs, nothing renders again, so the page itself knows when it is too old."""
        pages = self._pages
        return pages.fresh if time.monotonic() < pages.fresh_until else pages.stale


async def _render(families: list[Metric]) -> _Pages:
    fresh, stale, fresh_until = [], [], math.inf
    for family in families:
        perishes = isinstance(family, Table) and family.fresh_until < math.inf
        for piece in (
            family.text(family.rows) if isinstance(family, Table) else [generate_latest(_Family(family))]
        ):
            fresh.append(piece)
            if not perishes:
                stale.append(piece)
            await asyncio.sleep(0)
        if isinstance(family, Table):
            stale += family.text(family.afterwards)
            fresh_until = min(fresh_until, family.fresh_until)
    return _Pages(b"".join(fresh), b"".join(stale), fresh_until)
