"""The fields that a fit event gains. They are spliced in, so its own bytes stay as they were."""

import codecs
from collections.abc import Container

import msgspec

from geowatch import __version__

VALIDATED_BY = f"geowatch/{__version__}"
ADDED_FIELDS = ("area_id", "validated_by")


def ending(area_id: str | None, *, has_layer: bool, present: Container[str] = ()) -> bytes:
    """What replaces an event's closing brace. A name that the event already uses is never written again."""
    added: dict[str, str | None] = {}
    if has_layer:
        added["validated_area_id" if "area_id" in present else "area_id"] = area_id
    added["validated_by"] = VALIDATED_BY
    added = {name: value for name, value in added.items() if name not in present}
    return b"," + msgspec.json.encode(added)[1:] if added else b"}"


def stamped(value: bytes, end: bytes) -> bytes:
    opening = value.removeprefix(codecs.BOM_UTF8).rstrip()[:-1]
    return opening + (end[1:] if opening.strip() == b"{" else end)
