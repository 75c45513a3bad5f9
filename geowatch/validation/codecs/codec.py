"""Defines what the rules need from a binary format.

A decoded event is plain data, as JSON has it, so that the same rules and field paths work on every format.
"""

import base64
import importlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from enum import Enum
from types import ModuleType
from typing import Any, NamedTuple

from geowatch.config.rules import LIMIT, PARSE, SCHEMA, RuleSettings
from geowatch.errors import BadInput
from geowatch.text import printable
from geowatch.validation.rules import InvalidEvent

FORMAT_NAMES = {"json": "JSON", "avro": "Avro", "protobuf": "Protobuf"}

MAX_VALUES = 250_000
"""The most values in one event. A decoded value can take 200 bytes of memory for one byte of the record."""

FIRST_SECOND, END_SECOND = -62_135_596_800, 253_402_300_800
"""The years 1 to 9999, in epoch seconds."""
_EPOCH = datetime(1970, 1, 1)


class Placeholder(Enum):
    """Stands in a column for a value that is present, but that the fast path does not convert."""

    TIME = "a valid timestamp"
    TEXT = "a string that is not empty"
    OTHER = "any other value"


class WantedPaths(NamedTuple):
    all: frozenset[str]
    presence_only: frozenset[str]
    """Those whose strings are not needed, and may be `Placeholder.TEXT`."""


Columns = dict[str, list[Any]]
"""For each field path, its value in every event: None if it is absent, a `Placeholder`, or the plain value.
Bytes stay bytes, and an array of two doubles is a complex number. A path that no event has is left out."""


class Codec(ABC):
    """Reads and writes the payloads of one type of record."""

    name: str
    """The format and the type, such as `Avro taxi.Pickup`."""

    @abstractmethod
    def decode(self, payload: bytes, settings: RuleSettings) -> Any:
        """Return the event as plain data, or raise `InvalidEvent`."""

    @abstractmethod
    def encode(self, event: Any, original: bytes, settings: RuleSettings) -> bytes:
        """Encode a changed copy of the event in `original`, or raise `InvalidEvent`."""

    def columns(
        self, values: Sequence[bytes], start: int, paths: WantedPaths, settings: RuleSettings
    ) -> Columns:
        """Read some fields of many values quickly. In each value, the payload begins at `start`.

        An event that is left to `decode` has no fields. That must happen if `decode` would refuse it.
        """
        return {}

    def unreadable(self, reason: str) -> InvalidEvent:
        return InvalidEvent(PARSE, f"not {self.name}: {printable(reason, 160)}")

    def cannot_hold(self, reason: object) -> InvalidEvent:
        return InvalidEvent(SCHEMA, f"{self.name} cannot hold the change: {printable(str(reason), 200)}")


class Schema(ABC):
    """A compiled schema. One of Protobuf can have several types of record."""

    @abstractmethod
    def codec_at(self, data: bytes, start: int) -> tuple[Codec, int]:
        """Read the framing that follows a schema id. Return the codec, and where that framing ends."""


def load_format(name: str) -> ModuleType:
    """Import the module for `avro` or `protobuf`, which needs the extra of the same name."""
    try:
        return importlib.import_module(f"geowatch.validation.codecs.{name}")
    except ModuleNotFoundError:
        raise BadInput(
            f"Reading {FORMAT_NAMES[name]} needs an extra: pip install 'geowatch-streams[{name}]'."
        ) from None


def too_many_values(limit: int) -> InvalidEvent:
    return InvalidEvent(LIMIT, f"the event is past the limit of {limit:,} values")


def bytes_text(data: bytes) -> str:
    return base64.b64encode(data).decode()


def time_text(seconds: int, nanoseconds: int) -> str:
    """Format an epoch time as ISO 8601 without an offset, with as many decimals as it needs."""
    fraction = f".{nanoseconds:09}".rstrip("0") if nanoseconds else ""
    return (_EPOCH + timedelta(seconds=seconds)).isoformat() + fraction


def epoch_nanoseconds(text: str) -> int:
    """Parse ISO 8601 with up to nine decimals, or raise ValueError. A time without an offset is UTC."""
    time = datetime.fromisoformat(text)
    since = time.replace(tzinfo=time.tzinfo or UTC) - _EPOCH.replace(tzinfo=UTC)
    # `datetime` keeps only six decimals.
    decimals = text.partition(".")[2]
    digits = decimals[: len(decimals) - len(decimals.lstrip("0123456789"))]
    return since // timedelta(microseconds=1) * 1000 + int(digits[6:9].ljust(3, "0"))
