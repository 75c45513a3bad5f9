"""The `/metrics` page, rendered once a poll and served as bytes."""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import dataclass

from prometheus_client import Metric, generate_latest

from exporter.service import Service

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Families:
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


class Exposition:
    def __init__(self, services: Sequence[Service]) -> None:
        self._services = services
        self._page = b""

    async def render(self) -> None:
        families: list[Metric] = []
        for service in self._services:
            try:
                families += list(service.metrics())
            except Exception:
                log.exception("metrics of %s left out", type(service).__name__)
        self._page = await asyncio.to_thread(generate_latest, _Families(families))

    def page(self) -> bytes:
        return self._page
