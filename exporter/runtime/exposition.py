"""The `/metrics` page, rendered once a poll and served as bytes."""

import asyncio
import itertools
import logging
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from prometheus_client import Metric, generate_latest

from exporter.runtime.service import Service

log = logging.getLogger(__name__)

LINES_AT_ONCE = 1000

Rows = Iterable[tuple[str, float | None]]
"""Each series' labels, as `labels` spells them, and its value. None leaves the series out."""

_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


def labels(**values: str) -> str:
    return ",".join(f'{name}="{value.translate(_ESCAPES)}"' for name, value in values.items())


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


@dataclass
class _Draft:
    fresh: list[bytes] = field(default_factory=list)
    stale: list[bytes] = field(default_factory=list)
    fresh_until: float = math.inf

    async def add(self, family: Metric) -> None:
        if not isinstance(family, GaugeTable):
            text = generate_latest(_Family(family))
            self.fresh.append(text)
            self.stale.append(text)
            return
        self.fresh_until = min(self.fresh_until, family.fresh_until)
        self.stale += family.text(family.afterwards)
        for piece in family.text(family.rows):
            self.fresh.append(piece)
            await asyncio.sleep(0)


class Exposition:
    def __init__(self, services: Sequence[Service]) -> None:
        self._services = services
        self._fresh = self._stale = b""
        self._fresh_until = math.inf

    async def render(self) -> None:
        """Gives way between pieces, so that scrapes are answered meanwhile from the last page."""
        draft = _Draft()
        for service in self._services:
            try:
                for family in list(service.metrics()):
                    await draft.add(family)
            except Exception:
                log.exception("metrics of %s left out", type(service).__name__)
        self._fresh, self._stale = b"".join(draft.fresh), b"".join(draft.stale)
        self._fresh_until = draft.fresh_until

    def page(self) -> bytes:
        """If the poll loop hangs, nothing renders again, so the page itself knows when it is too old."""
        return self._fresh if time.monotonic() < self._fresh_until else self._stale
