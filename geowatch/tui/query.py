"""The dead-letter filter, as it is typed: `rule:STR_AOI_001 since:15m key:872a some words`."""

import re
from datetime import UTC, datetime, timedelta

from pydantic import ValidationError

from geowatch.api.deadletters import Filter
from geowatch.errors import BadInput

HINT = "rule:STR_AOI_001  since:15m  until:03:00  key:872a100d  or any text"

_TERM = re.compile(r'(?<!\S)(rule|since|until|key):(?:"((?:[^"\\]|\\.)*)"|(\S*))')
_AGO = re.compile(r"(\d{1,6})([smhd])")
_CLOCK = re.compile(r"\d\d:\d\d(:\d\d)?")
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def parse_filter(text: str, now: datetime) -> Filter:
    fields: dict[str, object] = {"text": _TERM.sub("", text).strip() or None}
    for name, quoted, bare in _TERM.findall(text):
        value = re.sub(r"\\(.)", r"\1", quoted) or bare
        if not value or name in fields:
            raise BadInput(f"Give {name}: one value, as in: {HINT}.")
        fields[name] = _time(name, value, now) if name in ("since", "until") else value
    try:
        return Filter.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        raise BadInput(f"The filter cannot be used: {first['msg']}.") from None


def with_rule(text: str, rule: str | None) -> str:
    """The same filter for another rule, or for all."""
    rest = _TERM.sub(lambda term: "" if term[1] == "rule" else term[0], text).strip()
    if rule is None:
        return rest
    escaped = re.sub(r'(["\\])', r"\\\1", rule)
    return (f"rule:{rule} {rest}" if re.fullmatch(r'[^\s"]+', rule) else f'rule:"{escaped}" {rest}').strip()


def _time(name: str, value: str, now: datetime) -> datetime:
    try:
        if ago := _AGO.fullmatch(value):
            return now - timedelta(seconds=int(ago[1]) * _UNITS[ago[2]])
        if _CLOCK.fullmatch(value):
            today = datetime.fromisoformat(f"{now:%Y-%m-%d}T{value}Z")
            return today if today <= now else today - timedelta(days=1)
        when = datetime.fromisoformat(value)
    except (ValueError, OverflowError):
        raise BadInput(
            f"{name}:{value} is not a time: try 15m, 2h, 03:00 or 2026-03-01T03:00 (UTC)."
        ) from None
    return when if when.tzinfo else when.replace(tzinfo=UTC)
