"""What a demo is to show, and the names that it uses."""

import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import msgspec

PARTITIONS = 12
HEADROOM = 1.5
"""The consumers' capacity on each partition, in even shares of the traffic: ample, but for the skew."""


class DemoOptions(msgspec.Struct, frozen=True):
    """The command's options. They reach the stage through a pipe, since a URL can hold a password."""

    listen: str | None = None
    resolution: int = 7
    rate: float = 600
    events: str | None = None
    areas: str | None = None
    area_id: str | None = None
    bootstrap: str | None = None
    redis: str | None = None


class DemoInfo(msgspec.Struct, frozen=True):
    """The stage's word to the command: where the exporter is, or why the demo has ended."""

    url: str = ""
    directory: str = ""
    broker: str = ""
    prefix: str = ""
    notes: tuple[str, ...] = ()
    error: str | None = None

    @property
    def token_file(self) -> Path:
        return Path(self.directory) / "token"


@dataclass(frozen=True, slots=True)
class DemoNames:
    prefix: str

    @classmethod
    def unique(cls) -> Self:
        """For a broker that others use too."""
        return cls(f"geowatch-demo-{secrets.token_hex(3)}.")

    def topic(self, role: str) -> str:
        return (self.prefix or ("geowatch." if role in ("salted", "replayed") else "spatial.")) + role

    @property
    def consumers(self) -> str:
        return f"{self.prefix}dispatch"

    @property
    def validators(self) -> str:
        return f"{self.prefix or 'geowatch-'}validator"


TOPICS = {"raw": PARTITIONS, "validated": PARTITIONS, "dlq": 1, "salted": 1, "replayed": 1}
"""Partitions, by role."""
COMPACTED = ("salted", "replayed")
